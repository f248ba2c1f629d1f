"""A server session's limits, and ending one whose client has gone.

MySQL has no settings for one transaction. So they are the session's, are sent only when they change, and are taken
back before the application can get the connection from the pool.
"""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from math import ceil, inf
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from relayer_sagas.storage.compat import driver_of
from relayer_sagas.storage.connection import Backend, WatchedConnection

_LONGEST_SECONDS = 2_000_000  # within the range of each setting, on Windows too
# Without these, a key that is too long would be cut, and the key 0 would become the next number. Either is another's.
_MODES = "STRICT_TRANS_TABLES,NO_AUTO_VALUE_ON_ZERO"
_WAITS = ("wait_timeout", "net_read_timeout", "net_write_timeout")
_LOCK_WAITS = ("innodb_lock_wait_timeout", "lock_wait_timeout")


@dataclass
class ServerSession:
    backend: Backend
    limits: dict[str, float] | None = None  # while the library's settings are in force


def of(connection: Connection) -> ServerSession:
    driver = driver_of(connection)
    if not hasattr(driver, "relayer_session"):
        backend = Backend(*connection.exec_driver_sql("SELECT CONNECTION_ID(), UTC_TIMESTAMP(6)").one())
        # After a restart or a failover the id is another session's, but this lock is not.
        connection.exec_driver_sql("SELECT GET_LOCK(%s, 0)", (_name_of(backend),))
        driver.relayer_session = ServerSession(backend)
    session: ServerSession = driver.relayer_session
    return session


def backend_of(driver: Any) -> Backend | None:
    return driver.relayer_session.backend if hasattr(driver, "relayer_session") else None


def limit(connection: Connection, seconds: float, *, of_statements: bool) -> Backend:
    """Have the server end the session once its client has been silent for so long."""
    session, seconds = of(connection), min(seconds, _LONGEST_SECONDS)
    limits: dict[str, float] = dict.fromkeys(_WAITS, ceil(seconds) + 1)
    if of_statements:
        limits |= dict.fromkeys(_LOCK_WAITS, ceil(seconds)) | dict([_statement_limit(connection, seconds)])
    if limits != session.limits:
        parts = [f"{name} = {value}" for name, value in limits.items()]
        if session.limits is None:
            saving = [f"@relayer_{name} = @@session.{name}" for name in _names(connection)]
            parts = [*saving, *parts, "group_concat_max_len = 16777216"]
            parts.append(f"sql_mode = CONCAT_WS(',', NULLIF(@@session.sql_mode, ''), '{_MODES}')")
        else:
            parts += [f"{name} = @relayer_{name}" for name in session.limits if name not in limits]
        connection.exec_driver_sql(f"SET {', '.join(parts)}")
        session.limits = limits
    if isinstance(connection, WatchedConnection):
        connection.longest_rest = (ceil(seconds) + 1) / 2
    return session.backend


def restore(connection: WatchedConnection) -> None:
    """Outside a transaction, which it does not begin."""
    session = getattr(driver_of(connection), "relayer_session", None)
    if session and session.limits is not None:
        restoring = f"SET {', '.join(f'{name} = @relayer_{name}' for name in _names(connection))}"
        connection.call(connection.connection.cursor().execute, (restoring,), {})
        session.limits, connection.longest_rest = None, inf


def is_working(connection: Connection, backend: Backend) -> bool:
    asking = "SELECT command FROM information_schema.processlist WHERE id = %s"
    id = _id_of(connection, backend)
    return id is not None and connection.exec_driver_sql(asking, (id,)).scalar() not in (None, "Sleep")


def kill(connection: Connection, backend: Backend) -> bool:
    """Whether it was still there. A login may kill its own sessions."""
    if (id := _id_of(connection, backend)) is not None:
        with suppress(DBAPIError):  # it may have ended since
            connection.exec_driver_sql(f"KILL {id:d}")
    return id is not None


def _id_of(connection: Connection, backend: Backend) -> int | None:
    return connection.exec_driver_sql("SELECT IS_USED_LOCK(%s)", (_name_of(backend),)).scalar()


def _name_of(backend: Backend) -> str:
    return f"relayer {backend.pid} {datetime.isoformat(backend.began)}"


def _statement_limit(connection: Connection, seconds: float) -> tuple[str, float]:
    """MySQL's is only for a SELECT."""
    if getattr(connection.dialect, "is_mariadb", False):
        return "max_statement_time", seconds + 0.05
    return "max_execution_time", ceil(seconds * 1000) + 50


def _names(connection: Connection) -> tuple[str, ...]:
    return *_WAITS, *_LOCK_WAITS, _statement_limit(connection, 0)[0], "sql_mode", "group_concat_max_len"
