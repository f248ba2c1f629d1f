"""One delivery, from admission to settlement. `_attempt` has its five steps."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from relayer_sagas.base.errors import DatabaseUnavailableError, DeliveryError, MessageError
from relayer_sagas.base.interruptions import ClaimLost, DeadLetter, Interruption
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery import batches, telemetry
from relayer_sagas.delivery.consumer import Consumer
from relayer_sagas.delivery.contention import Contention
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.dispatch import abandon, dispatch
from relayer_sagas.delivery.failure.policy import CONFLICT_BUDGET, DEATHS_ALLOWED
from relayer_sagas.delivery.recovery import recover
from relayer_sagas.delivery.unit_of_work import LostCreationError, Transaction, is_conflict
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.storage.queue import inbox, order_groups, outbox
from relayer_sagas.storage.queue.inbox import Admission
from relayer_sagas.storage.records import Row
from relayer_sagas.storage.slot import Link

logger = logging.getLogger("relayer_sagas")

DEFAULT_LEASE = 10.0
_RECONNECT_DELAYS = (0.0, 0.1)  # enough for a stale connection or a lost reply; a longer outage is the caller's
_OUTSIDE_GRACE = 1.5  # lets a live worker record an overrun before the claim expires


@dataclass(eq=False)
class _Failed(Exception):
    cause: BaseException
    transaction: Transaction
    culprit: Row | None  # the row whose own code failed, where that is certain


class Runner:
    """Runs one consumer's deliveries. Under asyncio it runs in a greenlet."""

    is_paused = False

    def __init__(self, consumer: Consumer) -> None:
        self.consumer = consumer
        self.name = consumer.name
        self.batch_size = consumer.batch_size
        self._contention = Contention()

    def _attempt(self, link: Link, rows: Sequence[Row], lock: bool) -> list[Outcome | None]:
        """One transaction, for one row or a batch. None stands for a row whose claim has passed on."""
        consumer = self.consumer
        transaction = Transaction(link, consumer.time_limit, lock=lock)
        deliveries: list[Delivery] = []
        current: Delivery | None = None
        try:
            with transaction:
                # 1. Admit
                admissions = self._admit(transaction, rows)
                admitted = (row for row, how in zip(rows, admissions, strict=True) if how is Admission.ADMITTED)
                deliveries = [Delivery(consumer, row, transaction) for row in admitted]
                for group in batches.rounds(transaction, deliveries):
                    for current in group:
                        # 2. Decode
                        current.message = consumer.decode(current.row)
                        # 3. Dispatch
                        with telemetry.dispatching(current.row):
                            dispatch(current)
                        if current.used_session and current is not group[-1]:
                            transaction.pass_on()
                    current = None
                    # 4. Flush
                    transaction.write()
                # 5. Commit
                transaction.commit()
        except BaseException as error:
            is_cancelled = consumer.runtime.is_cancellation(error)
            try:
                if not is_cancelled:
                    _renew_claims(transaction, rows)
            finally:
                for delivery in deliveries:
                    abandon(delivery)
            if is_cancelled:
                raise
            raise _Failed(transaction.cause, transaction, current.row if current else None) from None
        consumer.app._committed(transaction.written, transaction.due, link)
        _untie(transaction, deliveries)
        applied = (delivery.outcome for delivery in deliveries)
        return [
            next(applied) if how is Admission.ADMITTED else Outcome.DUPLICATE if how is Admission.DUPLICATE else None
            for how in admissions
        ]

    def _admit(self, transaction: Transaction, rows: Sequence[Row]) -> list[Admission]:
        row = rows[0]
        if self.consumer.runs_outside(row):
            return self._reserve(transaction, row)
        if len(rows) == 1 and row.subject is not None and transaction.database.is_postgres and not transaction.lock:
            owner = self.consumer.first_to_run(row)
            if rider := owner and owner.rider(transaction, row.subject):
                admissions = transaction.admit(rows, rider)
                transaction.memo[row.subject] = rider.found
                return admissions
        return transaction.admit(rows)

    def _reserve(self, transaction: Transaction, row: Row) -> list[Admission]:
        """For a handler that runs outside the transaction, only keep others away; it is admitted when it returns."""
        link, database = transaction.link, transaction.database
        with link.transaction() as connection:
            now = transaction.now = database.now(connection)
            until = now + timedelta(seconds=transaction.time_limit + _OUTSIDE_GRACE)
            is_first = outbox.extend(database, connection, row, until) and inbox.reserve(database, connection, row, now)
        if not is_first:
            return transaction.admit([row])
        link.release()
        transaction.start_clock()
        return [Admission.ADMITTED]

    def receive(self, envelope: Envelope) -> Outcome:
        """Deliver a message that has no outbox row."""
        if not isinstance(envelope, Envelope):
            raise MessageError(f"deliver() takes an Envelope, not {type(envelope).__name__}. Use Envelope.of(message).")
        app = self.consumer.app
        app._router.check_size(envelope)
        row = self.consumer.row_for_arrival(envelope)
        with Link(app._database, notifies=True) as link:
            app._check_schema(link)
            if (row.line or self.consumer.runs_outside(row)) and (outcome := self.store(link, row, claim=True)):
                self._settle(row, outcome)
                return outcome
            # A claim lost on the way means that a worker has the stored message.
            return self._run(link, [row])[0] or Outcome.POSTPONED

    def store(self, link: Link, row: Row, *, claim: bool) -> Outcome | None:
        """Put an arrival in the outbox. Returns None if it is now claimed and may run, and else its outcome."""
        database = link.database
        with link.transaction() as connection:
            now = database.now(connection)
            outbox.store(database, connection, row, now, now + timedelta(seconds=DEFAULT_LEASE) if claim else None)
            if not inbox.reserve(database, connection, row, now):
                outbox.drop(database, connection, row)
                return Outcome.DUPLICATE
            if claim and order_groups.keep_heads(database, connection, [row], now):
                return None
        self.consumer.app._committed((), {self.name}, link)
        return Outcome.POSTPONED

    def process(self, link: Link, rows: Sequence[Row], lease: float = DEFAULT_LEASE) -> list[Outcome | None]:
        """Deliver claimed rows. In an outage it raises, and the caller releases their claims."""
        outcomes: list[Outcome | None] = []
        for batch in batches.split(self.consumer, rows) if len(rows) > 1 else [list(rows)]:
            row = batch[0]
            if row.starts is None:
                outcomes += self._run(link, batch)
                continue
            with link.transaction() as connection:
                until = link.database.now(connection) + timedelta(seconds=lease)
                is_mine = outbox.record_start(link.database, connection, row, until)
            if not is_mine:
                outcomes.append(None)
            elif row.starts < DEATHS_ALLOWED:
                outcomes += self._run(link, batch)
            else:
                reason = f"Its worker died or stalled {row.starts} times while handling it."
                # One death more, and it was on_dead_letter that killed the worker.
                outcomes.append(self.fail(link, row, DeadLetter(reason), careful=row.starts > DEATHS_ALLOWED))
        return outcomes

    def fail(self, link: Link, row: Row, error: BaseException, *, careful: bool = False) -> Outcome | None:
        """Apply the failure policy to a row, stored or not, and settle it."""
        for delay in (*_RECONNECT_DELAYS, None):
            try:
                verdict = (
                    None if isinstance(error, ClaimLost) else recover(self.consumer, link, row, error, careful=careful)
                )
                break
            except DatabaseUnavailableError:
                if delay is None:
                    raise
                self.consumer.runtime.sleep(delay)
        if verdict is None:
            return None
        self._settle(row, verdict.outcome, verdict.error)
        return verdict.outcome

    def _run(self, link: Link, rows: list[Row]) -> list[Outcome | None]:
        consumer = self.consumer
        gate, patience = consumer.app._gate, consumer.time_limit
        turns = gate.enter({row.subject for row in rows if row.subject is not None}, patience)
        try:
            with telemetry.processing(self.name, rows):
                return self._run_batch(link, rows) if len(rows) > 1 else [self._run_alone(link, rows[0])]
        finally:
            gate.leave(turns, patience)

    def _run_alone(self, link: Link, row: Row) -> Outcome | None:
        conflicts, reconnects, is_in_doubt, lost_creation = 0, iter(_RECONNECT_DELAYS), False, False
        locks_first = self.consumer.is_pessimistic or self._contention.is_hot(row.subject)
        while True:
            try:
                [outcome] = self._attempt(link, [row], lock=conflicts > 0 or locks_first)
            except _Failed as failed:
                cause = failed.cause
                is_in_doubt |= failed.transaction.is_in_doubt
                if failed.transaction.is_unreachable:
                    if (delay := next(reconnects, None)) is None:
                        raise cause from cause.__cause__
                    self.consumer.runtime.sleep(delay)
                    continue
                if isinstance(cause, LostCreationError):
                    cause, lost_creation = (cause.__cause__ or cause) if lost_creation else cause, True
                if is_conflict(cause) and conflicts < CONFLICT_BUDGET:
                    conflicts += 1
                    self._contention.note_conflict(row.subject)
                    telemetry.count_conflict(self.name)
                    continue
            else:
                # The row is gone because the commit whose reply was lost went through.
                outcome = outcome or (Outcome.DUPLICATE if is_in_doubt else None)
                if outcome:
                    self._settle(row, outcome)
                return outcome
            return self.fail(link, row, cause)

    def _run_batch(self, link: Link, rows: list[Row]) -> list[Outcome | None]:
        """When one fails, rerun those before it, deal with it, and go on after it, as if they had come one by one."""
        outcomes: list[Outcome | None] = []
        work: list[list[Row] | tuple[Row, BaseException]] = [rows]
        while work:
            part = work.pop()
            if isinstance(part, tuple):
                outcomes.append(self.fail(link, *part))
            elif len(part) == 1:
                outcomes.append(self._run_alone(link, part[0]))
            elif part:
                try:
                    done = self._attempt(link, part, lock=self.consumer.is_pessimistic)
                except _Failed as failed:
                    work += reversed(_after_failure(part, failed))
                    continue
                for row, outcome in zip(part, done, strict=True):
                    if outcome:
                        self._settle(row, outcome)
                outcomes += done
        return outcomes

    def _settle(self, row: Row, outcome: Outcome, error: BaseException | None = None) -> None:
        consumer = self.consumer
        consumer.app._settled(row, outcome, error)
        for callback in consumer.settle:
            try:
                consumer.runtime.call(callback, row.envelope, outcome)
            except BaseException as raised:
                if consumer.runtime.is_cancellation(raised):
                    raise
                message = "Settling %s %s failed. The database has it, so a redelivery will be a duplicate."
                logger.exception(message, row.envelope.type, row.envelope.id)


