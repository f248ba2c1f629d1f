"""An engine on PostgreSQL that is set up for this library."""

from typing import Any

from sqlalchemy import URL, Engine, event

from relayer_sagas.storage import compat, engines

CONNECT_SECONDS = 10


def make_engine(url: URL, *, is_async: bool) -> Engine:
    timeout = "timeout" if url.get_driver_name() == "asyncpg" else "connect_timeout"
    engine = engines.create(url, {timeout: CONNECT_SECONDS}, is_async=is_async)
    event.listen(engine, "connect", _stop_preparing_behind_a_pooler, insert=True)
    close_without_waiting(engine)
    return engine


def close_without_waiting(engine: Engine) -> None:
    """asyncpg's polite close waits for the server, for ever if the network has gone silent."""
    if engine.dialect.driver == "asyncpg":
        event.listen(engine, "close", _terminate_if_idle)


def is_behind_pooler(dbapi_connection: Any) -> bool:
    """Whether PgBouncer or the like is in between: it makes up the process id that it tells its clients."""
    driver = getattr(dbapi_connection, "driver_connection", dbapi_connection)
    told = driver.get_server_pid() if hasattr(driver, "get_server_pid") else driver.info.backend_pid
    cursor = dbapi_connection.cursor()
    cursor.execute("SELECT pg_backend_pid()")
    actual = cursor.fetchone()[0]
    dbapi_connection.rollback()
    return bool(actual != told)


def _terminate_if_idle(dbapi_connection: Any, record: Any) -> None:
    # A busy one must first ask the server to cancel its statement, and SQLAlchemy bounds that wait.
    driver = dbapi_connection.driver_connection
    if not (driver.is_closed() or driver.is_in_transaction()):
        driver.terminate()


def _stop_preparing_behind_a_pooler(dbapi_connection: Any, record: Any) -> None:
    """Each transaction may get another server connection, which knows nothing prepared on the last."""
    driver = getattr(dbapi_connection, "driver_connection", dbapi_connection)
    if hasattr(driver, "prepare_threshold"):
        if is_behind_pooler(dbapi_connection):
            driver.prepare_threshold = None
        return
    # asyncpg would name even the statement that asks.
    name_them_again = compat.stop_naming_statements(dbapi_connection)
    if not is_behind_pooler(dbapi_connection):
        name_them_again()
