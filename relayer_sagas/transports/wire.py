"""Envelopes as CloudEvents: written in binary mode, read in binary or structured mode."""

import base64
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

from relayer_sagas.base.errors import DecodeError, MessageError
from relayer_sagas.messages.envelope import Envelope

CONTENT_TYPE = "application/json"

_ATTRIBUTE = re.compile(r"(?:ce[-_]|cloudevents[:_])(.+)", re.IGNORECASE | re.DOTALL)
_EXTENSION = re.compile(r"ce-([a-z0-9]{1,100})")
_PACKED = "relayerheaders"
_OUR_ATTRIBUTES = frozenset(
    {"specversion", "id", "type", "source", "dataversion", "correlationid", "causationid", "tenantid", _PACKED}
    | {"datacontenttype", "data"}
)
_TRACING = ("traceparent", "tracestate")
# Names that a broker or its client acts on, or adds.
_RESERVED = re.compile(
    r"content-type|b?cc|status|description|nats-.*|x-(delivery-count|acquired-count|death|(first|last)-death-.*)",
    re.IGNORECASE,
)
_BOOKKEEPING = re.compile(r"content-type|nats-.*|x-(delivery|acquired)-count", re.IGNORECASE)
_PLAIN_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_PLAIN_VALUE = re.compile(r"[!-~]([ -~]*[!-~])?")
_UNESCAPED = "".join(chr(code) for code in range(0x21, 0x7F) if chr(code) not in '"%')
_VERSION = re.compile(r"v?0*([1-9][0-9]{0,8})(\.[0-9]+)*", re.IGNORECASE)
_PUNCTUATION = re.compile(r"[ \t\r\n]*[{:,][ \t\r\n]*")


@dataclass(frozen=True)
class RawMessage:
    """A message as a broker delivered it.

    `id` is the same each time this message is delivered: RabbitMQ's `message_id` property, if the producer set it,
    or the message's place in a NATS stream or a Kafka partition. `key` is Kafka's key or RabbitMQ's routing key.
    """

    body: bytes
    topic: str
    headers: Mapping[str, str] = field(default_factory=dict)
    id: str | None = None
    key: str | None = None
    percent_encoded: bool = False
    """Whether this broker's CloudEvents binding escapes attribute values, as NATS's does."""

    def header(self, name: str) -> str | None:
        """Look a header up, in any case."""
        return next((value for key, value in self.headers.items() if key.lower() == name.lower()), None)


def as_text(value: object) -> str:
    """A header's value as text. Bytes that are not UTF-8 become escapes, so different values stay different."""
    if isinstance(value, bytes | bytearray):
        return value.decode("utf-8", "backslashreplace")
    return "" if value is None else str(value)


def write_headers(envelope: Envelope, prefix: str, *, percent_encoded: bool = False) -> dict[str, str]:
    """The headers of a binary-mode CloudEvent, apart from the content type, whose place differs by broker."""
    attributes = {
        "specversion": "1.0",
        "id": envelope.id,
        "type": envelope.type,
        "source": envelope.source,
        "dataversion": str(envelope.version),
        "correlationid": envelope.correlation_id,
        "causationid": envelope.causation_id,
        "tenantid": envelope.tenant,
    }
    headers: dict[str, str] = {}
    packed: dict[str, str] = {}
    for name, value in envelope.headers.items():
        extension = _EXTENSION.fullmatch(name)
        if not _PLAIN_VALUE.fullmatch(value):
            packed[name] = value
        elif extension and extension[1] not in _OUR_ATTRIBUTES and extension[1] not in _TRACING:
            attributes[extension[1]] = value
        elif _PLAIN_NAME.fullmatch(name) and not _RESERVED.fullmatch(name) and not _ATTRIBUTE.fullmatch(name):
            headers[name] = value
        else:
            packed[name] = value
    if packed:
        # Some broker would alter, refuse or obey these, so they travel together as JSON.
        attributes[_PACKED] = json.dumps(packed, separators=(",", ":"))
    for name, attribute in attributes.items():
        if attribute is not None:
            headers[prefix + name] = quote(attribute, safe=_UNESCAPED) if percent_encoded else attribute
    return headers


