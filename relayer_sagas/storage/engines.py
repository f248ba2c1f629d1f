"""From a URL to an engine that is set up for this library."""

import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError

from relayer_sagas.base.errors import ConfigurationError

SQLITE_BUSY_SECONDS = 30
CONNECT_SECONDS = 10

_INSTALL = {
    "psycopg": "install this package with its 'postgres' extra, or run: pip install 'psycopg[binary]'",
    "aiosqlite": "install this package with its 'asyncio' extra, or run: pip install aiosqlite",
}


def parse_url(given: str | URL, *, is_async: bool) -> URL:
    """Check the URL, and choose the driver where it names none."""
    try:
        url = make_url(given)
    except (ArgumentError, ValueError):
        # The text is left out: it may hold a password.
        raise ConfigurationError(
            "The database URL cannot be read. Write it like sqlite:///app.db or postgresql://user:password@host/name."
        ) from None
    backend, _, driver = url.drivername.partition("+")
    backend = "postgresql" if backend == "postgres" else backend
    require_backend(backend)
    if not driver:
        driver = "psycopg" if backend == "postgresql" else "aiosqlite" if is_async else "pysqlite"
    if driver not in (("psycopg", "psycopg_async", "asyncpg", "aiosqlite") if is_async else ("psycopg", "pysqlite")):
        other = "; Relayer takes sync drivers" if is_async else "; AsyncRelayer takes async drivers"
        raise ConfigurationError(f"The driver {driver!r} cannot be used here. Leave '+{driver}' out of the URL{other}.")
    return url.set(drivername=f"{backend}+{driver}")


def require_backend(name: str) -> None:
    if name not in ("postgresql", "sqlite"):
        raise ConfigurationError(f"The database {name!r} is not supported. Use PostgreSQL or SQLite.")


def is_in_memory(url: URL) -> bool:
    in_memory = url.database in (None, "", ":memory:", "file::memory:") or url.query.get("mode") == "memory"
    return url.get_backend_name() == "sqlite" and in_memory


def make_engine(url: URL, *, is_async: bool) -> Engine:
    """Create the engine; for asyncio, the sync face of it. It does not connect."""
    # Each connection to ':memory:' is a new database, so a private file that goes with the engine stands in for it.
    folder = tempfile.mkdtemp(prefix="relayer-") if is_in_memory(url) else None
    if folder:
        url = url.set(database=str(Path(folder, "memory.db")), query={})
    driver = url.get_driver_name()
    if url.get_backend_name() == "sqlite":
        name, seconds = "timeout", SQLITE_BUSY_SECONDS
    else:
        name, seconds = "timeout" if driver == "asyncpg" else "connect_timeout", CONNECT_SECONDS
    # A worker's concurrency bounds its connections, so the pool need not, and a hung handler starves nobody.
    options = {"pool_size": 8, "max_overflow": -1, "connect_args": {} if name in url.query else {name: seconds}}
    try:
        if is_async:
            from sqlalchemy.ext.asyncio import create_async_engine

            engine = create_async_engine(url, **options).sync_engine
        else:
            engine = create_engine(url, **options)
    except ImportError as error:
        fix = _INSTALL.get(driver, f"run: pip install {driver}")
        raise ConfigurationError(f"The database driver is missing ({error}): {fix}") from error
    if folder:
        weakref.finalize(engine, shutil.rmtree, folder, ignore_errors=True)
    if engine.dialect.name == "sqlite":
        _set_up_sqlite(engine, durable=folder is None)
    else:
        event.listen(engine, "connect", _stop_preparing_behind_a_pooler, insert=True)
    return close_without_waiting(engine)


def close_without_waiting(engine: Engine) -> Engine:
    """asyncpg's polite close waits for the server, for ever if the line has gone silent."""
    if engine.dialect.driver == "asyncpg":
        event.listen(engine, "close", _terminate_if_idle)
    return engine


def _terminate_if_idle(dbapi_connection: Any, record: Any) -> None:
    # A busy one must first ask the server to cancel its statement, and SQLAlchemy bounds that wait.
    driver = dbapi_connection.driver_connection
    if not (driver.is_closed() or driver.is_in_transaction()):
        driver.terminate()


def begin_immediate(connection: Connection) -> None:
    """Take SQLite's write lock now. A transaction that reads first fails at once if another has written since."""
    if not connection.connection.driver_connection.in_transaction:  # type: ignore[union-attr]
        connection.exec_driver_sql("BEGIN IMMEDIATE")


def is_behind_pooler(dbapi_connection: Any) -> bool:
    """Whether PgBouncer or the like is in between: it makes up the process id that it tells its clients."""
    driver = getattr(dbapi_connection, "driver_connection", dbapi_connection)
    told = driver.get_server_pid() if hasattr(driver, "get_server_pid") else driver.info.backend_pid
    cursor = dbapi_connection.cursor()
    cursor.execute("SELECT pg_backend_pid()")
    actual = cursor.fetchone()[0]
    dbapi_connection.rollback()
    return bool(actual != told)


def _stop_preparing_behind_a_pooler(dbapi_connection: Any, record: Any) -> None:
    """Each transaction may get another server connection, which knows nothing prepared on the last."""
    driver = dbapi_connection.driver_connection if hasattr(dbapi_connection, "driver_connection") else dbapi_connection
    if hasattr(driver, "prepare_threshold"):
        if is_behind_pooler(dbapi_connection):
            driver.prepare_threshold = None
        return
    # asyncpg would name even the statement that asks, so it begins with no cache, and "" for every name.
    usual = dbapi_connection._prepared_statement_cache, dbapi_connection._prepared_statement_name_func
    dbapi_connection._prepared_statement_cache, dbapi_connection._prepared_statement_name_func = None, str
    if not is_behind_pooler(dbapi_connection):
        dbapi_connection._prepared_statement_cache, dbapi_connection._prepared_statement_name_func = usual


def _set_up_sqlite(engine: Engine, *, durable: bool) -> None:
    @event.listens_for(engine, "connect")
    def set_pragmas(dbapi_connection: Any, record: Any) -> None:
        cursor = dbapi_connection.cursor()
        cursor.execute("PRAGMA foreign_keys = ON")
        cursor.execute(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
        cursor.execute("PRAGMA journal_mode = WAL")
        cursor.close()

    # The driver begins only at the first write, so a savepoint before it would be a transaction of its own.
    @event.listens_for(engine, "savepoint")
    def begin_first(connection: Connection, name: str | None) -> None:
        begin_immediate(connection)
