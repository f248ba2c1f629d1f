"""One consumer's messages, from an arrival or a claim to an outcome: which attempts are made, and what follows each."""

import logging
from collections.abc import Sequence
from datetime import timedelta
from functools import partial

from relayer_sagas.base.errors import DatabaseUnavailableError, DeliveryError, MessageError
from relayer_sagas.base.interruptions import ClaimLost, Interruption, Stopping, Tardy
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery import batches, telemetry
from relayer_sagas.delivery.attempt import DEFAULT_LEASE, Attempt
from relayer_sagas.delivery.conflicts import LostCreationError, is_conflict
from relayer_sagas.delivery.consumer import Consumer
from relayer_sagas.delivery.contention import Contention
from relayer_sagas.delivery.decryption import process_decrypted
from relayer_sagas.delivery.diagnosis import AttemptFailed
from relayer_sagas.delivery.failure.policy import CONFLICT_BUDGET, DEATHS_ALLOWED, too_many_deaths
from relayer_sagas.delivery.gate import Gate
from relayer_sagas.delivery.lost_connections import LostConnections
from relayer_sagas.delivery.recovery import recover
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.storage.queue import order_groups, outbox
from relayer_sagas.storage.records import QueuedMessage
from relayer_sagas.storage.slot import ConnectionSlot

logger = logging.getLogger("relayer_sagas")

_COMMITTED = (Outcome.APPLIED, Outcome.LATE, Outcome.DUPLICATE)
_RECONNECT_DELAYS = (0.0, 0.1)  # enough for a stale connection or a lost reply; a longer outage is the caller's

_Part = list[QueuedMessage] | tuple[QueuedMessage, BaseException]  # rows to run, or one that has failed


