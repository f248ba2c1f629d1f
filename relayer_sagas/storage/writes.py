"""Writing what a transaction buffered: sends, history, timeouts and wake-ups. On PostgreSQL it is one statement."""

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from functools import cache
from typing import Any

from sqlalchemy import Connection, Executable, bindparam, delete, insert, update

from relayer_sagas.storage.database import Database
from relayer_sagas.storage.records import ADDRESSED_COLUMNS, ENVELOPE_COLUMNS, Cancelled, Changed, Entry, Row
from relayer_sagas.storage.sql import as_json, statement
from relayer_sagas.storage.tables import Tables

_STATEMENT_BYTES = 16 * 2**20

Parts = dict[str, list[Any]]


def write(
    database: Database,
    connection: Connection,
    effects: Iterable[object],
    now: datetime | None,
    *,
    notify: bool = False,
) -> set[str]:
    """Write the effects that storage knows, and return the consumers that have a message due at once.

    With `now` None, PostgreSQL's clock is used. `notify` tells listening workers when the transaction commits.
    """
    parts, due = _gather(effects)
    if not parts:
        return due
    if not database.is_postgres:
        _write_in_steps(database.tables, connection, parts, now or database.now(connection))
        return due
    if notify and due:
        parts["notify"] = [[database.channel, consumer] for consumer in due]
    for piece in _pieces(parts):
        connection.execute(_merged(database.tables, tuple(piece)), {"parts": as_json(piece), "now": now})
    return due


def _gather(effects: Iterable[object]) -> tuple[Parts, set[str]]:
    sends: list[Row] = []
    history, changed, ended = [], [], []
    timeouts: dict[tuple[str | None, str], Row | None] = {}  # the last word on each
    for effect in effects:
        if isinstance(effect, Row):
            if effect.timeout is None:
                sends.append(effect)
            else:
                timeouts[effect.subject, effect.timeout] = effect
        elif isinstance(effect, Entry):
            history.append(effect.values())
        elif isinstance(effect, Changed):
            changed.append(effect.subject)
            if effect.ended:
                ended.append(effect.subject)
        elif isinstance(effect, Cancelled):
            timeouts[effect.subject, effect.name] = None

    replaced = []
    for (subject, name), timer in timeouts.items():
        if subject not in ended:
            replaced.append({"of_subject": subject, "of_name": name, "id": timer and timer.envelope.id})
            if timer:
                sends.append(timer)

    rows, due, lines = [], set(), set()
    for row in sends:
        values = row.values()
        # A row that follows another of this transaction is parked from the start.
        values.update(at=row.at, delay=row.delay, parked=row.line in lines)
        rows.append(values)
        if row.line:
            lines.add(row.line)
        if row.at is None and not row.delay:
            due.add(row.consumer)
    parts: Parts = {"ended": ended, "replaced": replaced, "changed": changed, "history": history, "sends": rows}
    return {name: part for name, part in parts.items() if part}, due


def _pieces(parts: Parts) -> Iterator[Parts]:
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


_ENVELOPE_RECORD = """message_id text, type text, body text, version integer, source text, correlation_id text,
    causation_id text, tenant text, headers text, consumer text, subject text"""
_HISTORY_COLUMNS = (*ENVELOPE_COLUMNS, "consumer", "subject", "role", "outcome", "status", "reason", "sent")


def _decoded(names: tuple[str, ...]) -> str:
    return ", ".join("decode(body, 'hex')" if name == "body" else name for name in names)


def _subjects(part: str) -> str:
    return f"subject = ANY (ARRAY(SELECT json_array_elements_text(parts -> '{part}') FROM given))"


def _unlocked(where: str) -> str:
    """A claimed row may be running, and waiting for the state that this transaction holds. It finds out by itself."""
    return f"seq = ANY (ARRAY(SELECT seq FROM {{outbox}} WHERE {where} FOR UPDATE SKIP LOCKED))"


