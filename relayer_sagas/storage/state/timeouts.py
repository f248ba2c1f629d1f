"""Which timer of a saga is current. `writes` records it."""

from sqlalchemy import Connection, select

from relayer_sagas.storage.database import Database
from relayer_sagas.storage.records import Row


def is_current(database: Database, connection: Connection, row: Row) -> bool:
    table = database.tables.timeouts
    current = select(table.c.message_id).where(table.c.subject == row.subject, table.c.name == row.timeout)
    return bool(connection.scalar(current) == row.envelope.id)
