"""A saga's history as applications read it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.messages.steps import step_in
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.storage.records import Entry


class Role(StrEnum):
    """What a history entry is a record of."""

    MESSAGE = "message"  # a message that a Saga saw
    HANDLER = "handler"  # a message with which a plain handler changed a document
    COMPENSATION = "compensation"  # the undoing of an earlier entry's message
    REJECTION = "rejection"  # the end of the compensation
    STEP = "step"  # a run of a flow's step
    CHILD = "child"  # the end of a child, where the saga does not list `ChildEnded`
    WITHDRAWAL = "withdrawal"  # a send that the saga's rejection took back


class Sent(NamedTuple):
    id: str
    type: str


@dataclass(frozen=True)
class HistoryEntry:
    sequence: int
    envelope: Envelope
    consumer: str
    role: Role
    outcome: Outcome
    status: SagaStatus  # the saga's, afterwards
    reason: str | None  # of the rejection that this entry made or is part of
    sent: tuple[Sent, ...]  # timeouts too
    time: datetime
    _decode: Callable[[Envelope], Any] = field(repr=False, compare=False)
    step: str | None = None  # the name of the flow's step that it ran, fed or undid

    @cached_property
    def message(self) -> Any:
        """The typed message, lifted to today's version. Raises if it cannot be read; `envelope` has the bytes."""
        return self._decode(self.envelope)


def title_of(entry: HistoryEntry) -> str:
    """In a few words, for any role but the last entry's of a rejection."""
    kind, own = entry.envelope.type, step_in(entry.envelope.type)
    if entry.role is Role.COMPENSATION:
        return f"undo {entry.step or kind}"
    if entry.role is Role.WITHDRAWAL:
        return f"withdraw {kind}"
    if entry.step is None:
        return kind
    if entry.role is not Role.STEP:
        return f"{kind} for step {entry.step}"
    if own and own.name == entry.step:
        return f"step {entry.step}" + (" timed out" if own.action in ("within", "timeout") else "")
    return f"step {entry.step} on {kind}"


def typed_entry(entry: Entry, decode: Callable[[Envelope], Any]) -> HistoryEntry:
    return HistoryEntry(
        sequence=entry.seq or 0,
        envelope=entry.envelope,
        consumer=entry.consumer,
        role=Role(entry.role),
        outcome=Outcome(entry.outcome),
        status=SagaStatus(entry.status),
        reason=entry.reason,
        sent=tuple(Sent(*pair) for pair in entry.sent),
        time=entry.recorded_at,
        _decode=decode,
        step=entry.step or None,
    )