_NAMED = "subject = ANY (ARRAY(SELECT of_subject FROM named)) AND ({}) IN (SELECT of_subject, of_name FROM named {})"
_PARTS = {
    "ended": f"""
        ended AS (DELETE FROM {{timeouts}} WHERE {_subjects("ended")}),
        ended_timers AS (DELETE FROM {{outbox}} WHERE {_unlocked(f"timeout IS NOT NULL AND {_subjects('ended')}")})""",
    "replaced": f"""
        named AS (
            SELECT named.* FROM given,
                json_to_recordset(parts -> 'replaced') AS named (of_subject text, of_name text, id text)),
        old_timers AS (
            DELETE FROM {{outbox}} WHERE {_unlocked("timeout IS NOT NULL AND " + _NAMED.format("subject, timeout", ""))}),
        cancelled AS (DELETE FROM {{timeouts}} WHERE {_NAMED.format("subject, name", "WHERE id IS NULL")}),
        made_current AS (
            INSERT INTO {{timeouts}} (subject, name, message_id) SELECT * FROM named WHERE id IS NOT NULL
            ON CONFLICT (subject, name) DO UPDATE SET message_id = excluded.message_id)""",
    "changed": f"""
        woken AS (
            UPDATE {{outbox}} SET due_at = (SELECT now FROM given)
            WHERE {_unlocked(f"held_since IS NOT NULL AND claim IS NULL AND {_subjects('changed')}")})""",
    "history": f"""
        recorded AS (
            INSERT INTO {{history}} ({", ".join(_HISTORY_COLUMNS)}, recorded_at)
            SELECT {_decoded(_HISTORY_COLUMNS)}, recorded_at FROM given, json_to_recordset(parts -> 'history') AS (
                {_ENVELOPE_RECORD}, role text, outcome text, status text, reason text, sent text,
                recorded_at timestamptz))""",
    "sends": f"""
        sent AS (
            INSERT INTO {{outbox}} ({", ".join(ADDRESSED_COLUMNS)}, created_at, due_at)
            SELECT {_decoded(ADDRESSED_COLUMNS)}, now,
                CASE WHEN NOT parked THEN coalesce(at, now + make_interval(secs => delay)) END
            FROM given, json_to_recordset(parts -> 'sends') AS (
                {_ENVELOPE_RECORD}, key text, line text, timeout text, undo text,
                at timestamptz, delay float8, parked boolean))""",
}


@cache
def _merged(tables: Tables, names: tuple[str, ...]) -> Executable:
    given = """given AS MATERIALIZED (
        SELECT CAST(CAST(:parts AS text) AS json) AS parts,
            coalesce(CAST(:now AS timestamptz), statement_timestamp()) AS now)"""
    result = "1"
    if "notify" in names:
        result = "count(pg_notify(value ->> 0, value ->> 1)) FROM given, json_array_elements(parts -> 'notify')"
    steps = [given, *(_PARTS[name] for name in names if name != "notify")]
    return statement(tables, f"WITH {', '.join(steps)} SELECT {result}")


def _write_in_steps(tables: Tables, connection: Connection, parts: Parts, now: datetime) -> None:
    steps = _steps(tables)
    if ended := [{"of_subject": subject} for subject in parts.get("ended", ())]:
        connection.execute(steps["end"], ended)
        connection.execute(steps["end_timers"], ended)
    if replaced := parts.get("replaced"):
        connection.execute(steps["cancel"], replaced)
        connection.execute(steps["cancel_timers"], replaced)
        if current := [values for values in replaced if values["id"]]:
            connection.execute(steps["make_current"], current)
    if changed := [{"of_subject": subject, "due_at": now} for subject in parts.get("changed", ())]:
        connection.execute(steps["wake"], changed)
    if history := parts.get("history"):
        connection.execute(steps["record"], history)
    if sends := parts.get("sends"):
        for values in sends:
            at, delay, parked = values.pop("at"), values.pop("delay"), values.pop("parked")
            values.update(created_at=now, due_at=None if parked else at or now + timedelta(seconds=delay))
        connection.execute(steps["send"], sends)


@cache
def _steps(tables: Tables) -> dict[str, Executable]:
    outbox, timeouts = tables.outbox, tables.timeouts
    subject, name = bindparam("of_subject", type_=outbox.c.subject.type), bindparam("of_name", type_=outbox.c.key.type)
    timers = delete(outbox).where(outbox.c.subject == subject, outbox.c.timeout.is_not(None))
    current = delete(timeouts).where(timeouts.c.subject == subject)
    held = (outbox.c.subject == subject, outbox.c.held_since.is_not(None), outbox.c.claim.is_(None))
    return {
        "end": current,
        "end_timers": timers,
        "cancel": current.where(timeouts.c.name == name),
        "cancel_timers": timers.where(outbox.c.timeout == name),
        "make_current": insert(timeouts).values(subject=subject, name=name, message_id=bindparam("id")),
        "wake": update(outbox).where(*held),
        "record": insert(tables.history),
        "send": insert(outbox),
    }
