"""What one saga is waiting for."""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from sqlalchemy import Connection

from relayer_sagas.app.wiring import Wiring
from relayer_sagas.base.errors import MessageError, MissingKeyError
from relayer_sagas.messages.steps import step_in
from relayer_sagas.operations import rejected_senders
from relayer_sagas.operations.locating import Located, stores_of
from relayer_sagas.operations.records import Pending, Relation, Stage
from relayer_sagas.operations.values import spell, without_traceback
from relayer_sagas.storage.queue import pauses
from relayer_sagas.storage.records import Link, Purpose, purpose_of
from relayer_sagas.storage.reports import queues, related

_MOST = 200  # of each of dead letters, timeouts and other messages
_ENTRIES, _SENDS = (
    1000,
    2000,
)  # the newest, by which what the first release sent, and what follows from a send, is known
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
    Relation.RELATED: "A {type} for {consumer} that follows from what it sent",
}
_GUESSED = "A {type} for {consumer} that carries its key"
_STEP_NOUNS = {
    "step": "The step {!r}",
    "undo": "The undo of {!r}",
    "timeout": "The timeout method of {!r}",
    "within": "The time limit of {!r}",
    "sleep": "The end of the sleep before {!r}",
    "when": "The condition of {!r}",
}


class Waiting:
    """Its pending messages, the most troubled first."""

    def __init__(self, wiring: Wiring, connection: Connection, place: Located, now: datetime) -> None:
        self._wiring, self._connection, self._place, self._now = wiring, connection, place, now
        tables, saga_id = wiring.database.tables, place.saga_id
        self._paused, self._limits = pauses.read(tables, connection), dict[object, Sequence[object]]()
        self._sent = related.traffic(tables, connection, [saga_id], _ENTRIES).sent
        wheres = [related.to(saga_id), related.timing(saga_id), related.sent_by(saga_id), related.carrying(place.key)]
        wheres += related.with_ids(list(self._sent)[:_SENDS])
        dead, queued = (
            list({each.seq: each for where in wheres for each in read(tables, connection, where, _MOST + 1)}.values())
            for read in (queues.dead_where, queues.queued_where)
        )
        timers = queues.timers_of(tables, connection, saga_id, _MOST + 1)
        self.has_more = max(len(dead), len(queued), len(timers)) > _MOST
        is_listed = tables.dead_letters.c.seq.in_([each.seq for each in dead[:_MOST]])
        self._outdated = rejected_senders.among(wiring, connection, [is_listed]) if dead else set()
        self._of_others: related.Traffic | None = None
        staged = [(record, Stage.DEAD) for record in dead[:_MOST]]
        staged += [(record, _stage(record, now)) for record in (*queued[:_MOST], *timers[:_MOST])]
        self.pending = tuple(sorted(filter(None, (self._pending(*each) for each in staged)), key=_trouble))
        undos = (record.undo for record, _ in staged if record.undo and record.subject == saga_id)
        self.reason: str | None = next((json.loads(each)["reason"] for each in undos), None)

    def _pending(self, record: Any, stage: Stage) -> Pending | None:
        if (relation := self._relation(record)) is None:
            return None
        is_guess = relation is Relation.RELATED and record.causation_id not in self._sent
        is_outdated = stage is Stage.DEAD and record.seq in self._outdated
        noun = _GUESSED if is_guess else _NOUNS[relation]
        noun = noun.format(type=record.type, timeout=record.timeout, consumer=record.consumer)
        is_own = relation in (Relation.STEP, Relation.COMPENSATION, Relation.TIMEOUT)
        if step := step_in(record.type) if is_own else None:
            noun = _STEP_NOUNS[step.action].format(step.name)
        stage, predicate = self._held_back(record, stage) or (stage, _predicate(record, stage, self._now))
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
            due_at=None if stage is Stage.DEAD else record.due_at,
            error=record.error and without_traceback(record.error),
            explanation=f"{noun} {predicate}" + (" Its saga has been rejected since it was sent." * is_outdated),
            step=step.name if step else None,
            is_guess=is_guess,
            predates_rejection=is_outdated,
        )

    def _relation(self, record: Any) -> Relation | None:
        place = self._place
        if record.subject == place.saga_id:
            return _RELATIONS[purpose_of(record)]
        if record.sender == place.saga_id:
            return None if record.link == Link.NOTICE else Relation.SENT
        if record.sender is None and self._sent.get(record.message_id, "") == record.causation_id:
            return Relation.SENT
        if record.subject or record.sender or record.correlation_id != place.key:
            return None
        if record.causation_id in self._sent:
            return Relation.RELATED
        is_elsewhere = place.store.has_tenants and record.tenant != place.tenant
        return None if is_elsewhere or self._is_anothers(record) else Relation.RELATED

    def _is_anothers(self, record: Any) -> bool:
        """Whether a saga of another kind with this key sent it, or what caused it."""
        if self._of_others is None:
            others = []
            for store in stores_of(self._wiring):
                with suppress(MessageError):
                    others.append(store.locate(self._place.key, record.tenant)[0])
            self._of_others = related.traffic(self._wiring.database.tables, self._connection, others, _ENTRIES)
        return record.message_id in self._of_others.sent or record.causation_id in self._of_others.sent

    def _held_back(self, record: Any, stage: Stage) -> tuple[Stage, str] | None:
        if stage is not Stage.DUE:
            return None
        if record.consumer in self._paused:
            return Stage.PAUSED, f"waits because {record.consumer} is paused."
        if (consumer := self._wiring.registry.consumers.get(record.consumer)) and consumer.gate:
            step = consumer.gate.rule.steps.get(record.type)
            if (which := (record.consumer, step, record.tenant)) not in self._limits:
                self._limits[which] = consumer.gate.in_use(self._connection, step, record.tenant, self._now)
            if self._limits[which]:
                return Stage.LIMITED, f"waits for the limit of {self._limits[which][0]} on {record.consumer}."
        return None


def _trouble(each: Pending) -> tuple[object, ...]:
    is_doubtful = (each.is_guess, each.predates_rejection, each.relation is Relation.RELATED)
    return (
        list(Stage).index(each.stage),
        *is_doubtful,
        each.due_at if each.timeout and each.due_at else each.created_at,
        each.id,
    )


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


def _predicate(record: Any, stage: Stage, now: datetime) -> str:
    match stage:
        case Stage.RETRYING | Stage.DUE if (record.error or "").startswith(MissingKeyError.__name__):
            return "waits for a worker that has its encryption key."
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
            left = spell(record.claimed_until - now)
            return f"was claimed by a worker. If that has died, another can take it in {left}."
        case Stage.DUE if record.claim is not None:
            since = spell(now - record.claimed_until)
            return f"was claimed by a worker, whose lease ran out {since} ago. It is still running, or that has died."
        case Stage.SCHEDULED:
            return f"falls due in {spell(record.due_at - now)}."
    waited = now - record.due_at
    question = f" Is a worker serving {record.consumer}?" if waited.total_seconds() > _LATE_SECONDS else ""
    return f"has been due for {spell(waited)}.{question}"
