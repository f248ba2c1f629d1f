"""How far each schedule has come. Whoever changes a row holds `LOCK` by `Dialect.lock_names`."""

from collections.abc import Collection
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, insert, select, update
from sqlalchemy import Row as Record

from relayer_sagas.storage.tables import Tables

LOCK = "schedules"


def read(tables: Tables, connection: Connection) -> dict[str, Record[Any]]:
    return {record.name: record for record in connection.execute(select(tables.schedules))}


def change(tables: Tables, connection: Connection, name: str, **values: Any) -> None:
    table = tables.schedules
    if not connection.execute(update(table).where(table.c.name == name).values(values)).rowcount:
        connection.execute(insert(table), {"name": name, **values})


def note_served(tables: Tables, connection: Connection, names: Collection[str], now: datetime) -> None:
    if names:
        connection.execute(update(tables.schedules).where(tables.schedules.c.name.in_(names)).values(served_at=now))
