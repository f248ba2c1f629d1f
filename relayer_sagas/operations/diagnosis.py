"""Why a saga is where it is, in words that claim no more than is known."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection

from relayer_sagas.operations.records import Pending, Relation, Stage
from relayer_sagas.operations.values import counted, tallied
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.storage.records import saga_id_parts
from relayer_sagas.storage.reports import blockage, related
from relayer_sagas.storage.tables import Tables

_REPLAY = "Fix the cause and replay it, or discard it."
_DISCARD = "A replay would do work that nothing undoes, so discard it unless you want that."
_BY_KEY = "This is a guess: nothing but the key ties it to this saga."
_MAY_WAIT = "This is a guess: it may not be waiting for that saga."
_OUTSIDE = (
    "Nothing in this database will wake it. "
    "It needs a message from outside: from your application, a broker or another service."
)


class Diagnosis(NamedTuple):
    text: str
    is_stuck: bool = False
    is_guess: bool = False


def diagnose(
    tables: Tables,
    connection: Connection,
    saga_id: str,
    status: SagaStatus | None,
    pending: Sequence[Pending],
    children: int,
    left_undone: Sequence[str],
) -> Diagnosis:
    """`pending` has the most troubled first."""
    has_ended = status in (SagaStatus.COMPLETED, SagaStatus.REJECTED)
    parts = [f"It has ended as {status}."] if has_ended else [] if status else ["It has not started."]
    if left_undone:
        parts.append(f"Left as it was, since its undo was discarded: {', '.join(tallied(left_undone))}.")
    if children and not has_ended:
        parts.append(f"It has yet to hear of the end of {counted(children, 'child', 'children')}.")
    found = _of_ended(pending) if has_ended else _of_running(tables, connection, saga_id, pending, children)
    return found._replace(text=" ".join([*parts, found.text]).rstrip())


def _of_ended(pending: Sequence[Pending]) -> Diagnosis:
    return _about(pending[0]) if pending else Diagnosis("It waits for nothing.")


def _of_running(
    tables: Tables, connection: Connection, saga_id: str, pending: Sequence[Pending], children: int
) -> Diagnosis:
    # A held message waits for the saga, not the saga for it.
    waking = [each for each in pending if not (each.stage is Stage.HELD and each.relation is Relation.INCOMING)]
    certain = [each for each in waking if not (each.is_guess or each.predates_rejection)]
    if certain and certain[0].stage is Stage.DEAD:
        return _about(certain[0])
    if children and (letters := blockage.dead_letters_of(tables, connection, saga_id)):
        return Diagnosis(f"One is blocked by dead letter {letters[0].seq}. Replay it, or discard it.", True)
    if certain and certain[0].stage is not Stage.SCHEDULED:
        return _about(certain[0])
    # All that is sure to come is a timeout, which is there in case something else does not.
    if dead := related.work_below(tables, connection, saga_id, tables.dead_letters):
        what = f"whose {dead.type} for {dead.consumer} is dead letter {dead.seq}"
        return Diagnosis(f"It set off {_named(dead.member)}, {what}. {_MAY_WAIT}", True, True)
    if waking:
        return _about(waking[0])
    if children:
        return Diagnosis("")
    if queued := related.work_below(tables, connection, saga_id, tables.outbox):
        return Diagnosis(f"It set off {_named(queued.member)}, which has work to come. {_MAY_WAIT}", False, True)
    return Diagnosis(_OUTSIDE, True)


def _about(pending: Pending) -> Diagnosis:
    is_dead = pending.stage is Stage.DEAD
    advice = _BY_KEY if pending.is_guess else _DISCARD if pending.predates_rejection else _REPLAY if is_dead else ""
    return Diagnosis(f"{pending.explanation} {advice}", is_dead, pending.is_guess)


def _named(saga_id: str) -> str:
    name, _, key = saga_id_parts(saga_id)
    return f"{name} {key}"
