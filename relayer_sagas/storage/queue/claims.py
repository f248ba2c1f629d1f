"""Claiming due outbox rows, fairly among consumers."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from functools import cache
from itertools import zip_longest
from operator import itemgetter
from typing import Any

from sqlalchemy import Connection, Executable, bindparam, or_, select
from sqlalchemy import Row as Record

from relayer_sagas.storage.queue import order_groups
from relayer_sagas.storage.queue.outbox import new_claim
from relayer_sagas.storage.records import Claimed, ClaimRequest, read_queued
from relayer_sagas.storage.sql import columns, statement
from relayer_sagas.storage.tables import QUEUED_COLUMNS, Tables
from relayer_sagas.storage.types import UtcDateTime

IS_DUE = "due_at <= :now AND (claimed_until IS NULL OR claimed_until <= :now)"

# A row that still bears a claim was with a worker that died or stalled, and may be why. Or that worker is alive,
# and has just rolled back a slow attempt. So the row keeps its token, and is whoever's first acts on it.
# `starts` is set first, for databases whose assignments see the ones before.
_CLAIM = """UPDATE {outbox} SET starts = CASE WHEN claim IS NULL THEN starts ELSE coalesce(starts, 0) END,
    claim = coalesce(claim, :claim), claimed_until = :until"""
_RETURNED = (*QUEUED_COLUMNS, "due_at")


def values(request: ClaimRequest, now: datetime) -> dict[str, Any]:
    """For `IS_DUE` and the claiming statements."""
    return {"claim": new_claim(), "now": now, "until": now + timedelta(seconds=request.lease)}


def take_turns(request: ClaimRequest, due: Mapping[str, Sequence[int]]) -> list[int]:
    turns = zip_longest(*(due[consumer][:quota] for consumer, quota in request.quotas.items()))
    return [seq for turn in turns for seq in turn if seq is not None][: request.limit]


def lock_and_claim(
    tables: Tables, connection: Connection, request: ClaimRequest, now: datetime
) -> Sequence[Record[Any]]:
    outbox = tables.outbox
    is_due = (outbox.c.due_at <= now, or_(outbox.c.claimed_until.is_(None), outbox.c.claimed_until <= now))
    oldest = select(outbox.c.seq).where(*is_due).order_by(outbox.c.due_at, outbox.c.seq)
    oldest = oldest.with_for_update(skip_locked=True)
    due = {
        consumer: connection.scalars(oldest.where(outbox.c.consumer == consumer).limit(quota)).all()
        for consumer, quota in request.quotas.items()
    }
    if not (seqs := take_turns(request, due)):
        return []
    claiming = statement(tables, f"{_CLAIM} WHERE seq IN :seqs")
    claiming = claiming.bindparams(bindparam("seqs", expanding=True), bindparam("until", type_=UtcDateTime))
    connection.execute(claiming, values(request, now) | {"seqs": seqs})
    return connection.execute(select(*columns(outbox, _RETURNED)).where(outbox.c.seq.in_(seqs))).all()


@cache
def returning(tables: Tables, chosen: str) -> Executable:
    """For a database with RETURNING: claim the rows that meet a condition, which mentions `:now`."""
    claiming = statement(tables, f"{_CLAIM} WHERE {chosen} RETURNING {', '.join(_RETURNED)}")
    claiming = claiming.bindparams(bindparam("now", type_=UtcDateTime), bindparam("until", type_=UtcDateTime))
    return claiming.columns(**{column.name: column.type for column in columns(tables.outbox, _RETURNED)})


def finish(
    tables: Tables, connection: Connection, records: Sequence[Record[Any]], request: ClaimRequest, now: datetime
) -> Claimed:
    """Read the claimed rows, and give back those that must wait for an earlier one of their order group."""
    rows = list(map(read_queued, sorted((record._mapping for record in records), key=itemgetter("due_at", "seq"))))
    for row in rows:
        row.lease = request.lease
    return Claimed(order_groups.keep_heads(tables, connection, rows, now), len(rows))
