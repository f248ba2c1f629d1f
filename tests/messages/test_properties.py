"""Whatever goes in is carried exactly or refused with `MessageError`."""

import dataclasses
import json
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, SecretStr

from relayer_sagas import DecodeError, Envelope, MessageError
from relayer_sagas.messages.codec import Codec
from relayer_sagas.messages.keys import key_parts, key_text
from relayer_sagas.messages.upcasting import Upcasters

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow])

any_text = st.text(st.characters() | st.sampled_from('\0\ud83d\ude00\n"\\'), max_size=8) | st.integers(250, 260).map(
    lambda length: "é" * length
)
scalars = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), any_text, st.binary(), st.decimals())
anything = st.recursive(
    scalars | st.dates() | st.uuids(),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(any_text | st.integers(), inner),
    max_leaves=5,
)


class Typed(BaseModel):
    count: int = Field(serialization_alias="n")
    ratios: list[float]
    amount: Decimal
    text: str
    blobs: dict[int, bytes]
    password: SecretStr
    at: datetime


@dataclasses.dataclass
class Loose:
    item: Any


TYPED, LOOSE = Codec(Typed), Codec(Loose)
typed = st.builds(
    Typed,
    count=st.integers(),
    ratios=st.lists(st.floats(), max_size=3),
    amount=st.decimals(allow_nan=False, allow_infinity=False),
    text=st.text(),
    blobs=st.dictionaries(st.integers(), st.binary(), max_size=2),
    password=st.text(),
    at=st.datetimes(timezones=st.none() | st.just(UTC)),
)


def spelled(value):
    return repr(vars(value) | {"password": value.password.get_secret_value(), "at": value.at.isoformat()})


@seeded
@given(typed)
def test_any_value_of_its_declared_type_is_carried_also_through_an_upcaster(value):
    body = TYPED.encode(value)
    upcasters = Upcasters()
    upcasters.add("typed", 1, dict)
    assert spelled(TYPED.decode(body)) == spelled(value)
    assert spelled(upcasters.decode(TYPED, "typed", body, stored=1, current=2)) == spelled(value)


@seeded
@given(anything)
def test_any_value_in_an_untyped_field_is_carried_exactly_or_refused(item):
    try:
        body = LOOSE.encode(Loose(item))
    except MessageError as error:
        assert "Loose.item" in str(error)
    else:
        assert repr(LOOSE.decode(body).item) == repr(json.loads(body)["item"]) == repr(item)


@seeded
@given(typed, st.integers(0, 200), st.binary(max_size=4))
def test_a_damaged_body_decodes_or_is_a_decode_error(value, position, damage):
    body = TYPED.encode(value)
    try:
        assert type(TYPED.decode(body[:position] + damage + body[position + 1 :])) is Typed
    except DecodeError as error:
        assert str(error).isprintable()


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(Envelope)])
@settings(seeded, max_examples=50)
@given(value=any_text | scalars.filter(lambda value: value is not None) | st.dictionaries(any_text, any_text))
def test_any_envelope_field_is_storable_as_given_or_refused(field, value):
    try:
        envelope = Envelope(**{"id": "1", "type": "t", "body": b""} | {field: value})
    except MessageError as error:
        assert field in str(error)
        return
    assert repr(getattr(envelope, field)) == repr(value)
    assert json.loads(json.dumps(envelope.headers)) == envelope.headers
    if isinstance(value, str):
        assert len(value) <= 255
        assert b"\0" not in value.encode()


@seeded
@given(st.lists(scalars | st.uuids() | st.dates() | st.datetimes(timezones=st.just(UTC)), min_size=1, max_size=3))
def test_any_key_reads_back_as_its_parts_or_is_refused(parts):
    try:
        text = key_text(parts)
    except MessageError:
        return
    assert len(text) <= 255
    assert b"\0" not in text.encode()
    assert list(key_parts(text, [type(part) for part in parts])) == parts


@seeded
@given(any_text, st.lists(st.sampled_from([None, int, Decimal, datetime, bool, bytes]), min_size=1, max_size=2))
def test_any_text_reads_as_a_key_or_is_refused(text, types):
    with suppress(MessageError):
        assert len(key_parts(text, types)) == len(types)
