"""Order for each key.

The rows of an order group run in the order of their sequence. A row with an earlier one before it, in the outbox or
among the dead letters, is parked: it has no due time, so claims never look at it, however long the group. Whatever
leaves a group wakes the next row.

No wake-up is lost, because rows are parked only behind a row that the parker holds a lock on. That row cannot leave
until the parking has committed, and so it sees it.
"""

from collections.abc import Collection
from datetime import datetime, timedelta
from functools import cache
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Executable,
    FromClause,
    Select,
    Table,
    and_,
    bindparam,
    or_,
    select,
    update,
)
from sqlalchemy.sql.expression import ScalarSelect

from relayer_sagas.storage.records import QueuedMessage
from relayer_sagas.storage.tables import Tables

# A row whose only predecessor is running cannot be parked. It steps back this far, and the predecessor's end wakes it.
_STEP_BACK = timedelta(milliseconds=200)


def keep_heads(tables: Tables, connection: Connection, rows: list[QueuedMessage], now: datetime) -> list[QueuedMessage]:
    """Of these claimed rows, return those that may run; give the others back, parked with all that follows them."""
    in_group = [row.seq for row in rows if row.order_group]
    if not in_group:
        return rows
    behind = set(connection.scalars(_find_behind(tables), {"seqs": in_group}))
    if not behind:
        return rows
    connection.execute(_step_back(tables), {"seqs": list(behind), "then": now + _STEP_BACK})
    firsts: dict[str | None, int] = {}
    for row in rows:
        if row.seq is not None and row.seq in behind:
            firsts[row.order_group] = min(row.seq, firsts.get(row.order_group, row.seq))
    connection.execute(
        _park(tables), [{"of_group": order_group, "first": first} for order_group, first in firsts.items()]
    )
    return [row for row in rows if row.seq not in behind]


def advance(tables: Tables, connection: Connection, order_groups: Collection[str], now: datetime) -> None:
    """Wake the next row of each group. Call it after deleting a row of the group, in a later statement."""
    if order_groups:
        connection.execute(_advance(tables), [values for _, values in advancing(tables, order_groups, now)])


def advancing(tables: Tables, groups: Collection[str], now: datetime | None) -> list[tuple[Executable, dict[str, Any]]]:
    """The statements of `advance`."""
    return [(_advance(tables), {"of_group": group, "now": now}) for group in groups]


def _first_of(table: FromClause, order_group: ColumnElement[str]) -> Select[Any]:
    """With `=`, statistics taken while one group filled the table would send the planner through all of it."""
    in_group = select(table.c.seq).where(table.c.line >= order_group, table.c.line <= order_group)
    return in_group.order_by(table.c.line, table.c.seq).limit(1)


@cache
def _find_behind(tables: Tables) -> Executable:
    row = tables.outbox.alias("claimed")
    earlier = (_first_of(t, row.c.line).scalar_subquery() < row.c.seq for t in (tables.outbox, tables.dead_letters))
    return select(row.c.seq).where(row.c.seq.in_(bindparam("seqs", expanding=True)), or_(*earlier))


@cache
def _step_back(tables: Tables) -> Executable:
    outbox = tables.outbox
    chosen = outbox.c.seq.in_(bindparam("seqs", expanding=True))
    return update(outbox).where(chosen).values(claim=None, claimed_until=None, due_at=bindparam("then"))


@cache
def _park(tables: Tables) -> Executable:
    def first_lockable(table: Table) -> ScalarSelect[int]:
        first = _first_of(table.alias(), bindparam("of_group"))
        return first.with_for_update(read=True, key_share=True, skip_locked=True).scalar_subquery()

    row = tables.outbox.alias("follower")
    followers = select(row.c.seq).where(
        row.c.line == bindparam("of_group"),
        row.c.seq >= bindparam("first"),
        row.c.due_at.is_not(None),
        row.c.claim.is_(None),
        or_(row.c.seq > first_lockable(tables.outbox), row.c.seq > first_lockable(tables.dead_letters)),
    )
    chosen = tables.outbox.c.seq.in_(followers.with_for_update(key_share=True, skip_locked=True))
    return update(tables.outbox).where(chosen).values(due_at=None)


@cache
def _advance(tables: Tables) -> Executable:
    outbox, row = tables.outbox, tables.outbox.alias("waiting")
    # Claimed rows are passed over: one may be leaving at this moment, and each would leave the waking to the other.
    first = _first_of(row, bindparam("of_group")).where(row.c.claim.is_(None))
    # This waits for its lock, or the wake-up could be lost. Only a claim can hold an unclaimed row, and it never waits.
    is_waiting = or_(outbox.c.due_at.is_(None), and_(outbox.c.attempts == 0, outbox.c.deferred_since.is_(None)))
    chosen = (outbox.c.seq == first.scalar_subquery(), outbox.c.claim.is_(None), outbox.c.lane.is_(None), is_waiting)
    return update(outbox).where(*chosen).values(due_at=bindparam("now"))
