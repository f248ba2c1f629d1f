"""CloudEvents, with the official SDK as the other party."""

import json

import pytest
from cloudevents.core.bindings import http, kafka, rabbitmq
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent
from hypothesis import given
from hypothesis import strategies as st

from relayer_sagas import DecodeError, Envelope
from relayer_sagas.transports import RawMessage, read_cloudevent
from relayer_sagas.transports.wire import write_headers
from tests.transports.links import declared, publish, reading, take
from tests.transports.rigs import KafkaRig, NatsRig, RabbitRig

# The SDK has no binding for NATS, whose headers follow the rules of HTTP's.
BINDINGS = {RabbitRig: rabbitmq, NatsRig: http, KafkaRig: kafka}
ATTRIBUTES = {
    "id": "évt 100%",
    "type": "orders.placed",
    "source": "https://shop.example/a b",
    "dataversion": "2",
    "correlationid": "7",
    "causationid": "earlier",
    "tenantid": "acme",
    "subject": "order 7",
}
BODY = b'{"order_id": 7}'
ENVELOPE = Envelope(
    "évt 100%", "orders.placed", BODY, 2, "https://shop.example/a b", "7", "earlier", "acme", {"ce-subject": "order 7"}
)
STRUCTURED = {"Content-Type": "Application/CloudEvents+JSON; charset=utf-8"}


async def test_the_sdk_reads_what_we_publish(rig):
    queue = await declared(rig)
    await publish(queue, [ENVELOPE], key="7")
    body, headers, content_type = rig.take(queue.name, queue.name)
    message = {
        RabbitRig: rabbitmq.RabbitMQMessage(headers, content_type, body),
        NatsRig: http.HTTPMessage(headers, body),
        KafkaRig: kafka.KafkaMessage(headers, None, body),
    }[type(rig)]
    event = BINDINGS[type(rig)].from_binary(message, JSONFormat())
    assert headers.keys() >= {rig.prefix + name for name in [*ATTRIBUTES, "specversion"]}
    assert event.get_attributes().items() >= (ATTRIBUTES | {"datacontenttype": "application/json"}).items()
    assert event.get_data() == {"order_id": 7}


@pytest.mark.parametrize("mode", ["to_binary", "to_structured"])
async def test_we_read_what_the_sdk_publishes(rig, mode):
    queue = await declared(rig)
    event = CloudEvent(ATTRIBUTES | {"datacontenttype": "application/json; charset=utf-8"}, {"order_id": 7})
    message = getattr(BINDINGS[type(rig)], mode)(event, JSONFormat())
    body = message.value if isinstance(rig, KafkaRig) else message.body
    rig.send(queue.name, body, message.headers, getattr(message, "content_type", None))
    async with reading(queue) as subscription:
        [arrival] = await take(subscription, 1)
    envelope = read_cloudevent(arrival.message)
    sent_at = event.get_time().isoformat().replace("+00:00", "Z")
    assert vars(envelope) == vars(ENVELOPE) | {"headers": {"ce-subject": "order 7", "ce-time": sent_at}}


@pytest.mark.parametrize("prefix", ["ce-", "CE-", "Ce_", "cloudEvents:", "cloudEvents_"])
def test_attribute_names_are_read_in_any_case_and_spelling(prefix):
    headers = {prefix + name.title(): value for name, value in ATTRIBUTES.items()}
    assert read_cloudevent(RawMessage(BODY, "orders", headers)) == ENVELOPE


@pytest.mark.parametrize("headers", [STRUCTURED, {}])
def test_a_structured_event_keeps_the_text_of_its_data(headers):
    data = '{"amount": 0.10000000000000000001, "data": {"id": "}"}}'
    document = f'\n{{ "specversion" : "1.0",\n"data" :\t{data} , "id":"1","type":"t","dataversion":3,"tenantid":null}} '
    assert read_cloudevent(RawMessage(document.encode(), "orders", headers)) == Envelope(
        "1", "t", data.encode(), 3, source="orders"
    )


def test_a_structured_event_may_carry_its_data_in_base64():
    document = json.dumps({"id": "1", "type": "t", "data_base64": "e30="}).encode()
    assert read_cloudevent(RawMessage(document, "orders", STRUCTURED)).body == b"{}"


def test_the_tracing_extension_becomes_the_tracing_header():
    message = RawMessage(b"{}", "orders", {"ce-id": "1", "ce-type": "t", "ce-traceparent": "00-a-b-01"})
    assert read_cloudevent(message).headers["traceparent"] == "00-a-b-01"


def test_a_tracing_header_in_any_case_comes_before_the_extension():
    headers = {"ce-id": "1", "ce-type": "t", "ce-traceparent": "earlier", "Traceparent": "later"}
    assert "traceparent" not in read_cloudevent(RawMessage(b"{}", "orders", headers)).headers


@pytest.mark.parametrize(
    ("text", "version"), [("1.0", 1), ("2.1.3", 2), ("v3", 3), ("", 1), ("0.9", 1), ("2024-05-01", 1), ("9" * 20, 1)]
)
def test_another_producers_dataversion_is_read_as_its_major_number_or_else_as_one(text, version):
    envelope = read_cloudevent(RawMessage(b"{}", "orders", {"ce-id": "1", "ce-type": "t", "ce-dataversion": text}))
    assert (envelope.version, envelope.headers) == (version, {"ce-dataversion": text})


@pytest.mark.parametrize(
    ("body", "headers", "reason"),
    [
        (b"\xff", {}, "no id and no type"),
        (b"{}", {"ce-type": "t"}, "no id,"),
        (b"{}", {"ce-id": "1", "ce-type": ""}, "no type,"),
        (b"{}", {"ce-id": "1\0", "ce-type": "t"}, "printable"),
        (b"{}", {"ce-id": "1", "ce-type": "t", "ce-relayerheaders": '{"a": 1}'}, "relayerheaders"),
        (b"{}", STRUCTURED, "no id and no type"),
        (b"[]", STRUCTURED, "batches"),
        (b"\xff", STRUCTURED, "not a structured"),
        pytest.param(b"[" * 100_000, STRUCTURED, "not a structured", id="deep"),
        (b'{"id": "1", "type": "t", "data_base64": "!"}', STRUCTURED, "not a structured"),
    ],
)
def test_what_is_no_cloudevent_is_refused_with_the_reason(body, headers, reason):
    with pytest.raises(DecodeError, match=reason):
        read_cloudevent(RawMessage(body, "orders", headers))


NAMES = st.text() | st.from_regex(r"\A(ce[-_]|CE-|nats-|x-)?(id|data|time|traceparent|relayerheaders|death)\Z")


@given(st.dictionaries(NAMES, st.text() | st.just("plain%41")), st.booleans())
def test_any_headers_survive_the_wire(headers, percent_encoded):
    envelope = Envelope("1", "t", b"{}", headers=headers)
    written = write_headers(envelope, "ce-", percent_encoded=percent_encoded)
    assert read_cloudevent(RawMessage(b"{}", "orders", written, percent_encoded=percent_encoded)) == envelope
