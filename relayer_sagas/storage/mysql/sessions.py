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

Settings = dict[str, object]

_LONGEST_SECONDS = 2_000_000  # within the range of each setting, on Windows too
# Without these, a key that is too long would be cut, and the key 0 would become the next number. Either is another's.
_MODES = "STRICT_TRANS_TABLES,NO_AUTO_VALUE_ON_ZERO"
_WAITS = ("wait_timeout", "net_read_timeout", "net_write_timeout")
_LOCK_WAITS = ("innodb_lock_wait_timeout", "lock_wait_timeout")


@dataclass
class ServerSession:
    backend: Backend
    usual: Settings
    current: Settings


def of(connection: Connection) -> ServerSession:
    driver = driver_of(connection)
    if not hasattr(driver, "relayer_session"):
        names = (*_WAITS, *_LOCK_WAITS, _statement_limit(connection, 0)[0], "sql_mode", "group_concat_max_len")
        asking = f"SELECT CONNECTION_ID(), UTC_TIMESTAMP(6), {', '.join(f'@@session.{each}' for each in names)}"
        id, began, *values = connection.exec_driver_sql(asking).one()
        # After a restart or a failover the id is another session's, but this lock is not.
        connection.exec_driver_sql("SELECT GET_LOCK(%s, 0)", (_name_of(Backend(id, began)),))
        usual: Settings = dict(zip(names, values, strict=True))
        driver.relayer_session = ServerSession(Backend(id, began), usual, usual)
    session: ServerSession = driver.relayer_session
    return session


def backend_of(driver: Any) -> Backend | None:
    return driver.relayer_session.backend if hasattr(driver, "relayer_session") else None


def limit(connection: Connection, seconds: float, *, of_statements: bool) -> Backend:
    """Have the server end the session once its client has been silent for so long."""
    session, seconds = of(connection), min(seconds, _LONGEST_SECONDS)
    wanted = session.usual | dict.fromkeys(_WAITS, ceil(seconds) + 1)
    wanted["group_concat_max_len"] = 2**24
    wanted["sql_mode"] = f"{wanted['sql_mode']},{_MODES}".lstrip(",")
    if of_statements:
        wanted |= dict.fromkeys(_LOCK_WAITS, ceil(seconds)) | dict([_statement_limit(connection, seconds)])
    if wanted != session.current:
        connection.exec_driver_sql(*_setting(session, wanted))
        session.current = wanted
    if isinstance(connection, WatchedConnection):
        connection.longest_rest = (ceil(seconds) + 1) / 2
    return session.backend


def restore(connection: WatchedConnection) -> None:
    """Outside a transaction, which it does not begin."""
    session = getattr(driver_of(connection), "relayer_session", None)
    if session and session.current is not session.usual:
        connection.call(connection.connection.cursor().execute, _setting(session, session.usual), {})
        session.current, connection.longest_rest = session.usual, inf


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


def _statement_limit(connection: Connection, seconds: float) -> tuple[str, object]:
    """MySQL's is only for a SELECT."""
    if getattr(connection.dialect, "is_mariadb", False):
        return "max_statement_time", seconds + 0.05
    return "max_execution_time", ceil(seconds * 1000) + 50


def _setting(session: ServerSession, wanted: Settings) -> tuple[str, tuple[object, ...]]:
    changes = {name: value for name, value in wanted.items() if value != session.current[name]} or wanted
    return "SET SESSION " + ", ".join(f"{name} = %s" for name in changes), tuple(changes.values())
