"""What operations take and return. Text in them is as it was stored: escape it for wherever it is shown."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Any, Generic, NamedTuple, TypeVar

from relayer_sagas.sagas.records import HistoryEntry
from relayer_sagas.sagas.state import SagaStatus

T = TypeVar("T")

# Called after each batch of long work, with what is being counted and how many so far.
Progress = Callable[[str, int], object]


@dataclass(frozen=True)
class Page(Generic[T]):
    items: tuple[T, ...]
    next: str | None  # pass it as `after` for the next page; None on the last


@dataclass(frozen=True)
class QueueStatus:
    """One consumer's or route's messages. Each is in exactly one of the counts."""

    consumer: str
    due: int = 0  # ready or running
    scheduled: int = 0  # timeouts and delayed sends
    retrying: int = 0  # failed, and waiting for the next attempt
    held: int = 0  # postponed until their saga starts or changes
    behind: int = 0  # waiting for an earlier message of their key
    dead: int = 0
    oldest_due_age: timedelta | None = None
    is_known: bool = True  # False if this application has no such consumer or route
    is_paused: bool = False
    limited_by: tuple[str, ...] = ()  # the limits that some of its due messages wait for, in words
    limits: tuple[str, ...] = ()  # all that it declares, in words


@dataclass(frozen=True)
class ScheduleStatus:
    name: str
    rule: str  # in this code
    missed: str
    last_tick: datetime | None
    next_tick: datetime | None  # None until a worker has served it
    is_paused: bool
    error: str | None  # why its last tick sent nothing
    rule_in_force: str | None  # if the workers follow another


@dataclass(frozen=True)
class SagaCounts:
    name: str
    active: int
    completed: int
    compensating: int
    rejected: int


class SagaId(NamedTuple):
    name: str
    key: str
    tenant: str | None


@dataclass(frozen=True)
class SagaSummary:
    name: str
    key: str
    tenant: str | None
    status: SagaStatus
    version: int
    updated_at: datetime
    idle_for: timedelta
    state: Mapping[str, Any]  # the application's own columns or fields, as JSON values
    step: str | None = None  # where a flow stands, or was rejected
    error: str | None = None  # why this code cannot load it; `state` then has what can be read, and the rest as text


class Relation(StrEnum):
    """What a pending message has to do with a saga."""

    INCOMING = "incoming"
    TIMEOUT = "timeout"
    COMPENSATION = "compensation"  # its next step
    STEP = "step"  # of a flow
    CHILD = "child"  # the news that a child has ended
    SENT = "sent"
    RELATED = "related"  # follows from what it sent, or only carries its key as the correlation id


class Stage(StrEnum):
    DEAD = "dead"
    RETRYING = "retrying"
    PAUSED = "paused"  # due, but its consumer is paused
    LIMITED = "limited"  # due, but one of its consumer's limits is in use
    BEHIND = "behind"
    HELD = "held"
    RUNNING = "running"  # claimed by a worker, which may have died since
    DUE = "due"
    SCHEDULED = "scheduled"


@dataclass(frozen=True)
class Pending:
    """A message that is queued or dead-lettered."""

    id: int  # when the stage is DEAD, the dead letter's id
    relation: Relation
    stage: Stage
    consumer: str
    type: str
    message_id: str
    timeout: str | None  # its name
    attempts: int
    created_at: datetime
    due_at: datetime | None
    error: str | None  # of its last attempt, without the traceback
    explanation: str  # all of the above as a sentence, without the error
    step: str | None = None  # the flow's step that it runs, undoes or times
    is_guess: bool = False  # nothing but its key ties it to the saga
    predates_rejection: bool = False  # as `DeadLetterSummary` has it


@dataclass(frozen=True)
class StartedSaga:
    saga: SagaId
    status: SagaStatus | None  # None if it is running and keeps no history


@dataclass(frozen=True)
class SagaDetail:
    name: str
    key: str
    tenant: str | None
    saga: SagaSummary | None  # None if it has not started, but has messages that are pending
    history: tuple[HistoryEntry, ...]  # the newest entries, oldest first, with the steps of a compensation
    earlier: int | None  # pass it as `before` for the entries before these
    waiting: tuple[Pending, ...]  # dead letters first
    has_more_waiting: bool
    diagnosis: str  # why it is where it is, in a sentence or two
    is_stuck: bool  # it has a dead letter, or it has not ended and nothing in this database will wake it
    now: datetime  # by the database's clock
    children: int = 0  # those whose end it has yet to hear of
    is_guess: bool = False  # the diagnosis rests on something that may not concern it
    reason: str | None = None  # of its rejection
    left_undone: tuple[str, ...] = ()  # the steps or message types whose undoing was discarded
    parent: SagaId | None = None  # the saga that started it
    started: tuple[StartedSaga, ...] = ()  # its children, or else the sagas that its sends began; running ones first
    has_more_started: bool = False


@dataclass(frozen=True, kw_only=True)
class DeadLetterFilter:
    """Matches the dead letters that meet every condition given. With none it matches all."""

    ids: tuple[int, ...] | None = None
    consumer: str | None = None
    type: str | None = None
    error_type: str | None = None  # the exception's class name
    tenant: str | None = None
    key: str | None = None  # the message's key or its correlation id
    error: str | None = None  # the whole error, without its traceback
    containing: str | None = None  # exact text in the error or its traceback; a number, only in the error
    failed_before: datetime | None = None


@dataclass(frozen=True)
class DeadLetterSummary:
    id: int
    consumer: str
    type: str
    message_id: str
    key: str | None
    tenant: str | None
    saga: SagaId | None  # the saga that it was for
    attempts: int
    failed_at: datetime
    error_type: str
    error: str  # without the traceback
    predates_rejection: bool = False  # the saga that sent it has since been rejected, and would not undo its work


class CountedError(NamedTuple):
    error: str  # without the traceback
    letters: int
    example_id: int


@dataclass(frozen=True)
class DeadLetterGroup:
    consumer: str
    type: str
    error_type: str
    count: int
    first_failed_at: datetime
    last_failed_at: datetime
    example_id: int
    error: str  # the example's, which is the commonest
    errors: tuple[CountedError, ...] = ()  # the three commonest

    @property
    def others(self) -> int:
        """How many have an error that `errors` leaves out."""
        return max(self.count - sum(each.letters for each in self.errors), 0)


@dataclass(frozen=True)
class BulkResult:
    count: int  # how many were replayed or discarded, or on a dry run would be
    as_of: datetime  # pass it as `failed_before` to act on no more than a dry run counted
    refused: int = 0  # those that were left as they are
    refusal: str | None = None  # why the first of them was
    skipped: int = 0  # those that a replay left, because each predates the rejection of the saga that sent it


@dataclass(frozen=True)
class EraseReport:
    """What was deleted, or on a dry run would be."""

    status: SagaStatus | None  # None if it had no state
    history: int = 0
    timeouts: int = 0
    messages: int = 0
    dead_letters: int = 0
    copies: int = 0  # of its messages, in the history of `others`; these entries stay, without their bodies
    others: tuple[SagaId, ...] = ()  # their states are not erased, and may hold what it told them
    untraced: int = 0  # queued or dead messages that are left, since nothing but its key ties them to it
    undelivered: tuple[str, ...] = ()  # the type of each queued or dead message that it sent, which will never run


@dataclass(frozen=True)
class ReencryptReport:
    """How many bodies were rewritten, and what is left."""

    messages: int = 0
    dead_letters: int = 0
    history: int = 0
    documents: int = 0
    remaining: int = 0  # in clear, or under another key; at 0, the other keys may go
    unreadable: int = 0  # those of them whose key is missing, or that are damaged
    error: str | None = None  # why the first of those is


@dataclass(frozen=True)
class Finding:
    """Stored rows that this code cannot use, all for one cause."""

    place: str  # schema, message, timeout, compensation, step, notice, dead letter, state, flow, document or history
    owner: str  # the consumer, saga or table
    type: str | None
    count: int
    example: str
    error: str
    is_breaking: bool  # False if nothing is made worse, as for a dead letter that never could be read


@dataclass(frozen=True)
class CheckReport:
    findings: tuple[Finding, ...]
    checked: Mapping[str, int]  # rows read, by what they are

    @property
    def ok(self) -> bool:
        return not any(finding.is_breaking for finding in self.findings)


@dataclass(frozen=True)
class PurgeReport:
    """How many were deleted, or on a dry run would be."""

    inbox: int = 0
    sagas: int = 0
    history: int = 0
    dead_letters: int = 0
    kept_sagas: int = 0  # old enough, but with a message that is still queued or dead-lettered
    kept_dead_letters: int = 0  # old enough, but with work waiting behind them


@dataclass(frozen=True)
class Health:
    problems: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    oldest_due_age: timedelta | None = None
    oldest_transaction_age: timedelta | None = None  # of the one that holds back PostgreSQL's vacuum

    @property
    def ok(self) -> bool:
        return not self.problems