def _untie(transaction: Transaction, deliveries: Sequence[Delivery]) -> None:
    """Break the reference cycles, which would leave a fifth of a batch's time to the garbage collector."""
    transaction.trackers.clear()
    transaction.written = []
    for delivery in deliveries:
        del delivery.context


def _renew_claims(transaction: Transaction, rows: Sequence[Row]) -> None:
    """After a slow attempt, only their locks kept these rows from other workers, and the rollback has ended those."""
    if transaction.is_unreachable or not 0 < rows[0].lease < 4 * transaction.age:
        return
    with suppress(DatabaseUnavailableError), transaction.link.transaction() as connection:
        until = transaction.database.now(connection) + timedelta(seconds=rows[0].lease)
        for row in rows:
            outbox.extend(transaction.database, connection, row, until)


def _after_failure(rows: list[Row], failed: _Failed) -> list[list[Row] | tuple[Row, BaseException]]:
    transaction, cause, culprit = failed.transaction, failed.cause, failed.culprit
    if transaction.is_unreachable:
        raise cause
    if transaction.is_overdue:
        return [[row] for row in rows]
    if culprit is None:
        return [rows[: len(rows) // 2], rows[len(rows) // 2 :]]
    index = rows.index(culprit)
    # A failed statement or a dropped change may have been another delivery's; alone, the blame is certain.
    may_be_shared = is_conflict(cause) or transaction.has_failed_statement or isinstance(cause, DeliveryError)
    is_certain = isinstance(cause, Interruption) or not may_be_shared
    return [rows[:index], (culprit, cause) if is_certain else [culprit], rows[index + 1 :]]


class Pipeline:
    """A built consumer."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    @property
    def name(self) -> str:
        return self._runner.name

    def deliver(self, envelope: Envelope) -> Outcome:
        """Handle a message from a broker loop of your own. When this returns the database has it, so acknowledge it.

        Raises `DatabaseUnavailableError` if the database cannot be reached, and `MessageError` past a size limit.
        """
        return self._runner.receive(envelope)
