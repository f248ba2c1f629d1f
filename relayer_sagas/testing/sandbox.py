"""Lending an application another wiring: a throwaway database, a virtual clock and local routing."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, cached_property, partial
from math import inf
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import URL, Engine, MetaData
from sqlalchemy.orm import Session

from relayer_sagas.app.relayer import BaseRelayer
from relayer_sagas.app.spec import ConsumerSpec
from relayer_sagas.app.wiring import Wiring, bind, rewire, wiring_of
from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery.attempt import DEFAULT_LEASE
from relayer_sagas.delivery.consumer import Consumer
from relayer_sagas.delivery.effects import Effect, Outgoing, without_unsent, write_set
from relayer_sagas.delivery.runner import Runner
from relayer_sagas.delivery.signals import Signals
from relayer_sagas.messages.declare import MessageType
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.stores import MappedStore
from relayer_sagas.storage import urls
from relayer_sagas.storage.database import Database
from relayer_sagas.storage.records import ClaimRequest, QueuedMessage
from relayer_sagas.storage.slot import ConnectionSlot
from relayer_sagas.testing.database import scratch
from relayer_sagas.testing.errors import HarnessError
from relayer_sagas.testing.loop import Loop
from relayer_sagas.testing.routing import STUB, LocalRouter, Stubs

T = TypeVar("T")


class Send(NamedTuple):
    kind: MessageType
    envelope: Envelope
    is_reply: bool  # from a stub


@dataclass(frozen=True, slots=True)
class Attempt:
    row: QueuedMessage
    outcome: Outcome
    error: BaseException | None


class Sandbox:
    """Methods that touch the database are blocking code, to be reached through `call`."""

    def __init__(
        self, app: BaseRelayer, url: str | URL | None, metadatas: Iterable[MetaData], now: datetime, stack: ExitStack
    ) -> None:
        """`stack` undoes everything, also after a failure half way."""
        server = _check(app, url)
        real = wiring_of(app)
        self.now, self._stack, self.runtime = now, stack, real.environment.runtime
        self.make_context = real.environment.make_context  # the explorer puts its own here
        self.sends: list[Send] = []
        self.dated: set[str] = set()  # ids of messages that were scheduled with at=
        self.on_outside_attempt: Callable[[Attempt], None] = lambda attempt: None
        self.on_commit: Callable[[Sequence[Effect]], None] = lambda effects: None
        self.is_delivering = False
        self._is_stub_running = False
        self._on_new_engine: Callable[[Engine], None] = lambda engine: None
        self._attempts: list[Attempt] = []
        self._loop = stack.enter_context(Loop()) if self.runtime.is_async else None
        metadatas = list(dict.fromkeys([*real.catalog.metadatas, *metadatas]))

        throwaway = ExitStack()
        stack.callback(self.call, throwaway.close)
        engine = self.call(throwaway.enter_context, scratch.throwaway(server, is_async=self.runtime.is_async))
        scratch.flatten_schemas(engine, metadatas)
        self.database = self._database_like(real.database, engine)
        self.slot = throwaway.enter_context(ConnectionSlot(self.database))
        self.call(self._create_tables, metadatas)
        self.router = LocalRouter(real.environment.router)
        self.wiring = self._wiring_like(real)
        # The same document would be stored as other bytes each time, and the explorer could merge no two states.
        serializer = real.environment.serializer
        stack.callback(setattr, serializer, "cipher", serializer.cipher)
        serializer.cipher = self.database.dialect.cipher
        stack.callback(rewire, app, real)
        rewire(app, self.wiring)
        self.call(self.tick)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        if self._loop is None:
            return function(*args)
        from sqlalchemy.util.concurrency import in_greenlet

        from relayer_sagas.asyncio.runtime import bridge

        if not self._loop.is_current:
            return self._loop.run(partial(bridge, function, *args))
        if not in_greenlet():
            raise HarnessError("An async stub or handler cannot call the harness. Await app.sagas there instead.")
        return function(*args)

    @cached_property
    def sync_engine(self) -> Engine:
        if self._loop is None:
            return self.database.engine
        twin = scratch.sync_twin(self.database.engine)
        self._stack.callback(twin.dispose)
        self._on_new_engine(twin)
        return twin

    def on_each_engine(self, act: Callable[[Engine], None]) -> None:
        """Now, and for the blocking twin of an async one if that is made later."""
        self._on_new_engine = act
        for engine in dict.fromkeys((self.database.engine, vars(self).get("sync_engine", self.database.engine))):
            act(engine)

    def send(self, message: object, fields: Mapping[str, Any]) -> str:
        """Put a message or an envelope in the outbox."""
        if not isinstance(message, Envelope):
            blank: dict[str, Any] = dict.fromkeys(("id", "tenant", "correlation_id", "headers", "after", "at"))
            outgoing = self.router.address(message, causation_id=None, **{**blank, "source": "relayer", **fields})
        elif kind := self.router.types.get(message.type):
            self.router.serializer.check_size(message)
            rows = [consumer.row_for_arrival(message) for consumer in self.router.consumers_of(message.type)]
            outgoing = Outgoing(message, kind, rows)
        else:
            raise HarnessError(f"No consumer or stub knows {message.type!r}. Give the envelope to pipeline.deliver().")
        self.write(outgoing.effects())
        return outgoing.envelope.id

    def write(self, effects: Sequence[Effect]) -> None:
        with self.slot.transaction() as connection:
            self.database.dialect.write(connection, write_set(effects), self.now)
        self.committed(effects)

    def stub(self, kind: MessageType, function: Callable[[Any], Any]) -> None:
        self.router.learn(kind)
        self.router.stubs.add(kind, function)
        with self.slot.transaction() as connection:
            scratch.readdress(self.database, connection, kind.name, STUB)

    def waiting(self) -> list[scratch.Waiting]:
        with self.slot.transaction(write=False) as connection:
            return scratch.waiting(self.database, connection)

    def active_saga_ids(self) -> list[str]:
        with self.slot.transaction(write=False) as connection, Session(connection) as session:
            saga_ids = {
                store.saga_id_of(row)
                for store in self.wiring.catalog.stores.values()
                for row in scratch.with_status(session, store.mapper(self.database), SagaStatus.ACTIVE)
            }
        return sorted(saga_ids)

    def tick(self) -> None:
        """Send what the schedules have due."""
        if self.wiring.schedules:
            self.wiring.scheduler.catch_up(self.slot)

    def next_due(self) -> datetime | None:
        """When a row falls due, a rate limit has room again, or a schedule ticks."""
        with self.slot.transaction(write=False) as connection:
            moments = [scratch.next_due(self.database, connection, self.now)]
        moments += [each.gate.reopens_at for each in self.wiring.registry.consumers.values() if each.gate]
        moments += [self.wiring.scheduler.next_tick] if self.wiring.schedules else []
        return min((each for each in moments if each and each > self.now), default=None)

    def claim_next(self) -> QueuedMessage | None:
        with self.slot.transaction() as connection:
            if row := scratch.claim_oldest(self.database, connection, self.now):
                return row
        for name, consumer in self.wiring.registry.consumers.items():
            while consumer.gate and not consumer.gate.is_closed:
                turns = consumer.gate.turns()
                claimed = self.database.dialect.claim(self.slot, ClaimRequest({name: 1}, 1, DEFAULT_LEASE, turns=turns))
                if claimed.rows:
                    return claimed.rows[0]
                if not claimed.found.get(name):
                    break
        return None

    def lift_limits(self) -> None:
        self.database.dialect.lane_rules.clear()
        for consumer in self.wiring.registry.consumers.values():
            consumer.gate = None

    def deliver(self, row: QueuedMessage) -> Attempt:
        """Run a claimed row through the real pipeline."""

        def process() -> None:
            if self.runner(row.consumer).process(self.slot, [row], DEFAULT_LEASE) == [None] and row.claim is None:
                self._attempts.append(Attempt(row, Outcome.POSTPONED, None))  # a limit has set it aside

        return self._attend(row.consumer, process)

    def receive(self, consumer: Consumer, envelope: Envelope) -> Attempt:
        return self._attend(consumer.name, self.runner(consumer.name).receive, envelope)

    def runner(self, name: str) -> Runner:
        runner = self.wiring.registry.processors[name]
        assert isinstance(runner, Runner)
        return runner

    def decode(self, kind: MessageType, envelope: Envelope) -> Any:
        return self.router.serializer.decode(kind, envelope.body, envelope.version)

    def committed(self, effects: Sequence[Effect]) -> None:
        effects = without_unsent(effects)
        self.on_commit(effects)
        for effect in effects:
            if type(effect) is Outgoing:
                if not (effect.rows and effect.rows[0].timeout):
                    self.sends.append(Send(effect.kind, effect.envelope, self._is_stub_running))
                if effect.rows and effect.rows[0].at:
                    self.dated.add(effect.envelope.id)

    def settled(self, row: QueuedMessage, outcome: Outcome, error: BaseException | None) -> None:
        if self.is_delivering:
            self._attempts.append(Attempt(row, outcome, error))
        else:
            self.on_outside_attempt(Attempt(row, outcome, error))

    def _attend(self, consumer: str, function: Callable[..., object], *args: Any) -> Attempt:
        """The explorer runs one delivery in the middle of another."""
        outer, attempts = (self.is_delivering, self._is_stub_running, self._attempts), list[Attempt]()
        self.is_delivering, self._is_stub_running, self._attempts = True, consumer == STUB, attempts
        try:
            function(*args)
        finally:
            self.is_delivering, self._is_stub_running, self._attempts = outer
        if not attempts:
            raise HarnessError("Something else took the message that the harness had claimed. Is a worker running?")
        return attempts[-1]

    def _database_like(self, real: Database, engine: Engine) -> Database:
        database = Database(engine, schema=real.schema, is_async=real.is_async, clock=lambda: self.now)
        session_class: type = real.session_class  # mypy doubts that a type[Session] is hashable
        database.session_class = _unrouted(session_class)
        database.session_options = {name: value for name, value in real.session_options.items() if name != "binds"}
        database.is_checked = database.can_deliver = True
        return database

    def _create_tables(self, metadatas: list[MetaData]) -> None:
        with self.slot.transaction() as connection:
            scratch.create_tables(self.database, connection, metadatas)

    def _wiring_like(self, real: Wiring) -> Wiring:
        """The same consumers, bound afresh, so that nothing a test does can reach the application's own."""
        environment = replace(
            real.environment,
            database=self.database,
            router=self.router,
            signals=Signals([self]),
            make_context=lambda delivery: self.make_context(delivery),
            session_setups=list(real.environment.session_setups),
        )
        wiring = Wiring.of(environment, real.catalog.known, _for_a_test)
        for spec in real.specs:
            bind(spec, wiring, is_checked=True)
        for schedule in real.schedules.values():
            wiring.scheduler.add(schedule)
        self.router.stubs = Stubs(wiring.registry)
        wiring.registry.add(Runner(self.router.stubs.consumer))
        return wiring


