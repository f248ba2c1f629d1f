import copy
import dataclasses
import json
import operator
import pickle
import subprocess
import sys
from enum import StrEnum
from uuid import UUID

import pytest

from relayer_sagas import Envelope, MessageError, message
from relayer_sagas.messages.envelope import new_id


@message("pings", key="id", version=3)
@dataclasses.dataclass
class Ping:
    id: int


def envelope(**fields):
    return Envelope(**{"id": "1", "type": "pings", "body": b"{}"} | fields)


def test_wrapping_a_message_fills_in_its_type_version_and_a_new_id():
    wrapped = Envelope.of(Ping(7))
    assert wrapped == Envelope(wrapped.id, "pings", b'{"id":7}', 3, "relayer", None, None, None, {})
    assert UUID(wrapped.id).version == 7
    assert wrapped.id != Envelope.of(Ping(7)).id


def test_wrapping_keeps_the_fields_given():
    fields = {"id": "evt_1 é", "source": "shop", "tenant": "t", "correlation_id": "", "headers": {"a": "\0\ud800"}}
    wrapped = Envelope.of(Ping(7), **fields)
    assert {name: getattr(wrapped, name) for name in fields} == fields


def test_an_empty_id_is_refused_rather_than_replaced():
    with pytest.raises(MessageError, match="id"):
        Envelope.of(Ping(7), id="")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(
            (field, value)
            for field in ("id", "type", "source", "tenant", "causation_id")
            for value in ("", "x" * 256, "a\0", "a\n", "\ud800", 7)
        ),
        *((field, None) for field in ("id", "type", "source", "body", "version")),
        *(("correlation_id", value) for value in ("x" * 256, "\0", "\ud800", 7)),
        *(("version", value) for value in (0, 2**31, True, "1")),
        *(("body", value) for value in ("{}", 5)),
        *(("headers", value) for value in ({"a": 1}, {1: "a"}, [("a", "b")], {"a": "\ud83d" + "\ude00"})),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_field_that_cannot_be_stored_is_refused_by_name(field, value):
    with pytest.raises(MessageError, match=f"envelope's {field}") as caught:
        envelope(**{field: value})
    assert str(caught.value).isprintable()


def test_values_become_plain_text_and_bytes():
    tenant = StrEnum("Tenant", ["acme"]).acme
    made = envelope(tenant=tenant, body=memoryview(b"\xff"), headers={tenant: tenant})
    assert repr((made.tenant, made.body, made.headers)) == repr(("acme", b"\xff", {"acme": "acme"}))


def test_an_envelope_and_its_headers_cannot_change():
    headers = {"a": "1"}
    made = envelope(headers=headers)
    headers["a"] = "2"
    with pytest.raises(dataclasses.FrozenInstanceError):
        made.id = "2"
    for change in (
        lambda headers: operator.setitem(headers, "a", "2"),
        lambda headers: operator.delitem(headers, "a"),
        lambda headers: operator.ior(headers, {"a": "2"}),
        lambda headers: headers.update(a="2"),
        lambda headers: headers.setdefault("b", "2"),
        lambda headers: headers.pop("a"),
        lambda headers: headers.popitem(),
        lambda headers: headers.clear(),
    ):
        with pytest.raises(TypeError, match="cannot change"):
            change(made.headers)
    assert json.dumps(made.headers) == '{"a": "1"}'


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, dataclasses.replace, lambda e: pickle.loads(pickle.dumps(e))]
)
def test_an_envelope_is_a_value(clone):
    made = envelope(headers={"a": "1", "b": "2"})
    assert {clone(made), envelope(headers={"b": "2", "a": "1"})} == {made}
    assert clone(made) != envelope(headers={"a": "1"})


def test_a_replaced_field_is_checked():
    assert dataclasses.replace(envelope(), tenant="t").tenant == "t"
    with pytest.raises(MessageError, match="tenant"):
        dataclasses.replace(envelope(), tenant="")


def test_printing_an_envelope_shows_neither_body_nor_headers():
    assert "hunter2" not in repr(envelope(body=b"hunter2", headers={"authorization": "hunter2"}))


def test_ids_sort_in_the_order_they_were_made():
    ids = [new_id() for _ in range(1000)]
    assert ids == sorted(set(ids))


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_forked_processes_do_not_share_their_randomness():
    script = """
import os
from relayer_sagas.messages.envelope import new_id
new_id()
for _ in range(4):
    if not os.fork():
        os.write(1, new_id().encode() + b" ")
        os._exit(0)
    os.wait()
"""
    ids = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True, timeout=60).stdout.split()
    assert len({id[-8:] for id in ids}) == 4
