"""All of a transaction's closing writes as one statement.

A worker's time goes to each round trip and each parameter, far more than to what they carry. So each kind of write is
a CTE, and their rows travel as one JSON value. Names have a prefix, lest they hide a state's table or column.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from sqlalchemy import Executable, literal_column, select
from sqlalchemy.sql.expression import ColumnElement

from relayer_sagas.storage.postgres.json_rows import declared, decoded
from relayer_sagas.storage.queue.writes import replaced_timeouts, with_parking
from relayer_sagas.storage.records import WriteSet
from relayer_sagas.storage.sql import ctes
from relayer_sagas.storage.tables import ADDRESSED_COLUMNS, Tables, tables_in

Parts = dict[str, list[Any]]

_STATEMENT_BYTES = 16 * 2**20
_OUTBOX, _HISTORY = tables_in(None).outbox, tables_in(None).history
_HISTORY_COLUMNS = [column.name for column in _HISTORY.columns if not column.primary_key]


def _among(part: str) -> str:
    return f"subject = ANY (ARRAY(SELECT jsonb_array_elements_text(parts -> '{part}') FROM relayer_given))"


def _named(table: str, key: str, name: str, *, where: str = "", locking: str = "OFFSET 0") -> str:
    """One look in the index for each timeout, however many its saga has. Either ending keeps the planner to that."""
    found = f"SELECT {key} FROM {table} WHERE subject = of_saga AND {name} = of_name {locking}"
    return f"{key} = ANY (ARRAY(SELECT found.{key} FROM relayer_named, LATERAL ({found}) AS found {where}))"


def _lockable(where: str) -> str:
    """A claimed row may be running, and waiting for the state that this transaction holds. It finds out by itself."""
    return f"ARRAY(SELECT seq FROM {{outbox}} WHERE {where} FOR UPDATE SKIP LOCKED)"


def _unlocked(where: str) -> str:
    return f"seq = ANY ({_lockable(where)})"


def _delete_timers(where: str) -> str:
    return f"DELETE FROM {{outbox}} WHERE {_unlocked(f'timeout IS NOT NULL AND {where}')}"


_GIVEN = """SELECT CAST(CAST(:relayer_parts AS text) AS jsonb) AS parts,
    coalesce(CAST(:relayer_now AS timestamptz), statement_timestamp()) AS now OFFSET 0"""
_IS_SET_AGAIN = """coalesce((SELECT parts -> 'replaced' FROM relayer_given), '[]')
    @> jsonb_build_array(jsonb_build_object('of_saga', subject, 'of_name', name))"""
_IS_HELD = f"held_since IS NOT NULL AND claim IS NULL AND {_among('changed')}"
_PARTS = {
    # As `leftovers.remove`. One statement must not both delete a timeout's row and set it again.
    "started": {
        "relayer_old_history": f"DELETE FROM {{history}} WHERE {_among('started')}",
        "relayer_old_timeouts": f"DELETE FROM {{timeouts}} WHERE {_among('started')} AND NOT {_IS_SET_AGAIN}",
        "relayer_old_rows": f"""DELETE FROM {{outbox}} WHERE seq = ANY (
            {_lockable(f"timeout IS NOT NULL AND {_among('started')}")}
            || {_lockable(f"undo IS NOT NULL AND {_among('started')}")})""",
        "relayer_old_letters": f"""DELETE FROM {{dead_letters}}
            WHERE {_among("started")} AND (timeout IS NOT NULL OR undo IS NOT NULL)""",
    },
    "ended": {
        "relayer_ended": f"DELETE FROM {{timeouts}} WHERE {_among('ended')}",
        "relayer_ended_timers": _delete_timers(_among("ended")),
    },
    "replaced": {
        "relayer_named": """SELECT named.* FROM relayer_given,
            jsonb_to_recordset(parts -> 'replaced') AS named (of_saga text, of_name text, id text)""",
        "relayer_old_timers": "DELETE FROM {outbox} WHERE "
        + _named("{outbox}", "seq", "timeout", locking="FOR UPDATE SKIP LOCKED"),
        "relayer_cancelled": "DELETE FROM {timeouts} WHERE "
        + _named("{timeouts}", "ctid", "name", where="WHERE id IS NULL"),
        "relayer_made_current": """INSERT INTO {timeouts} (subject, name, message_id)
            SELECT * FROM relayer_named WHERE id IS NOT NULL
            ON CONFLICT (subject, name) DO UPDATE SET message_id = excluded.message_id""",
    },
    "changed": {
        "relayer_woken": f"""UPDATE {{outbox}} SET due_at = (SELECT now FROM relayer_given)
            WHERE {_unlocked(f"{_IS_HELD} AND due_at > (SELECT now FROM relayer_given)")} RETURNING consumer"""
    },
    "history": {
        "relayer_recorded": f"""INSERT INTO {{history}} ({", ".join(_HISTORY_COLUMNS)})
            SELECT {decoded(_HISTORY_COLUMNS)}
            FROM relayer_given, jsonb_to_recordset(parts -> 'history') AS ({declared(_HISTORY, _HISTORY_COLUMNS)})"""
    },
    "sends": {
        "relayer_sent": f"""INSERT INTO {{outbox}}
                ({", ".join(ADDRESSED_COLUMNS)}, created_at, due_at, claim, claimed_until)
            SELECT {decoded(ADDRESSED_COLUMNS)}, now,
                CASE WHEN NOT parked THEN coalesce(at, now + make_interval(secs => delay)) END,
                claim, statement_timestamp() + make_interval(secs => lease)
            FROM relayer_given, jsonb_to_recordset(parts -> 'sends') AS (
                {declared(_OUTBOX, ADDRESSED_COLUMNS)},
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


def parts_of(work: WriteSet) -> Parts:
    sends = []
    for row, is_parked in with_parking(work.sends):
        values = row.values()
        values.update(at=row.at, delay=row.delay, parked=is_parked)
        if row.claim is not None:
            values.update(claim=row.claim, lease=row.lease)
        sends.append(values)
    parts: Parts = {
        "started": work.started,
        "ended": work.ended,
        "replaced": replaced_timeouts(work),
        "changed": work.changed,
        "history": [entry.values() for entry in work.history],
        "sends": sends,
    }
    return {name: part for name, part in parts.items() if part}


def pieces(parts: Parts) -> Iterator[Parts]:
    """Split large writes, since a parameter holds at most 1 GB. New rows come last, after what cancels old ones."""
    piece = {name: part for name, part in parts.items() if name not in ("history", "sends")}
    size = 0
    for name in ("history", "sends"):
        for values in parts.get(name, ()):
            if size > _STATEMENT_BYTES:
                yield piece
                piece, size = {}, 0
            piece.setdefault(name, []).append(values)
            size += len(values["body"]) + 500
    yield piece


@lru_cache(maxsize=1024)
def merged(tables: Tables, names: tuple[str, ...], saved: ColumnElement[Any] | None) -> Executable:
    """It returns `saved`, the consumers of the rows it woke, the claimed send's sequence, and the notifications sent.

    `saved` writes a state. It is read first, so the state is locked before any other row is touched, as after a flush.
    """
    steps = {"relayer_given": _GIVEN}
    for name in names:
        steps |= _PARTS[name]
    results: list[ColumnElement[Any]] = [
        literal_column(sql if name in names else "NULL") for name, sql in _RESULTS.items()
    ]
    first = literal_column("NULL") if saved is None else saved
    labelled = (result.label(f"result_{index}") for index, result in enumerate([first, *results]))
    return select(*labelled).add_cte(*ctes(tables, steps))
