"""All of a transaction's closing writes as one statement.

A worker's time goes to each round trip and each parameter, far more than to what they carry. So each kind of write is
a CTE, and their rows travel as one JSON value. Names have a prefix, lest they hide a state's table or column.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from sqlalchemy import Executable, literal_column, select
from sqlalchemy.sql.expression import ColumnElement

from relayer_sagas.messages.encryption import Cipher
from relayer_sagas.storage.postgres.json_rows import declared, decoded
from relayer_sagas.storage.queue.writes import replaced_timeouts, with_parking
from relayer_sagas.storage.records import WriteSet
from relayer_sagas.storage.sql import ctes
from relayer_sagas.storage.state import children
from relayer_sagas.storage.tables import ADDRESSED_COLUMNS, Tables, tables_in

Parts = dict[str, Any]

_STATEMENT_BYTES = 16 * 2**20
_OUTBOX, _HISTORY = tables_in(None).outbox, tables_in(None).history
_HISTORY_COLUMNS = [column.name for column in _HISTORY.columns if not column.primary_key]


def _listed(part: str) -> str:
    return f"ARRAY(SELECT jsonb_array_elements_text(parts -> '{part}') FROM relayer_given)"


def _sagas(part: str) -> str:
    return f"SELECT unnest({_listed(part)}) AS of_saga"  # which the planner takes for ten, and not a hundred


def _among(part: str) -> str:
    return f"subject = ANY ({_listed(part)})"


def _for_each(given: str, table: str, key: str, where: str) -> str:
    """The keys of each given saga's rows, by one look in an index.

    A claimed row may be running, and waiting for the state that this transaction holds. It finds out by itself.
    """
    ending = "FOR UPDATE SKIP LOCKED" if table == "outbox" else "OFFSET 0"
    found = f"SELECT {key} FROM {{{table}}} WHERE subject = of_saga AND {where} {ending}"
    return f"SELECT found.{key} AS found_key FROM ({given}) AS given, LATERAL ({found}) AS found"


def _changing(name: str, change: str, key: str, *found: str, returning: str = "") -> dict[str, str]:
    """If nothing was found the table is not read, as a small one would be from end to end."""
    keys = f"SELECT found_key FROM {name}_keys"
    chosen = f"EXISTS ({keys}) AND {key} = ANY (ARRAY({keys}))"
    return {f"{name}_keys": " UNION ALL ".join(found), name: f"{change} WHERE {chosen} {returning}"}


def _unqueue(name: str, given: str, *wheres: str) -> dict[str, str]:
    found = (_for_each(given, "outbox", "seq", where) for where in wheres)
    return _changing(name, "DELETE FROM {outbox}", "seq", *found)


def _left_over(table: str, key: str, where: str = "true") -> dict[str, str]:
    """With `_among`, a plan made while the table was small would read all of it for each saga that starts."""
    found = _for_each(_sagas("started"), table, key, where)
    return _changing(f"relayer_old_{table}", f"DELETE FROM {{{table}}}", key, found)


_GIVEN = """SELECT CAST(CAST(:relayer_parts AS text) AS jsonb) AS parts,
    coalesce(CAST(:relayer_now AS timestamptz), statement_timestamp()) AS now OFFSET 0"""
_IS_SET_AGAIN = """coalesce((SELECT parts -> 'replaced' FROM relayer_given), '[]')
    @> jsonb_build_array(jsonb_build_object('of_saga', subject, 'of_name', name))"""
# One that is already due stays as it is, or each change would rewrite them all. The latest is looked at first, since a
# bitmap scan would pass the dead index entries of all that it woke before, each time.
_IS_ASLEEP = """held_since IS NOT NULL AND claim IS NULL AND due_at > (SELECT now FROM relayer_given)
    AND (SELECT now FROM relayer_given) < (
        SELECT due_at FROM {outbox} WHERE subject = of_saga AND held_since IS NOT NULL AND due_at IS NOT NULL
        ORDER BY due_at DESC LIMIT 1)"""
_NOTICE = {
    **children.NOTICE_COPIES,
    **{
        name: repr(value.decode() if isinstance(value, bytes) else value)
        for name, value in children.NOTICE_VALUES.items()
    },
    **dict.fromkeys(("created_at", "due_at"), "(SELECT now FROM relayer_given)"),
}
_PARTS = {
    # As `leftovers.remove`. One statement must not both delete a timeout's row and set it again.
    "started": {
        **_left_over("history", "seq"),
        "relayer_old_timeouts": f"DELETE FROM {{timeouts}} WHERE {_among('started')} AND NOT {_IS_SET_AGAIN}",
        **_left_over("progress", "subject"),
        **_unqueue(
            "relayer_old_rows", _sagas("started"), "timeout IS NOT NULL", "undo IS NOT NULL", "step IS NOT NULL"
        ),
        **_left_over("dead_letters", "seq", "(timeout IS NOT NULL OR undo IS NOT NULL OR step IS NOT NULL)"),
    },
    "ended": {
        "relayer_ended": f"DELETE FROM {{timeouts}} WHERE {_among('ended')}",
        **_unqueue("relayer_ended_timers", _sagas("ended"), "timeout IS NOT NULL"),
    },
    "replaced": {
        "relayer_named": """SELECT named.* FROM relayer_given,
            jsonb_to_recordset(parts -> 'replaced') AS named (of_saga text, of_name text, id text)""",
        **_unqueue("relayer_old_timers", "SELECT * FROM relayer_named", "timeout = of_name"),
        **_changing(
            "relayer_cancelled",
            "DELETE FROM {timeouts}",
            "ctid",
            _for_each("SELECT * FROM relayer_named WHERE id IS NULL", "timeouts", "ctid", "name = of_name"),
        ),
        "relayer_made_current": """INSERT INTO {timeouts} (subject, name, message_id)
            SELECT * FROM relayer_named WHERE id IS NOT NULL
            ON CONFLICT (subject, name) DO UPDATE SET message_id = excluded.message_id""",
    },
    "changed": _changing(
        "relayer_woken",
        "UPDATE {outbox} SET due_at = (SELECT now FROM relayer_given)",
        "seq",
        _for_each(_sagas("changed"), "outbox", "seq", _IS_ASLEEP),
        returning="RETURNING consumer",
    ),
    # As `children.report`.
    "endings": {
        "relayer_reported": """UPDATE {children} SET
                status = (SELECT parts -> 'endings' -> child ->> 0 FROM relayer_given),
                reason = (SELECT parts -> 'endings' -> child ->> 1 FROM relayer_given)
            WHERE child = ANY (ARRAY(SELECT jsonb_object_keys(parts -> 'endings') FROM relayer_given))
                AND status IS NULL
            RETURNING *""",
        "relayer_told": f"""INSERT INTO {{outbox}} ({", ".join(_NOTICE)})
            SELECT {", ".join(_NOTICE.values()).replace("{}", "{{}}")} FROM relayer_reported RETURNING consumer""",
    },
    "awaited": {
        "relayer_awaited": f"SELECT pg_notify(channel, subject) FROM {{waiters}} WHERE {_among('changed')}",
    },
    "history": {
        "relayer_recorded": f"""INSERT INTO {{history}} ({", ".join(_HISTORY_COLUMNS)})
            SELECT {decoded(_HISTORY_COLUMNS)}
            FROM relayer_given, jsonb_to_recordset(parts -> 'history') AS ({declared(_HISTORY, _HISTORY_COLUMNS)})"""
    },
    "sends": {
        "relayer_sent": f"""INSERT INTO {{outbox}}
                ({", ".join(ADDRESSED_COLUMNS)}, created_at, due_at, claim, claimed_until, lane, ready_at)
            SELECT {decoded(ADDRESSED_COLUMNS)}, now,
                CASE WHEN NOT parked AND lane IS NULL THEN coalesce(at, now + make_interval(secs => delay)) END,
                claim, statement_timestamp() + make_interval(secs => lease),
                lane, CASE WHEN lane IS NOT NULL THEN now END
            FROM relayer_given, jsonb_to_recordset(parts -> 'sends') AS (
                {declared(_OUTBOX, ADDRESSED_COLUMNS)},
                at timestamptz, delay float8, parked boolean, claim bigint, lease float8, lane text)
            RETURNING seq, claim"""
    },
    "notify": {},
}
_RESULTS = {
    "changed": "(SELECT array_agg(DISTINCT consumer) FROM relayer_woken)",
    "endings": "(SELECT array_agg(DISTINCT consumer) FROM relayer_told)",
    "awaited": "(SELECT count(*) FROM relayer_awaited)",
    "sends": "(SELECT max(seq) FROM relayer_sent WHERE claim IS NOT NULL)",
    "notify": """(SELECT count(pg_notify(value ->> 0, value ->> 1))
        FROM relayer_given, jsonb_array_elements(parts -> 'notify'))""",
}


def parts_of(work: WriteSet, cipher: Cipher) -> Parts:
    sends = []
    for row, is_parked in with_parking(work.sends):
        values = row.values(cipher)
        values.update(at=row.at, delay=row.delay, parked=is_parked)
        if row.claim is not None:
            values.update(claim=row.claim, lease=row.lease)
        elif row.lane:
            values["lane"] = row.lane
        sends.append(values)
    parts: Parts = {
        "started": work.started,
        "ended": work.ended,
        "replaced": replaced_timeouts(work),
        "changed": work.changed,
        "endings": {each.saga_id: (str(each.status), each.reason) for each in work.endings},
        "awaited": work.tells_waiters and bool(work.changed),
        "history": [entry.values(cipher) for entry in work.history],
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
    """It returns `saved`, then a column for each of `_RESULTS`.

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
