"""After a consumer's failed attempt: judging it and following up, in a transaction of its own."""

import logging
from dataclasses import replace
from datetime import datetime
from functools import partial

from sqlalchemy.exc import DBAPIError

from relayer_sagas.base.errors import MissingKeyError, RelayerError, UnknownStepError
from relayer_sagas.base.interruptions import Early, Interruption, Obsolete, Withdrawn
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery import withdrawal
from relayer_sagas.delivery.conflicts import is_conflict
from relayer_sagas.delivery.consumer import Consumer
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.diagnosis import AttemptFailed
from relayer_sagas.delivery.effects import Woken
from relayer_sagas.delivery.failure import recording
from relayer_sagas.delivery.failure.policy import CONFLICT_BUDGET, Verdict
from relayer_sagas.delivery.failure.text import for_log, summary
from relayer_sagas.delivery.lost_connections import LOSSES_ALLOWED
from relayer_sagas.delivery.unit_of_work import UnitOfWork
from relayer_sagas.delivery.writer import Committed
from relayer_sagas.storage.connection import Fault, WatchedConnection
from relayer_sagas.storage.dialect import Dialect
from relayer_sagas.storage.queue import order_groups, outbox
from relayer_sagas.storage.records import STARTS_CHILD, Purpose, QueuedMessage, holds_saga_up, storable
from relayer_sagas.storage.slot import ConnectionSlot

logger = logging.getLogger("relayer_sagas")

_LEAST_SECONDS = 3.0  # for recording, however short the consumer's time limit

_Recorded = tuple[Verdict | None, datetime]


class _NeedsApplication(Exception):
    """The verdict rejects a saga, is about a row that a saga cannot end without, or has a callback."""


def recover(
    consumer: Consumer, slot: ConnectionSlot, row: QueuedMessage, error: BaseException, *, skip_user_code: bool = False
) -> Verdict | None:
    """Retry, hold, dead-letter, discard or reject. Returns None if the claim has passed to another worker.

    With `skip_user_code`, or if that code fails, whatever would need it becomes a plain dead letter.
    """
    try:
        verdict, now = _record_plainly(consumer, slot, row, error, is_last_resort=skip_user_code)
    except _NeedsApplication:
        slot.recording = error
        try:
            recorded = _follow_up(consumer, slot, row, error)
        finally:
            slot.recording = None
        verdict, now = recorded or _record_plainly(consumer, slot, row, error, is_last_resort=True)
    if verdict:
        recording.log(row, verdict, now)
        if verdict.at and not row.lacks_key:  # woken on time, this worker would be the first to claim it again
            consumer.environment.signals.due_in((verdict.at - now).total_seconds())
    elif not isinstance(error, Interruption):
        message = "%s failed, but is no longer this worker's to retry. %s"
        logger.warning(message, recording.describe(row), for_log(error))
    return verdict


def _record_plainly(
    consumer: Consumer, slot: ConnectionSlot, row: QueuedMessage, error: BaseException, *, is_last_resort: bool
) -> _Recorded:
    """It has no session, so that none of the application's code can stop it."""
    dialect, seq, conflicts = slot.database.dialect, row.seq, 0
    while True:
        try:
            with slot.transaction(sets_limits=True) as connection:
                now = dialect.limit_time(connection, max(consumer.settings.time_limit, _LEAST_SECONDS))
                verdict = _judge(consumer, dialect, connection, row, error, now)
                if verdict and _needs_application(consumer, row, verdict):
                    if not is_last_resort:
                        raise _NeedsApplication
                    verdict = verdict if verdict.at else Verdict(Outcome.DEAD_LETTERED, verdict.error)
                due = _tell_sender(dialect, connection, row, verdict, now) if verdict else ()
                if verdict and recording.record(dialect, connection, row, verdict, now) and row.order_group:
                    order_groups.advance(dialect.tables, connection, [row.order_group], now)
            consumer.environment.signals.committed((), due, slot)
            return verdict, now
        except BaseException as raised:
            row.seq, conflicts = seq, conflicts + 1
            is_lost_race = isinstance(raised, DBAPIError) and dialect.classify(raised.orig) is Fault.CONFLICT
            if not is_lost_race or conflicts > CONFLICT_BUDGET:
                raise


def _follow_up(consumer: Consumer, slot: ConnectionSlot, row: QueuedMessage, error: BaseException) -> _Recorded | None:
    """None if the application's code stood in the way."""
    environment, seq, conflicts, losses = consumer.environment, row.seq, 0, 0
    while True:
        try:
            with UnitOfWork(slot, environment.runtime, consumer.settings.time_limit, lock=True) as unit:
                unit.scope = environment.runtime.scope()
                verdict, committed = unit.scope(partial(_carry_out, consumer, unit, row, error))
        except AttemptFailed as failed:
            # A stalled process or a lock that another holds can use up the time limit, with no fault in that code.
            may_pass = failed.was_cut or failed.is_overdue
            row.seq, conflicts, losses = seq, conflicts + 1, losses + may_pass
            if failed.is_unreachable and not failed.was_cut:
                raise failed.cause from failed.cause.__cause__
            if (is_conflict(failed.cause) and conflicts <= CONFLICT_BUDGET) or (may_pass and losses < LOSSES_ALLOWED):
                continue
            if isinstance(failed.cause, MissingKeyError):
                return _record_plainly(consumer, slot, row, failed.cause, is_last_resort=True)
            message = "Following up on the failure of %s failed too; it is recorded without that."
            logger.error(message, recording.describe(row), exc_info=failed.cause)
            return None
        environment.signals.committed(committed.written, committed.due, slot)
        return verdict, unit.now


