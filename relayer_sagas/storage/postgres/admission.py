"""Admission in one statement, which also has the server enforce the time limit."""

from collections.abc import Sequence
from datetime import datetime
from functools import cache
from typing import Any

from sqlalchemy import Executable, Select, column, select, text

from relayer_sagas.storage.connection import Backend
from relayer_sagas.storage.postgres.limits import against_silence
from relayer_sagas.storage.records import Admission, QueuedMessage
from relayer_sagas.storage.sql import as_json, ctes, statement
from relayer_sagas.storage.tables import Tables
from relayer_sagas.storage.upserts import FINISH_IDENTITY, INSERT_IDENTITY

# The server ends an idle transaction a little after the time limit, which leaves a live worker time to record it first.
_SERVER_GRACE_MS = 1500
_LONGEST_MS = 2**31 - 1 - _SERVER_GRACE_MS

_NOW = "coalesce(CAST(:now AS timestamptz), now())"
_SET_UP = f"""now() AS began, pg_backend_pid() AS pid,
    set_config('statement_timeout', :limit, true), {against_silence(":idle")}"""
_IS_UNPAUSED = "NOT EXISTS (SELECT FROM {pauses} WHERE name = :pausable)"
_RESULT = ("taken", "admitted", "began", "pid")

LIMIT_TIME = text(f"SELECT {_SET_UP}")


def limits(time_limit: float) -> dict[str, Any]:
    limit = min(int(time_limit * 1000) + 1, _LONGEST_MS)
    return {"limit": str(limit), "idle": str(limit + _SERVER_GRACE_MS)}


def values(rows: Sequence[QueuedMessage], time_limit: float, now: datetime | None) -> dict[str, Any]:
    """For `of_one` or `of_many`, by the number of rows."""
    given = [{"seq": row.seq, "claim": row.claim, "id": row.envelope.id, "scope": row.scope} for row in rows]
    shared = limits(time_limit) | {"now": now, "consumer": rows[0].consumer}
    shared["pausable"] = "" if rows[0].has_run else rows[0].consumer
    return shared | (given[0] if len(rows) == 1 else {"rows": as_json(given)})


def read(record: Sequence[Any], rows: Sequence[QueuedMessage]) -> tuple[list[Admission], Backend]:
    taken, admitted, began, pid = record[: len(_RESULT)]
    if len(rows) == 1:
        admissions = [Admission.ADMITTED if admitted else Admission.DUPLICATE if taken else Admission.LOST]
    else:
        found = dict.fromkeys(taken, Admission.DUPLICATE) | dict.fromkeys(admitted, Admission.ADMITTED)
        admissions = [found.get(row.seq, Admission.LOST) for row in rows]
    return admissions, Backend(pid, began)


@cache
def of_one(tables: Tables) -> Select[Any]:
    seq = "CAST(:seq AS bigint)"
    steps = {
        "relayer_removed": f"""DELETE FROM {{outbox}}
            WHERE seq = {seq} AND claim = CAST(:claim AS bigint) AND {_IS_UNPAUSED} RETURNING 1""",
        "relayer_taken": f"SELECT WHERE ({seq} IS NULL AND {_IS_UNPAUSED}) OR EXISTS (SELECT FROM relayer_removed)",
        "relayer_admitted": f"""{INSERT_IDENTITY} SELECT :id, :scope, :consumer, {_NOW}, NULL FROM relayer_taken
            {FINISH_IDENTITY} WHERE known.pending = {seq} RETURNING 1""",
    }
    sql = f"""SELECT EXISTS (SELECT FROM relayer_taken) AS taken,
        EXISTS (SELECT FROM relayer_admitted) AS admitted, {_SET_UP}"""
    result = text(f"{sql} OFFSET 0").columns(*map(column, _RESULT)).subquery("relayer_admission")
    return select(*result.c).select_from(result).add_cte(*ctes(tables, steps))


@cache
def of_many(tables: Tables) -> Executable:
    sql = f"""
    WITH given AS (
        SELECT * FROM json_to_recordset(CAST(CAST(:rows AS text) AS json))
        AS (seq bigint, claim bigint, id text, scope text)),
    taken AS (
        DELETE FROM {{outbox}}
        WHERE seq = ANY (ARRAY(SELECT seq FROM given)) AND ((seq, claim) IN (SELECT seq, claim FROM given)) IS TRUE
            AND {_IS_UNPAUSED}
        RETURNING seq),
    admitted AS (
        {INSERT_IDENTITY} SELECT id, scope, :consumer, {_NOW}, NULL
        FROM given WHERE (seq IN (SELECT seq FROM taken)) IS TRUE
        {FINISH_IDENTITY} WHERE known.pending IN (SELECT seq FROM taken) RETURNING message_id, scope)
    SELECT ARRAY(SELECT seq FROM taken),
        ARRAY(SELECT seq FROM given WHERE ((id, scope) IN (SELECT message_id, scope FROM admitted)) IS TRUE),
        {_SET_UP}"""
    return statement(tables, sql).columns(*map(column, (*_RESULT, "limited", "idle", "sent", "marked")))
