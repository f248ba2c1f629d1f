"""The application object: its database, its consumers and routes, and sending."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from sqlalchemy import URL, Engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from relayer_sagas.app.assembly import Plan
from relayer_sagas.app.builder import ConsumerBuilder
from relayer_sagas.base.durations import seconds
from relayer_sagas.base.errors import ConfigurationError, DatabaseUnavailableError
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.base.runtime import Runtime
from relayer_sagas.delivery import telemetry
from relayer_sagas.delivery.consumer import Consumer
from relayer_sagas.delivery.context import BaseContext, Context
from relayer_sagas.delivery.dead_letters import DeadLetters
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.hooks import EnvelopeHook, HookFailure
from relayer_sagas.delivery.key_locks import Gate
from relayer_sagas.delivery.send import sending
from relayer_sagas.delivery.send.router import Router
from relayer_sagas.messages.upcasting import Upcaster, Upcasters
from relayer_sagas.sagas.access import Sagas
from relayer_sagas.sagas.catalog import Catalog
from relayer_sagas.storage import schema
from relayer_sagas.storage.connection import WatchedConnection
from relayer_sagas.storage.database import Database
from relayer_sagas.storage.postgres import notifications
from relayer_sagas.storage.records import Row
from relayer_sagas.storage.slot import Link
from relayer_sagas.worker.drain import drain
from relayer_sagas.worker.settings import Processor, Service, Settings
from relayer_sagas.worker.supervisor import Supervisor
from relayer_sagas.worker.threads import Worker

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session

logger = logging.getLogger("relayer_sagas")

UpcasterT = TypeVar("UpcasterT", bound=Upcaster)

MAX_BODY_SIZE = 4 * 2**20
MAX_HEADERS_SIZE = 64 * 2**10
INBOX_RETENTION = timedelta(days=7)


class Observer(Protocol):
    def committed(self, effects: Sequence[object]) -> None: ...
    def settled(self, row: Row, outcome: Outcome, error: BaseException | None) -> None: ...


class BaseRelayer:
    """What `Relayer` and `AsyncRelayer` share: whatever does no I/O. Underscored members serve the whole package."""

    _context_class: type[BaseContext]

    def __init__(
        self,
        bind: str | URL | Engine | sessionmaker[Any],
        runtime: Runtime,
        schema: str | None,
        max_body_size: int,
        max_headers_size: int,
        inbox_retention: timedelta,
    ) -> None:
        if schema is not None and not (
            isinstance(schema, str) and schema.isprintable() and 0 < len(schema.encode()) < 64
        ):
            raise ConfigurationError(f"A schema's name must be 1 to 63 bytes of printable text, not {schema!r}.")
        if schema and "%" in schema:
            raise ConfigurationError(f"A schema's name cannot hold '%', as {schema!r} does. Choose another.")
        self._runtime = runtime
        self._schema = schema
        self._database = Database(bind, schema=schema, is_async=runtime.is_async)
        self._inbox_retention = timedelta(seconds=seconds(inbox_retention, "inbox_retention", positive=True))
        self._router = Router(max_body_size, max_headers_size)
        self._upcasters = Upcasters()
        self._gate = Gate(runtime)
        self._sagas = Catalog(self)
        self._unbuilt: list[Plan] = []
        self._consumers: dict[str, Consumer] = {}
        self._processors: dict[str, Processor] = {}  # consumers and routes, by the name on their outbox rows
        self._services: dict[str, list[Service]] = {}
        self._session_setups: list[Callable[[Delivery], None]] = []
        self._observers: list[Observer] = []
        self._workers: tuple[Supervisor, ...] = ()  # those running in this process

    def send(
        self,
        session: "Session | scoped_session[Any] | AsyncSession | async_scoped_session[Any]",
        message: object,
        *,
        id: str | None = None,
        source: str = "relayer",
        tenant: str | None = None,
        correlation_id: str | None = None,
        headers: Mapping[str, str] | None = None,
        after: timedelta | None = None,
        at: datetime | None = None,
    ) -> str:
        """Send a message when, and only if, the session commits. It does no I/O, and returns the message's id.

        Messages with the same `id`, `source` and `tenant` apply once. Raises `MessageError` for one that cannot be
        carried exactly, is too large, or has no consumer or route.
        """
        target = sending.sync_session_of(session)
        outgoing = self._router.address(
            message,
            id=id,
            source=source,
            tenant=tenant,
            correlation_id=correlation_id,
            causation_id=None,
            headers=headers,
            after=after,
            at=at,
        )
        sending.buffer(self, target, outgoing.effects())
        return outgoing.envelope.id

    def upcast(self, name: str, *, from_version: int = 1) -> Callable[[UpcasterT], UpcasterT]:
        """Mark a `dict -> dict` function that lifts a message's or a document's stored bodies by one version."""

        def register(function: UpcasterT) -> UpcasterT:
            self._upcasters.add(name, from_version, function)
            return function

        return register

    def route(
        self,
        messages: object,
        topic: Any,
        *,
        hooks: Iterable[EnvelopeHook] = (),
        on_hook_failure: HookFailure = HookFailure.COMPLETE,
    ) -> None:
        """Publish a message type, or a union, to `broker.topic(...)`: through the outbox, in order for each key."""
        from relayer_sagas.transports.routes import add_route

        add_route(self, messages, topic, hooks, on_hook_failure)

    def _serve(self, processor: Processor, services: Iterable[Service] = ()) -> None:
        self._processors[processor.name] = processor
        self._services[processor.name] = list(services)

    def _create_tables(self) -> None:
        self._sagas.check_dialect()
        with Link(self._database) as link, link.transaction() as connection:
            schema.create(self._database, connection, self._sagas.metadatas)

    def _check_schema(self, link: Link) -> None:
        database = link.database
        if not database.is_checked:
            with link.transaction(write=False) as connection:
                schema.check(database, connection, self._sagas.tables)
            database.is_checked = True

    @contextmanager
    def _transaction(self, *, write: bool = True) -> Iterator[WatchedConnection]:
        with Link(self._database) as link:
            self._check_schema(link)
            with link.transaction(write=write) as connection:
                yield connection

    def _committed(self, effects: Sequence[object], due: Collection[str], link: Link | None = None) -> None:
        """After a commit. `link` is given where the transaction itself did not notify other processes."""
        for observer in self._observers:
            observer.committed(effects)
        if not due:
            return
        workers = self._workers
        unserved = [name for name in due if not [worker for worker in workers if worker.hear(name)]]
        if link is None or not unserved or not link.database.is_postgres:
            return
        if workers:
            workers[0].announce(unserved)
        elif link.notifies:
            try:
                with link.transaction() as connection:
                    notifications.notify(link.database, connection, unserved)
            except DatabaseUnavailableError as error:
                logger.debug("Workers were not notified, and will find the message when they poll. %s", error)

    def _expect(self, delay: float) -> None:
        """A row falls due this many seconds from now."""
        for worker in self._workers:
            worker.expect(delay)

    def _settled(self, row: Row, outcome: Outcome, error: BaseException | None) -> None:
        telemetry.count_outcome(row, outcome, error)
        for observer in self._observers:
            observer.settled(row, outcome, error)


class Relayer(BaseRelayer):
    """An application's consumers, on one database. It connects on first use.

    `bind` is a URL, an `Engine` or a `sessionmaker`. `schema` holds the library's tables on PostgreSQL.
    `inbox_retention` is how long a repeated message is known to be a duplicate.
    """

    _context_class = Context

    def __init__(
        self,
        bind: str | URL | Engine | sessionmaker[Any],
        *,
        schema: str | None = None,
        max_body_size: int = MAX_BODY_SIZE,
        max_headers_size: int = MAX_HEADERS_SIZE,
        inbox_retention: timedelta = INBOX_RETENTION,
    ) -> None:
        super().__init__(bind, Runtime(), schema, max_body_size, max_headers_size, inbox_retention)
        self.sagas = Sagas(self)
        self.dead_letters = DeadLetters(self)

    @property
    def engine(self) -> Engine:
        return self._database.engine

    def consumer(self, name: str) -> ConsumerBuilder:
        """Begin a consumer; end with `.build()`. Its name is stored with its messages, so keep it stable."""
        return ConsumerBuilder(self, name)

    def create_tables(self) -> None:
        """Create whichever are missing of the library's tables and those in the states' `MetaData`."""
        self._create_tables()

    def run_until_idle(self) -> int:
        """Handle everything that is due, on this thread, without waiting. Returns the number of attempts."""
        return drain(self)

    def worker(
        self,
        concurrency: int = 4,
        consumers: Iterable[str] | None = None,
        *,
        lease: timedelta = Settings.LEASE,
        poll_interval: timedelta = Settings.POLL_INTERVAL,
        stop_timeout: timedelta = Settings.STOP_TIMEOUT,
    ) -> Worker:
        """A worker for the named consumers, or for all consumers and routes.

        `lease` is how long a dead worker's claims last. `stop_timeout` is how long a stop waits for running handlers.
        """
        return Worker(Supervisor(self, Settings.of(concurrency, consumers, lease, poll_interval, stop_timeout)))

    def close(self) -> None:
        """Close the connections of an engine that was made from a URL. Using the application opens new ones."""
        self._database.close()
