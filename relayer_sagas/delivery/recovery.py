"""After a consumer's failed attempt: judging it and following up, in a transaction of its own."""

import logging

from relayer_sagas.base.errors import RelayerError
from relayer_sagas.base.interruptions import Interruption, Obsolete
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery.conflicts import is_conflict
from relayer_sagas.delivery.consumer import Consumer
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.failure import recording
from relayer_sagas.delivery.failure.policy import CONFLICT_BUDGET, Verdict
from relayer_sagas.delivery.failure.text import for_log, summary
from relayer_sagas.delivery.unit_of_work import AttemptFailed, UnitOfWork
from relayer_sagas.storage.queue import outbox
from relayer_sagas.storage.records import Purpose, QueuedMessage
from relayer_sagas.storage.slot import ConnectionSlot

logger = logging.getLogger("relayer_sagas")


def recover(
    consumer: Consumer, slot: ConnectionSlot, row: QueuedMessage, error: BaseException, *, skip_user_code: bool = False
) -> Verdict | None:
    """Retry, hold, dead-letter, discard or reject. Returns None if the claim has passed to another worker.

    With `skip_user_code`, whatever would need the application's code becomes a plain dead letter.
    """
    environment, seq, conflicts = consumer.environment, row.seq, 0
    while True:
        try:
            with UnitOfWork(slot, environment.runtime, consumer.settings.time_limit, lock=True) as unit:
                verdict = _carry_out(consumer, unit, row, error, skip_user_code)
                committed = unit.commit()
            break
        except AttemptFailed as failed:
            row.seq, conflicts = seq, conflicts + 1
            if is_conflict(failed.cause) and conflicts <= CONFLICT_BUDGET:
                continue
            if failed.is_unreachable or skip_user_code:
                raise failed.cause from failed.cause.__cause__
            skip_user_code = True
            message = "Following up on the failure of %s failed too; it is recorded without that."
            logger.error(message, recording.describe(row), exc_info=failed.cause)
    environment.signals.committed(committed.written, committed.due, slot)
    if verdict:
        recording.log(row, verdict, unit.now)
        if verdict.at:
            environment.signals.due_in((verdict.at - unit.now).total_seconds())
    elif not isinstance(error, Interruption):
        message = "%s failed, but is no longer this worker's to retry. %s"
        logger.warning(message, recording.describe(row), for_log(error))
    return verdict


def _carry_out(
    consumer: Consumer, unit: UnitOfWork, row: QueuedMessage, error: BaseException, skip_user_code: bool
) -> Verdict | None:
    dialect, connection = unit.database.dialect, unit.begin()
    now = unit.now = dialect.limit_time(connection, unit.deadline.time_limit)
    if row.seq is None:
        outbox.store(dialect.tables, connection, row, now, claimed_until=now)
    elif not outbox.lock(dialect.tables, connection, row):
        return None
    verdict = consumer.settings.policy.judge(error, row, now)
    if not dialect.reserve_identity(connection, row, now):
        verdict = Verdict(Outcome.DUPLICATE, error)
    if not skip_user_code:
        unit.deadline.start()

    if verdict.outcome is Outcome.REJECTED and (skip_user_code or not _reject(consumer, unit, row, verdict.error)):
        verdict = Verdict(Outcome.DEAD_LETTERED, verdict.error)
    if verdict.outcome is Outcome.DISCARDED and row.purpose is Purpose.COMPENSATION and not isinstance(error, Obsolete):
        if skip_user_code:
            verdict = Verdict(Outcome.DEAD_LETTERED, verdict.error)
        else:
            consumer.skip(unit, row)

    if recording.record(dialect, connection, row, verdict, now) and row.order_group:
        unit.effects.order_groups.add(row.order_group)
    if verdict.outcome is Outcome.DEAD_LETTERED and not skip_user_code:
        _tell(consumer, unit, row, verdict.error)
    return verdict


def _decoded(consumer: Consumer, unit: UnitOfWork, row: QueuedMessage) -> Delivery | None:
    delivery = consumer.open(row, unit)
    try:
        delivery.message = consumer.decode(row)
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
    if callbacks and binding and not binding.is_internal and (delivery := _decoded(consumer, unit, row)):
        for callback in callbacks:
            delivery.call(callback, delivery.message, error)
        delivery.end()