def _judge(
    consumer: Consumer,
    dialect: Dialect,
    connection: WatchedConnection,
    row: QueuedMessage,
    error: BaseException,
    now: datetime,
) -> Verdict | None:
    if row.seq is None:
        outbox.store(dialect.tables, connection, row, dialect.cipher, now, claimed_until=now)
    elif not outbox.lock(dialect.tables, connection, row):
        return None
    if not dialect.reserve_identity(connection, row, now):
        return Verdict(Outcome.DUPLICATE, error)
    policy, binding = consumer.settings.policy, consumer.bindings.get(row.envelope.type)
    delays = binding.delays if binding and row.delays is None else row.delays
    error = withdrawal.of(dialect.tables, connection, row, lock=row.link in STARTS_CHILD) or error
    return (policy if delays is None else replace(policy, delays=delays)).judge(error, row, now)


def _needs_application(consumer: Consumer, row: QueuedMessage, verdict: Verdict) -> bool:
    is_told = verdict.outcome is Outcome.DEAD_LETTERED and bool(consumer.settings.on_dead_letter)
    return is_told or _rejects_saga(row, verdict) or _needs_follow_up(row, verdict)


def _rejects_saga(row: QueuedMessage, verdict: Verdict) -> bool:
    """A child that failed to start has no saga, and one that holds its key is not to blame."""
    return verdict.outcome is Outcome.REJECTED and not (row.link in STARTS_CHILD or _needs_follow_up(row, verdict))


def _needs_follow_up(row: QueuedMessage, verdict: Verdict) -> bool:
    """Whatever becomes of a step, its flow may have been rejected meanwhile, and be waiting for it."""
    if isinstance(verdict.error, Early):  # the step that it awaits may have begun meanwhile
        return verdict.outcome is Outcome.POSTPONED
    if isinstance(verdict.error, Obsolete | MissingKeyError):
        return False
    if not holds_saga_up(row) or verdict.outcome is Outcome.DUPLICATE:
        return False
    if row.purpose is Purpose.COMPENSATION:
        return verdict.outcome is Outcome.DISCARDED
    return verdict.is_final or (row.purpose is Purpose.STEP and not isinstance(verdict.error, UnknownStepError))


def _tell_sender(
    dialect: Dialect, connection: WatchedConnection, row: QueuedMessage, verdict: Verdict, now: datetime
) -> set[str]:
    if verdict.outcome is Outcome.DISCARDED:
        withdrawal.note_discard(dialect.tables, connection, row, verdict.error, now)
    if not (row.link and verdict.is_final):
        return set()
    why = verdict.error if isinstance(verdict.error, Withdrawn) else storable(summary(verdict.error))
    return withdrawal.before_removal(dialect.tables, connection, row, why, now)


def _carry_out(
    consumer: Consumer, unit: UnitOfWork, row: QueuedMessage, error: BaseException
) -> tuple[Verdict | None, Committed]:
    dialect, connection = unit.database.dialect, unit.begin()
    now = unit.now = dialect.limit_time(connection, unit.deadline.time_limit)
    if verdict := _judge(consumer, dialect, connection, row, error, now):
        unit.start()
        if _needs_follow_up(row, verdict):
            verdict = consumer.follow_up(unit, row, verdict)
        elif _rejects_saga(row, verdict) and not _reject(consumer, unit, row, verdict.error):
            verdict = Verdict(Outcome.DEAD_LETTERED, verdict.error)
        unit.effects.append(Woken(_tell_sender(dialect, connection, row, verdict, now)))
        if recording.record(dialect, connection, row, verdict, now) and row.order_group:
            unit.effects.order_groups.add(row.order_group)
        if verdict.outcome is Outcome.DEAD_LETTERED:
            _tell(consumer, unit, row, verdict.error)
    return verdict, unit.commit()


def _decoded(consumer: Consumer, unit: UnitOfWork, row: QueuedMessage) -> Delivery | None:
    delivery = consumer.open(row, unit)
    try:
        delivery.message = consumer.message_for(delivery)
    except RelayerError:
        return None
    consumer.set_up_session(delivery)
    return delivery


def _reject(consumer: Consumer, unit: UnitOfWork, row: QueuedMessage, error: BaseException) -> bool:
    delivery = _decoded(consumer, unit, row)
    if delivery is None:
        return False
    reject = consumer.bindings[row.envelope.type].reject
    return reject is not None and reject(delivery, summary(error))


def _tell(consumer: Consumer, unit: UnitOfWork, row: QueuedMessage, error: BaseException) -> None:
    callbacks, binding = consumer.settings.on_dead_letter, consumer.bindings.get(row.envelope.type)
    if callbacks and binding and binding.is_reported and (delivery := _decoded(consumer, unit, row)):
        for callback in callbacks:
            delivery.call(callback, delivery.message, error)
        delivery.end()
