"""Finding and grouping dead letters."""

from collections.abc import Collection
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, Text, and_, exists, func, or_, select
from sqlalchemy import Row as Record

from relayer_sagas.storage.dialect import Dialect
from relayer_sagas.storage.queue.dead_letters import Conditions
from relayer_sagas.storage.records import STARTS_CHILD, Link
from relayer_sagas.storage.reports.queues import ERROR_CHARACTERS
from relayer_sagas.storage.sql import columns
from relayer_sagas.storage.tables import Tables

_CAUSE = ("consumer", "type", "error_type")
_LISTED = (
    "seq",
    "consumer",
    "type",
    "message_id",
    "key",
    "tenant",
    "subject",
    "timeout",
    "undo",
    "step",
    "link",
    "attempts",
    "failed_at",
    "error_type",
)


def matching(
    tables: Tables,
    dialect: Dialect,
    *,
    ids: Collection[int] | None,
    error: str | None,
    containing: str | None,
    failed_before: datetime | None,
    key: str | None,
    **equal: str | None,
) -> Conditions:
    table = tables.dead_letters
    where = [table.c[name] == value for name, value in equal.items() if value is not None]
    if ids is not None:
        where.append(table.c.seq.in_(ids))
    if key is not None:
        where.append(or_(table.c.key == key, table.c.correlation_id == key))
    if error is not None:
        where.append(_summary(tables, dialect) == error)
    if containing is not None:
        # In a traceback, a number would match the numbers of its lines.
        searched = _summary(tables, dialect) if containing.strip().isdigit() else table.c.error
        where.append(dialect.contains(searched, containing))
    if failed_before is not None:
        where.append(table.c.failed_at <= failed_before)
    return where


def holds_nothing_up(tables: Tables) -> ColumnElement[bool]:
    """Neither one that a saga cannot end without, nor with later messages of its key waiting behind it."""
    table, outbox = tables.dead_letters, tables.outbox
    is_last = ~exists().where(outbox.c.line == table.c.line, outbox.c.line.is_not(None))
    is_unlinked = or_(table.c.link.is_(None), table.c.link.not_in((Link.NOTICE.value, *STARTS_CHILD)))
    return and_(table.c.undo.is_(None), table.c.step.is_(None), is_unlinked, or_(table.c.line.is_(None), is_last))


def count(tables: Tables, connection: Connection, where: Conditions) -> int:
    return connection.execute(select(func.count()).select_from(tables.dead_letters).where(*where)).scalar_one()


def page(tables: Tables, connection: Connection, where: Conditions, after: int, limit: int) -> list[Record[Any]]:
    table = tables.dead_letters
    query = select(*columns(table, _LISTED), func.substr(table.c.error, 1, ERROR_CHARACTERS).label("error"))
    return list(connection.execute(query.where(*where, table.c.seq > after).order_by(table.c.seq).limit(limit)))


def groups(tables: Tables, connection: Connection, where: Conditions, limit: int) -> list[Record[Any]]:
    """By consumer, message type and error class, largest first."""
    table = tables.dead_letters
    cause = columns(table, _CAUSE)
    size = func.count().label("size")
    times = (func.min(table.c.failed_at).label("first"), func.max(table.c.failed_at).label("last"))
    query = select(*cause, size, *times).where(*where).group_by(*cause)
    return list(connection.execute(query.order_by(size.desc(), *cause).limit(limit)))


def commonest_errors(
    tables: Tables, dialect: Dialect, connection: Connection, where: Conditions, group: Any, limit: int
) -> list[Record[Any]]:
    """Of one of `groups`: each `error`, its `size`, and its latest letter as an `example`."""
    table = tables.dead_letters
    own = (table.c[name] == getattr(group, name) for name in _CAUSE)
    letters = select(table.c.seq, _summary(tables, dialect).label("error")).where(*where, *own).subquery()
    size, example = func.count().label("size"), func.max(letters.c.seq).label("example")
    query = select(letters.c.error, size, example).group_by(letters.c.error)
    return list(connection.execute(query.order_by(size.desc(), example.desc()).limit(limit)))


def has_any(tables: Tables, connection: Connection, column: str, value: str) -> bool:
    return connection.execute(select(exists().where(tables.dead_letters.c[column] == value))).scalar_one()


def _summary(tables: Tables, dialect: Dialect) -> ColumnElement[str]:
    """The error without its traceback."""
    error = tables.dead_letters.c.error
    length = func.coalesce(func.nullif(dialect.position(error, "\n\n"), 0) - 1, ERROR_CHARACTERS)
    return func.substr(func.substr(error, 1, length), 1, ERROR_CHARACTERS, type_=Text)
