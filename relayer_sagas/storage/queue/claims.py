"""Claiming due outbox rows, fairly among consumers."""

from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import zip_longest
from time import monotonic
from typing import Any

from sqlalchemy import Executable, bindparam, text

from relayer_sagas.storage.queue import order_groups
from relayer_sagas.storage.queue.outbox import new_claim
from relayer_sagas.storage.records import ROW_COLUMNS, Row
from relayer_sagas.storage.slot import Link
from relayer_sagas.storage.sql import as_json, columns, statement
from relayer_sagas.storage.tables import Tables
from relayer_sagas.storage.types import UtcDateTime

_REPLAN_SECONDS = 5.0
_IS_DUE = "due_at <= :now AND (claimed_until IS NULL OR claimed_until <= :now)"
# A row that still bears a claim was with a worker that died or stalled, and may be why. Or that worker is alive,
# and has just rolled back a slow attempt. So the row keeps its token, and is whoever's first acts on it.
_CLAIM = """UPDATE {outbox} SET claim = coalesce(claim, :claim), claimed_until = :until,
    starts = CASE WHEN claim IS NULL THEN starts ELSE coalesce(starts, 0) END"""
_RETURNED = (*ROW_COLUMNS, "due_at")

# The outbox swings between empty and huge faster than its statistics, so the planner is left only the index.
# A claim that a crash loses is simply made again, so it does not wait for the disk.
_SET_UP = text("""SELECT statement_timestamp(),
    set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
    set_config('jit', 'off', true), set_config('synchronous_commit', 'off', true),
    set_config('idle_in_transaction_session_timeout', '10s', true)""")


def claim_due(link: Link, quotas: Mapping[str, int], limit: int, lease: float) -> tuple[list[Row], int]:
    """Claim up to `limit` rows, each consumer's oldest in turn and no more than its quota.

    Returns the rows that may run, in the order they fell due, and how many were due, counting those now parked.
    """
    database, tables = link.database, link.database.tables
    values: dict[str, Any] = {"quotas": as_json(quotas), "limit": limit, "claim": new_claim()}
    if not database.is_postgres:
        seqs = _choose(link, quotas, values)
        if not seqs:
            return [], 0
        values["seqs"] = as_json(seqs)
    with link.transaction() as connection:
        if database.is_postgres:
            server_time: datetime = connection.execute(_SET_UP).scalar_one()
            now = database.given_time() or server_time.astimezone(UTC)
        else:
            now = database.now(connection)
        values.update(now=now, until=now + timedelta(seconds=lease))
        records = connection.execute(_claim(tables, database.is_postgres), values).all()
        rows = [Row.read(record) for record in sorted(records, key=lambda record: (record.due_at, record.seq))]
        for row in rows:
            row.lease = lease
        return order_groups.keep_heads(database, connection, rows, now), len(rows)


def refresh_plans(link: Link) -> None:
    """Under a backlog, plan afresh now and then: a plan made for an empty table reads all of a full one."""
    if not link.database.is_postgres:
        return
    info, now = link.connect().info, monotonic()
    if now - info.setdefault("relayer_planned_at", now - _REPLAN_SECONDS + 0.25) > _REPLAN_SECONDS:
        info["relayer_planned_at"] = now
        with link.transaction() as connection:
            connection.exec_driver_sql("DISCARD PLANS")


def _choose(link: Link, quotas: Mapping[str, int], values: dict[str, Any]) -> list[int]:
    """On SQLite, look before taking the write lock, so that an idle worker never holds it."""
    due = defaultdict(list)
    with link.transaction(write=False) as connection:
        now = link.database.now(connection)
        for consumer, seq in connection.execute(_find_due(link.database.tables), values | {"now": now}):
            due[consumer].append(seq)
    turns = zip_longest(*(due[consumer][:quota] for consumer, quota in quotas.items()))
    return [seq for turn in turns for seq in turn if seq is not None][: values["limit"]]


@cache
def _find_due(tables: Tables) -> Executable:
    sql = f"""SELECT found.consumer, found.seq FROM json_each(:quotas) AS quota CROSS JOIN {{outbox}} AS found
        WHERE found.seq IN (
            SELECT seq FROM {{outbox}} WHERE consumer = quota.key AND {_IS_DUE} ORDER BY due_at, seq LIMIT :limit)
        ORDER BY found.due_at, found.seq"""
    return statement(tables, sql).bindparams(bindparam("now", type_=UtcDateTime))


@cache
def _claim(tables: Tables, is_postgres: bool) -> Executable:
    if is_postgres:
        # ARRAY() runs once whatever the plan; as a join, the limited query could run for each row.
        chosen = f"""seq = ANY (ARRAY(
            SELECT seq FROM (
                SELECT due.seq, quota.ordinality,
                    row_number() OVER (PARTITION BY quota.ordinality ORDER BY due.due_at, due.seq) AS turn
                FROM json_each_text(CAST(CAST(:quotas AS text) AS json)) WITH ORDINALITY AS quota, LATERAL (
                    SELECT seq, due_at FROM {{outbox}} WHERE consumer = quota.key AND {_IS_DUE}
                    ORDER BY due_at, seq LIMIT CAST(quota.value AS integer) FOR UPDATE SKIP LOCKED) AS due
            ) AS turns ORDER BY turn, ordinality LIMIT :limit))"""
    else:
        chosen = f"seq IN (SELECT value FROM json_each(:seqs)) AND {_IS_DUE}"
    claiming = statement(tables, f"{_CLAIM} WHERE {chosen} RETURNING {', '.join(_RETURNED)}")
    claiming = claiming.bindparams(bindparam("now", type_=UtcDateTime), bindparam("until", type_=UtcDateTime))
    return claiming.columns(**{column.name: column.type for column in columns(tables.outbox, _RETURNED)})
