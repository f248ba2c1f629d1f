"""Moving messages between the outbox and the dead letters. A message keeps its number, and so its order."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, LargeBinary, Table, cast, delete, insert, literal, select
from sqlalchemy import Row as Record

from relayer_sagas.storage import locking
from relayer_sagas.storage.records import QueuedMessage
from relayer_sagas.storage.sql import columns
from relayer_sagas.storage.tables import ADDRESSED_COLUMNS, Tables
from relayer_sagas.storage.types import UtcDateTime

Conditions = Sequence[ColumnElement[bool]]


def add(tables: Tables, connection: Connection, row: QueuedMessage, now: datetime, error_type: str, error: str) -> None:
    """Move a locked row here after its last attempt. Its body stays in the server."""
    outbox, dead = tables.outbox, tables.dead_letters
    given = {"subject": row.saga_id, "failed_at": now, "attempts": row.attempts + 1}
    given |= {"error_type": error_type, "error": error}
    kept = tuple(name for name in (*ADDRESSED_COLUMNS, "seq", "created_at") if name not in given)
    values = (literal(value, dead.c[name].type) for name, value in given.items())
    chosen = select(*columns(outbox, kept), *values).where(outbox.c.seq == row.seq)
    connection.execute(insert(dead).from_select([*kept, *given], chosen))
    connection.execute(delete(outbox).where(outbox.c.seq == row.seq))


def find(
    tables: Tables, connection: Connection, *, after: int | None, limit: int | None, **equal: object
) -> list[Record[Any]]:
    """Dead letters, oldest first, whose columns have the given values; None matches any."""
    table = tables.dead_letters
    where: list[ColumnElement[bool]] = [table.c[name] == value for name, value in equal.items() if value is not None]
    if after is not None:
        where.append(table.c.seq > after)
    return list(connection.execute(select(table).where(*where).order_by(table.c.seq).limit(limit)))


def lock(tables: Tables, connection: Connection, where: Conditions, limit: int | None) -> list[Record[Any]]:
    """The first that match, locked in the order of their ids, so that two bulk operations cannot deadlock."""
    table = tables.dead_letters
    query = select(*columns(table, ("seq", "consumer", "type", "message_id"))).where(*where)
    return list(locking.lock(connection, query.order_by(table.c.seq), limit=limit))


def replay(tables: Tables, connection: Connection, seqs: Collection[int], now: datetime) -> None:
    """Move locked dead letters back to the outbox, with all their attempts before them. Bodies stay in the server."""
    table, names = tables.dead_letters, (*ADDRESSED_COLUMNS, "seq", "created_at")
    chosen = select(*columns(table, names), literal(now, UtcDateTime)).where(table.c.seq.in_(seqs))
    connection.execute(insert(tables.outbox).from_select([*names, "due_at"], chosen))
    locking.change(connection, delete(table).where(table.c.seq.in_(seqs)))


def addressed_columns(table: Table, *, with_body: bool) -> list[ColumnElement[Any]]:
    """What `read_addressed` needs, of the dead letters or of the outbox."""
    body = table.c.body if with_body else cast(b"", LargeBinary).label("body")  # a driver may send it as text
    return [body if name == "body" else table.c[name] for name in (*ADDRESSED_COLUMNS, "seq")]
