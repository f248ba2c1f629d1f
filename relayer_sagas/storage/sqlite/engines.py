"""An engine on SQLite that is set up for this library."""

import os
import shutil
import sqlite3
import tempfile
import weakref
from pathlib import Path
from time import monotonic
from typing import Any

from sqlalchemy import URL, Connection, Engine, event

from relayer_sagas.storage import engines
from relayer_sagas.storage.urls import is_in_memory

BUSY_SECONDS = 30


def make_engine(url: URL, *, is_async: bool) -> Engine:
    # Each connection to ':memory:' is a new database, so a private file that goes with the engine stands in for it.
    folder = tempfile.mkdtemp(prefix="relayer-") if is_in_memory(url) else None
    if folder:
        url = url.set(database=str(Path(folder, "memory.db")), query={})
    engine = engines.create(url, {"timeout": BUSY_SECONDS}, is_async=is_async)
    if folder:
        weakref.finalize(engine, _remove, folder, os.getpid())

    @event.listens_for(engine, "connect")
    def set_pragmas(dbapi_connection: Any, record: Any) -> None:
        cursor = dbapi_connection.cursor()
        cursor.execute("PRAGMA foreign_keys = ON")
        cursor.execute(f"PRAGMA synchronous = {'OFF' if folder else 'FULL'}")
        _switch_to_wal(cursor)
        cursor.close()

    # The driver begins only at the first write, so a savepoint before it would be a transaction of its own.
    @event.listens_for(engine, "savepoint")
    def begin_first(connection: Connection, name: str | None) -> None:
        begin_immediate(connection)

    return engine


def begin_immediate(connection: Connection) -> None:
    """Take the write lock now. A transaction that reads first fails at once if another has written since."""
    if not connection.connection.driver_connection.in_transaction:  # type: ignore[union-attr]
        connection.exec_driver_sql("BEGIN IMMEDIATE")


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # not as a forked child exits
        shutil.rmtree(folder, ignore_errors=True)


def _switch_to_wal(cursor: Any) -> None:
    """The switch reads and then writes, so of two that race, one fails at once, whatever its busy timeout."""
    deadline = monotonic() + 2
    while True:
        try:
            cursor.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or monotonic() > deadline:
                raise
