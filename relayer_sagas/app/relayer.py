"""The application object: its database, its consumers and routes, and sending."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta, tzinfo
from typing import TYPE_CHECKING, Any, TypeVar

from sqlalchemy import URL, Engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from relayer_sagas.app.builder import ConsumerBuilder
from relayer_sagas.app.wiring import HasWiring, Wiring
from relayer_sagas.base.durations import seconds
from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.base.runtime import Runtime
from relayer_sagas.delivery import cancelling
from relayer_sagas.delivery.context import BaseContext, Context
from relayer_sagas.delivery.dead_letters import DeadLetters
from relayer_sagas.delivery.environment import Environment
from relayer_sagas.delivery.hooks import EnvelopeHook, HookFailure
from relayer_sagas.delivery.key_locks import KeyLocks
from relayer_sagas.delivery.send import sending
from relayer_sagas.delivery.send.router import Router
from relayer_sagas.delivery.signals import Signals
from relayer_sagas.messages.encryption import Cipher, Keys
from relayer_sagas.messages.serializer import Serializer
from relayer_sagas.messages.upcasting import Upcaster
from relayer_sagas.sagas.access import Sagas
from relayer_sagas.sagas.stores import StateStores
from relayer_sagas.schedules.missed import Missed
from relayer_sagas.storage import schema
from relayer_sagas.storage.database import Database
from relayer_sagas.storage.slot import ConnectionSlot
from relayer_sagas.worker.drain import drain
from relayer_sagas.worker.settings import Settings
from relayer_sagas.worker.supervisor import Supervisor
from relayer_sagas.worker.threads import Worker

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session

UpcasterT = TypeVar("UpcasterT", bound=Upcaster)

MAX_BODY_SIZE = 4 * 2**20
MAX_HEADERS_SIZE = 64 * 2**10
INBOX_RETENTION = timedelta(days=7)


class BaseRelayer(HasWiring):
    """What `Relayer` and `AsyncRelayer` share: whatever does no I/O."""

    def __init__(
        self,
        bind: str | URL | Engine | sessionmaker[Any],
        runtime: Runtime,
        context_class: type[BaseContext],
        schema: str | None,
        max_body_size: int,
        max_headers_size: int,
        inbox_retention: timedelta,
        encryption_keys: Keys | None,
    ) -> None:
        if schema is not None and not (
            isinstance(schema, str) and schema.isprintable() and 0 < len(schema.encode()) < 64
        ):
            raise ConfigurationError(f"A schema's name must be 1 to 63 bytes of printable text, not {schema!r}.")
        if schema and "%" in schema:
            raise ConfigurationError(f"A schema's name cannot hold '%', as {schema!r} does. Choose another.")
        database = Database(bind, schema=schema, is_async=runtime.is_async)
        seconds(inbox_retention, "inbox_retention", positive=True)
        serializer = Serializer(max_body_size, max_headers_size, Cipher(encryption_keys))
        database.dialect.cipher = serializer.cipher
        database.dialect.largest_message = max_body_size + max_headers_size
        environment = Environment(
            runtime,
            database,
            serializer,
            Router(serializer),
            Signals(),
            KeyLocks(runtime),
            context_class,
            inbox_retention,
        )
        super().__init__(Wiring.of(environment, StateStores(serializer)))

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
        priority: int = 0,
    ) -> str:
        """Send a message when, and only if, the session commits. It does no I/O, and returns the message's id.

        Messages with the same `id`, `source` and `tenant` apply once. Raises `MessageError` for one that cannot be
        carried exactly, is too large, or has no consumer or route. A higher `priority` goes first within a consumer.
        """
        target, environment = sending.sync_session_of(session), self._wiring.environment
        outgoing = environment.router.address(
            message,
            id=id,
            source=source,
            tenant=tenant,
            correlation_id=correlation_id,
            causation_id=None,
            headers=headers,
            after=after,
            at=at,
            priority=priority,
        )
        sending.buffer(environment.database, environment.signals, target, outgoing.effects())
        return outgoing.envelope.id

    def schedule(
        self,
        name: str,
        message: object,
        cron: str | None = None,
        timezone: str | tzinfo = "UTC",
        missed: Missed = "latest",
        *,
        every: timedelta | None = None,
    ) -> None:
        """Have the workers send `message`, or `message(tick)`, once at each tick of `cron`, or once `every` so long.

        After downtime, `missed` sends the "latest" tick, "all" or "none". The name is stored, so keep it stable.
        """
        from relayer_sagas.schedules.schedule import schedule_of

        schedule = schedule_of(name, message, cron, every, timezone, missed)
        self._wiring.scheduler.add(schedule)

    def upcast(self, name: str, *, from_version: int = 1) -> Callable[[UpcasterT], UpcasterT]:
        """Mark a `dict -> dict` function that lifts a message's or a document's stored bodies by one version."""

        def register(function: UpcasterT) -> UpcasterT:
            self._wiring.environment.serializer.upcasters.add(name, from_version, function)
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

        add_route(self._wiring.registry, messages, topic, hooks, on_hook_failure)

    def _cancel(self, session: object, id: str, tenant: str | None, source: str | None) -> bool:
        return cancelling.cancel(self._wiring.registry, sending.sync_session_of(session), id, tenant, source)

    def _close(self) -> None:
        self._wiring.catalog.watcher.rest()
        self._wiring.database.close()

    def _create_tables(self) -> None:
        database = self._wiring.database
        with ConnectionSlot(database) as slot, slot.transaction() as connection:
            schema.create(database, connection, self._wiring.catalog.metadatas)


class Relayer(BaseRelayer):
    """An application's consumers, on one database. It connects on first use.

    `bind` is a URL, an `Engine` or a `sessionmaker`. `schema` holds the library's tables on PostgreSQL.
    `inbox_retention` is how long a repeated message is known to be a duplicate. With `encryption_keys`, which are
    Fernet keys, stored bodies and documents are encrypted with the first, and can be read with any.
    """

    def __init__(
        self,
        bind: str | URL | Engine | sessionmaker[Any],
        *,
        schema: str | None = None,
        max_body_size: int = MAX_BODY_SIZE,
        max_headers_size: int = MAX_HEADERS_SIZE,
        inbox_retention: timedelta = INBOX_RETENTION,
        encryption_keys: Sequence[str | bytes] | None = None,
    ) -> None:
        super().__init__(
            bind, Runtime(), Context, schema, max_body_size, max_headers_size, inbox_retention, encryption_keys
        )
        self.sagas = Sagas(self)
        self.dead_letters = DeadLetters(self)

    @property
    def engine(self) -> Engine:
        return self._wiring.database.engine

    def consumer(self, name: str) -> ConsumerBuilder:
        """Begin a consumer; end with `.build()`. Its name is stored with its messages, so keep it stable."""
        return ConsumerBuilder(self, name)

    def cancel(
        self, session: Session | scoped_session[Any], id: str, *, tenant: str | None = None, source: str | None = None
    ) -> bool:
        """Withdraw a queued or scheduled send when the session commits, from all its consumers and routes or from none.

        Returns False if it is unknown, done with, a dead letter, or in a worker's hands.
        """
        return self._cancel(session, id, tenant, source)

    def create_tables(self) -> None:
        """Create whichever are missing of the library's tables and those in the states' `MetaData`."""
        self._create_tables()

    def run_until_idle(self) -> int:
        """Handle everything that is due, on this thread, without waiting. Returns the number of attempts."""
        return drain(self._wiring.registry)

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
        self._close()