class Runner:
    """Under asyncio it runs in a greenlet."""

    def __init__(self, consumer: Consumer) -> None:
        self.consumer = consumer
        self.name = consumer.name
        self.batch_size = batches.size_of(consumer)
        self._environment = consumer.environment
        self._contention = Contention()
        self._lost_connections = LostConnections()

    @property
    def gate(self) -> Gate | None:
        return self.consumer.gate

    @property
    def is_paused(self) -> bool:
        gate = self.consumer.gate
        return gate is not None and gate.is_closed

    def goes_alone(self, row: QueuedMessage) -> bool:
        return batches.goes_alone(self.consumer, row)

    def runs_beside(self, row: QueuedMessage) -> bool:
        return self.consumer.is_outside_step(row)

    def receive(self, envelope: Envelope) -> Outcome:
        """Deliver a message that has no outbox row."""
        if not isinstance(envelope, Envelope):
            raise MessageError(f"deliver() takes an Envelope, not {type(envelope).__name__}. Use Envelope.of(message).")
        self._environment.serializer.check_size(envelope)
        row = self.consumer.row_for_arrival(envelope)
        with ConnectionSlot(self._environment.database, notifies=True) as slot:
            slot.ensure_deliverable()
            needs_row = row.order_group or self.consumer.runs_outside(row) or self.consumer.is_limited(row)
            if not needs_row and (outcome := self._run(slot, [row])[0]):
                return outcome
            # With no row and no outcome, it met a pause. With a row, a limit or a worker may have it now.
            outcome = self._store_claimed(slot, row) if row.seq is None else Outcome.POSTPONED
            if outcome is None:
                if outcome := self._run(slot, [row])[0]:
                    return outcome
                self._environment.signals.wake({self.name}, slot)
            self.settle(row, outcome or Outcome.POSTPONED)
            return outcome or Outcome.POSTPONED

    def process(
        self, slot: ConnectionSlot, rows: Sequence[QueuedMessage], lease: float = DEFAULT_LEASE
    ) -> list[Outcome | None]:
        """Deliver claimed rows. In an outage it raises, and the caller releases their claims."""
        process = partial(self._process, slot, lease)
        return process_decrypted(self._environment.serializer, rows, process, partial(self.fail, slot))

    def _process(self, slot: ConnectionSlot, lease: float, rows: Sequence[QueuedMessage]) -> list[Outcome | None]:
        outcomes: list[Outcome | None] = []
        for batch in batches.split(self.consumer, rows) if len(rows) > 1 else [list(rows)]:
            row = batch[0]
            if slot.is_stopping:
                outcomes += _give_back(slot, batch)
                continue
            if row.starts is None:
                outcomes += self._run(slot, batch)
                continue
            if self._environment.renewals.is_running(row):  # here, and its claim ran out in an outage
                outcomes.append(None)
                continue
            with slot.transaction() as connection:
                until = slot.database.now(connection) + timedelta(seconds=lease)
                is_mine = outbox.record_start(slot.database.tables, connection, row, until)
            if not is_mine:
                outcomes.append(None)
            elif error := too_many_deaths(row, "handling"):
                # One death more, and it was on_dead_letter that killed the worker.
                outcomes.append(self.fail(slot, row, error, skip_user_code=row.starts > DEATHS_ALLOWED))
            else:
                outcomes += self._run(slot, batch)
        return outcomes

    def fail(
        self, slot: ConnectionSlot, row: QueuedMessage, error: BaseException, *, skip_user_code: bool = False
    ) -> Outcome | None:
        """Apply the failure policy to a row, stored or not, and settle it."""
        if isinstance(error, ClaimLost):
            return None
        row.start_by = None  # it was for the attempt, and not for what follows it
        for delay in (*_RECONNECT_DELAYS, None):
            try:
                verdict = recover(self.consumer, slot, row, error, skip_user_code=skip_user_code)
                break
            except DatabaseUnavailableError:
                if delay is None:
                    raise
                self._environment.runtime.sleep(delay)
        if verdict is None:
            return None
        self.settle(row, verdict.outcome, verdict.error)
        return verdict.outcome

    def settle(self, row: QueuedMessage, outcome: Outcome, error: BaseException | None = None) -> None:
        runtime = self._environment.runtime
        self._lost_connections.forget(row)
        self._environment.signals.settled(row, outcome, error)
        for callback in self.consumer.settings.settle:
            try:
                runtime.scope()(partial(runtime.call, callback, row.envelope, outcome))
            except BaseException as raised:
                if runtime.is_cancellation(raised):
                    raise
                message = "Settling %s %s failed. The database has it, so a redelivery will be a duplicate."
                logger.exception(message, row.envelope.type, row.envelope.id)

    def _store_claimed(self, slot: ConnectionSlot, row: QueuedMessage) -> Outcome | None:
        """Put an arrival in the outbox. Returns None if it is now claimed and may run, and else its outcome."""
        dialect, tables = slot.database.dialect, slot.database.tables
        with slot.transaction() as connection:
            now = dialect.now(connection)
            outbox.store(tables, connection, row, dialect.cipher, now, now + timedelta(seconds=DEFAULT_LEASE))
            if not dialect.reserve_identity(connection, row, now):
                outbox.drop(tables, connection, row)
                return Outcome.DUPLICATE
            if order_groups.keep_heads(tables, connection, [row], now):
                return None
        self._environment.signals.wake({self.name}, slot)
        return Outcome.POSTPONED

    def _run(self, slot: ConnectionSlot, rows: list[QueuedMessage]) -> list[Outcome | None]:
        locks, patience = self._environment.key_locks, self.consumer.settings.time_limit
        turns = locks.enter(
            {row.saga_id for row in rows if row.saga_id is not None and not self.runs_beside(row)}, patience
        )
        try:
            with telemetry.processing(self.name, rows):
                outcomes = self._run_batch(slot, rows) if len(rows) > 1 else [self._run_alone(slot, rows[0])]
        finally:
            locks.leave(turns, patience)
        # A row that met a pause is still claimed. Giving back one whose claim has passed on changes nothing.
        if None in outcomes and not slot.is_retired:
            _give_back(
                slot, [row for row, each in zip(rows, outcomes, strict=True) if each is None and row.claim is not None]
            )
        return outcomes

    def _run_alone(self, slot: ConnectionSlot, row: QueuedMessage) -> Outcome | None:
        try:
            return self._make_attempts(slot, row)
        finally:
            if self.gate and row.claim is not None:
                self.gate.leave(row)

    def _make_attempts(self, slot: ConnectionSlot, row: QueuedMessage) -> Outcome | None:
        conflicts, reconnects, is_in_doubt, lost_creation = 0, iter(_RECONNECT_DELAYS), False, False
        locks_first = self.consumer.settings.is_pessimistic or self._contention.is_hot(row.saga_id)
        while True:
            if blame := self._lost_connections.blame(row):
                return self.fail(slot, row, blame)
            if self.gate and not self.gate.enter(slot, row, row.lease or DEFAULT_LEASE):
                return self._after_loss(row, is_in_doubt=is_in_doubt and row.claim is not None)
            try:
                [outcome] = Attempt(self.consumer, slot, [row], lock=conflicts > 0 or locks_first).run()
            except AttemptFailed as failed:
                cause = failed.cause
                is_in_doubt |= failed.is_in_doubt
                if failed.is_unreachable:
                    locks_first = True  # which loads the state apart from the admission, in case that is the cause
                    if failed.was_cut:
                        self._lost_connections.note(row, cause)
                    if (delay := 0.0 if failed.was_cut else next(reconnects, None)) is None:
                        raise cause from cause.__cause__
                    self._environment.runtime.sleep(delay)
                    continue
                if isinstance(cause, ClaimLost):
                    return self._after_loss(row, is_in_doubt=is_in_doubt)
                if isinstance(cause, Tardy) and self.gate:
                    self.gate.note_tardy(cause)
                    continue
                if isinstance(cause, LostCreationError):
                    cause, lost_creation = (cause.__cause__ or cause) if lost_creation else cause, True
                if is_conflict(cause) and conflicts < CONFLICT_BUDGET:
                    conflicts += 1
                    self._contention.note_conflict(row.saga_id)
                    telemetry.count_conflict(self.name)
                    continue
            else:
                if outcome is None:
                    return self._after_loss(row, is_in_doubt=is_in_doubt)
                self.settle(row, outcome)
                return outcome
            return self.fail(slot, row, cause)

    def _after_loss(self, row: QueuedMessage, *, is_in_doubt: bool) -> Outcome | None:
        """A row that is gone after a commit whose reply was lost is gone because that went through."""
        if not is_in_doubt or row.seq is None:
            return None
        self.settle(row, Outcome.DUPLICATE)
        return Outcome.DUPLICATE

    def _run_batch(self, slot: ConnectionSlot, rows: list[QueuedMessage]) -> list[Outcome | None]:
        """When one fails, rerun those before it, deal with it, and go on after it, as if they had come one by one.

        A failure wastes the admission of all that follow it. So the parts then start as small as the run of successes
        before it was, and double with each success, which keeps the waste for each message bounded.
        """
        outcomes: list[Outcome | None] = []
        work: list[_Part] = [rows]
        size = len(rows)
        while work:
            part = work.pop()
            if isinstance(part, tuple):
                outcomes.append(self.fail(slot, *part))
            elif not part:
                continue
            elif slot.is_stopping:
                outcomes += _give_back(slot, part)
            elif len(part) > size:
                work += [part[size:], part[:size]]
            elif len(part) == 1:
                outcomes.append(self._run_alone(slot, part[0]))
                size = min(size * 2, len(rows)) if outcomes[-1] in _COMMITTED else 1
            else:
                attempt = Attempt(self.consumer, slot, part, lock=self.consumer.settings.is_pessimistic)
                try:
                    done = attempt.run()
                except AttemptFailed as failed:
                    work += reversed(_after_failure(part, failed, attempt.culprit))
                    size = max(1, part.index(attempt.culprit) if attempt.culprit else len(part) // 2)
                    continue
                for row, outcome in zip(part, done, strict=True):
                    if outcome:
                        self.settle(row, outcome)
                outcomes += done
                size = min(size * 2, len(rows))
        return outcomes


def _give_back(slot: ConnectionSlot, rows: Sequence[QueuedMessage]) -> list[None]:
    if rows:
        with slot.transaction() as connection:
            outbox.release(slot.database.tables, connection, rows)
    return [None] * len(rows)


def _after_failure(rows: list[QueuedMessage], failed: AttemptFailed, culprit: QueuedMessage | None) -> list[_Part]:
    cause = failed.cause
    if isinstance(cause, Stopping):
        return [rows]
    if failed.is_overdue or failed.is_unreachable:  # in an outage, the first of them raises
        return [[row] for row in rows]
    if culprit is None:
        return [rows[: len(rows) // 2], rows[len(rows) // 2 :]]
    index = rows.index(culprit)
    # A failed statement or a dropped change may have been another delivery's; alone, the blame is certain.
    may_be_shared = is_conflict(cause) or failed.has_failed_statement or isinstance(cause, DeliveryError)
    is_certain = isinstance(cause, Interruption) or not may_be_shared
    return [rows[:index], (culprit, cause) if is_certain else [culprit], rows[index + 1 :]]
