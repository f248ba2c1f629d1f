"""PostgreSQL's LISTEN and NOTIFY, which wake a worker sooner than its next poll."""

from collections.abc import Callable, Iterable
from typing import Any

from sqlalchemy import Connection, func, select

from relayer_sagas.base.runtime import Runtime
from relayer_sagas.storage.database import Database
from relayer_sagas.storage.engines import is_behind_pooler
from relayer_sagas.storage.slot import Link


def notify(database: Database, connection: Connection, consumers: Iterable[str]) -> None:
    """When this transaction commits, tell listening workers that these consumers have work."""
    if database.is_postgres:
        connection.execute(select(*(func.pg_notify(database.channel, consumer) for consumer in consumers)))


def can_listen(link: Link) -> bool:
    """Behind a pooler, notifications would go to whichever client has the server connection next."""
    if link.database.url.get_driver_name() not in ("psycopg", "psycopg_async", "asyncpg"):
        return False
    with link.transaction() as connection:
        return not is_behind_pooler(connection.connection.dbapi_connection)


def listen(link: Link, runtime: Runtime, heard: Callable[[str | None], object], seconds: float) -> None:
    """Pass on the consumers named for this long, after None for whatever was missed. A call tests the connection."""
    with link.transaction() as connection:
        connection.exec_driver_sql(f"LISTEN {link.database.channel}")
    heard(None)
    driver: Any = connection.connection.driver_connection
    if link.database.is_async:
        runtime.call(_listen_async, driver, link.database.channel, heard, seconds)
    else:
        for notification in driver.notifies(timeout=seconds):
            heard(notification.payload)


async def _listen_async(driver: Any, channel: str, heard: Callable[[str], object], seconds: float) -> None:
    import asyncio

    if hasattr(driver, "notifies"):
        async for notification in driver.notifies(timeout=seconds):
            heard(notification.payload)
        return

    def callback(connection: object, pid: int, channel: str, payload: str) -> None:
        heard(payload)

    await asyncio.wait_for(driver.add_listener(channel, callback), seconds)
    await asyncio.sleep(seconds)
    await asyncio.wait_for(driver.remove_listener(channel, callback), seconds)
