"""On PostgreSQL, all of a transaction's closing writes as one statement.

A worker's time goes to each round trip and each parameter, far more than to what they carry. So each kind of write is
a CTE, and their rows travel as one JSON value. Names have a prefix, lest they hide a state's table or column.
"""

from functools import lru_cache
from typing import Any

from sqlalchemy import Executable, func, literal_column, select, text
from sqlalchemy.sql.expression import ColumnElement

from relayer_sagas.storage.postgres.fast.updates import Shape, update_one
from relayer_sagas.storage.records import ADDRESSED_COLUMNS, ENVELOPE_COLUMNS
from relayer_sagas.storage.sql import ctes
from relayer_sagas.storage.tables import Tables

_ENVELOPE_RECORD = """message_id text, type text, body text, version integer, source text, correlation_id text,
    causation_id text, tenant text, headers text, consumer text, subject text"""
_HISTORY_COLUMNS = (*ENVELOPE_COLUMNS, "consumer", "subject", "role", "outcome", "status", "reason", "sent")


def _decoded(names: tuple[str, ...]) -> str:
    return ", ".join("decode(body, 'hex')" if name == "body" else name for name in names)


def _among(part: str) -> str:
    return f"subject = ANY (ARRAY(SELECT jsonb_array_elements_text(parts -> '{part}') FROM relayer_given))"


def _named(column: str, where: str = "") -> str:
    pairs = f"SELECT of_subject, of_name FROM relayer_named {where}"
    return f"subject = ANY (ARRAY(SELECT of_subject FROM relayer_named)) AND (subject, {column}) IN ({pairs})"


def _unlocked(where: str) -> str:
    """A claimed row may be running, and waiting for the state that this transaction holds. It finds out by itself."""
    return f"seq = ANY (ARRAY(SELECT seq FROM {{outbox}} WHERE {where} FOR UPDATE SKIP LOCKED))"


def _delete_timers(where: str) -> str:
    return f"DELETE FROM {{outbox}} WHERE {_unlocked(f'timeout IS NOT NULL AND {where}')}"


_GIVEN = """SELECT CAST(CAST(:relayer_parts AS text) AS jsonb) AS parts,
    coalesce(CAST(:relayer_now AS timestamptz), statement_timestamp()) AS now OFFSET 0"""
_PARTS = {
    "ended": {
        "relayer_ended": f"DELETE FROM {{timeouts}} WHERE {_among('ended')}",
        "relayer_ended_timers": _delete_timers(_among("ended")),
    },
    "replaced": {
        "relayer_named": """SELECT named.* FROM relayer_given,
            jsonb_to_recordset(parts -> 'replaced') AS named (of_subject text, of_name text, id text)""",
        "relayer_old_timers": _delete_timers(_named("timeout")),
        "relayer_cancelled": f"DELETE FROM {{timeouts}} WHERE {_named('name', 'WHERE id IS NULL')}",
        "relayer_made_current": """INSERT INTO {timeouts} (subject, name, message_id)
            SELECT * FROM relayer_named WHERE id IS NOT NULL
            ON CONFLICT (subject, name) DO UPDATE SET message_id = excluded.message_id""",
    },
    "changed": {
        "relayer_woken": f"""UPDATE {{outbox}} SET due_at = (SELECT now FROM relayer_given)
            WHERE {_unlocked("held_since IS NOT NULL AND claim IS NULL AND " + _among("changed"))} RETURNING consumer"""
    },
    "history": {
        "relayer_recorded": f"""INSERT INTO {{history}} ({", ".join(_HISTORY_COLUMNS)}, recorded_at)
            SELECT {_decoded(_HISTORY_COLUMNS)}, recorded_at
            FROM relayer_given, jsonb_to_recordset(parts -> 'history') AS (
                {_ENVELOPE_RECORD}, role text, outcome text, status text, reason text, sent text,
                recorded_at timestamptz)"""
    },
    "sends": {
        "relayer_sent": f"""INSERT INTO {{outbox}}
                ({", ".join(ADDRESSED_COLUMNS)}, created_at, due_at, claim, claimed_until)
            SELECT {_decoded(ADDRESSED_COLUMNS)}, now,
                CASE WHEN NOT parked THEN coalesce(at, now + make_interval(secs => delay)) END,
                claim, statement_timestamp() + make_interval(secs => lease)
            FROM relayer_given, jsonb_to_recordset(parts -> 'sends') AS (
                {_ENVELOPE_RECORD}, key text, line text, timeout text, undo text,
                at timestamptz, delay float8, parked boolean, claim bigint, lease float8)
            RETURNING seq, claim"""
    },
    "notify": {},
}
_RESULTS = {
    "changed": "(SELECT array_agg(DISTINCT consumer) FROM relayer_woken)",
    "sends": "(SELECT max(seq) FROM relayer_sent WHERE claim IS NOT NULL)",
    "notify": """(SELECT count(pg_notify(value ->> 0, value ->> 1))
        FROM relayer_given, jsonb_array_elements(parts -> 'notify'))""",
}


@lru_cache(maxsize=1024)
def merged(tables: Tables, names: tuple[str, ...], shape: Shape | None) -> Executable:
    """It returns how many states it updated, the consumers of the rows it woke, and the claimed send's sequence."""
    steps = {"relayer_given": _GIVEN}
    for name in names:
        steps |= _PARTS[name]
    results: list[ColumnElement[Any]] = [
        literal_column(sql if name in names else "NULL") for name, sql in _RESULTS.items()
    ]
    saved: ColumnElement[Any] = literal_column("0")
    if shape is not None:
        # Read first, so the state is locked before any other row is touched, as it is after a flush.
        saved = (
            select(func.count())
            .select_from(update_one(shape).returning(text("1")).cte("relayer_saved"))
            .scalar_subquery()
        )
    labelled = (result.label(f"result_{index}") for index, result in enumerate([saved, *results]))
    return select(*labelled).add_cte(*ctes(tables, steps))
