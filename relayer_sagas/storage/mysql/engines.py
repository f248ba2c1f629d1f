"""An engine on MySQL that is set up for this library, and the drivers' sockets."""

import asyncio
from typing import Any

from sqlalchemy import URL, Engine, event

from relayer_sagas.storage import engines

CONNECT_SECONDS = 10


def make_engine(url: URL, *, is_async: bool) -> Engine:
    """The server closes a connection that has been idle for `wait_timeout`, so a pooled one is tried before use."""
    arguments = {"connect_timeout": CONNECT_SECONDS, "charset": "utf8mb4"}
    engine = engines.create(url, arguments, is_async=is_async, isolation_level="READ COMMITTED", pool_pre_ping=True)
    event.listen(engine, "do_connect", _connect_async if is_async else _connect)
    return engine


def socket_of(driver: Any) -> Any:
    """For `shut_down_socket`, which finds asyncmy's by itself."""
    return getattr(driver, "_sock", None) or driver


def _connect(dialect: Any, record: object, arguments: Any, options: dict[str, Any]) -> Any:
    """The drivers' `connect_timeout` ends once a socket is open, so a silent server would be waited on for ever."""
    connection = dialect.connect(*arguments, **{"read_timeout": options["connect_timeout"], **options})
    vars(connection)["_read_timeout"] = options.get("read_timeout")
    return connection


def _connect_async(dialect: Any, record: object, arguments: Any, options: dict[str, Any]) -> Any:
    async def connect(*arguments: Any, **options: Any) -> Any:
        return await asyncio.wait_for(dialect.loaded_dbapi.asyncmy.connect(*arguments, **options), seconds)

    seconds = options["connect_timeout"]
    return dialect.connect(*arguments, **options, async_creator_fn=connect)
