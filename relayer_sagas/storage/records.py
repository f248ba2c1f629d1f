"""What storage reads and writes, as plain values."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum, StrEnum, auto
from functools import lru_cache
from hashlib import blake2b
from math import inf
from typing import Any, NamedTuple

from pydantic_core import to_json
from sqlalchemy.orm import Mapper

from relayer_sagas.messages.encryption import Cipher, from_storage
from relayer_sagas.messages.envelope import Envelope, stored_envelope

Stored = Mapping[Any, Any]  # a row of one of the library's tables, by column
Identity = tuple[Any, ...]  # a state's primary key


class Purpose(StrEnum):
    """Why a message is queued."""

    MESSAGE = "message"
    TIMEOUT = "timeout"
    COMPENSATION = "compensation"
    STEP = "step"
    NOTICE = "notice"


class Link(StrEnum):
    """How a row is tied to a saga, beyond having been sent by it."""

    REPLY = "reply"  # it is for the saga of its `saga_id`, whatever its key
    WITHDRAWABLE = "withdrawable"
    CHILD = "child"  # it starts one
    OPTIONAL_CHILD = "optional child"
    NOTICE = "notice"  # its sender, a child, has ended


STARTS_CHILD = (Link.CHILD.value, Link.OPTIONAL_CHILD.value)
WITHDRAWABLE = (Link.WITHDRAWABLE.value, *STARTS_CHILD)  # its sender's rejection takes it back

HIGHEST_PRIORITY = 1000
URGENT = "\t"  # after a consumer's name, in news of work: some of it has a priority


@dataclass(slots=True, eq=False)
class QueuedMessage:
    """One message for one consumer or route: an outbox row, or an arrival that has none (`seq` is None)."""

    envelope: Envelope
    consumer: str
    key: str | None = None
    saga_id: str | None = None  # the saga that it is for; see `saga_id_of`
    order_group: str | None = None  # the rows of one group are delivered in the order of `seq`
    timeout: str | None = None  # the name of the saga's timeout that this row is
    undo: str | None = None  # where in the saga's compensation this row is; only sagas read it
    step: str | None = None  # which step of a flow this row is; only flows read it
    sender: str | None = None  # the saga that sent it
    link: str | None = None  # a `Link`
    priority: int | None = None  # if None, a delivery that sends it gives it its own
    lane: str | None = None  # to write a new row into
    deferred_since: datetime | None = None
    start_by: float | None = None  # by `monotonic`, the last moment at which a rate limit lets its attempt start
    has_run: bool = False  # outside a transaction, so that a pause is too late for it
    seq: int | None = None
    attempts: int = 0
    held_since: datetime | None = None
    claim: int | None = None
    starts: int | None = None
    at: datetime | None = None  # when a new row falls due; if None, `delay` seconds after it is written
    delay: float = 0.0
    lease: float = 0.0  # the seconds that its claim is for
    taken_until: datetime | None = None  # the end of a claim whose token is still another worker's too
    size: int = 0  # of a claimed row's body and headers
    has_body: bool = True  # if not, its envelope lacks both until `bodies.load`

    delays: tuple[float, ...] | None = None  # in place of its consumer's, as its last attempt found
    forestalls: str | None = None  # a timeout that it came in time for, and which waits for its retry
    raised: BaseException | None = None  # by the function of a flow's step itself, in its last attempt
    lacks_key: bool = False  # it was left for a worker that can decrypt it, or its document

    @property
    def purpose(self) -> Purpose:
        return purpose_of(self)

    @property
    def self_addressed(self) -> bool:
        """Whether a saga, or its child's end, wrote this row to that saga, so that nothing else may handle it."""
        return self.timeout is not None or self.undo is not None or self.step is not None or self.link == "notice"

    @property
    def scope(self) -> str:
        """With the envelope's id, the inbox identity."""
        return scope_of(self.consumer, self.envelope.tenant, self.envelope.source)

    def values(self, cipher: Cipher) -> dict[str, Any]:
        """The values of `ADDRESSED_COLUMNS`."""
        values = envelope_values(self.envelope, self.consumer, cipher)
        values.update(key=self.key, subject=self.saga_id, line=self.order_group, timeout=self.timeout, undo=self.undo)
        values["step"], values["sender"], values["link"] = self.step, self.sender, self.link
        values["priority"] = self.priority or None
        return values


