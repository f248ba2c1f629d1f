"""Locking and changing only the rows that a condition chooses.

InnoDB locks whatever a statement reads on its way: the row after a range, or all of a table that it thinks small. The
queue takes a locked row for one that is in use, and must not wait for a neighbour's delivery. So on MySQL the keys are
read first, with no lock, and the rows are then reached by those alone.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, Connection, Delete, Integer, Select, Update, bindparam, delete, select, tuple_

from relayer_sagas.storage.types import MYSQL

S = TypeVar("S", Select[Any], Update)
T = TypeVar("T")
Values = Mapping[str, Any]

_KEYS_AT_ONCE = 500  # from 1,000, MariaDB makes a join of a list


def goes_by_key(connection: Connection) -> bool:
    return connection.dialect.name in MYSQL


def by_index(statement: S, table: Any, index: str = "PRIMARY") -> S:
    """On MySQL, it reads that table through this index only. If it names no other column, it may read all of that."""
    for name in MYSQL:
        statement = statement.with_hint(selectable=table, dialect_name=name, text=f"FORCE INDEX ({index})")
    return statement


def lock(
    connection: Connection,
    query: Select[Any],
    values: Values | None = None,
    *,
    limit: int | None = None,
    skips: bool = False,
) -> Sequence[Any]:
    """The rows of a query on one table, whose first column is the table's. `skips` passes over locked ones."""
    values = values or {}
    if not goes_by_key(connection):
        return connection.execute(_locking(query, limit is not None, skips), {**values, "relayer_most": limit}).all()
    table: Any = query.selected_columns[0].table
    locked, tried = list[Any](), list[Any]()
    while True:
        wanted = None if limit is None else limit - len(locked)
        finding = query.with_only_columns(*table.primary_key).limit(wanted)
        keys = connection.execute(finding.where(~_among(table, tried)) if tried else finding, values).all()
        for some in in_pieces(keys):
            locking = query.where(_among(table, some), *_beside_key(table)).with_for_update(skip_locked=skips)
            locked += connection.execute(by_index(locking, table), values)
        if wanted is None or len(keys) < wanted or len(locked) == limit:
            return locked
        tried += keys


def change(
    connection: Connection,
    statement: Update | Delete,
    values: Values | Sequence[Values] | None = None,
    *,
    skips: bool = False,
) -> int:
    """Returns the number of rows. With `skips`, it may pass over locked ones."""
    if not goes_by_key(connection):
        return connection.execute(statement, values).rowcount
    table: Any = statement.table
    finding, count = select(*table.primary_key).where(statement.whereclause), 0  # type: ignore[arg-type]
    for each in values if isinstance(values, Sequence) else [values or {}]:
        is_locked = skips or isinstance(statement, Delete)
        keys = lock(connection, finding, each, skips=skips) if is_locked else connection.execute(finding, each).all()
        if isinstance(statement, Update):
            for some in in_pieces(keys):
                count += connection.execute(by_index(statement.where(_among(table, some)), table), each).rowcount
        elif table.name.startswith("relayer_") and table.schema is None:
            count += delete_by_key(connection, table.name, table.primary_key.columns.keys(), keys)
        elif keys:  # the application's types may convert its keys
            where = (column == bindparam(f"key_{place}") for place, column in enumerate(table.primary_key))
            given = [{f"key_{place}": value for place, value in enumerate(key)} for key in keys]
            count += connection.execute(delete(table).where(*where), given).rowcount
    return count


def delete_by_key(connection: Connection, table: str, names: Sequence[str], keys: Sequence[Sequence[Any]]) -> int:
    """On MySQL, whose DELETE takes no hint to use an index, except for the inner table of a join."""
    count, first = 0, ", ".join(f"%s AS `{name}`" for name in names)
    for some in in_pieces(keys):
        if len(some) == 1:
            sql = f"DELETE FROM {table} WHERE {' AND '.join(f'`{name}` = %s' for name in names)}"
        else:
            given = first + f" UNION ALL SELECT {', '.join(['%s'] * len(names))}" * (len(some) - 1)
            same = " AND ".join(f"{table}.`{name}` = given.`{name}`" for name in names)
            sql = f"DELETE {table} FROM (SELECT {given}) AS given STRAIGHT_JOIN {table} FORCE INDEX (PRIMARY) ON {same}"
        count += connection.exec_driver_sql(sql, tuple(part for key in some for part in key)).rowcount
    return count


def in_pieces(keys: Sequence[T]) -> Iterator[Sequence[T]]:
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        yield keys[start : start + _KEYS_AT_ONCE]


def _among(table: Any, keys: Sequence[Any]) -> ColumnElement[bool]:
    first, *others = table.primary_key
    is_chosen: ColumnElement[bool] = first.in_(list({key[0] for key in keys}))
    return tuple_(first, *others).in_([tuple(key) for key in keys]) if others else is_chosen


def _beside_key(table: Any) -> list[ColumnElement[bool]]:
    """True of every row. See `by_index`."""
    return [each.is_not_distinct_from(each) for each in table.columns if not each.primary_key][:1]


@lru_cache(maxsize=64)
def _locking(query: Select[Any], is_limited: bool, skips: bool) -> Select[Any]:
    limited = query.limit(bindparam("relayer_most", type_=Integer)) if is_limited else query
    return limited.with_for_update(skip_locked=skips)
