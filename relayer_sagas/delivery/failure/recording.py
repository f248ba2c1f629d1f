"""Carrying out a verdict on a stored row, and saying so in the log."""

import logging
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from functools import lru_cache, partial
from time import monotonic

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from relayer_sagas.base.errors import MissingKeyError
from relayer_sagas.base.interruptions import Defer, Obsolete
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery.failure.policy import Verdict
from relayer_sagas.delivery.failure.text import for_log, report, summary
from relayer_sagas.storage.dialect import Dialect
from relayer_sagas.storage.queue import dead_letters, outbox
from relayer_sagas.storage.records import QueuedMessage, storable
from relayer_sagas.storage.state import timeouts

logger = logging.getLogger("relayer_sagas")

_LONGEST_NAME = 100  # it is part of an index
_HEAD_START = timedelta(seconds=5)


def record(dialect: Dialect, connection: Connection, row: QueuedMessage, verdict: Verdict, now: datetime) -> bool:
    """For a row that the caller has locked. Returns whether it has left its order group, which must then advance."""
    tables, error = dialect.tables, verdict.error
    row.lacks_key = isinstance(error, MissingKeyError) and verdict.at is not None
    if verdict.at and row.lacks_key:
        _write_texts(connection, partial(outbox.leave, tables, connection, row, verdict.at), summary(error))
        if row.saga_id and not row.self_addressed:  # it may be the reply that they wait for
            timeouts.put_off(tables, connection, row.saga_id, None, verdict.at + _HEAD_START)
        return False
    if verdict.at and (verdict.outcome is Outcome.RETRYING or isinstance(error, Defer)):
        if isinstance(error, Defer):
            outbox.defer(tables, connection, row, row.deferred_since or now, verdict.at)
        else:
            _write_texts(connection, partial(outbox.retry, tables, connection, row, verdict.at), summary(error))
        if row.forestalls is not None:
            timeouts.put_off(tables, connection, row.saga_id or "", row.forestalls, verdict.at + _HEAD_START)
        return False
    if verdict.outcome is Outcome.DEAD_LETTERED:
        name = storable(type(error).__name__, _LONGEST_NAME)
        _write_texts(connection, partial(dead_letters.add, tables, connection, row, now), name, report(error))
        return False
    if verdict.at:
        outbox.hold(tables, connection, row, row.held_since or now, verdict.at)
    else:
        outbox.remove(tables, connection, row)
        dialect.finish_identity(connection, row, now)
    return True


def _write_texts(connection: Connection, write: Callable[..., None], *texts: str) -> None:
    """A database whose encoding lacks one of their characters gets them with escapes."""
    if not all(text.isascii() for text in texts):
        with suppress(UnicodeError, DBAPIError), connection.begin_nested():
            return write(*texts)
    return write(*(text.encode("ascii", "backslashreplace").decode() for text in texts))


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
        case Outcome.POSTPONED if row.lacks_key:
            _log_each_minute(row.consumer, str(verdict.error), monotonic() // 60)
        case Outcome.POSTPONED if isinstance(verdict.error, Defer):
            logger.info("%s is deferred for %.3g s.", what, verdict.error.after)
        case Outcome.POSTPONED:
            logger.debug("%s is held until its saga changes.", what)


@lru_cache(maxsize=256)
def _log_each_minute(consumer: str, why: str, minute: float) -> None:
    logger.error("A message for %s is left for a worker that can decrypt it. %s", consumer, why)


def describe(row: QueuedMessage) -> str:
    return f"{row.envelope.type} {row.envelope.id} for {row.consumer}"
