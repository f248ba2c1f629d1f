"""Claiming due outbox rows, fairly among consumers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from functools import cache
from itertools import zip_longest
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Executable,
    Integer,
    TextClause,
    bindparam,
    case,
    func,
    or_,
    select,
    text,
    update,
)
from sqlalchemy import Row as Record

from relayer_sagas.storage import locking
from relayer_sagas.storage.locking import by_index
from relayer_sagas.storage.queue import order_groups, pauses
from relayer_sagas.storage.queue.outbox import new_claim
from relayer_sagas.storage.records import Claimed, ClaimRequest, Position, Skip, Stored, read_queued
from relayer_sagas.storage.sql import beyond, columns, statement
from relayer_sagas.storage.tables import QUEUED_COLUMNS, Tables
from relayer_sagas.storage.types import UtcDateTime

_IS_FREE = "(claimed_until IS NULL OR claimed_until <= :now)"
IS_READY = f"(due_at <= :now OR lane IS NOT NULL) AND {_IS_FREE}"
IS_URGENT = text("priority > 0")  # as the index has it, and not as a parameter
IS_UNPAUSED = "NOT EXISTS (SELECT 1 FROM {pauses} WHERE name = quota.key)"
_OWN = f"""SELECT seq, -coalesce(priority, 0) AS rank, coalesce(due_at, ready_at) AS since FROM {{outbox}}
    WHERE consumer = quota.key AND {_IS_FREE}"""
_INSTANT = timedelta(microseconds=1)

# A row that still bears a claim was with a worker that died or stalled, and may be why. Or that worker is alive,
# and has just rolled back a slow attempt. So the row keeps its token, and is whoever's first acts on it.
# `starts` is set first, for databases whose assignments see the ones before.
_CLAIM = """UPDATE {outbox} SET starts = CASE WHEN claim IS NULL THEN starts ELSE coalesce(starts, 0) END,
    claim = coalesce(claim, :claim), claimed_until = :until, due_at = coalesce(due_at, ready_at), lane = NULL"""

# Rows are locked until the last of them has reached the worker, so only small bodies come with their claim.
_SMALL = 2048
_SIZE = "length(body) + coalesce(length(headers), 0)"
_COMPUTED = {name: f"CASE WHEN {_SIZE} <= {_SMALL} THEN {name} END AS {name}" for name in ("body", "headers")}
_RETURNED = (*QUEUED_COLUMNS, "due_at")
_RETURNED_SQL = ", ".join([*(_COMPUTED.get(name, name) for name in _RETURNED), f"{_SIZE} AS size"])


def candidates(of_all: str = "", of_due: str = "") -> tuple[str, ...]:
    """A consumer's next rows are among the first of these: what is due, waits in a lane, or is due and urgent.

    The arguments are further conditions, each beginning with AND.
    """
    return (
        f"{_OWN}{of_all} AND due_at <= :now{of_due} ORDER BY due_at, seq",
        f"{_OWN}{of_all} AND lane IS NOT NULL ORDER BY lane, ready_at, seq",
        f"{_OWN}{of_all} AND due_at <= :now AND {IS_URGENT} ORDER BY due_at",
    )


def values(request: ClaimRequest, now: datetime) -> dict[str, Any]:
    """For `IS_READY` and the claiming statements."""
    return {"claim": new_claim(), "now": now, "until": now + timedelta(seconds=request.lease)}


def take_turns(request: ClaimRequest, due: Mapping[str, Sequence[int]]) -> list[int]:
    turns = zip_longest(*(due[consumer][:quota] for consumer, quota in request.quotas.items()))
    return [seq for turn in turns for seq in turn if seq is not None][: request.limit]


def lock_and_claim(tables: Tables, connection: Connection, request: ClaimRequest, now: datetime) -> Claimed:
    outbox, skip = tables.outbox, request.skip
    where = [or_(outbox.c.claimed_until.is_(None), outbox.c.claimed_until <= now)]
    where += [or_(outbox.c.subject.is_(None), outbox.c.subject.not_in(skip.saga_ids))] if skip else []
    since = func.coalesce(outbox.c.due_at, outbox.c.ready_at)
    own = select(outbox.c.seq, -func.coalesce(outbox.c.priority, 0), since).where(*where)
    is_due = outbox.c.due_at <= now
    by_name = {
        "due": own.where(is_due, *(_after(tables, skip) if skip else ())).order_by(outbox.c.due_at, outbox.c.seq),
        "lane": own.where(outbox.c.lane.is_not(None)).order_by(outbox.c.lane, outbox.c.ready_at, outbox.c.seq),
        "urgent": own.where(is_due, IS_URGENT).order_by(outbox.c.due_at),
    }
    due = {}
    for consumer, quota in request.quotas.items():
        found = set[tuple[int, datetime, int]]()
        for index, each in by_name.items():
            query = each.where(outbox.c.consumer == consumer, pauses.lacks(tables, consumer))
            locked = locking.lock(
                connection, by_index(query, outbox, f"relayer_outbox_{index}"), limit=quota, skips=True
            )
            found.update((rank, moment, seq) for seq, rank, moment in locked)
        due[consumer] = [seq for _, _, seq in sorted(found)]
    records = claim_locked(tables, connection, request, take_turns(request, due), now)
    skipped_to = skip.after if skip else None
    if skip and (until := looked_to(request, records, now)):
        skipped_to = _last_skipped(tables, connection, next(iter(request.quotas)), skip, until)
    return finish(tables, connection, records, request, now)._replace(skipped_to=skipped_to)


def looked_to(request: ClaimRequest, records: Sequence[Record[Any]], now: datetime) -> datetime | None:
    """Until when the claim saw every due row. None if it took rows by priority, which may have come from anywhere."""
    if any(record.priority for record in records):
        return None
    return max(record.due_at for record in records) - _INSTANT if len(records) == request.limit else now


def claim_locked(
    tables: Tables, connection: Connection, request: ClaimRequest, seqs: Sequence[int], now: datetime
) -> Sequence[Record[Any]]:
    claiming, reading = _by_number(tables)
    given, records = values(request, now), list[Record[Any]]()
    for some in locking.in_pieces(seqs):
        connection.execute(claiming, {"token": given["claim"], "until": given["until"], "seqs": some})
        records += connection.execute(reading, {"seqs": some})
    return records


@cache
def _by_number(tables: Tables) -> tuple[Executable, Executable]:
    """As `_CLAIM` and `_RETURNED_SQL`."""
    outbox, row = tables.outbox, tables.outbox.c
    chosen = row.seq.in_(bindparam("seqs", expanding=True))
    changes: dict[str, Any] = {
        "starts": case((row.claim.is_(None), row.starts), else_=func.coalesce(row.starts, 0)),
        "claim": func.coalesce(row.claim, bindparam("token", type_=row.claim.type)),
        "claimed_until": bindparam("until"),
        "due_at": func.coalesce(row.due_at, row.ready_at),
        "lane": None,
    }
    size = func.length(row.body, type_=Integer) + func.coalesce(func.length(row.headers), 0)
    read = (case((size <= _SMALL, row[name])).label(name) if name in _COMPUTED else row[name] for name in _RETURNED)
    claiming = by_index(update(outbox).where(chosen).ordered_values(*changes.items()), outbox)
    return claiming, select(*read, size.label("size")).where(chosen)


def _after(tables: Tables, skip: Skip) -> list[ColumnElement[bool]]:
    return [beyond((tables.outbox.c.due_at, tables.outbox.c.seq), skip.after)] if skip.after else []


def _last_skipped(
    tables: Tables, connection: Connection, consumer: str, skip: Skip, until: datetime
) -> Position | None:
    outbox = tables.outbox
    where = (outbox.c.consumer == consumer, outbox.c.due_at <= until, outbox.c.subject.in_(skip.saga_ids))
    last = select(outbox.c.due_at, outbox.c.seq).where(*where, *_after(tables, skip))
    record = connection.execute(last.order_by(outbox.c.due_at.desc(), outbox.c.seq.desc()).limit(1)).first()
    return (record.due_at, record.seq) if record else skip.after


def _typed(tables: Tables, sql: TextClause) -> Executable:
    return sql.columns(size=Integer, **{column.name: column.type for column in columns(tables.outbox, _RETURNED)})


@cache
def returning(tables: Tables, chosen: str) -> Executable:
    """For a database with RETURNING: claim the rows that meet a condition, which mentions `:now`."""
    claiming = statement(tables, f"{_CLAIM} WHERE {chosen} RETURNING {_RETURNED_SQL}")
    claiming = claiming.bindparams(bindparam("now", type_=UtcDateTime), bindparam("until", type_=UtcDateTime))
    return _typed(tables, claiming)


def finish(
    tables: Tables, connection: Connection, records: Sequence[Record[Any]], request: ClaimRequest, now: datetime
) -> Claimed:
    """Read the claimed rows, and give back those that must wait for an earlier one of their order group."""
    rows = []
    for stored in sorted((record._mapping for record in records), key=_place):
        has_body = stored["body"] is not None
        rows.append(row := read_queued(stored if has_body else {**stored, "body": b""}))
        row.lease, row.size, row.has_body = request.lease, stored["size"], has_body
        if row.starts is not None:
            row.taken_until = now + timedelta(seconds=request.lease)
    return Claimed(order_groups.keep_heads(tables, connection, rows, now), Counter(row.consumer for row in rows))


def _place(stored: Stored) -> tuple[int, datetime, int]:
    return -(stored["priority"] or 0), stored["due_at"], stored["seq"]
