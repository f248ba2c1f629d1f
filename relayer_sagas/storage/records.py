"""What storage reads and writes, as plain values."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from hashlib import blake2b
from typing import Any

from relayer_sagas.messages.envelope import Envelope

ENVELOPE_COLUMNS = (
    "message_id",
    "type",
    "body",
    "version",
    "source",
    "correlation_id",
    "causation_id",
    "tenant",
    "headers",
)
ADDRESSED_COLUMNS = (*ENVELOPE_COLUMNS, "consumer", "key", "subject", "line", "timeout", "undo")
ROW_COLUMNS = (*ADDRESSED_COLUMNS, "seq", "attempts", "held_since", "claim", "starts")


@dataclass(slots=True, eq=False)
class Row:
    """One message for one consumer or route: an outbox row, or an arrival that has none (`seq` is None)."""

    envelope: Envelope
    consumer: str
    key: str | None = None
    subject: str | None = None  # the saga that it is for; see `subject_of`
    line: str | None = None  # rows of one line are delivered in the order of `seq`
    timeout: str | None = None  # the name of the subject's timeout that this row is
    undo: str | None = None  # marks a step of the subject's compensation; only sagas read it
    seq: int | None = None
    attempts: int = 0
    held_since: datetime | None = None
    claim: int | None = None
    starts: int | None = None
    at: datetime | None = None  # when a new row falls due; if None, `delay` seconds after it is written
    delay: float = 0.0
    lease: float = 0.0  # the seconds that its claim is for

    @classmethod
    def read(cls, record: Sequence[Any]) -> "Row":
        """Build a row from the values of `ROW_COLUMNS`, or of its first columns."""
        return cls(read_envelope(record), *record[len(ENVELOPE_COLUMNS) : len(ROW_COLUMNS)])

    @property
    def is_directed(self) -> bool:
        """Whether a saga wrote this row to itself, so that nothing else may handle it."""
        return self.timeout is not None or self.undo is not None

    @property
    def scope(self) -> str:
        """With the envelope's id, the inbox identity."""
        return _scope(self.consumer, self.envelope.tenant, self.envelope.source)

    def values(self) -> dict[str, Any]:
        """The values of `ADDRESSED_COLUMNS`."""
        values = envelope_values(self.envelope, self.consumer)
        values.update(key=self.key, subject=self.subject, line=self.line, timeout=self.timeout, undo=self.undo)
        return values


@dataclass(slots=True)
class Entry:
    """A history row."""

    envelope: Envelope
    consumer: str
    subject: str
    role: str
    outcome: str
    status: str
    reason: str | None
    sent: Sequence[Sequence[str]]
    recorded_at: datetime
    seq: int | None = None

    def values(self) -> dict[str, Any]:
        values = envelope_values(self.envelope, self.consumer)
        # As plain text, which is serialised many times faster than an enum.
        values.update(subject=self.subject, role=str(self.role), outcome=str(self.outcome), status=str(self.status))
        values.update(reason=self.reason, sent=json.dumps(self.sent), recorded_at=self.recorded_at)
        return values


@dataclass(slots=True)
class Changed:
    """A saga changed, which wakes the messages held for it. Its end cancels its timeouts."""

    subject: str
    ended: bool


@dataclass(slots=True)
class Cancelled:
    """A saga's timeout no longer counts."""

    subject: str
    name: str


def subject_of(name: str, tenant: str | None, key: str) -> str:
    """A saga's durable identity as one text. Names and tenants are printable, so neither holds a tab."""
    return f"{name}\t{tenant or ''}\t{key}"


def subject_parts(subject: str) -> tuple[str, str | None, str]:
    name, tenant, key = subject.split("\t", 2)
    return name, tenant or None, key


def digest(*parts: str) -> str:
    return blake2b("\0".join(parts).encode(), digest_size=16).hexdigest()


def storable(text: str, limit: int = 60_000) -> str:
    """Diagnostic text in a form that any database takes: no NUL, no lone surrogate, and its middle cut if long."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-(limit // 2) :]}"
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def read_envelope(record: Sequence[Any]) -> Envelope:
    """Build an envelope from a record that starts with `ENVELOPE_COLUMNS`."""
    message_id, type_, body, version, source, correlation_id, causation_id, tenant, headers = record[:9]
    headers = json.loads(headers) if headers else {}
    return Envelope(message_id, type_, body, version, source, correlation_id, causation_id, tenant, headers)


def envelope_values(envelope: Envelope, consumer: str) -> dict[str, Any]:
    return {
        "consumer": consumer,
        "message_id": envelope.id,
        "type": envelope.type,
        "body": envelope.body,
        "version": envelope.version,
        "source": envelope.source,
        "correlation_id": envelope.correlation_id,
        "causation_id": envelope.causation_id,
        "tenant": envelope.tenant,
        "headers": json.dumps(dict(envelope.headers)) if envelope.headers else None,
    }


@lru_cache(maxsize=4096)
def _scope(consumer: str, tenant: str | None, source: str) -> str:
    return digest(consumer, tenant or "", source)
