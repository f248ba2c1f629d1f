"""One attempt, for one message or a batch: five steps in one transaction."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial

from sqlalchemy import Connection

from relayer_sagas.base.errors import DatabaseUnavailableError
from relayer_sagas.base.interruptions import ClaimLost
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.base.runtime import Scope
from relayer_sagas.delivery import batches, telemetry, withdrawal
from relayer_sagas.delivery.consumer import Consumer
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.diagnosis import AttemptFailed
from relayer_sagas.delivery.dispatch import abandon, dispatch
from relayer_sagas.delivery.renewals import can_renew
from relayer_sagas.delivery.unit_of_work import UnitOfWork
from relayer_sagas.delivery.writer import Committed
from relayer_sagas.storage.queue import outbox
from relayer_sagas.storage.records import Admission, Preload, QueuedMessage
from relayer_sagas.storage.slot import ConnectionSlot

DEFAULT_LEASE = 10.0
_OUTSIDE_GRACE = 1.5  # lets a live worker record an overrun before the claim expires
_UNADMITTED = {Admission.DUPLICATE: Outcome.DUPLICATE, Admission.LOST: None}


class Attempt:
    def __init__(self, consumer: Consumer, slot: ConnectionSlot, rows: Sequence[QueuedMessage], *, lock: bool) -> None:
        self.culprit: QueuedMessage | None = None  # after a failure, the row whose own code failed, if that is certain
        self._consumer = consumer
        self._rows = rows
        self._unit = UnitOfWork(slot, consumer.environment.runtime, consumer.settings.time_limit, lock=lock)
        self._admissions: list[Admission] = []
        self._outcomes: list[Outcome] = []
        self._hooked: list[tuple[Delivery, Scope]] = []  # whose hooks must hear if the attempt is abandoned

    def run(self) -> list[Outcome | None]:
        """None stands for a row whose claim has passed on. Raises `AttemptFailed`."""
        try:
            with self._unit:
                committed = self._take_steps()
        except BaseException as error:
            try:
                if isinstance(error, AttemptFailed) and not error.is_unreachable:
                    self._renew_claims()
            finally:
                for delivery, scope in self._hooked:
                    scope(partial(abandon, self._consumer, delivery))
            raise
        finally:
            self._consumer.environment.renewals.drop(self._rows[0])
        self._consumer.environment.signals.committed(committed.written, committed.due, self._unit.slot)
        applied = iter(self._outcomes)
        return [next(applied) if how is Admission.ADMITTED else _UNADMITTED[how] for how in self._admissions]

    def _take_steps(self) -> Committed:
        consumer, unit = self._consumer, self._unit
        # 1. Admit
        self._admissions = self._admit()
        admitted = [row for row, how in zip(self._rows, self._admissions, strict=True) if how is Admission.ADMITTED]
        committed = None
        for row, end_turn in batches.in_turn(consumer, unit, admitted):
            scope = unit.scope = consumer.environment.runtime.scope()  # what its code sets reaches no other attempt
            committed = scope(partial(self._deliver, row, scope, end_turn))
        return committed or unit.commit()

    def _deliver(self, row: QueuedMessage, scope: Scope, end_turn: Callable[[], Committed | None]) -> Committed | None:
        consumer = self._consumer
        self.culprit, delivery = row, consumer.open(row, self._unit)
        if consumer.settings.hooks:
            self._hooked.append((delivery, scope))
        if row.link and self._unit.connection:
            self._refuse_withdrawn(self._unit.connection, row)
        # 2. Decode
        delivery.message = consumer.message_for(delivery)
        # 3. Dispatch
        with telemetry.dispatching(row):
            dispatch(consumer, delivery)
        self.culprit = None
        self._outcomes.append(delivery.outcome)
        if not consumer.settings.hooks:
            del delivery.context  # a reference cycle, which would leave a fifth of a batch's time to the collector
        # 4. Flush, and 5. Commit
        return end_turn()

    def _admit(self) -> list[Admission]:
        unit, rows, row = self._unit, self._rows, self._rows[0]
        if self._consumer.runs_outside(row):
            return self._reserve(row)
        if len(rows) == 1 and row.saga_id is not None and not unit.locks_states and not unit.is_observed:
            stateful = self._consumer.loads_first(row)
            if located := stateful and stateful.locate(row.saga_id):
                return unit.admit(rows, Preload(*located))
        return unit.admit(rows)

    def _reserve(self, row: QueuedMessage) -> list[Admission]:
        """For a handler that runs outside the transaction, only keep others away; it is admitted when it returns."""
        unit, environment = self._unit, self._consumer.environment
        dialect, longest = unit.database.dialect, unit.deadline.time_limit + _OUTSIDE_GRACE
        lease = min(row.lease or DEFAULT_LEASE, longest) if can_renew(unit.database) else longest
        with unit.slot.transaction(sets_limits=True) as connection:
            now = unit.now = dialect.limit_time(connection, min(unit.deadline.time_limit, DEFAULT_LEASE))
            until = now + timedelta(seconds=lease)
            is_mine = outbox.extend(dialect.tables, connection, row, until, unless_paused=True)
            is_first = is_mine and dialect.reserve_identity(connection, row, now)
            withdrawn = withdrawal.of(dialect.tables, connection, row)
        if not is_mine:
            unit.fail(ClaimLost())
        row.has_run = True
        if not is_first:
            return unit.admit([row])
        if withdrawn:
            unit.fail(withdrawn)
        unit.slot.release()
        if lease < longest:
            environment.renewals.keep(environment.runtime, unit.database, row, lease, longest)
        unit.deadline.start()
        return [Admission.ADMITTED]

    def _refuse_withdrawn(self, connection: Connection, row: QueuedMessage) -> None:
        if withdrawn := withdrawal.of(self._unit.database.dialect.tables, connection, row):
            self._unit.fail(withdrawn)

    def _renew_claims(self) -> None:
        """After a slow attempt, only their locks kept the rows from other workers, and the rollback has ended those."""
        unit, lease = self._unit, self._rows[0].lease
        if 0 < lease < 4 * unit.deadline.age:
            with suppress(DatabaseUnavailableError), unit.slot.transaction() as connection:
                until = unit.database.now(connection) + timedelta(seconds=lease)
                for row in self._rows:
                    outbox.extend(unit.database.tables, connection, row, until)
