"""Claiming in one statement, whatever the table's statistics say."""

from collections.abc import Callable
from datetime import UTC, datetime
from time import monotonic

from sqlalchemy import Connection, text

from relayer_sagas.storage.connection import Transactions
from relayer_sagas.storage.postgres import limits
from relayer_sagas.storage.queue import claims
from relayer_sagas.storage.records import Claimed, ClaimRequest
from relayer_sagas.storage.sql import as_json
from relayer_sagas.storage.tables import Tables

_REPLAN_SECONDS = 5.0

# The outbox swings between empty and huge faster than its statistics, so the planner is left only the index.
# A claim that a crash loses is simply made again, so it does not wait for the disk.
_SET_UP = text(f"""SELECT statement_timestamp(),
    set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
    set_config('jit', 'off', true), set_config('synchronous_commit', 'off', true), {limits.OF_WRITING}""")

# ARRAY() runs once whatever the plan; as a join, the limited query could run for each row.
_SOME = "SELECT * FROM ({} LIMIT CAST(quota.value AS integer) FOR UPDATE SKIP LOCKED) AS found"
_CHOSEN = f"""seq = ANY (ARRAY(
    SELECT seq FROM (
        SELECT due.seq, quota.ordinality, CAST(quota.value AS integer) AS most,
            row_number() OVER (PARTITION BY quota.ordinality ORDER BY due.rank, due.since, due.seq) AS turn
        FROM (
            SELECT * FROM json_each_text(CAST(CAST(:quotas AS text) AS json)) WITH ORDINALITY AS quota
            WHERE {claims.IS_UNPAUSED} OFFSET 0
        ) AS quota, LATERAL ({" UNION ".join(map(_SOME.format, claims.CANDIDATES))}) AS due
    ) AS turns WHERE turn <= most ORDER BY turn, ordinality LIMIT :limit))"""


def prepare(connection: Connection, given_time: Callable[[], datetime | None]) -> datetime:
    server_time: datetime = connection.execute(_SET_UP).scalar_one()
    return given_time() or server_time.astimezone(UTC)


def claim(
    tables: Tables, slot: Transactions, request: ClaimRequest, given_time: Callable[[], datetime | None]
) -> Claimed:
    with slot.transaction(sets_limits=True) as connection:
        now = prepare(connection, given_time)
        if request.skip:
            return claims.lock_and_claim(tables, connection, request, now)
        values = claims.values(request, now) | {"quotas": as_json(request.quotas), "limit": request.limit}
        records = connection.execute(claims.returning(tables, _CHOSEN), values).all()
        return claims.finish(tables, connection, records, request, now)


def refresh_plans(slot: Transactions) -> None:
    """Plan afresh now and then: a plan made for an empty table reads all of a full one."""
    info, now = slot.connect().info, monotonic()
    if now - info.setdefault("relayer_planned_at", now - _REPLAN_SECONDS + 0.25) > _REPLAN_SECONDS:
        info["relayer_planned_at"] = now
        with slot.transaction() as connection:
            connection.exec_driver_sql("DISCARD PLANS")
