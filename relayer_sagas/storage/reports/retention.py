"""What has outlived the inbox's window."""

from datetime import datetime

from sqlalchemy import Connection, func, select

from relayer_sagas.storage.tables import Tables


def count_expired(tables: Tables, connection: Connection, before: datetime) -> int:
    inbox = tables.inbox
    expired = (inbox.c.received_at < before, inbox.c.pending.is_(None))
    return connection.execute(select(func.count()).where(*expired)).scalar_one()