def _for_a_test(spec: ConsumerSpec) -> ConsumerSpec:
    """A consumer with a source gets local sends instead, and retries come at known times."""
    settings = replace(spec.settings, policy=replace(spec.settings.policy, jitter=0.0, longest_early_wait=inf))
    return replace(spec, sources=(), settings=settings)


def _check(app: BaseRelayer, url: str | URL | None) -> URL | None:
    """Returns the server to work on, if there is one."""
    if not isinstance(app, BaseRelayer):
        raise HarnessError(f"The test kit takes a Relayer or an AsyncRelayer, not {type(app).__name__}.")
    wiring = wiring_of(app)
    if isinstance(wiring.environment.router, LocalRouter):
        raise HarnessError("This application is already in a harness. Leave that first; explore() makes its own.")
    if wiring.environment.signals.workers:
        raise HarnessError("This application has a running worker, which would lose its database. Stop it first.")
    wiring.registry.require_all_built()
    server = None if url is None else urls.parse_url(url, is_async=wiring.environment.runtime.is_async)
    if server is not None and server.get_backend_name() == "postgresql":
        return server
    for store in wiring.catalog.stores.values():
        if isinstance(store, MappedStore) and store.is_xmin:
            raise ConfigurationError(
                f'{store.cls.__name__} is an XminSagaState, which needs PostgreSQL. Pass url="postgresql://..."; '
                "the test kit makes a database of its own on that server."
            )
    return None if server is None or server.get_backend_name() == "sqlite" else server


@cache
def _unrouted(base: type[Session]) -> type[Session]:
    """A session class that picks its own engine would pick the real one."""
    if base.get_bind is Session.get_bind:
        return base
    return type(base.__name__, (base,), {"get_bind": Session.get_bind})
