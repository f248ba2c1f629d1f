"""Claiming for a consumer whose tenants take turns, or that has limits.

A row that is ready to run waits in a lane, with those of its priority, limited step and tenant. It has no due time
there, so a lane that must wait costs a claim one step in an index, however long it is. Rows that fall due later, or
that a sender did not know to put in a lane, are moved there a page at a time.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cache, partial
from itertools import zip_longest
from math import ceil
from typing import Any

from sqlalchemy import Connection, Integer, bindparam, or_, select, update

from relayer_sagas.storage import locking
from relayer_sagas.storage.locking import by_index
from relayer_sagas.storage.queue import claims, pauses
from relayer_sagas.storage.records import Claimed, ClaimRequest, LaneRule, LaneTurns, lane_of
from relayer_sagas.storage.sql import statement
from relayer_sagas.storage.tables import Tables

_PAGE = 256  # of rows to move, and of lanes to look at
_FEW_LANES = 16


def has_any(tables: Tables, connection: Connection, consumer: str, now: datetime) -> bool:
    """Whether there may be something to claim."""
    return bool(connection.scalar(_statements(tables)["any"], {"of": consumer, "now": now}))


def first(tables: Tables, connection: Connection, consumer: str, most: int) -> list[str]:
    return _between(tables, connection, consumer, "", "~", most)


def _between(tables: Tables, connection: Connection, consumer: str, after: str, before: str, most: int) -> list[str]:
    query = _statements(tables)["distinct lanes" if locking.goes_by_key(connection) else "lanes"]
    return list(connection.scalars(query, {"of": consumer, "after": after, "before": before, "most": most}))


def claim(
    tables: Tables, connection: Connection, request: ClaimRequest, turns: LaneTurns, rule: LaneRule, now: datetime
) -> Claimed:
    """Rows of the highest priority that has any to give, from each lane in turn."""
    [(consumer, quota)] = request.quotas.items()
    has_more, seqs = _take_in(tables, connection, consumer, rule, now), list[int]()
    size = _PAGE if turns.meets_closed_lanes else max(quota, _FEW_LANES)
    for rank, lanes, is_whole in _pages(tables, connection, consumer, turns, size):
        open_lanes = list(filter(turns.is_open, lanes))
        turns.meets_closed_lanes = len(open_lanes) < len(lanes)
        seqs, turns.cursors[rank] = _pick(tables, connection, consumer, open_lanes, quota, now, lanes[-1])
        has_more |= bool(seqs) or not is_whole
        if seqs:
            break
    if seqs or not has_more:
        turns.wraps.clear()
    claimed = claims.finish(
        tables, connection, claims.claim_locked(tables, connection, request, seqs, now), request, now
    )
    claimed.rows.sort(key=lambda row: seqs.index(row.seq or 0))
    return Claimed(claimed.rows, {consumer: quota if has_more else 0})


def _take_in(tables: Tables, connection: Connection, consumer: str, rule: LaneRule, now: datetime) -> bool:
    """Returns whether more may be due."""
    steps, values = _statements(tables), {"of": consumer, "now": now}
    page = partial(locking.lock, connection, values=values, limit=_PAGE, skips=True)
    due = page(steps["due"])
    records = {*due, *page(steps["urgent"])} if len(due) == _PAGE else due
    if moves := [{"of": each.seq, "to": lane_of(rule, each.priority, each.type, each.tenant)} for each in records]:
        connection.execute(steps["move"], moves)
    return len(due) == _PAGE


def _pages(
    tables: Tables, connection: Connection, consumer: str, turns: LaneTurns, size: int
) -> Iterator[tuple[str, list[str], bool]]:
    """For each priority from the highest, its lanes that are next in turn, and whether all have now been seen."""
    between, passed = partial(_between, tables, connection, consumer), ""
    while head := between(passed, "~", size):
        rank = head[0].partition("\t")[0]
        passed = f"{rank}\n"  # a lane begins with its rank and a tab
        cursor, lanes = turns.cursors.get(rank, ""), [lane for lane in head if lane < passed]
        if len(lanes) < size:
            yield rank, sorted(lanes, key=lambda lane: lane <= cursor), True
            if len(head) == len(lanes):
                return
        elif len(later := between(max(cursor, rank), passed, size)) == size:
            yield rank, later, turns.wraps[rank] > 1
        else:
            turns.wraps[rank] += 1
            yield rank, list(dict.fromkeys([*later, *lanes]))[:size], turns.wraps[rank] > 1


def _pick(
    tables: Tables, connection: Connection, consumer: str, lanes: Sequence[str], quota: int, now: datetime, last: str
) -> tuple[list[int], str]:
    """Locked rows, interleaved, and the last lane that has had its turn."""
    found: list[Sequence[int]] = []
    for lane in lanes:
        most = min(ceil(quota / len(lanes)), quota - sum(map(len, found)))
        values = {"of": consumer, "in_lane": lane, "now": now}
        heads = locking.lock(connection, _statements(tables)["heads"], values, limit=most, skips=True)
        found.append([each.seq for each in heads])
        if sum(map(len, found)) == quota:
            last = lane
            break
    return [seq for turn in zip_longest(*found) for seq in turn if seq is not None], last


@cache
def _statements(tables: Tables) -> dict[str, Any]:
    outbox, now = tables.outbox, bindparam("now", type_=tables.outbox.c.due_at.type)
    is_own, is_free = (
        outbox.c.consumer == bindparam("of"),
        or_(outbox.c.claimed_until.is_(None), outbox.c.claimed_until <= now),
    )
    due = select(*outbox.c["seq", "priority", "type", "tenant"]).where(is_own, outbox.c.due_at <= now, is_free)
    heads = select(outbox.c.seq).where(is_own, outbox.c.lane == bindparam("in_lane"), is_free)
    heads = heads.order_by(outbox.c.ready_at, outbox.c.seq)
    first_due = due.with_only_columns(outbox.c.seq).order_by(outbox.c.due_at).limit(1).scalar_subquery()
    first_lane = select(outbox.c.lane).where(is_own, outbox.c.lane.is_not(None)).order_by(outbox.c.lane).limit(1)
    has_rows = or_(first_lane.scalar_subquery().is_not(None), first_due.is_not(None))
    following = (
        "SELECT lane FROM {{outbox}} WHERE consumer = :of AND lane > {} AND lane < :before ORDER BY lane LIMIT 1"
    )
    lanes = f"""WITH RECURSIVE found (name, place) AS (
            SELECT ({following.format(":after")}), 1
            UNION ALL SELECT ({following.format("found.name")}), place + 1 FROM found
            WHERE name IS NOT NULL AND place < :most)
        SELECT name FROM found WHERE name IS NOT NULL ORDER BY place"""
    # MySQL steps from lane to lane by itself, and cannot use an index for that recursion.
    distinct = select(outbox.c.lane).where(
        is_own, outbox.c.lane > bindparam("after"), outbox.c.lane < bindparam("before")
    )
    distinct = distinct.group_by(outbox.c.consumer, outbox.c.lane).order_by(outbox.c.consumer, outbox.c.lane)
    moved: list[Any] = [(outbox.c.ready_at, outbox.c.due_at), (outbox.c.due_at, None), (outbox.c.lane, bindparam("to"))]
    return {
        "any": select(has_rows & pauses.lacks(tables, bindparam("of"))),
        "due": by_index(due.order_by(outbox.c.due_at, outbox.c.seq), outbox, "relayer_outbox_due"),
        "urgent": by_index(due.where(claims.IS_URGENT).order_by(outbox.c.due_at), outbox, "relayer_outbox_urgent"),
        "move": update(outbox).where(outbox.c.seq == bindparam("of")).ordered_values(*moved),
        "lanes": statement(tables, lanes),
        "distinct lanes": by_index(distinct.limit(bindparam("most", type_=Integer)), outbox, "relayer_outbox_lane"),
        "heads": by_index(heads, outbox, "relayer_outbox_lane"),
    }
