"""Writing what a transaction buffered: sends, history, timeouts and wake-ups."""

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from functools import cache
from typing import Any

from sqlalchemy import Connection, Executable, bindparam, delete, insert, update

from relayer_sagas.storage.database import Database
from relayer_sagas.storage.postgres.fast import direct
from relayer_sagas.storage.postgres.fast.updates import StateUpdate, require_updated
from relayer_sagas.storage.postgres.merged_write import merged
from relayer_sagas.storage.records import Cancelled, Changed, Entry, Row
from relayer_sagas.storage.sql import as_json
from relayer_sagas.storage.tables import Tables

_STATEMENT_BYTES = 16 * 2**20
_DIRECT_BYTES = 2**16  # a kept cursor holds on to its last parameters

Parts = dict[str, list[Any]]


def write(
    database: Database,
    connection: Connection,
    effects: Iterable[object],
    now: datetime | None,
    *,
    notify: bool = False,
    state: StateUpdate | None = None,
    kept: Row | None = None,
) -> set[str]:
    """Write the effects that storage knows, and return the consumers that have a message due at once.

    With `now` None, the database's clock is used. The rest is for PostgreSQL: `notify` tells listening workers when
    the transaction commits, `state` is saved first, and `kept` is one of the sends, which is written already claimed.
    """
    parts, due = _gather(effects)
    if not database.is_postgres:
        _write_in_steps(database.tables, connection, parts, now or database.now(connection))
        return due
    if notify and due:
        parts["notify"] = [[database.channel, consumer] for consumer in due]
    for piece in _pieces(parts) if parts or state else ():
        values = {"relayer_parts": as_json(piece), "relayer_now": now, **(state.parameters() if state else {})}
        statement = merged(database.tables, tuple(piece), state.shape if state else None)
        is_small = len(values["relayer_parts"]) < _DIRECT_BYTES
        record = direct.one(connection, statement, values) if is_small else connection.execute(statement, values).one()
        saved, woken, claimed, _ = record
        if state:
            require_updated(state.shape, 1, saved)
            state = None
        if kept and claimed:
            kept.seq = claimed
        due.update(woken or ())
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
        if row.claim is not None:
            values.update(claim=row.claim, lease=row.lease)
        elif row.at is None and not row.delay:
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
