"""Which saga is whose child. When one ends, its row is made into a notice to the parent, in SQL alone."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from functools import cache
from typing import Any

from sqlalchemy import Connection, Executable, bindparam, insert, literal, select, update
from sqlalchemy import Row as Record

from relayer_sagas.storage import locking
from relayer_sagas.storage.records import Ended, Link, QueuedMessage, saga_id_parts
from relayer_sagas.storage.sql import beyond
from relayer_sagas.storage.state import progress
from relayer_sagas.storage.tables import Tables

NOTICE_TYPE = "relayer.child_notice"
# A notice's columns: those that are copied from the child's row, and those that are the same for all.
NOTICE_COPIES = {
    "consumer": "consumer",
    "message_id": "id",
    "tenant": "tenant",
    "key": "key",
    "correlation_id": "key",
    "subject": "parent",
    "sender": "child",
}
NOTICE_VALUES = {"type": NOTICE_TYPE, "body": b"{}", "version": 1, "source": "relayer.child", "link": Link.NOTICE.value}


def join(tables: Tables, connection: Connection, start: QueuedMessage, child: str) -> str | None:
    """Record the child that this row starts. If its parent has been rejected, returns why."""
    parent = progress.read_to_join(tables, connection, start.sender or "")
    if parent is not None and parent.consumer is not None:  # else it has been purged
        connection.execute(insert(tables.children), _values(start, child, parent))
    return parent.rejection if parent else None


def never_started(
    tables: Tables, connection: Connection, start: QueuedMessage, status: str, reason: str | None, now: datetime
) -> set[str]:
    """Tell the parent that the child of this row has ended without a saga. Returns the consumers that have work."""
    parent = progress.read(tables, connection, start.sender or "")
    if parent is None or parent.consumer is None:
        return set()
    values = _values(start, start.saga_id or f"\t\t{start.key or ''}", parent) | {"status": status, "reason": reason}
    connection.execute(insert(tables.children), values)
    connection.execute(_notices(tables, "id"), {"of": start.envelope.id, "now": now})
    return {parent.consumer}


def report(tables: Tables, connection: Connection, endings: Sequence[Ended], now: datetime) -> None:
    """Those of these sagas that are children tell their parents."""
    table = tables.children
    values = [{"of": each.saga_id, "status": str(each.status), "reason": each.reason} for each in endings]
    connection.execute(_notices(tables, "child"), [{"of": each.saga_id, "now": now} for each in endings])
    ending = update(table).where(table.c.child == bindparam("of"), table.c.status.is_(None))
    locking.change(connection, ending, values)


def get(tables: Tables, connection: Connection, id: str) -> Record[Any] | None:
    """With its parent's `children` and `position`."""
    return connection.execute(_get(tables), {"of": id}).first()


def running(tables: Tables, connection: Connection, parents: Collection[str], size: int) -> Iterator[Sequence[Any]]:
    """Pages of the children that have not ended, each with `parent`, `child` and the parent's `tenant`."""
    table = tables.children
    place = (table.c.parent, table.c.child)
    query = select(*place, table.c.tenant).where(table.c.parent.in_(parents), table.c.status.is_(None))
    query = page = query.order_by(*place).limit(size)
    while records := connection.execute(page).all():
        yield records
        if len(records) < size:
            return
        page = query.where(beyond(place, (records[-1].parent, records[-1].child)))


def _values(start: QueuedMessage, child: str, parent: progress.Progress) -> dict[str, Any]:
    return {
        "id": start.envelope.id,
        "parent": start.sender,
        "child": child,
        "is_required": start.link == Link.CHILD,
        "consumer": parent.consumer,
        "tenant": parent.tenant,
        "key": saga_id_parts(start.sender or "")[2],
    }


@cache
def _get(tables: Tables) -> Executable:
    child, parent = tables.children, tables.progress
    query = select(child, parent.c.children, parent.c.position).join(parent, parent.c.subject == child.c.parent)
    return query.where(child.c.id == bindparam("of"), parent.c.children > 0)


@cache
def _notices(tables: Tables, by: str) -> Executable:
    table, outbox = tables.children, tables.outbox
    now = bindparam("now", type_=outbox.c.due_at.type)
    values: dict[str, Any] = {name: table.c[source].label(name) for name, source in NOTICE_COPIES.items()}
    values |= {name: literal(value, outbox.c[name].type) for name, value in NOTICE_VALUES.items()}
    values |= {"created_at": now.label("created_at"), "due_at": now.label("due_at")}
    chosen = select(*values.values()).where(table.c[by] == bindparam("of"))
    return insert(outbox).from_select(list(values), chosen.where(table.c.status.is_(None)) if by == "child" else chosen)
