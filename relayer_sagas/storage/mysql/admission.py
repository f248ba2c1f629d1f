"""Taking claimed rows out of the outbox, and recording their identities."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import Connection

from relayer_sagas.storage.locking import delete_by_key, in_pieces
from relayer_sagas.storage.records import QueuedMessage

_IS_UNPAUSED = "NOT EXISTS (SELECT 1 FROM relayer_pauses WHERE name = consumer)"
_TAKE_ONE = "DELETE FROM relayer_outbox WHERE seq = %s AND claim = %s"
_LOCK = f"SELECT seq, claim FROM relayer_outbox FORCE INDEX (PRIMARY) WHERE seq IN %s AND {_IS_UNPAUSED} FOR UPDATE"
# The count of rows is 1 for each new one and 2 for each that was changed. Counting repeats changes every old one.
# A plain INSERT would leave a shared lock, which two deliveries of one message could not both raise.
_RECORD = """INSERT INTO relayer_inbox (message_id, scope, consumer, received_at, pending) VALUES (%s, %s, %s, %s, %s)
    ON DUPLICATE KEY UPDATE repeats = repeats + 1"""
_KNOWN = "SELECT message_id, scope, pending FROM relayer_inbox WHERE message_id IN %s AND repeats > 0"
_FINISH = """UPDATE relayer_inbox FORCE INDEX (PRIMARY) SET pending = NULL, received_at = %s
    WHERE (message_id, scope) IN %s"""
_FINISH_ONE = "UPDATE relayer_inbox SET pending = NULL, received_at = %s WHERE message_id = %s AND scope = %s"


def take_one(connection: Connection, row: QueuedMessage) -> bool:
    taking = _TAKE_ONE if row.has_run else f"{_TAKE_ONE} AND {_IS_UNPAUSED}"
    return connection.exec_driver_sql(taking, (row.seq, row.claim)).rowcount == 1


def take(connection: Connection, rows: Sequence[QueuedMessage]) -> list[QueuedMessage]:
    """Returns those whose claims stood."""
    claims, taken = {row.seq or 0: row.claim for row in rows}, set[int | None]()
    for some in in_pieces(sorted(claims)):
        if own := [seq for seq, claim in connection.exec_driver_sql(_LOCK, (some,)) if claims[seq] == claim]:
            delete_by_key(connection, "relayer_outbox", ["seq"], [(seq,) for seq in own])
            taken.update(own)
    return [row for row in rows if row.seq in taken]


def record(
    connection: Connection, rows: Sequence[QueuedMessage], now: datetime, *, is_done: bool
) -> set[QueuedMessage]:
    """As `inbox.record` for each. Returns the rows whose identities are another's."""
    duplicates = set[QueuedMessage]()
    for some in in_pieces(sorted(rows, key=_identity)):
        given = [(*_identity(row), row.consumer, now, None if is_done else row.seq) for row in some]
        if connection.exec_driver_sql(_RECORD, given).rowcount == len(some):
            continue
        records = connection.exec_driver_sql(_KNOWN, ([row.envelope.id for row in some],))
        pending = {(id, scope): seq for id, scope, seq in records}
        known = [row for row in some if _identity(row) in pending]
        reserved = [_identity(row) for row in known if row.seq is not None and pending[_identity(row)] == row.seq]
        duplicates.update(row for row in known if _identity(row) not in reserved)
        if is_done and len(reserved) > 1:
            connection.exec_driver_sql(_FINISH, (now, reserved))
        elif is_done and reserved:
            connection.exec_driver_sql(_FINISH_ONE, (now, *reserved[0]))
    return duplicates


def _identity(row: QueuedMessage) -> tuple[str, str]:
    return row.envelope.id, row.scope
