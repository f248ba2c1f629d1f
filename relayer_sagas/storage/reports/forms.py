"""What each of the console's recent forms came to, for when a browser sends one twice."""

from datetime import datetime
from typing import Any

from sqlalchemy import Connection, delete, insert, select, update

from relayer_sagas.storage import locking
from relayer_sagas.storage.tables import Tables


def begin(tables: Tables, connection: Connection, id: str, now: datetime, until: datetime) -> Any:
    """Its earlier record, with a `result` if that has ended; else None, and it is recorded. The caller holds a lock."""
    table = tables.forms
    locking.change(connection, delete(table).where(table.c.expires_at < now))
    if known := connection.execute(select(table.c.result).where(table.c.id == id)).first():
        return known
    connection.execute(insert(table), {"id": id, "expires_at": until})
    return None


def finish(tables: Tables, connection: Connection, id: str, result: str, until: datetime) -> None:
    connection.execute(update(tables.forms).where(tables.forms.c.id == id).values(result=result, expires_at=until))


def forget(tables: Tables, connection: Connection, id: str) -> None:
    connection.execute(delete(tables.forms).where(tables.forms.c.id == id))
