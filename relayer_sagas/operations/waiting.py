"""What one saga is waiting for."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import Connection

from relayer_sagas.app.wiring import Wiring
from relayer_sagas.messages.steps import step_in
from relayer_sagas.operations.records import Pending, Relation, Stage
from relayer_sagas.operations.values import counted, spell, without_traceback
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.storage.queue import pauses
from relayer_sagas.storage.records import Link, Purpose, purpose_of, saga_id_parts
from relayer_sagas.storage.reports import queues

_MOST = 200  # of each of dead letters, timeouts and other messages
_LATE_SECONDS = 30  # a message that has been due this long suggests that no worker serves its consumer

_RELATIONS = {
    Purpose.MESSAGE: Relation.INCOMING,
    Purpose.TIMEOUT: Relation.TIMEOUT,
    Purpose.COMPENSATION: Relation.COMPENSATION,
    Purpose.STEP: Relation.STEP,
    Purpose.NOTICE: Relation.CHILD,
}
_NOUNS = {
    Relation.INCOMING: "The incoming {type}",
    Relation.TIMEOUT: "The timeout {timeout!r} ({type})",
    Relation.COMPENSATION: "The compensation step for {type}",
    Relation.STEP: "The step {type}",
    Relation.CHILD: "The news that a child has ended",
    Relation.SENT: "The {type} that it sent to {consumer}",
    Relation.RELATED: "A {type} for {consumer} that carries its key",
}
_STEP_NOUNS = {
    "step": "The step {!r}",
    "undo": "The undo of {!r}",
    "timeout": "The timeout method of {!r}",
    "within": "The time limit of {!r}",
    "sleep": "The end of the sleep before {!r}",
    "when": "The condition of {!r}",
}


def find(
    wiring: Wiring, connection: Connection, saga_id: str, has_tenants: bool, now: datetime
) -> tuple[tuple[Pending, ...], bool]:
    """Its pending messages, the most troubled first, and whether there are more than these."""
    tables, (_, tenant, key) = wiring.database.tables, saga_id_parts(saga_id)
    paused, limits = pauses.read(tables, connection), dict[object, Sequence[object]]()
    dead = queues.dead_about(tables, connection, saga_id, key, _MOST + 1)
    queued = queues.queued_about(tables, connection, saga_id, key, _MOST + 1)
    timers = queues.timers_of(tables, connection, saga_id, _MOST + 1)
    staged = [(record, Stage.DEAD) for record in dead[:_MOST]]
    staged += [(record, _stage(record, now)) for record in (*queued[:_MOST], *timers[:_MOST])]
    sent = queues.sent_by(tables, connection, saga_id, {record.causation_id or "" for record, _ in staged})
    found = []
    for record, stage in staged:
        if record.subject == saga_id:
            relation = _RELATIONS[purpose_of(record)]
        elif record.message_id in sent or (record.sender == saga_id and record.link != Link.NOTICE):
            relation = Relation.SENT
        elif record.correlation_id == key and (record.tenant == tenant or not has_tenants):
            relation = Relation.RELATED
        else:
            continue
        why = None
        if stage is Stage.DUE and record.consumer in paused:
            stage, why = Stage.PAUSED, f"waits because {record.consumer} is paused."
        elif stage is Stage.DUE and (consumer := wiring.registry.consumers.get(record.consumer)) and consumer.gate:
            step = consumer.gate.rule.steps.get(record.type)
            if (which := (record.consumer, step, record.tenant)) not in limits:
                limits[which] = consumer.gate.in_use(connection, step, record.tenant, now)
            if limits[which]:
                stage, why = Stage.LIMITED, f"waits for the limit of {limits[which][0]} on {record.consumer}."
        found.append(_pending(record, relation, stage, now, why))
    found.sort(key=lambda each: (list(Stage).index(each.stage), each.relation is Relation.RELATED))
    return tuple(found), max(len(dead), len(queued), len(timers)) > _MOST


def diagnose(
    status: SagaStatus | None, pending: Sequence[Pending], children: int, dead_letter: int | None
) -> tuple[str, bool]:
    """In words, and whether it is stuck. `dead_letter` is one of its running children's, or of theirs."""
    has_ended = status in (SagaStatus.COMPLETED, SagaStatus.REJECTED)
    standing = f"It has ended as {status}. " if has_ended else "" if status else "It has not started. "
    if pending and pending[0].stage is Stage.DEAD:
        return f"{standing}{pending[0].explanation} Fix the cause and replay it, or discard it.", True
    if children and not has_ended:
        standing += f"It has yet to hear of the end of {counted(children, 'child', 'children')}. "
        if dead_letter is not None:
            return f"{standing}One is blocked by dead letter {dead_letter}. Replay it, or discard it.", True
    # A held message waits for the saga, not the saga for it.
    if waking := [each for each in pending if not (each.stage is Stage.HELD and each.relation is Relation.INCOMING)]:
        return f"{standing}{waking[0].explanation}", False
    if children and not has_ended:
        return standing.rstrip(), False
    if has_ended:
        return f"{standing}{pending[0].explanation if pending else 'It waits for nothing.'}", False
    outside = "It needs a message from outside: from your application, a broker or another service."
    return f"{standing}Nothing in this database will wake it. {outside}", True


def _stage(record: Any, now: datetime) -> Stage:
    if record.claimed_until is not None and record.claimed_until > now:
        return Stage.RUNNING
    if record.held_since is not None:
        return Stage.HELD
    if record.due_at is None:
        return Stage.BEHIND
    if record.due_at <= now:
        return Stage.DUE
    return Stage.RETRYING if record.error is not None else Stage.SCHEDULED


def _pending(record: Any, relation: Relation, stage: Stage, now: datetime, why: str | None) -> Pending:
    due_at = None if stage is Stage.DEAD else record.due_at
    noun = _NOUNS[relation].format(type=record.type, timeout=record.timeout, consumer=record.consumer)
    is_own = relation in (Relation.STEP, Relation.COMPENSATION, Relation.TIMEOUT)
    if step := step_in(record.type) if is_own else None:
        noun = _STEP_NOUNS[step.action].format(step.name)
    return Pending(
        id=record.seq,
        relation=relation,
        stage=stage,
        consumer=record.consumer,
        type=record.type,
        message_id=record.message_id,
        timeout=record.timeout,
        attempts=record.attempts,
        created_at=record.created_at,
        due_at=due_at,
        error=record.error and without_traceback(record.error),
        explanation=f"{noun} {why or _predicate(record, stage, now)}",
        step=step.name if step else None,
    )


def _predicate(record: Any, stage: Stage, now: datetime) -> str:
    match stage:
        case Stage.SCHEDULED | Stage.RETRYING if record.deferred_since:
            return f"was deferred, and runs again in {spell(record.due_at - now)}."
        case Stage.DEAD:
            return f"is dead letter {record.seq}."
        case Stage.RETRYING:
            return f"failed, and attempt {record.attempts + 1} is in {spell(record.due_at - now)}."
        case Stage.BEHIND:
            return "waits behind an earlier message of its key."
        case Stage.HELD:
            return f"has been held for {spell(now - record.held_since)}, until its saga starts or changes."
        case Stage.RUNNING:
            return "is with a worker now."
        case Stage.SCHEDULED:
            return f"falls due in {spell(record.due_at - now)}."
    waited = now - record.due_at
    question = f" Is a worker serving {record.consumer}?" if waited.total_seconds() > _LATE_SECONDS else ""
    return f"has been due for {spell(waited)}.{question}"
