"""PostgreSQL's LISTEN and NOTIFY, which wake a worker sooner than its next poll."""

from collections.abc import Callable
from typing import Any

from relayer_sagas.base.runtime import Runtime
from relayer_sagas.storage.connection import Transactions
from relayer_sagas.storage.postgres.engines import is_behind_pooler

_LISTEN_SECONDS = 5.0


def can_listen(slot: Transactions) -> bool:
    """Behind a pooler, notifications would go to whichever client has the server connection next."""
    with slot.transaction() as connection:
        is_able = connection.dialect.driver in ("psycopg", "asyncpg")
        return is_able and not is_behind_pooler(connection.connection.dbapi_connection)


def listen(slot: Transactions, channel: str, runtime: Runtime, heard: Callable[[str | None], object]) -> None:
    """Pass on the consumers named for a while, after None for whatever was missed. A call tests the connection."""
    with slot.transaction() as connection:
        connection.exec_driver_sql(f"LISTEN {channel}")
    heard(None)
    driver: Any = connection.connection.driver_connection
    if runtime.is_async:
        runtime.call(_listen_async, driver, channel, heard, _LISTEN_SECONDS)
    else:
        for notification in driver.notifies(timeout=_LISTEN_SECONDS):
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
