"""Finding, grouping and moving dead letters in bulk."""

import re
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, and_, delete, exists, func, insert, literal, or_, select
from sqlalchemy import Row as Record

from relayer_sagas.storage.database import Database
from relayer_sagas.storage.records import ADDRESSED_COLUMNS, Row
from relayer_sagas.storage.reports.queues import ERROR_CHARACTERS
from relayer_sagas.storage.sql import columns
from relayer_sagas.storage.types import UtcDateTime

Conditions = Sequence[ColumnElement[bool]]

_LISTED = ("seq", "consumer", "type", "message_id", "key", "tenant", "subject", "attempts", "failed_at", "error_type")
_LONGEST_GLOB = 10_000  # characters; SQLite refuses a pattern of over 50,000 bytes


def matching(
    database: Database,
    *,
    ids: Collection[int] | None,
    containing: str | None,
    failed_before: datetime | None,
    key: str | None,
    **equal: str | None,
) -> Conditions:
    table = database.tables.dead_letters
    where = [table.c[name] == value for name, value in equal.items() if value is not None]
    if ids is not None:
        where.append(table.c.seq.in_(ids))
    if key is not None:
        where.append(or_(table.c.key == key, table.c.correlation_id == key))
    if containing is not None:
        where.append(_error_contains(database, containing))
    if failed_before is not None:
        where.append(table.c.failed_at <= failed_before)
    return where


def holds_nothing_up(database: Database) -> ColumnElement[bool]:
    """Neither a step of a compensation, nor with later messages of its key waiting behind it."""
    table, outbox = database.tables.dead_letters, database.tables.outbox
    is_last = ~exists().where(outbox.c.line == table.c.line, outbox.c.line.is_not(None))
    return and_(table.c.undo.is_(None), or_(table.c.line.is_(None), is_last))


def count(database: Database, connection: Connection, where: Conditions) -> int:
    return connection.execute(select(func.count()).select_from(database.tables.dead_letters).where(*where)).scalar_one()


def page(database: Database, connection: Connection, where: Conditions, after: int, limit: int) -> list[Record[Any]]:
    table = database.tables.dead_letters
    query = select(*columns(table, _LISTED), func.substr(table.c.error, 1, ERROR_CHARACTERS).label("error"))
    return list(connection.execute(query.where(*where, table.c.seq > after).order_by(table.c.seq).limit(limit)))


def groups(database: Database, connection: Connection, where: Conditions, limit: int) -> list[Record[Any]]:
    """By consumer, message type and error class, largest first."""
    table = database.tables.dead_letters
    cause = columns(table, ("consumer", "type", "error_type"))
    size = func.count().label("size")
    times = (func.min(table.c.failed_at).label("first"), func.max(table.c.failed_at).label("last"))
    query = select(*cause, size, *times, func.max(table.c.seq).label("example")).where(*where).group_by(*cause)
    return list(connection.execute(query.order_by(size.desc(), *cause).limit(limit)))


def lock(database: Database, connection: Connection, where: Conditions, after: int, limit: int) -> list[Record[Any]]:
    """The next ones, locked in the order of their ids, so that two bulk operations cannot deadlock."""
    table = database.tables.dead_letters
    query = select(*columns(table, ("seq", "consumer", "line", "undo"))).where(*where, table.c.seq > after)
    return list(connection.execute(query.order_by(table.c.seq).limit(limit).with_for_update()))


def revive(database: Database, connection: Connection, seqs: Collection[int], now: datetime) -> None:
    """Move locked dead letters back to the outbox. Their bodies stay in the server."""
    table, names = database.tables.dead_letters, (*ADDRESSED_COLUMNS, "seq", "created_at")
    chosen = select(*columns(table, names), literal(now, UtcDateTime)).where(table.c.seq.in_(seqs))
    connection.execute(insert(database.tables.outbox).from_select([*names, "due_at"], chosen))
    connection.execute(delete(table).where(table.c.seq.in_(seqs)))


def remove(database: Database, connection: Connection, seqs: Collection[int]) -> list[Row]:
    """Delete locked dead letters, and return them without their bodies."""
    table = database.tables.dead_letters
    returned = [literal(b"") if name == "body" else table.c[name] for name in (*ADDRESSED_COLUMNS, "seq")]
    removal = delete(table).where(table.c.seq.in_(seqs)).returning(*returned)
    return [Row.read(record) for record in connection.execute(removal)]


def _error_contains(database: Database, text: str) -> ColumnElement[bool]:
    error = database.tables.dead_letters.c.error
    if database.is_postgres:
        return func.strpos(error, text) > 0
    if len(text) > _LONGEST_GLOB:
        return func.instr(error, text) > 0
    # Over twice as fast as instr(), and unlike LIKE it minds case.
    return error.bool_op("GLOB")("*" + re.sub(r"[*?\[]", r"[\g<0>]", text) + "*")