def read_cloudevent(message: RawMessage) -> Envelope:
    """Read a CloudEvent, whoever wrote it. Raises `DecodeError`, with the reason, for anything else."""
    unescape: Callable[[str], str] = _unescape if message.percent_encoded else str
    attributes: dict[str, str] = {}
    headers: dict[str, str] = {}
    for name, value in message.headers.items():
        if attribute := _ATTRIBUTE.fullmatch(name):
            attributes[attribute[1].lower()] = unescape(value)
        elif not _BOOKKEEPING.fullmatch(name):
            headers[name] = value
    body = message.body
    declared = (message.header("content-type") or "").strip().lower().startswith("application/cloudevents")
    # Producers on NATS send structured events with no headers at all.
    if declared or (not attributes and b'"specversion"' in body):
        attributes, body = _read_structured(body)
    if missing := [name for name in ("id", "type") if not attributes.get(name)]:
        raise DecodeError(
            f"The message has no {' and no '.join(missing)}, so it is not a CloudEvent. "
            "For a producer of plain JSON, give the queue a decode= function."
        )
    headers |= {f"ce-{name}": value for name, value in attributes.items() if name not in _OUR_ATTRIBUTES}
    headers |= {name: attributes[name] for name in _TRACING if name in attributes and message.header(name) is None}
    # CloudEvents does not define dataversion, so other producers write what they like in it.
    version = int(number[1]) if (number := _VERSION.fullmatch(attributes.get("dataversion", ""))) else 1
    if attributes.get("dataversion", "1") != str(version):
        headers["ce-dataversion"] = attributes["dataversion"]
    try:
        return Envelope(
            id=attributes["id"],
            type=attributes["type"],
            body=body,
            version=version,
            source=attributes.get("source") or message.topic,
            correlation_id=attributes.get("correlationid"),
            causation_id=attributes.get("causationid") or None,
            tenant=attributes.get("tenantid") or None,
            headers=headers | _unpack(attributes.get(_PACKED, "{}")),
        )
    except MessageError as error:
        raise DecodeError(f"The CloudEvent's attributes cannot be used: {error}") from error


def _unescape(value: str) -> str:
    return unquote(value, errors="backslashreplace")


def _unpack(text: str) -> dict[str, str]:
    try:
        headers = json.loads(text)
    except (ValueError, RecursionError):
        headers = None
    if not isinstance(headers, dict) or not all(isinstance(value, str) for value in headers.values()):
        raise DecodeError(f"{_PACKED} must be a JSON object of strings")
    return headers


def _read_structured(document: bytes) -> tuple[dict[str, str], bytes]:
    attributes: dict[str, str] = {}
    body = b""
    try:
        for name, value, text in _members(document.decode("utf-8-sig")):
            if value is None:
                continue
            if name == "data":
                # The producer's own text: writing the parsed value again would round its decimals.
                body = text.encode()
            elif name == "data_base64":
                body = base64.b64decode(str(value), validate=True)
            else:
                attributes[name.lower()] = value if isinstance(value, str) else text
    except (ValueError, RecursionError) as error:
        raise DecodeError(f"The message is not a structured CloudEvent in JSON: {error}") from error
    return attributes, body


def _members(document: str) -> Iterator[tuple[str, object, str]]:
    """Each member of a JSON object: its name, its value, and the value's text."""
    whole = json.loads(document)
    if not isinstance(whole, dict):
        raise ValueError("expected one object; batches of events are not read")
    decoder = json.JSONDecoder()
    end = 0
    while whole and (opening := _PUNCTUATION.match(document, end)):
        name, end = decoder.raw_decode(document, opening.end())
        colon = _PUNCTUATION.match(document, end)
        assert colon is not None
        value, end = decoder.raw_decode(document, colon.end())
        yield name, value, document[colon.end() : end]
