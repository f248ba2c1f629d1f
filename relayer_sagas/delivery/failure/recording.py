"""Carrying out a verdict on a stored row, and saying so in the log."""

import logging
from datetime import datetime

from sqlalchemy import Connection

from relayer_sagas.base.interruptions import Obsolete
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery.failure.policy import Verdict
from relayer_sagas.delivery.failure.text import for_log, report, summary
from relayer_sagas.storage.dialect import Dialect
from relayer_sagas.storage.queue import dead_letters, outbox
from relayer_sagas.storage.records import QueuedMessage

logger = logging.getLogger("relayer_sagas")


def record(dialect: Dialect, connection: Connection, row: QueuedMessage, verdict: Verdict, now: datetime) -> bool:
    """For a row that the caller has locked. Returns whether it has left its order group, which must then advance."""
    tables, error = dialect.tables, verdict.error
    if verdict.at and verdict.outcome is Outcome.RETRYING:
        outbox.retry(tables, connection, row, verdict.at, summary(error))
        return False
    if verdict.outcome is Outcome.DEAD_LETTERED:
        [taken] = dialect.take(connection, tables.outbox, tables.outbox.c.seq == row.seq, [tables.outbox.c.created_at])
        dead_letters.add(tables, connection, row, taken.created_at, now, type(error).__name__, report(error))
        return False
    if verdict.at:
        outbox.hold(tables, connection, row, row.held_since or now, verdict.at)
    else:
        outbox.remove(tables, connection, row)
        dialect.finish_identity(connection, row, now)
    return True


def log(row: QueuedMessage, verdict: Verdict, now: datetime) -> None:
    """Once the verdict has committed."""
    what, why, attempt = describe(row), for_log(verdict.error), row.attempts + 1
    match verdict.outcome:
        case Outcome.RETRYING if verdict.at:
            wait = (verdict.at - now).total_seconds()
            logger.warning("Attempt %d at %s failed; it is retried in %.3g s. %s", attempt, what, wait, why)
        case Outcome.DEAD_LETTERED:
            holds = ", and holds its key" if row.order_group else ""
            message = "Attempt %d at %s failed; it is dead letter %s%s until it is replayed or discarded. %s"
            logger.error(message, attempt, what, row.seq, holds, why)
        case Outcome.DISCARDED:
            level = logging.DEBUG if isinstance(verdict.error, Obsolete) else logging.WARNING
            logger.log(level, "%s is discarded. %s", what, why)
        case Outcome.REJECTED:
            logger.warning("%s failed, so its saga is rejected and compensates. %s", what, why)
        case Outcome.POSTPONED:
            logger.debug("%s is held until its saga changes.", what)


def describe(row: QueuedMessage) -> str:
    return f"{row.envelope.type} {row.envelope.id} for {row.consumer}"
