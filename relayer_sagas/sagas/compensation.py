"""Undoing a rejected saga from its history. Each step is an outbox row, which queues the next as it commits."""

import json
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import Connection

from relayer_sagas.base.interruptions import Obsolete
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery import telemetry
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.effects import AfterWrite
from relayer_sagas.delivery.failure.policy import Verdict
from relayer_sagas.delivery.unit_of_work import UnitOfWork
from relayer_sagas.messages.declare import message, message_type
from relayer_sagas.messages.envelope import Envelope, new_id
from relayer_sagas.messages.steps import step_in, type_of
from relayer_sagas.sagas.call import REJECTED_TYPE, SagaCall
from relayer_sagas.sagas.catalog import SagaCatalog
from relayer_sagas.sagas.definition import Method
from relayer_sagas.sagas.records import Role
from relayer_sagas.sagas.repository import StateRepository
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.status import move_to
from relayer_sagas.sagas.stores import StateStore
from relayer_sagas.sagas.tracking import Loaded
from relayer_sagas.storage.records import Entry, QueuedMessage, saga_id_parts
from relayer_sagas.storage.state import history


@message(REJECTED_TYPE)
@dataclass(frozen=True)
class SagaRejected:
    """What middleware and hooks see of the delivery that calls `on_rejected`."""

    reason: str


@dataclass(frozen=True)
class UndoCursor:
    """The `undo` column of a compensation's row."""

    reason: str
    entry: int | None = None  # the history entry to undo; None for the last step, which calls on_rejected
    was_applied: bool = True

    @classmethod
    def of(cls, row: QueuedMessage) -> "UndoCursor":
        return cls(**json.loads(row.undo or ""))

    def text(self) -> str:
        return json.dumps(vars(self))


def next_step(
    catalog: SagaCatalog,
    store: StateStore,
    connection: Connection,
    saga_id: str,
    after: UndoCursor,
    tenant: str | None,
    cause: str | None,
) -> QueuedMessage:
    """The step that follows `after`; the first, if that names no entry."""
    dialect, key, headers = catalog.environment.database.dialect, saga_id_parts(saga_id)[2], telemetry.with_trace(None)
    entry = None
    if catalog.compensates(store):
        without_undo = tuple(name for name, undoes in catalog.steps_of(store).items() if not undoes)
        passed_over = tuple(catalog.never_undone(store))
        query = history.newest_undoable(dialect.tables, dialect.history_before, passed_over, without_undo)
        entry = history.newest(
            connection, query, saga_id, history.LAST_SEQUENCE if after.entry is None else after.entry
        )
    if entry is None:
        fields: Any = {"tenant": tenant, "correlation_id": key, "causation_id": cause, "headers": headers}
        envelope = Envelope.of(SagaRejected(after.reason), **fields)
        return QueuedMessage(envelope, catalog.closer_of(store), key, saga_id, undo=UndoCursor(after.reason).text())
    # An id of its own gives the undoing an idempotency key other than the doing's.
    undone = undoing(entry)
    envelope = replace(undone, id=new_id(), causation_id=undone.id, headers={**undone.headers, **(headers or {})})
    step = UndoCursor(after.reason, entry.seq, entry.outcome == Outcome.APPLIED)
    return QueuedMessage(envelope, entry.consumer, key, saga_id, undo=step.text())


def undoing(entry: Entry) -> Envelope:
    """What is delivered to undo it."""
    if entry.role != Role.STEP:
        return entry.envelope
    return replace(entry.envelope, type=type_of(entry.step or "", "undo"), body=b"{}", version=1)


class Compensator(StateRepository):
    """Runs the steps for one state. As a dispatcher, it handles the last."""

    kind = message_type(SagaRejected)

    def queue_next(self, unit: UnitOfWork, row: QueuedMessage, saga_id: str, after: UndoCursor) -> None:
        def queue() -> None:
            connection, cause = unit.require_connection(), row.envelope
            following = next_step(self.catalog, self.store, connection, saga_id, after, cause.tenant, cause.id)
            following.priority = row.priority
            unit.effects.append(following)

        # Once this delivery's own history entry is written, since the rejecting message is undone too.
        unit.effects.append(AfterWrite(queue))

    def undo(self, delivery: Delivery, compensate: Method) -> None:
        step = UndoCursor.of(delivery.row)
        with SagaCall(self, delivery) as call:
            loaded = self.enter(call, self.find_by_id(delivery, delivery.row.saga_id or ""), step)
            delivery.call(compensate, loaded.state, delivery.message)
            self.end_undo(call, loaded, step)

    def enter(self, call: SagaCall, loaded: Loaded | None, step: UndoCursor) -> Loaded:
        if loaded is None or loaded.row.saga_status != SagaStatus.COMPENSATING:
            call.delivery.unit.fail(Obsolete("Its saga is no longer compensating."))
        call.enter(loaded)
        call.reason, call.was_applied = step.reason, step.was_applied
        return loaded

    def end_undo(self, call: SagaCall, loaded: Loaded, step: UndoCursor, name: str | None = None) -> None:
        """`name` is that of a flow's step."""
        delivery = call.delivery
        call.require_intact(SagaStatus.COMPENSATING)
        self.save(delivery, loaded, SagaStatus.COMPENSATING)
        self.record(delivery, loaded, Role.COMPENSATION, Outcome.APPLIED, call.finish(), step.reason, name)
        self.queue_next(delivery.unit, delivery.row, loaded.saga_id, step)

    def dispatch(self, delivery: Delivery) -> None:
        step = UndoCursor.of(delivery.row)
        with SagaCall(self, delivery) as call:
            loaded = self.enter(call, self.find_by_id(delivery, delivery.row.saga_id or ""), step)
            methods = filter(None, (each.on_rejected for each in self.catalog.definitions_of(self.store)))
            for on_rejected in dict(methods).values():
                delivery.call(on_rejected, loaded.state)
            call.require_intact(SagaStatus.COMPENSATING)
            self.save(delivery, loaded, SagaStatus.REJECTED, reason=step.reason)
            self.record(delivery, loaded, Role.REJECTION, Outcome.APPLIED, call.finish(), step.reason)

    def skip(self, delivery: Delivery, verdict: Verdict) -> Verdict:
        """Go on without a step that was discarded."""
        unit, row = delivery.unit, delivery.row
        step, saga_id = UndoCursor.of(row), row.saga_id or ""
        state = self.fetch(unit, self.store.identity_of(saga_id), lock=True)
        if state is None or state.saga_status != SagaStatus.COMPENSATING:
            return verdict
        if step.entry is None:
            unit.effects.extend(move_to(state, saga_id, SagaStatus.REJECTED, unit.now, step.reason))
        else:
            self.queue_next(unit, row, saga_id, step)
        if self.keeps_history:
            role = Role.REJECTION if step.entry is None else Role.COMPENSATION
            described = (role, Outcome.DISCARDED, state.saga_status, step.reason, (), unit.now)
            own = None if row.envelope.type in delivery.router.types else step_in(row.envelope.type)
            unit.effects.append(Entry(row.envelope, row.consumer, saga_id, *described, own.name if own else None))
        return verdict
