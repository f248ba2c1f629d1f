"""Which timer of a saga is current. A `WriteSet` records it."""

from sqlalchemy import Connection, select

from relayer_sagas.storage.records import QueuedMessage
from relayer_sagas.storage.tables import Tables


def is_current(tables: Tables, connection: Connection, row: QueuedMessage) -> bool:
    table = tables.timeouts
    current = select(table.c.message_id).where(table.c.subject == row.saga_id, table.c.name == row.timeout)
    return bool(connection.scalar(current) == row.envelope.id)
