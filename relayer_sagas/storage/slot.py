"""One thread's or task's hold on a connection, kept between transactions and replaced when it breaks."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from sqlalchemy import Engine

from relayer_sagas.base.errors import DatabaseUnavailableError, RelayerError
from relayer_sagas.storage import schema
from relayer_sagas.storage.connection import Opening, WatchedConnection
from relayer_sagas.storage.database import Database
from relayer_sagas.storage.records import QueuedMessage


class Handoff(Protocol):
    """A worker with nothing else to do, to which a transaction can hand a row that it sends, and save it a claim."""

    def lease_for(self, consumer: str) -> float | None:
        """The lease to write the row with, if it wants it."""

    def adopt(self, row: QueuedMessage) -> None: ...


class ConnectionSlot:
    handoff: Handoff | None = None
    is_retired = False  # its worker has left it behind, and whatever still runs on it must start nothing

    def __init__(self, database: Database, engine: Engine | None = None, *, notifies: bool = False) -> None:
        self.database = database
        self.notifies = notifies  # whether it falls to this slot to tell other processes what it sent
        self.connection: WatchedConnection | None = None
        self.opening = Opening(database.dialect)
        self.overdue_at: float | None = None  # when the running attempt's time is up, in a transaction or not
        self.outage: DatabaseUnavailableError | None = None  # the last one reported
        self._engine = engine

    def __enter__(self) -> "ConnectionSlot":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def connect(self) -> WatchedConnection:
        """The connection, outside any transaction and with a clean record."""
        if self.is_retired:
            raise self.unavailable(ConnectionAbortedError("the worker no longer uses this connection"))
        connection = self.connection
        if connection is not None and (connection.outage or connection.severed or connection.invalidated):
            self.release()
        if self.connection is None:
            engine = self._engine or self.database.engine
            try:
                self.connection = self.opening.open(engine)
                self.database.dialect.prepare_connection(self.connection)
                self.connection.own_options = self.connection.get_execution_options()
            except RelayerError:
                raise
            except Exception as error:
                self.release()
                raise self.unavailable(error) from error
        self.connection.failure = self.connection.broken_rule = None
        return self.connection

    def release(self) -> None:
        connection, self.connection = self.connection, None
        if connection is None:
            return
        with suppress(Exception):
            if connection.severed and not connection.closed:
                connection.invalidate()
        with suppress(Exception):
            connection.close()

    def roll_back(self) -> None:
        """Leave no transaction open, at the price of the connection if need be."""
        connection = self.connection
        if connection is None:
            return
        try:
            connection.rollback()
            # After a refused or failed COMMIT, SQLAlchemy forgets a transaction that the driver may still have open.
            if not connection.invalidated:
                connection.connection.rollback()
        except BaseException as error:
            connection.severed = True
            self.release()
            if not isinstance(error, Exception):
                raise

    @contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[WatchedConnection]:
        """A transaction for the library's own statements. An outage comes out as `DatabaseUnavailableError`."""
        connection = self.connect()
        try:
            connection.begin()
            if write:
                self.database.dialect.begin_writing(connection)
            yield connection
            connection.commit()
        except BaseException as error:
            self.roll_back()
            if connection.outage and isinstance(error, Exception):
                raise self.unavailable(connection.outage) from error
            raise

    def ensure_schema(self) -> None:
        """Raise `ConfigurationError` unless the tables suit this code. Once they do, it asks no more."""
        database = self.database
        if not database.is_checked:
            with self.transaction(write=False) as connection:
                schema.check(database, connection, database.state_tables)
            database.is_checked = True

    def unavailable(self, error: BaseException) -> DatabaseUnavailableError:
        cause = " ".join(str(getattr(error, "orig", error)).split()) or type(error).__name__
        self.outage = DatabaseUnavailableError(f"The database {self.database.label} is unavailable: {cause}")
        return self.outage


@contextmanager
def transaction_on(database: Database, *, write: bool = True) -> Iterator[WatchedConnection]:
    """One transaction on a connection of its own, once the tables are known to suit this code."""
    with ConnectionSlot(database) as slot:
        slot.ensure_schema()
        with slot.transaction(write=write) as connection:
            yield connection
