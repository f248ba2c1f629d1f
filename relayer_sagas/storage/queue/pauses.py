"""The names of the consumers, routes and schedules that an operator has paused."""

from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, delete, exists, insert, select

from relayer_sagas.storage.tables import Tables


def lacks(tables: Tables, name: Any) -> ColumnElement[bool]:
    return ~exists().where(tables.pauses.c.name == name)


def has(tables: Tables, connection: Connection, name: str) -> bool:
    return not connection.scalar(select(lacks(tables, name)))


def read(tables: Tables, connection: Connection) -> dict[str, datetime]:
    """Each name, and since when."""
    return {record.name: record.paused_at for record in connection.execute(select(tables.pauses))}


def add(tables: Tables, connection: Connection, name: str, now: datetime) -> None:
    connection.execute(insert(tables.pauses), {"name": name, "paused_at": now})


def remove(tables: Tables, connection: Connection, name: str) -> bool:
    return connection.execute(delete(tables.pauses).where(tables.pauses.c.name == name)).rowcount == 1
