"""Undoing a rejected saga from its history. Each step is an outbox row, which queues the next as it commits."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection

from relayer_sagas.base.interruptions import Obsolete
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery import telemetry
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.unit_of_work import Then, Transaction
from relayer_sagas.messages.declare import message, message_type
from relayer_sagas.messages.envelope import Envelope, new_id
from relayer_sagas.sagas.call import Visit
from relayer_sagas.sagas.records import Role
from relayer_sagas.sagas.repository import Keeper
from relayer_sagas.sagas.saga import overrides
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.tracking import Loaded
from relayer_sagas.storage.database import Database
from relayer_sagas.storage.records import Entry, Row, subject_parts
from relayer_sagas.storage.state import history

if TYPE_CHECKING:
    from relayer_sagas.sagas.catalog import Catalog


@message("relayer.saga_rejected")
@dataclass(frozen=True)
class SagaRejected:
    """What middleware and hooks see of the delivery that calls `on_rejected`."""

    reason: str


@dataclass(frozen=True)
class Step:
    """The `undo` column of a compensation's row."""

    reason: str
    entry: int | None = None  # the history entry to undo; None for the last step, which calls on_rejected
    was_applied: bool = True

    @classmethod
    def of(cls, row: Row) -> "Step":
        return cls(**json.loads(row.undo or ""))

    def text(self) -> str:
        return json.dumps(vars(self))


class Compensator(Keeper):
    """Runs the steps for one state. As a dispatcher, it handles the last."""

    types = (message_type(SagaRejected),)
    is_keyed = True

    def __init__(self, keeper: Keeper, catalog: "Catalog") -> None:
        super().__init__(keeper.kind)
        self._catalog = catalog

    def next_row(
        self,
        database: Database,
        connection: Connection,
        subject: str,
        after: Step,
        tenant: str | None,
        cause: str | None,
    ) -> Row:
        """The step that follows `after`; the first, if that names no entry."""
        key, headers = subject_parts(subject)[2], telemetry.with_trace(None)
        entry = None
        if self._catalog.compensates(self.kind):
            outcomes = (Outcome.APPLIED, Outcome.REJECTED)
            entry = history.newest(database, connection, subject, Role.MESSAGE, outcomes, after.entry)
        if entry is None:
            fields: Any = {"tenant": tenant, "correlation_id": key, "causation_id": cause, "headers": headers}
            envelope = Envelope.of(SagaRejected(after.reason), **fields)
            return Row(envelope, self._catalog.closer_of(self.kind), key, subject, undo=Step(after.reason).text())
        # An id of its own gives the undoing an idempotency key other than the doing's.
        undone = entry.envelope
        envelope = replace(undone, id=new_id(), causation_id=undone.id, headers={**undone.headers, **(headers or {})})
        step = Step(after.reason, entry.seq, entry.outcome == Outcome.APPLIED)
        return Row(envelope, entry.consumer, key, subject, undo=step.text())

    def queue_next(self, transaction: Transaction, row: Row, subject: str, after: Step) -> None:
        def queue() -> None:
            database, connection, envelope = transaction.database, transaction.require_connection(), row.envelope
            transaction.effects.append(
                self.next_row(database, connection, subject, after, envelope.tenant, envelope.id)
            )

        # Once this delivery's own history entry is written, since the rejecting message is undone too.
        transaction.effects.append(Then(queue))

    def undo(self, delivery: Delivery, saga: Any) -> None:
        step = Step.of(delivery.row)
        with Visit(self, delivery) as visit:
            loaded = self._enter(visit, step)
            delivery.call(saga.compensate, loaded.state, delivery.message)
            visit.require_intact(SagaStatus.COMPENSATING)
            self.save(delivery, loaded, SagaStatus.COMPENSATING)
            self.record(delivery, loaded, Role.COMPENSATION, Outcome.APPLIED, visit.effects, step.reason)
        self.queue_next(delivery.transaction, delivery.row, loaded.subject, step)

    def dispatch(self, delivery: Delivery) -> None:
        step = Step.of(delivery.row)
        with Visit(self, delivery) as visit:
            loaded = self._enter(visit, step)
            sagas = [saga for saga in self._catalog.sagas_of(self.kind) if overrides(saga, "on_rejected")]
            # Classes that inherit one on_rejected call it once between them.
            for saga in {type(saga).on_rejected: saga for saga in sagas}.values():
                delivery.call(saga.on_rejected, loaded.state)
            visit.require_intact(SagaStatus.COMPENSATING)
            self.save(delivery, loaded, SagaStatus.REJECTED)
            self.record(delivery, loaded, Role.REJECTION, Outcome.APPLIED, visit.effects, step.reason)

    def prepare(self, transaction: Transaction, deliveries: Sequence[Delivery]) -> None:
        pass

    def reject(self, delivery: Delivery, reason: str) -> bool:
        return False

    def skip(self, transaction: Transaction, row: Row) -> None:
        step, subject = Step.of(row), row.subject or ""
        state = self.fetch(transaction, self.kind.identity_of(subject), lock=True)
        if state is None or state.saga_status != SagaStatus.COMPENSATING:
            return
        if step.entry is None:
            state.saga_status, state.saga_updated_at = SagaStatus.REJECTED, transaction.now
        else:
            self.queue_next(transaction, row, subject, step)
        if self._catalog.keeps_history(row.consumer):
            role = Role.REJECTION if step.entry is None else Role.COMPENSATION
            described = (role, Outcome.DISCARDED, state.saga_status, step.reason, (), transaction.now)
            transaction.effects.append(Entry(row.envelope, row.consumer, subject, *described))

    def _enter(self, visit: Visit, step: Step) -> Loaded:
        delivery = visit.delivery
        loaded = self.find_subject(delivery, delivery.row.subject or "")
        if loaded is None or loaded.row.saga_status != SagaStatus.COMPENSATING:
            delivery.transaction.fail(Obsolete("Its saga is no longer compensating."))
        visit.enter(loaded)
        visit.reason, visit.was_applied = step.reason, step.was_applied
        return loaded
