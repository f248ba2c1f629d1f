"""What an earlier saga of the same key left behind, when the application deleted its state."""

from collections.abc import Sequence
from functools import cache

from sqlalchemy import ColumnElement, Connection, Table, and_, delete, exists, or_

from relayer_sagas.storage import locking
from relayer_sagas.storage.sql import is_given
from relayer_sagas.storage.tables import Tables


def remove(tables: Tables, connection: Connection, saga_ids: Sequence[str]) -> None:
    """Its history, its progress and what it sent to itself. Messages to its key are for the new saga."""
    for table, where in _places(tables, False):
        locking.change(connection, delete(table).where(where), {"started": saga_ids}, skips=table is tables.outbox)


def exist(tables: Tables, *, is_one: bool) -> ColumnElement[bool]:
    """For the sagas in the parameter `started`."""
    return or_(*(exists().where(where) for _, where in _places(tables, is_one)))


@cache
def _places(tables: Tables, is_one: bool) -> list[tuple[Table, ColumnElement[bool]]]:
    def of_saga(table: Table, *where: ColumnElement[bool]) -> tuple[Table, ColumnElement[bool]]:
        return table, and_(is_given(table.c.subject, "started", is_one=is_one), *where)

    outbox, dead, own = tables.outbox, tables.dead_letters, ("timeout", "undo", "step")
    return [
        of_saga(tables.history),
        of_saga(tables.timeouts),
        of_saga(tables.progress),
        *(of_saga(outbox, outbox.c[name].is_not(None)) for name in own),
        of_saga(dead, or_(*(dead.c[name].is_not(None) for name in own))),
    ]
