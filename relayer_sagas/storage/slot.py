"""One thread's or task's hold on a connection, kept between transactions and replaced when it breaks."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import inf
from time import monotonic
from typing import Protocol

from sqlalchemy import Engine
from sqlalchemy.exc import ProgrammingError

from relayer_sagas.base.errors import ConfigurationError, DatabaseUnavailableError, RelayerError
from relayer_sagas.storage import schema
from relayer_sagas.storage.connection import Opening, WatchedConnection, sqlstate
from relayer_sagas.storage.database import Database
from relayer_sagas.storage.queue import outbox
from relayer_sagas.storage.records import QueuedMessage


class Handoff(Protocol):
    """A worker with nothing else to do, to which a transaction can hand a row that it sends, and save it a claim."""

    def lease_for(self, consumer: str) -> float | None:
        """The lease to write the row with, if it wants it."""

    def adopt(self, row: QueuedMessage) -> None: ...


class ConnectionSlot:
    handoff: Handoff | None = None
    is_stopping = False  # its worker is, so no further delivery may start
    is_retired = False  # its worker has left it behind, and whatever still runs on it must start nothing

    def __init__(self, database: Database, engine: Engine | None = None, *, notifies: bool = False) -> None:
        self.database = database
        self.notifies = notifies  # whether it falls to this slot to tell other processes what it sent
        self.connection: WatchedConnection | None = None
        self.opening = Opening(database.dialect)
        self.overdue_at: float | None = None  # when the running attempt's time is up, in a transaction or not
        self.recording: BaseException | None = None  # the failure, while the application's code follows up on it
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
        if connection is not None and not connection.is_usable:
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
                if isinstance(error, TypeError) or (isinstance(error, ProgrammingError) and not sqlstate(error.orig)):
                    raise ConfigurationError(
                        f"The driver cannot connect to {self.database.label} as it is set up: {_text_of(error)}. "
                        "Correct or remove that option, in the URL or in connect_args."
                    ) from error
                raise self.unavailable(error) from error
        connection = self.connection
        connection.failure = connection.broken_rule = connection.suspect = connection.backend = None
        return connection

    def release(self) -> None:
        """The connection stays in view until it is closed, since some drivers talk to the server even for that."""
        if (connection := self.connection) is None:
            return
        try:
            self._unbound(connection)
        finally:
            try:
                with suppress(Exception):
                    if connection.severed and not connection.closed:
                        connection.invalidate()
                connection.waiting_since = monotonic()
                with suppress(Exception):
                    connection.close()
            finally:
                self.connection = connection.waiting_since = None

    def leave_pool(self) -> None:
        """From another thread, for an owner that hangs with a severed connection: give the pool its place back."""
        if connection := self.connection:
            with suppress(Exception):  # the owner may wake, and close it, at any moment
                connection.detach()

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
    def transaction(self, *, write: bool = True, sets_limits: bool = False) -> Iterator[WatchedConnection]:
        """A transaction for the library's own statements. An outage comes out as `DatabaseUnavailableError`.

        `sets_limits`: its first statement does what `Dialect.bound` would.
        """
        connection = self.connect()
        try:
            connection.begin()
            if not sets_limits:
                self.database.dialect.bound(connection, write=write)
            if write:
                self.database.dialect.begin_writing(connection)
            yield connection
            connection.commit()
        except BaseException as error:
            self.roll_back()
            if connection.outage and isinstance(error, Exception):
                raise self.unavailable(connection.outage) from error
            raise
        if not sets_limits:
            self._unbound(connection)

    def _unbound(self, connection: WatchedConnection) -> None:
        if connection.longest_rest < inf and not (connection.severed or connection.invalidated or connection.closed):
            try:
                self.database.dialect.unbound(connection)
            except BaseException as error:
                connection.severed = True
                if not isinstance(error, Exception):
                    raise

    def ensure_schema(self) -> None:
        """Raise `ConfigurationError` unless the tables suit this code. Once they do, it asks no more."""
        database = self.database
        if not database.is_checked:
            with self.transaction(write=False) as connection:
                schema.check(database, connection, database.state_tables)
            database.is_checked = True

    def ensure_deliverable(self) -> None:
        """As `ensure_schema`, with all else that deliveries need."""
        database = self.database
        if not database.can_deliver:
            with self.transaction(write=False) as connection:
                schema.check_for_deliveries(database, connection)
            database.is_checked = database.can_deliver = True

    def require_writable(self) -> None:
        """Ask the database whether it is available. Raises `DatabaseUnavailableError` if not."""
        with self.transaction() as connection:
            outbox.try_writing(self.database.tables, connection)

    def unavailable(self, error: BaseException) -> DatabaseUnavailableError:
        self.outage = DatabaseUnavailableError(f"The database {self.database.label} is unavailable: {_text_of(error)}")
        return self.outage

    def is_refusal(self, error: Exception) -> bool:
        """Whether connecting failed for a wrong set-up, and not for an outage."""
        return self.database.dialect.is_refusal(getattr(error.__cause__, "orig", error.__cause__))


def _text_of(error: BaseException) -> str:
    return " ".join(str(getattr(error, "orig", error)).split()) or type(error).__name__


@contextmanager
def transaction_on(database: Database, *, write: bool = True) -> Iterator[WatchedConnection]:
    """One transaction on a connection of its own, once the tables are known to suit this code."""
    with ConnectionSlot(database) as slot:
        slot.ensure_schema()
        with slot.transaction(write=write) as connection:
            yield connection
