"""The identities of messages that are applied, or are about to be, so that each applies once."""

from datetime import datetime

from sqlalchemy import Connection, delete, insert, select, tuple_, update
from sqlalchemy.exc import IntegrityError

from relayer_sagas.storage import locking
from relayer_sagas.storage.records import QueuedMessage
from relayer_sagas.storage.tables import Tables


def record(tables: Tables, connection: Connection, row: QueuedMessage, now: datetime, *, is_done: bool) -> bool:
    """Record the row's identity as done with, or else as the row's to apply. False if it is another's."""
    inbox = tables.inbox
    values = {"message_id": row.envelope.id, "scope": row.scope, "consumer": row.consumer, "received_at": now}
    try:
        with connection.begin_nested():
            connection.execute(insert(inbox), values | {"pending": None if is_done else row.seq})
        return True
    except IntegrityError:
        if row.seq is None:
            return False
    is_reserved = (inbox.c.message_id == row.envelope.id, inbox.c.scope == row.scope, inbox.c.pending == row.seq)
    changes = {"pending": None, "received_at": now} if is_done else {"pending": row.seq}
    return connection.execute(update(inbox).where(*is_reserved).values(changes)).rowcount == 1


def purge(tables: Tables, connection: Connection, before: datetime, limit: int) -> int:
    """Delete up to `limit` identities that were done with before then. Several workers may purge at once."""
    inbox = tables.inbox
    key = (inbox.c.message_id, inbox.c.scope)
    old = select(*key).where(inbox.c.received_at < before, inbox.c.pending.is_(None)).order_by(inbox.c.received_at)
    # Two statements, so that no plan can run the limited query twice.
    found = locking.lock(connection, old, limit=limit, skips=True)
    if found:
        ids = inbox.c.message_id.in_([record.message_id for record in found])
        locking.change(connection, delete(inbox).where(ids, tuple_(*key).in_([tuple(record) for record in found])))
    return len(found)
