"""Moving messages between the outbox and the dead letters. A message keeps its number, and so its place in line."""

from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, delete, insert, select
from sqlalchemy import Row as Record

from relayer_sagas.storage.database import Database
from relayer_sagas.storage.records import ADDRESSED_COLUMNS, Row
from relayer_sagas.storage.sql import columns

_COLUMNS = (*ADDRESSED_COLUMNS, "seq", "attempts", "created_at", "failed_at", "error_type", "error")


def bury(
    database: Database, connection: Connection, row: Row, now: datetime, attempts: int, error_type: str, error: str
) -> None:
    """Move a row that the caller has locked."""
    outbox = database.tables.outbox
    removal = delete(outbox).where(outbox.c.seq == row.seq).returning(outbox.c.created_at)
    values = row.values() | {"seq": row.seq, "created_at": connection.execute(removal).scalar_one()}
    values |= {"failed_at": now, "attempts": attempts, "error_type": error_type, "error": error}
    connection.execute(insert(database.tables.dead_letters), values)


def take(database: Database, connection: Connection, seq: int) -> Record[Any] | None:
    """Delete a dead letter and return it."""
    table = database.tables.dead_letters
    return connection.execute(delete(table).where(table.c.seq == seq).returning(*columns(table, _COLUMNS))).first()


def revive(database: Database, connection: Connection, record: Record[Any], now: datetime) -> None:
    """Put a taken dead letter back in the outbox, with all its attempts before it."""
    values = Row.read(record[: len(ADDRESSED_COLUMNS)]).values()
    values |= {"seq": record.seq, "created_at": record.created_at, "due_at": now}
    connection.execute(insert(database.tables.outbox), values)


def find(
    database: Database, connection: Connection, *, after: int | None, limit: int | None, **equal: object
) -> list[Record[Any]]:
    """Dead letters, oldest first, whose columns have the given values; None matches any."""
    table = database.tables.dead_letters
    where: list[ColumnElement[bool]] = [table.c[name] == value for name, value in equal.items() if value is not None]
    if after is not None:
        where.append(table.c.seq > after)
    return list(connection.execute(select(*columns(table, _COLUMNS)).where(*where).order_by(table.c.seq).limit(limit)))