@dataclass(slots=True)
class Entry:
    """A history row."""

    envelope: Envelope
    consumer: str
    saga_id: str
    role: str
    outcome: str
    status: str
    reason: str | None
    sent: Sequence[Sequence[str]]
    recorded_at: datetime
    step: str | None = None
    sender: str | None = None
    seq: int | None = None

    def values(self, cipher: Cipher) -> dict[str, Any]:
        values = envelope_values(self.envelope, self.consumer, cipher)
        # As plain text, which is serialised many times faster than an enum.
        values.update(subject=self.saga_id, role=str(self.role), outcome=str(self.outcome), status=str(self.status))
        values.update(reason=self.reason, sent=to_json(self.sent).decode(), recorded_at=self.recorded_at)
        values["step"], values["sender"] = self.step, self.sender
        return values


@dataclass(slots=True)
class Ended:
    """A saga is completed, or has been rejected and undone. It happens once, and its parent hears of it."""

    saga_id: str
    status: str
    reason: str | None = None


@dataclass(slots=True)
class WriteSet:
    """What a transaction has buffered, in the order of writing."""

    rows: Sequence[object] = ()  # the application's, as `Dialect.take_changes` took them
    started: list[str] = field(default_factory=list)  # new sagas, which inherit nothing from an earlier one
    ended: list[str] = field(default_factory=list)  # sagas whose timeouts are all cancelled
    timeouts: dict[tuple[str, str], str | None] = field(default_factory=dict)  # by saga and name, the new message's id
    changed: list[str] = field(default_factory=list)  # sagas whose held messages are woken
    endings: list[Ended] = field(default_factory=list)
    history: list[Entry] = field(default_factory=list)
    sends: list[QueuedMessage] = field(default_factory=list)  # one that has a claim is handed off, and given its `seq`
    order_groups: Collection[str] = ()  # those that a row has left, whose next row is woken
    woken: set[str] = field(default_factory=set)  # consumers that the transaction's own statements have given work
    tells_waiters: bool = True  # a transaction that is to be prepared cannot notify

    def due(self) -> set[str]:
        """The consumers that are sent something to claim at once."""
        due = set(self.woken)
        for row in self.sends:
            if row.claim is None and row.at is None and not row.delay:
                due.add(row.consumer)
                if row.priority and row.priority > 0:
                    due.add(row.consumer + URGENT)
        return due


class Admission(Enum):
    ADMITTED = auto()
    DUPLICATE = auto()
    LOST = auto()  # the claim has passed to another worker, or the consumer is paused


class Preload(NamedTuple):
    """A state that a dialect may load with the admission of a single row, to save a round trip."""

    mapper: Mapper[Any]
    identity: Identity


class Admitted(NamedTuple):
    now: datetime
    admissions: list[Admission]
    has_preloaded: bool = False
    preloaded: Any = None  # the state, in no session, or None if there is none


class Relation(NamedTuple):
    """A table, as the database's catalog has it."""

    has_rules: bool  # as every view has
    has_triggers: bool
    has_unique_columns: bool
    refers_to: frozenset[str]
    read_at: float


class TableFacts(NamedTuple):
    """Of some tables together. The defaults are the safe answers."""

    has_triggers: bool = True  # or rules: writing a row may change others
    has_unique_columns: bool = True  # beside the primary key: the order of writes may decide which one fails

    @classmethod
    def of(cls, tables: Sequence[Relation]) -> "TableFacts":
        has_triggers = any(each.has_triggers or each.has_rules for each in tables)
        return cls(has_triggers, any(each.has_unique_columns for each in tables))


Position = tuple[datetime, int]  # in a consumer's queue: a due time and a sequence


class Skip(NamedTuple):
    """Sagas whose rows a claim passes over. An earlier claim found nothing else up to `after`."""

    saga_ids: frozenset[str]
    after: Position | None = None


class LaneRule(NamedTuple):
    """What parts a consumer's rows into lanes, beside their priority."""

    by_tenant: bool
    steps: Mapping[str, str]  # for each type of row that runs a limited step, its name


@dataclass(eq=False)
class LaneTurns:
    """Whose turn it is among a consumer's lanes. A claim moves it on."""

    is_open: Callable[[str], bool]
    cursors: dict[str, str] = field(default_factory=dict)  # for each priority's rank, the lane that was served last
    wraps: Counter[str] = field(default_factory=Counter)  # how often each rank has been gone round in vain
    meets_closed_lanes: bool = False


def lane_of(rule: LaneRule | None, priority: int | None, type: str, tenant: str | None) -> str:
    """Lanes sort by priority, highest first."""
    rank = f"{HIGHEST_PRIORITY - (priority or 0):04}"
    return f"{rank}\t{rule.steps.get(type, '')}\t{(rule.by_tenant and tenant) or ''}" if rule else f"{rank}\t\t"


def lane_parts(lane: str) -> tuple[str | None, str | None]:
    """Its step and its tenant."""
    _, step, tenant = lane.split("\t", 2)
    return step or None, tenant or None


