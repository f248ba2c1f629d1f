"""Which timer of a saga is current. A `WriteSet` records it."""

from datetime import datetime

from sqlalchemy import Connection, func, select, update

from relayer_sagas.storage import locking
from relayer_sagas.storage.records import QueuedMessage
from relayer_sagas.storage.tables import Tables


def is_current(tables: Tables, connection: Connection, row: QueuedMessage) -> bool:
    table = tables.timeouts
    current = select(table.c.message_id).where(table.c.subject == row.saga_id, table.c.name == row.timeout)
    return bool(connection.scalar(current) == row.envelope.id)


def bring_forward(tables: Tables, connection: Connection, seq: int, now: datetime) -> bool:
    """Make a timer or a sleep due, unless it is already, or is in use."""
    outbox = tables.outbox
    early = select(outbox.c.seq).where(outbox.c.seq == seq, outbox.c.due_at > now, outbox.c.claim.is_(None))
    if connection.scalar(early.with_for_update(skip_locked=True)) is None:
        return False
    connection.execute(update(outbox).where(outbox.c.seq == seq).values(due_at=now))
    return True


def put_off(tables: Tables, connection: Connection, saga_id: str, name: str | None, until: datetime) -> None:
    """With no name, all of the saga's."""
    outbox = tables.outbox
    is_named = outbox.c.timeout.is_not(None) if name is None else outbox.c.timeout == name
    is_early = func.coalesce(outbox.c.due_at, outbox.c.ready_at) < until
    early = select(outbox.c.seq).where(outbox.c.subject == saga_id, is_named, is_early)
    for (seq,) in locking.lock(connection, early, skips=True):
        connection.execute(update(outbox).where(outbox.c.seq == seq).values(due_at=until, lane=None))
