"""Claiming in one statement, whatever the table's statistics say."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import cache
from time import monotonic

from sqlalchemy import Connection, Executable, text

from relayer_sagas.storage.connection import Transactions
from relayer_sagas.storage.postgres import limits
from relayer_sagas.storage.queue import claims
from relayer_sagas.storage.records import Claimed, ClaimRequest
from relayer_sagas.storage.sql import as_json, statement
from relayer_sagas.storage.tables import Tables
from relayer_sagas.storage.types import UtcDateTime

_REPLAN_SECONDS = 5.0

# The outbox swings between empty and huge faster than its statistics, so the planner is left only the index.
# A claim that a crash loses is simply made again, so it does not wait for the disk.
_SET_UP = text(f"""SELECT statement_timestamp(),
    set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
    set_config('jit', 'off', true), set_config('synchronous_commit', 'off', true), {limits.OF_WRITING}""")

_SOME = "SELECT * FROM ({} LIMIT CAST(quota.value AS integer) FOR UPDATE SKIP LOCKED) AS found"
# One parameter for hundreds of sagas. Under IS TRUE, it is hashed once, and the planner can make no join of it.
_IS_SKIPPED = "(subject IN (SELECT json_array_elements_text(CAST(CAST(:skipped AS text) AS json)))) IS TRUE"
_IS_BEYOND = "(due_at, seq) > (CAST(:after_due AS timestamptz), CAST(:after_seq AS bigint))"
_LAST_SKIPPED = f"""SELECT due_at, seq FROM {{outbox}}
    WHERE consumer = :consumer AND due_at <= :until AND {_IS_BEYOND} AND {_IS_SKIPPED}
    ORDER BY due_at DESC, seq DESC LIMIT 1"""
_START = (datetime.min.replace(tzinfo=UTC), 0)  # before every row


def _chosen(candidates: Iterable[str]) -> str:
    """ARRAY() runs once whatever the plan; as a join, the limited query could run for each row."""
    return f"""seq = ANY (ARRAY(
    SELECT seq FROM (
        SELECT due.seq, quota.ordinality, CAST(quota.value AS integer) AS most,
            row_number() OVER (PARTITION BY quota.ordinality ORDER BY due.rank, due.since, due.seq) AS turn
        FROM (
            SELECT * FROM json_each_text(CAST(CAST(:quotas AS text) AS json)) WITH ORDINALITY AS quota
            WHERE {claims.IS_UNPAUSED} OFFSET 0
        ) AS quota, LATERAL ({" UNION ".join(map(_SOME.format, candidates))}) AS due
    ) AS turns WHERE turn <= most ORDER BY turn, ordinality LIMIT :limit))"""


_FIRST = _chosen(claims.candidates())
_FIRST_UNSKIPPED = _chosen(claims.candidates(f" AND NOT ({_IS_SKIPPED})", f" AND {_IS_BEYOND}"))


def prepare(connection: Connection, given_time: Callable[[], datetime | None]) -> datetime:
    server_time: datetime = connection.execute(_SET_UP).scalar_one()
    return given_time() or server_time.astimezone(UTC)


def claim(
    tables: Tables, slot: Transactions, request: ClaimRequest, given_time: Callable[[], datetime | None]
) -> Claimed:
    with slot.transaction(sets_limits=True) as connection:
        now = prepare(connection, given_time)
        values = claims.values(request, now) | {"quotas": as_json(request.quotas), "limit": request.limit}
        if not (skip := request.skip):
            records = connection.execute(claims.returning(tables, _FIRST), values).all()
            return claims.finish(tables, connection, records, request, now)
        due, seq = skip.after or _START
        skipping = {"skipped": as_json(skip.saga_ids), "after_due": due, "after_seq": seq}
        records = connection.execute(claims.returning(tables, _FIRST_UNSKIPPED), values | skipping).all()
        skipped_to = skip.after
        if until := claims.looked_to(request, records, now):
            skipping |= {"consumer": next(iter(request.quotas)), "until": until}
            if last := connection.execute(_last_skipped(tables), skipping).first():
                skipped_to = (last.due_at, last.seq)
        return claims.finish(tables, connection, records, request, now)._replace(skipped_to=skipped_to)


@cache
def _last_skipped(tables: Tables) -> Executable:
    return statement(tables, _LAST_SKIPPED).columns(due_at=UtcDateTime)


def refresh_plans(slot: Transactions) -> None:
    """Plan afresh now and then: a plan made for an empty table reads all of a full one."""
    info, now = slot.connect().info, monotonic()
    if now - info.setdefault("relayer_planned_at", now - _REPLAN_SECONDS + 0.25) > _REPLAN_SECONDS:
        info["relayer_planned_at"] = now
        with slot.transaction() as connection:
            connection.exec_driver_sql("DISCARD PLANS")
