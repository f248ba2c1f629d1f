"""Finding the stored bodies that are not under a given key, and rewriting them."""

from collections.abc import Callable, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, LargeBinary, Table, bindparam, func, literal, select, tuple_, update

from relayer_sagas.messages.encryption import STORED_EMPTY
from relayer_sagas.storage import locking
from relayer_sagas.storage.sql import beyond
from relayer_sagas.storage.tables import Tables

Place = tuple[Any, ...]  # a row's primary key


def holders(tables: Tables) -> dict[str, Table]:
    """In the order in which a body is copied."""
    return {
        "messages": tables.outbox,
        "dead_letters": tables.dead_letters,
        "history": tables.history,
        "documents": tables.documents,
    }


def page(connection: Connection, table: Table, head: bytes, after: Place | None, limit: int) -> Sequence[Any]:
    """The next rows, whatever their key, so that no statement runs long: each one's key, `size` and `is_old`."""
    described = (func.length(table.c.body).label("size"), _is_old(table, head).label("is_old"))
    query = select(*table.primary_key, *described).order_by(*table.primary_key).limit(limit)
    return connection.execute(query if after is None else query.where(beyond(list(table.primary_key), after))).all()


def rewrite(connection: Connection, table: Table, places: Sequence[Place], new: Callable[[bytes], bytes | None]) -> int:
    """Give these rows new bodies, but for those that are in use, and those for which `new` returns None."""
    key = list(table.primary_key)
    chosen = key[0].in_([place[0] for place in places]) if len(key) == 1 else tuple_(*key).in_(places)
    changes = [
        {"body": body, **{f"of_{column.name}": value for column, value in zip(key, place, strict=True)}}
        for *place, old in locking.lock(connection, select(*key, table.c.body).where(chosen), skips=True)
        if (body := new(bytes(old))) is not None
    ]
    if changes:
        connection.execute(update(table).where(*(each == bindparam(f"of_{each.name}") for each in key)), changes)
    return len(changes)


def count_old(tables: Tables, connection: Connection, head: bytes) -> int:
    """In one statement, so that a body on its way from one table to another is seen."""
    counts = (select(func.count()).where(_is_old(table, head)).scalar_subquery() for table in holders(tables).values())
    return sum(connection.execute(select(*counts)).one())


def _is_old(table: Table, head: bytes) -> ColumnElement[bool]:
    is_current = func.substr(table.c.body, 1, len(head), type_=LargeBinary) == literal(head, LargeBinary)
    return ~is_current & table.c.body.not_in(STORED_EMPTY)
