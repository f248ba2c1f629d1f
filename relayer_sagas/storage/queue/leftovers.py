"""What an earlier saga of the same key left behind, when the application deleted its state."""

from collections.abc import Sequence
from functools import cache

from sqlalchemy import ColumnElement, Connection, Executable, Table, and_, bindparam, delete, exists, or_, select

from relayer_sagas.storage.tables import Tables


def remove(tables: Tables, connection: Connection, saga_ids: Sequence[str]) -> None:
    """Its history, its timeouts and the steps of its compensation. Messages to its key are for the new saga."""
    for saga_id in saga_ids:
        if connection.scalar(_has_any(tables), {"of_saga": saga_id}):
            for table, where in _places(tables):
                connection.execute(delete(table).where(where), {"of_saga": saga_id})


def _places(tables: Tables) -> list[tuple[Table, ColumnElement[bool]]]:
    def of_saga(table: Table, *where: ColumnElement[bool]) -> tuple[Table, ColumnElement[bool]]:
        return table, and_(table.c.subject == bindparam("of_saga"), *where)

    outbox, dead = tables.outbox, tables.dead_letters
    return [
        of_saga(tables.history),
        of_saga(tables.timeouts),
        of_saga(outbox, outbox.c.timeout.is_not(None)),
        of_saga(outbox, outbox.c.undo.is_not(None)),
        of_saga(dead, or_(dead.c.timeout.is_not(None), dead.c.undo.is_not(None))),
    ]


@cache
def _has_any(tables: Tables) -> Executable:
    return select(or_(*(exists().where(where) for _, where in _places(tables))))
