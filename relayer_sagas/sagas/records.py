"""A saga's history as applications read it."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

from relayer_sagas.base.errors import DecodeError, MissingKeyError
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery.send.router import Router
from relayer_sagas.messages.envelope import Envelope, new_id
from relayer_sagas.messages.serializer import Serializer
from relayer_sagas.messages.steps import step_in
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.storage.records import Entry, saga_id_parts, storable

Action = Literal["edit", "complete", "fire", "reject"]


class Role(StrEnum):
    """What a history entry is a record of."""

    MESSAGE = "message"  # a message that a Saga saw
    HANDLER = "handler"  # a message with which a plain handler changed a document
    COMPENSATION = "compensation"  # the undoing of an earlier entry's message
    REJECTION = "rejection"  # the end of the compensation
    STEP = "step"  # a run of a flow's step
    CHILD = "child"  # the end of a child, where the saga does not list `ChildEnded`
    WITHDRAWAL = "withdrawal"  # a send that the saga's rejection took back
    REPAIR = "repair"  # an operator's edit, completion or firing of a timeout
    OUTSIDE = "outside"  # a rejection that no message of its own made: an operator's, the application's or its parent's
    DISCARD = "discard"  # a message to or from it that was dropped unhandled; its body is not kept


@dataclass(frozen=True)
class Repair:
    """The `message` of a history entry that an operator made, or a rejection from outside."""

    action: Action
    timeout: str | None = None  # the one that was fired
    changes: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)  # by column, as JSON values: before and after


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
    reason: str | None  # of a repair or a discard, or of the rejection that this entry made or is part of
    sent: tuple[Sent, ...]  # timeouts too
    time: datetime
    _decode: Callable[[Envelope], Any] = field(repr=False, compare=False)
    step: str | None = None  # the name of the flow's step that it ran, fed or undid
    by: str | None = None  # who made a repair, a rejection from outside or a discard, if that is known

    @cached_property
    def message(self) -> Any:
        """The typed message, lifted to today's version. Raises if it cannot be read; `envelope` has the bytes."""
        return self._decode(self.envelope)


def title_of(entry: HistoryEntry) -> str:
    """In a few words, for any role but the last entry's of a rejection."""
    kind, own = entry.envelope.type, step_in(entry.envelope.type)
    if entry.role is Role.COMPENSATION:
        return f"undo {entry.step or kind}"
    if entry.role in (Role.REPAIR, Role.OUTSIDE):
        return kind.removeprefix("relayer.")
    if entry.role is Role.DISCARD:
        return f"discard {kind} for {entry.consumer}"
    if entry.role is Role.WITHDRAWAL:
        return f"withdraw {kind}"
    if entry.step is None:
        return kind
    if entry.role is not Role.STEP:
        return f"{kind} for step {entry.step}"
    if own and own.name == entry.step:
        return f"step {entry.step}" + (" timed out" if own.action in ("within", "timeout") else "")
    return f"step {entry.step} on {kind}"


def repair_of(entry: HistoryEntry) -> Repair | None:
    """None for any other entry, and for one that cannot be decrypted."""
    with suppress(MissingKeyError, DecodeError):
        return entry.message if entry.role is Role.REPAIR else None
    return None


def entry_for(repair: Repair, saga_id: str, status: str, reason: str | None, by: str | None, now: datetime) -> Entry:
    """The values are in its body, so they are encrypted as a message's are."""
    _, tenant, key = saga_id_parts(saga_id)
    body = json.dumps({name: value for name, value in vars(repair).items() if value and name != "action"}).encode()
    headers = None if by is None else {"by": by}
    envelope = Envelope(new_id(), f"relayer.{repair.action}", body, correlation_id=key, tenant=tenant, headers=headers)
    role = Role.OUTSIDE if repair.action == "reject" else Role.REPAIR
    return Entry(envelope, "", saga_id, role, Outcome.APPLIED, status, reason and storable(reason), (), now)


def _read_repair(serializer: Serializer, envelope: Envelope) -> Repair:
    values = json.loads(serializer.decrypted(envelope).body)
    changes = {name: tuple(pair) for name, pair in values.get("changes", {}).items()}
    action: Any = envelope.type.removeprefix("relayer.")
    return Repair(action, values.get("timeout"), changes)


def typed_entry(entry: Entry, router: Router, *, needs_key: bool) -> HistoryEntry:
    is_repair = entry.role in (Role.REPAIR, Role.OUTSIDE)
    return HistoryEntry(
        sequence=entry.seq or 0,
        envelope=router.serializer.shown(entry.envelope, needs_key=needs_key),
        consumer=entry.consumer,
        role=Role(entry.role),
        outcome=Outcome(entry.outcome),
        status=SagaStatus(entry.status),
        reason=entry.reason,
        sent=tuple(Sent(*pair) for pair in entry.sent),
        time=entry.recorded_at,
        _decode=partial(_read_repair, router.serializer) if is_repair else router.decode,
        step=entry.step or None,
        by=entry.envelope.headers.get("by") if is_repair or entry.role == Role.DISCARD else None,
    )
