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
    Update,
    and_,
    bindparam,
    func,
    or_,
    select,
    union_all,
    update,
)
from sqlalchemy.sql.expression import ScalarSelect

from relayer_sagas.storage import locking
from relayer_sagas.storage.records import QueuedMessage
from relayer_sagas.storage.sql import in_index_order
from relayer_sagas.storage.tables import Tables

# A row whose only predecessor is running cannot be parked. It steps back this far, and the predecessor's end wakes it.
_STEP_BACK = timedelta(milliseconds=200)


def keep_heads(tables: Tables, connection: Connection, rows: list[QueuedMessage], now: datetime) -> list[QueuedMessage]:
    """Of these claimed rows, return those that may run; give the others back, parked with all that follows them."""
    in_group, by_key = [row.seq for row in rows if row.order_group], locking.goes_by_key(connection)
    if not in_group:
        return rows
    behind = (
        _behind_by_key(tables, connection, rows)
        if by_key
        else set(connection.scalars(_find_behind(tables), {"seqs": in_group}))
    )
    if not behind:
        return rows
    locking.change(connection, _step_back(tables), {"seqs": list(behind), "then": now + _STEP_BACK})
    firsts: dict[str | None, int] = {}
    for row in rows:
        if row.seq is not None and row.seq in behind:
            firsts[row.order_group] = min(row.seq, firsts.get(row.order_group, row.seq))
    if by_key:
        for order_group, first in firsts.items():
            _park_by_key(tables, connection, order_group, first)
    else:
        connection.execute(_park(tables), [{"of_group": group, "first": first} for group, first in firsts.items()])
    return [row for row in rows if row.seq not in behind]


def advance(
    tables: Tables, connection: Connection, order_groups: Collection[str], now: datetime, *, may_be_stale: bool = False
) -> None:
    """Wake the next row of each group. Call it after deleting a row of the group, in a later statement.

    `may_be_stale`: the transaction may be the application's. In REPEATABLE READ, only a locking read is up to date.
    """
    if order_groups and locking.goes_by_key(connection):
        finding, waking = _advance_by_key(tables)
        if may_be_stale and connection.get_isolation_level() == "REPEATABLE READ":
            finding = finding.with_for_update()
        for group in order_groups:
            if (seq := connection.scalar(finding, {"of_group": group})) is not None:
                connection.execute(waking, {"first": seq, "now": now})
    elif order_groups:
        connection.execute(_advance(tables), [values for _, values in advancing(tables, order_groups, now)])


def advancing(tables: Tables, groups: Collection[str], now: datetime | None) -> list[tuple[Executable, dict[str, Any]]]:
    """The statements of `advance`."""
    return [(_advance(tables), {"of_group": group, "now": now}) for group in groups]


def _in_order(table: FromClause, order_group: object) -> Select[Any]:
    return select(table.c.seq).where(in_index_order(table.c.line, order_group)).order_by(table.c.line, table.c.seq)


def _first_of(table: FromClause, order_group: ColumnElement[str]) -> Select[Any]:
    return _in_order(table, order_group).limit(1)


def _behind_by_key(tables: Tables, connection: Connection, rows: list[QueuedMessage]) -> set[int | None]:
    """One statement, so that a row on its way between the two tables is seen."""
    groups, firsts = list({row.order_group for row in rows if row.order_group}), dict[str | None, int]()
    for group, seq in connection.execute(_firsts(tables), {"groups": groups}):
        firsts[group] = min(seq, firsts.get(group, seq))
    return {row.seq for row in rows if row.order_group and firsts[row.order_group] != row.seq}


@cache
def _firsts(tables: Tables) -> Executable:
    def of(table: Table) -> Select[Any]:
        chosen = table.c.line.in_(bindparam("groups", expanding=True))
        return select(table.c.line, func.min(table.c.seq)).where(chosen).group_by(table.c.line)

    return union_all(of(tables.outbox), of(tables.dead_letters))


def _park_by_key(tables: Tables, connection: Connection, order_group: str | None, first: int) -> None:
    """As `_park`. MySQL's UPDATE cannot read its own table."""
    outbox = tables.outbox
    heads = (_in_order(table, order_group) for table in (outbox, tables.dead_letters))
    if held := [each.seq for query in heads for each in locking.lock(connection, query, limit=1, skips=True)]:
        is_follower = (outbox.c.line == order_group, outbox.c.seq >= first, outbox.c.seq > min(held))
        parking = update(outbox).where(*is_follower, outbox.c.due_at.is_not(None), outbox.c.claim.is_(None))
        locking.change(connection, parking.values(due_at=None), skips=True)


@cache
def _find_behind(tables: Tables) -> Executable:
    row = tables.outbox.alias("claimed")
    earlier = (_first_of(t, row.c.line).scalar_subquery() < row.c.seq for t in (tables.outbox, tables.dead_letters))
    return select(row.c.seq).where(row.c.seq.in_(bindparam("seqs", expanding=True)), or_(*earlier))


@cache
def _step_back(tables: Tables) -> Update:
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
    return _wake(tables, _next_of_group(tables).scalar_subquery())


@cache
def _advance_by_key(tables: Tables) -> tuple[Select[Any], Executable]:
    return _next_of_group(tables), _wake(tables, bindparam("first"))


def _next_of_group(tables: Tables) -> Select[Any]:
    """Claimed rows are passed over: one may be leaving at this moment, and each would leave the waking to the other."""
    row = tables.outbox.alias("waiting")
    first = _first_of(row, bindparam("of_group")).where(row.c.claim.is_(None))
    return locking.by_index(first, row, "relayer_outbox_line")


def _wake(tables: Tables, seq: ColumnElement[int]) -> Executable:
    """It waits for its lock, or the wake-up could be lost. Only a claim can hold an unclaimed row, and never waits."""
    outbox = tables.outbox
    is_waiting = or_(outbox.c.due_at.is_(None), and_(outbox.c.attempts == 0, outbox.c.deferred_since.is_(None)))
    chosen = (outbox.c.seq == seq, outbox.c.claim.is_(None), outbox.c.lane.is_(None), is_waiting)
    return update(outbox).where(*chosen).values(due_at=bindparam("now"))
