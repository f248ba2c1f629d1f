"""As `queue.writes`, in a few statements for any number of sagas, and never waiting for a row of the outbox.

A locked row may be running, and waiting for the state that this transaction holds. It finds out by itself.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection

from relayer_sagas.messages.encryption import Cipher
from relayer_sagas.storage.locking import delete_by_key, in_pieces
from relayer_sagas.storage.queue import leftovers, order_groups, writes
from relayer_sagas.storage.records import WriteSet
from relayer_sagas.storage.state import children
from relayer_sagas.storage.tables import Tables

_OF_SAGA = "relayer_outbox FORCE INDEX (relayer_outbox_subject) WHERE subject IN"
_IS_OWN = "(timeout IS NOT NULL OR `undo` IS NOT NULL OR step IS NOT NULL)"
_HELD = """FROM relayer_outbox FORCE INDEX (relayer_outbox_held)
    WHERE subject IN %(changed)s AND held_until > %(now)s AND claim IS NULL"""
# For each list of sagas: what is found, as its kind, a row's number, a saga and a timeout's name.
_LOOKS = {
    "started": [
        f"(SELECT 'leftover', 0, NULL, NULL FROM {where} LIMIT 1)"
        for where in (
            *(f"relayer_{name} WHERE subject IN %(started)s" for name in ("history", "timeouts", "progress")),
            f"relayer_dead_letters WHERE subject IN %(started)s AND {_IS_OWN}",
            f"{_OF_SAGA} %(started)s AND {_IS_OWN}",
        )
    ],
    "ended": [
        f"SELECT 'timer', seq, subject, timeout FROM {_OF_SAGA} %(ended)s AND timeout IS NOT NULL",
        "SELECT 'timeout', 0, subject, name FROM relayer_timeouts WHERE subject IN %(ended)s",
    ],
    "timed": [f"SELECT 'timer', seq, subject, timeout FROM {_OF_SAGA} %(timed)s AND timeout IN %(names)s"],
    "changed": [f"SELECT 'held', seq, NULL, NULL {_HELD}"],
    "endings": [
        "(SELECT 'parent', 0, NULL, NULL FROM relayer_children WHERE child IN %(endings)s AND status IS NULL LIMIT 1)"
    ],
}
_LOCK = "SELECT seq FROM relayer_outbox FORCE INDEX (PRIMARY) WHERE seq IN %s {} FOR UPDATE SKIP LOCKED"
_WAKE = "UPDATE relayer_outbox FORCE INDEX (PRIMARY) SET due_at = %s WHERE seq IN %s"
_MAKE_CURRENT = "REPLACE INTO relayer_timeouts (subject, name, message_id) VALUES (%s, %s, %s)"


def write(tables: Tables, connection: Connection, work: WriteSet, cipher: Cipher, now: datetime) -> None:
    found, ended = _look(connection, work, now), set(work.ended)
    if "leftover" in found:
        leftovers.remove(tables, connection, work.started)
    timers = [seq for seq, saga_id, name in found["timer"] if saga_id in ended or (saga_id, name) in work.timeouts]
    for some in in_pieces(timers):
        locked = connection.exec_driver_sql(_LOCK.format("AND timeout IS NOT NULL"), (some,)).all()
        delete_by_key(connection, "relayer_outbox", ["seq"], locked)
    _set_timeouts(connection, work, [(saga_id, name) for _, saga_id, name in found["timeout"]])
    for some in in_pieces([seq for seq, _, _ in found["held"]]):
        asleep = _LOCK.format("AND held_until > %s AND claim IS NULL")
        if seqs := connection.exec_driver_sql(asleep, (some, now)).scalars().all():
            connection.exec_driver_sql(_WAKE, (now, seqs))
    _insert(connection, "relayer_history", [entry.values(cipher) for entry in work.history], "recorded_at")
    _insert(connection, "relayer_outbox", writes.rows_to_send(work, cipher, now), "due_at")
    if "parent" in found:
        children.report(tables, connection, work.endings, now)
    order_groups.advance(tables, connection, work.order_groups, now)


def _look(connection: Connection, work: WriteSet, now: datetime) -> dict[str, list[Any]]:
    values: dict[str, Any] = {"started": work.started, "ended": work.ended, "changed": work.changed, "now": now}
    values["timed"], values["names"] = (list({each[part] for each in work.timeouts}) for part in (0, 1))
    values["endings"] = [each.saga_id for each in work.endings]
    values = {name: value for name, value in values.items() if value}
    found = defaultdict[str, list[Any]](list)
    if values.keys() == {"changed", "now"}:  # as for most messages; each column of an answer costs the driver time
        found["held"] = [(seq, None, None) for (seq,) in connection.exec_driver_sql(f"SELECT seq {_HELD}", values)]
    elif parts := [sql for name, looks in _LOOKS.items() if name in values for sql in looks]:
        for kind, *rest in connection.exec_driver_sql(" UNION ALL ".join(parts), values):
            found[kind].append(rest)
    return found


def _set_timeouts(connection: Connection, work: WriteSet, of_ended: Sequence[tuple[str, str]]) -> None:
    cancelled = [*of_ended, *(key for key, id in work.timeouts.items() if id is None)]
    delete_by_key(connection, "relayer_timeouts", ["subject", "name"], cancelled)
    if current := [(*key, id) for key, id in work.timeouts.items() if id]:
        connection.exec_driver_sql(_MAKE_CURRENT, current)


def _insert(connection: Connection, table: str, rows: Sequence[dict[str, Any]], moment: str) -> None:
    """The drivers send many rows as one statement, of up to a megabyte. They drop a time's zone."""
    if not rows:
        return
    for row in rows:
        row[moment] = row[moment] and row[moment].astimezone(UTC)
    names = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    sql = f"INSERT INTO {table} (`{'`, `'.join(names)}`) VALUES ({', '.join(['%s'] * len(names))})"
    connection.exec_driver_sql(sql, [tuple([row[name] for name in names]) for row in rows])
