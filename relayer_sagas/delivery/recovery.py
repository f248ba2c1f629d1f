"""After a failed attempt: carrying out the policy's verdict, in a transaction of its own."""

import logging
from datetime import datetime

from relayer_sagas.base.errors import DatabaseUnavailableError, RelayerError
from relayer_sagas.base.interruptions import Interruption, Obsolete
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery.consumer import Consumer
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.failure.policy import CONFLICT_BUDGET, Verdict, report, summary
from relayer_sagas.delivery.unit_of_work import Transaction, is_conflict
from relayer_sagas.storage.queue import dead_letters, inbox, outbox
from relayer_sagas.storage.records import Row
from relayer_sagas.storage.slot import Link

logger = logging.getLogger("relayer_sagas")


def recover(consumer: Consumer, link: Link, row: Row, error: BaseException, *, careful: bool = False) -> Verdict | None:
    """Retry, hold, dead-letter, discard or reject. Returns None if the claim has passed to another worker.

    With `careful`, no application code runs: whatever would need it becomes a plain dead letter.
    """
    is_stored = row.seq is not None
    conflicts = 0
    while True:
        transaction = Transaction(link, consumer.time_limit, lock=True)
        try:
            with transaction:
                verdict = _carry_out(consumer, transaction, row, error, careful)
                transaction.write()
                transaction.commit()
        except BaseException as raised:
            if not is_stored:
                row.seq = None
            cause = transaction.cause
            if consumer.runtime.is_cancellation(raised):
                raise
            if isinstance(cause, DatabaseUnavailableError) and transaction.is_unreachable:
                raise cause from raised
            conflicts += 1
            if is_conflict(cause) and conflicts <= CONFLICT_BUDGET:
                continue
            if careful:
                raise
            careful = True
            message = "Following up on the failure of %s failed too; it is recorded without that."
            logger.error(message, _describe(row), exc_info=cause)
        else:
            consumer.app._committed(transaction.written, transaction.due, link)
            if verdict:
                _announce(consumer, row, verdict, transaction.now)
            elif not isinstance(error, Interruption):
                logger.warning("%s failed, but is no longer this worker's to retry. %s", _describe(row), _why(error))
            return verdict


def _carry_out(
    consumer: Consumer, transaction: Transaction, row: Row, error: BaseException, careful: bool
) -> Verdict | None:
    database, connection = transaction.database, transaction.begin()
    now = transaction.now = inbox.limit_time(database, connection, consumer.time_limit)
    if row.seq is None:
        outbox.store(database, connection, row, now, claimed_until=now)
    elif not outbox.lock(database, connection, row):
        return None
    verdict = consumer.policy.judge(error, row, now)
    if not inbox.reserve(database, connection, row, now):
        verdict = Verdict(Outcome.DUPLICATE, error)
    if not careful:
        transaction.start_clock()

    if verdict.outcome is Outcome.REJECTED and (careful or not _reject(consumer, transaction, row, verdict.error)):
        verdict = Verdict(Outcome.DEAD_LETTERED, verdict.error)
    if verdict.outcome is Outcome.DISCARDED and row.undo and not isinstance(error, Obsolete):
        if careful:
            verdict = Verdict(Outcome.DEAD_LETTERED, verdict.error)
        else:
            consumer.skip(transaction, row)

    if verdict.at and verdict.outcome is Outcome.RETRYING:
        outbox.retry(database, connection, row, verdict.at, summary(verdict.error))
        return verdict
    if verdict.outcome is Outcome.DEAD_LETTERED:
        error = verdict.error
        dead_letters.bury(database, connection, row, now, row.attempts + 1, type(error).__name__, report(error))
        if not careful:
            _tell(consumer, transaction, row, error)
        return verdict
    if verdict.at:
        outbox.hold(database, connection, row, row.held_since or now, verdict.at)
    else:
        outbox.remove(database, connection, row)
        inbox.finish(database, connection, row, now)
    if row.line:
        transaction.lines.add(row.line)
    return verdict


def _decoded(consumer: Consumer, transaction: Transaction, row: Row) -> Delivery | None:
    delivery = Delivery(consumer, row, transaction)
    try:
        delivery.message = consumer.decode(row)
    except RelayerError:
        return None
    for enter in consumer.app._session_setups:
        enter(delivery)
    return delivery


def _reject(consumer: Consumer, transaction: Transaction, row: Row, error: BaseException) -> bool:
    owner = consumer.owners.get(row.envelope.type)
    delivery = _decoded(consumer, transaction, row)
    return owner is not None and delivery is not None and owner.reject(delivery, summary(error))


def _tell(consumer: Consumer, transaction: Transaction, row: Row, error: BaseException) -> None:
    if not consumer.on_dead_letter or row.envelope.type in consumer.internal:
        return
    if delivery := _decoded(consumer, transaction, row):
        for callback in consumer.on_dead_letter:
            delivery.call(callback, delivery.message, error)
        delivery.end()


def _announce(consumer: Consumer, row: Row, verdict: Verdict, now: datetime) -> None:
    what, error, attempt = _describe(row), verdict.error, row.attempts + 1
    why = _why(error)
    if verdict.at:
        consumer.app._expect((verdict.at - now).total_seconds())
    match verdict.outcome:
        case Outcome.RETRYING if verdict.at:
            wait = (verdict.at - now).total_seconds()
            logger.warning("Attempt %d at %s failed; it is retried in %.3g s. %s", attempt, what, wait, why)
        case Outcome.DEAD_LETTERED:
            message = "Attempt %d at %s failed; it is dead letter %s until it is replayed or discarded. %s"
            logger.error(message, attempt, what, row.seq, why)
        case Outcome.DISCARDED:
            level = logging.DEBUG if isinstance(error, Obsolete) else logging.WARNING
            logger.log(level, "%s is discarded. %s", what, why)
        case Outcome.REJECTED:
            logger.warning("%s failed, so its saga is rejected and compensates. %s", what, why)
        case Outcome.POSTPONED:
            logger.debug("%s is held until its saga changes.", what)


def _why(error: BaseException) -> str:
    return ascii(summary(error))[1:-1]  # the text may come from outside, and must not forge a line or steer a terminal


def _describe(row: Row) -> str:
    return f"{row.envelope.type} {row.envelope.id} for {row.consumer}"
