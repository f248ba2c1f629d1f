"""`app.dead_letters`: messages that were given up on, until they are replayed or discarded."""

import logging
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection
from sqlalchemy import Row as Record

from relayer_sagas.base.errors import ConfigurationError, DeadLetterNotFoundError
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery.unit_of_work import Transaction
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.storage.postgres import notifications
from relayer_sagas.storage.queue import dead_letters, inbox
from relayer_sagas.storage.records import ADDRESSED_COLUMNS, Row, read_envelope
from relayer_sagas.storage.slot import Link

if TYPE_CHECKING:
    from relayer_sagas.app.relayer import BaseRelayer

logger = logging.getLogger("relayer_sagas")

_DISCARD_SECONDS = 60.0


@dataclass(frozen=True)
class DeadLetter:
    id: int
    consumer: str
    envelope: Envelope
    attempts: int
    error: str  # a summary, then the traceback
    error_type: str
    failed_at: datetime


class DeadLetters:
    def __init__(self, app: "BaseRelayer") -> None:
        self._app = app

    def find(
        self,
        *,
        consumer: str | None = None,
        type: str | None = None,
        tenant: str | None = None,
        error_type: str | None = None,
        after: int | None = None,
        limit: int | None = None,
    ) -> list[DeadLetter]:
        """Those that match every filter given, oldest first. To page, pass `limit`, and the last id as `after`."""
        equal = {"consumer": consumer, "type": type, "tenant": tenant, "error_type": error_type}
        with self._app._transaction(write=False) as connection:
            records = dead_letters.find(self._app._database, connection, after=after, limit=limit, **equal)
        return [_read(record) for record in records]

    def get(self, id: int | str) -> DeadLetter:
        with self._app._transaction(write=False) as connection:
            records = dead_letters.find(self._app._database, connection, after=None, limit=1, seq=_number(id))
        if not records:
            raise _missing(id)
        return _read(records[0])

    def replay(self, id: int | str) -> None:
        """Queue it again, for its own consumer alone, with all its attempts before it."""
        database = self._app._database
        with self._app._transaction() as connection:
            record = self._take(connection, id)
            dead_letters.revive(database, connection, record, database.now(connection))
            notifications.notify(database, connection, [record.consumer])
        logger.info(
            "Dead letter %s, %s %s for %s, is queued again.", id, record.type, record.message_id, record.consumer
        )
        self._app._committed((), {record.consumer})

    def discard(self, id: int | str) -> None:
        """Drop it for good. What waited behind it goes on: its key's later messages, or the rest of a compensation."""
        app, database = self._app, self._app._database
        with Link(database, notifies=True) as link:
            app._check_schema(link)
            with Transaction(link, _DISCARD_SECONDS) as transaction:
                connection = transaction.begin()
                transaction.now = database.now(connection)
                record = self._take(connection, id)
                row = Row.read(record[: len(ADDRESSED_COLUMNS) + 1])
                inbox.finish(database, connection, row, transaction.now)
                if row.undo is not None:
                    if row.consumer not in app._consumers:
                        raise ConfigurationError(
                            f"Dead letter {id} is a step of a compensation. Discard it with an application that has "
                            f"the consumer {row.consumer!r}, so that the other steps go on."
                        )
                    app._consumers[row.consumer].skip(transaction, row)
                transaction.lines.update([row.line] if row.line else [])
                transaction.write()
                transaction.commit()
            app._committed(transaction.written, transaction.due | {row.consumer}, link)
        logger.warning("Dead letter %s, %s %s for %s, is discarded.", id, record.type, record.message_id, row.consumer)
        app._settled(row, Outcome.DISCARDED, None)

    def _take(self, connection: Connection, id: int | str) -> Record[Any]:
        record = dead_letters.take(self._app._database, connection, _number(id))
        if record is None:
            raise _missing(id)
        return record


def _read(record: Record[Any]) -> DeadLetter:
    envelope = read_envelope(record)
    details = (record.attempts, record.error, record.error_type, record.failed_at)
    return DeadLetter(record.seq, record.consumer, envelope, *details)


def _number(id: int | str) -> int:
    text = str(id)
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise _missing(id)
    return int(text)


def _missing(id: object) -> DeadLetterNotFoundError:
    return DeadLetterNotFoundError(f"There is no dead letter {id!r}. It may have been replayed or discarded already.")