@dataclass(frozen=True, slots=True)
class ClaimRequest:
    """Up to `limit` rows, each consumer's oldest in turn and no more than its quota, for `lease` seconds."""

    quotas: Mapping[str, int]
    limit: int
    lease: float
    skip: Skip | None = None  # only with a single consumer
    largest_body: float = inf  # a row that is larger comes without its body
    turns: LaneTurns | None = None  # only with a single consumer, which has a `LaneRule`


class Claimed(NamedTuple):
    rows: list[QueuedMessage]  # those that may run, in the order they fell due
    found: Mapping[str, int]  # how many of each consumer's were due, counting those now parked in their order group
    skipped_to: Position | None = None  # the last row that it passed over


def purpose_of(row: Any) -> Purpose:
    """Of a `QueuedMessage` or a stored row. It is stored as whichever of its columns is set."""
    if row.timeout is not None:
        return Purpose.TIMEOUT
    if row.undo is not None:
        return Purpose.COMPENSATION
    if row.step is not None:
        return Purpose.STEP
    return Purpose.NOTICE if row.link == Link.NOTICE else Purpose.MESSAGE


def holds_saga_up(row: Any) -> bool:
    """Whether its saga could never end if this row simply went away."""
    return row.step is not None or row.undo is not None or row.link == Link.NOTICE


def saga_id_of(name: str, tenant: str | None, key: str) -> str:
    """A saga's durable identity as one text. Names and tenants are printable, so neither holds a tab."""
    return f"{name}\t{tenant or ''}\t{key}"


def saga_id_parts(saga_id: str) -> tuple[str, str | None, str]:
    name, tenant, key = saga_id.split("\t", 2)
    return name, tenant or None, key


def digest(*parts: str) -> str:
    return blake2b("\0".join(parts).encode(), digest_size=16).hexdigest()


def storable(text: str, limit: int = 60_000) -> str:
    """Diagnostic text in a form that any database takes: no NUL, no lone surrogate, and its middle cut if long."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-(limit // 2) :]}"
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def read_envelope(record: Stored) -> Envelope:
    """From a record with `ENVELOPE_COLUMNS`."""
    fields = {
        "id": record["message_id"],
        "type": record["type"],
        "body": from_storage(bytes(record["body"])),
        "version": record["version"],
        "source": record["source"],
        "correlation_id": record["correlation_id"],
        "causation_id": record["causation_id"],
        "tenant": record["tenant"],
    }
    return stored_envelope(fields, (headers := record["headers"]) and json.loads(headers))


def read_addressed(record: Stored) -> QueuedMessage:
    """From a row of the outbox or of the dead letters, with `ADDRESSED_COLUMNS` and `seq`."""
    return QueuedMessage(
        read_envelope(record),
        record["consumer"],
        key=record["key"],
        saga_id=record["subject"],
        order_group=record["line"],
        timeout=record["timeout"],
        undo=record["undo"],
        step=record["step"],
        sender=record["sender"],
        link=record["link"],
        priority=record["priority"],
        seq=record["seq"],
    )


def read_queued(record: Stored) -> QueuedMessage:
    """From a row of the outbox, with `QUEUED_COLUMNS`."""
    row = read_addressed(record)
    row.attempts, row.held_since, row.claim, row.starts = (
        record["attempts"],
        record["held_since"],
        record["claim"],
        record["starts"],
    )
    row.deferred_since = record["deferred_since"]
    return row


def read_entry(record: Stored) -> Entry:
    """From a whole row of the history."""
    return Entry(
        read_envelope(record),
        record["consumer"],
        saga_id=record["subject"],
        role=record["role"],
        outcome=record["outcome"],
        status=record["status"],
        reason=record["reason"],
        sent=json.loads(record["sent"]),
        recorded_at=record["recorded_at"],
        step=record["step"],
        sender=record["sender"],
        seq=record["seq"],
    )


def envelope_values(envelope: Envelope, consumer: str, cipher: Cipher) -> dict[str, Any]:
    return {
        "consumer": consumer,
        "message_id": envelope.id,
        "type": envelope.type,
        "body": cipher.encrypt(envelope.body),
        "version": envelope.version,
        "source": envelope.source,
        "correlation_id": envelope.correlation_id,
        "causation_id": envelope.causation_id,
        "tenant": envelope.tenant,
        "headers": json.dumps(dict(envelope.headers)) if envelope.headers else None,
    }


@lru_cache(maxsize=4096)
def scope_of(consumer: str, tenant: str | None, source: str) -> str:
    return digest(consumer, tenant or "", source)
