"""What a saga needs beside its state, once it has children, withdrawable commands, or more than one step under way.

Only a transaction that holds the saga's state changes its row, so there is no race to create it.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import Any

from sqlalchemy import Connection, Executable, bindparam, delete, insert, select, update

from relayer_sagas.storage import locking
from relayer_sagas.storage.tables import Tables


@dataclass(frozen=True, slots=True)
class Progress:
    children: int = 0  # those that it has sent for, and whose end it has yet to hear of
    consumer: str | None = None  # where that news goes, and in which tenant
    tenant: str | None = None
    rejection: str | None = None  # its reason; from then on, nothing that it sent for may start
    position: str | None = None  # of a flow; only flows read it


def read(tables: Tables, connection: Connection, saga_id: str) -> Progress | None:
    return _read(tables, connection, saga_id, lock=False)


def read_to_join(tables: Tables, connection: Connection, saga_id: str) -> Progress | None:
    """For a child that is starting. A rejection waits for this transaction, and so finds the child."""
    return _read(tables, connection, saga_id, lock=True)


def positions(tables: Tables, connection: Connection, saga_ids: Collection[str]) -> dict[str, str]:
    table = tables.progress
    query = select(table.c.subject, table.c.position).where(
        table.c.subject.in_(saga_ids), table.c.position.is_not(None)
    )
    return {record.subject: record.position for record in connection.execute(query)}


def change(tables: Tables, connection: Connection, saga_id: str, children: int = 0, **values: Any) -> None:
    """Add to its count of children, and set other columns."""
    table = tables.progress
    changing = update(table).where(table.c.subject == saga_id).values(children=table.c.children + children, **values)
    if not connection.execute(changing).rowcount:
        remove(tables, connection, [saga_id])  # the children of an earlier saga of this key
        connection.execute(insert(table), {"subject": saga_id, "children": max(children, 0), **values})


def reject(tables: Tables, connection: Connection, saga_ids: Collection[str], reason: str) -> None:
    """It waits for the children that have called `read_to_join`, which a plain UPDATE would not."""
    table = tables.progress
    chosen = table.c.subject.in_(saga_ids)
    known = {
        each.subject
        for each in locking.lock(connection, select(table.c.subject).where(chosen).order_by(table.c.subject))
    }
    if known:
        locking.change(connection, update(table).where(chosen, table.c.rejection.is_(None)).values(rejection=reason))
    if new := [{"subject": each, "children": 0, "rejection": reason} for each in saga_ids if each not in known]:
        connection.execute(insert(table), new)


def remove(tables: Tables, connection: Connection, saga_ids: Collection[str]) -> None:
    """With the records of their children."""
    locking.change(connection, delete(tables.progress).where(tables.progress.c.subject.in_(saga_ids)))
    locking.change(connection, delete(tables.children).where(tables.children.c.parent.in_(saga_ids)))


def _read(tables: Tables, connection: Connection, saga_id: str, *, lock: bool) -> Progress | None:
    record = connection.execute(_query(tables, lock), {"of_saga": saga_id}).first()
    return None if record is None else Progress(*record)


@cache
def _query(tables: Tables, lock: bool) -> Executable:
    table = tables.progress
    query = select(*(table.c[name] for name in Progress.__dataclass_fields__))
    query = query.where(table.c.subject == bindparam("of_saga"))
    return query.with_for_update(read=True, key_share=True) if lock else query
