"""`AsyncRelayer`: the same code as `Relayer`, awaited through SQLAlchemy's greenlet bridge."""

from collections.abc import Callable, Coroutine, Iterable, Sequence
from datetime import timedelta
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import URL
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession, async_scoped_session, async_sessionmaker
from sqlalchemy.orm import sessionmaker

from relayer_sagas.app.builder import BaseBuilder
from relayer_sagas.app.relayer import INBOX_RETENTION, MAX_BODY_SIZE, MAX_HEADERS_SIZE, BaseRelayer
from relayer_sagas.asyncio.flow import AsyncFlow
from relayer_sagas.asyncio.runtime import AsyncRuntime, bridge
from relayer_sagas.asyncio.saga import AsyncContext, AsyncSaga
from relayer_sagas.asyncio.worker import AsyncWorker
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery.dead_letters import DeadLetters
from relayer_sagas.delivery.pipeline import NamedRunner
from relayer_sagas.delivery.registry import HasRegistry
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.sagas.access import TIMEOUT, Sagas
from relayer_sagas.sagas.catalog import HasCatalog
from relayer_sagas.storage.compat import async_engine_of
from relayer_sagas.worker.drain import drain
from relayer_sagas.worker.settings import Settings
from relayer_sagas.worker.supervisor import Supervisor

P = ParamSpec("P")
T = TypeVar("T")


def awaited(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """The async twin of a method of the object in `self._sync`."""

    @wraps(method)
    async def twin(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await bridge(method, self._sync, *args, **kwargs)

    return twin


class AsyncSagas:
    def __init__(self, app: HasCatalog) -> None:
        self._sync = Sagas(app)

    async def get(self, state: type[T], key: object, *, tenant: str | None = None) -> T | None:
        """The saga's state as last committed, detached from any session; None if there is no such saga."""
        return await bridge(self._sync.get, state, key, tenant=tenant)

    async def wait(
        self,
        state: type[T],
        key: object,
        timeout: timedelta = TIMEOUT,
        until: Callable[[T], object] | None = None,
        tenant: str | None = None,
    ) -> T:
        """The saga's state once it is completed or rejected, or once `until(state)` is true."""
        return await bridge(self._sync.wait, state, key, timeout, until, tenant)

    history = awaited(Sagas.history)
    diagram = awaited(Sagas.diagram)

    async def reject(
        self, state: type, key: object, reason: str, *, tenant: str | None = None, session: AsyncSession | None = None
    ) -> bool:
        """Reject an active saga, which then compensates. Returns False if it has already ended or been rejected."""
        return await bridge(self._sync.reject, state, key, reason, tenant=tenant, session=session)


class AsyncDeadLetters:
    def __init__(self, app: HasRegistry) -> None:
        self._sync = DeadLetters(app)

    find = awaited(DeadLetters.find)
    get = awaited(DeadLetters.get)
    replay = awaited(DeadLetters.replay)
    discard = awaited(DeadLetters.discard)


class AsyncPipeline:
    """A built consumer."""

    def __init__(self, runner: NamedRunner) -> None:
        self._runner = runner

    @property
    def name(self) -> str:
        return self._runner.name

    async def deliver(self, envelope: Envelope) -> Outcome:
        """As `Pipeline.deliver`. Cancelling it rolls the attempt back."""
        return await bridge(self._runner.receive, envelope)


class AsyncConsumerBuilder(BaseBuilder[AsyncSaga[Any, Any] | AsyncFlow[Any, Any], AsyncContext]):
    def build(self) -> AsyncPipeline:
        """Check the settings and register the consumer. Raises `ConfigurationError`, naming the fix."""
        return AsyncPipeline(self._build())


class AsyncRelayer(BaseRelayer):
    """`Relayer` for asyncio. `bind` is a URL, an `AsyncEngine` or an `async_sessionmaker`."""

    def __init__(
        self,
        bind: str | URL | AsyncEngine | async_sessionmaker[Any],
        *,
        schema: str | None = None,
        max_body_size: int = MAX_BODY_SIZE,
        max_headers_size: int = MAX_HEADERS_SIZE,
        inbox_retention: timedelta = INBOX_RETENTION,
        encryption_keys: Sequence[str | bytes] | None = None,
    ) -> None:
        runtime = AsyncRuntime(bind.class_ if isinstance(bind, async_sessionmaker) else AsyncSession)
        self._async_engine: AsyncEngine | None = bind.kw.get("bind") if isinstance(bind, async_sessionmaker) else None
        if isinstance(bind, AsyncEngine):
            self._async_engine = bind
        limits = (max_body_size, max_headers_size, inbox_retention)
        super().__init__(_sync_bind(bind), runtime, AsyncContext, schema, *limits, encryption_keys)
        self.sagas = AsyncSagas(self)
        self.dead_letters = AsyncDeadLetters(self)

    @property
    def engine(self) -> AsyncEngine:
        engine = self._wiring.database.engine
        if self._async_engine is None or self._async_engine.sync_engine is not engine:
            self._async_engine = async_engine_of(engine)
        return self._async_engine

    def consumer(self, name: str) -> AsyncConsumerBuilder:
        """Begin a consumer; end with `.build()`. Its name is stored with its messages, so keep it stable."""
        return AsyncConsumerBuilder(self, name)

    async def cancel(
        self,
        session: AsyncSession | async_scoped_session[Any],
        id: str,
        *,
        tenant: str | None = None,
        source: str | None = None,
    ) -> bool:
        """As `Relayer.cancel`."""
        return await bridge(self._cancel, session, id, tenant, source)

    async def create_tables(self) -> None:
        """Create whichever are missing of the library's tables and those in the states' `MetaData`."""
        await bridge(self._create_tables)

    async def run_until_idle(self) -> int:
        """Handle everything that is due, on this task, without waiting. Returns the number of attempts."""
        return await bridge(drain, self._wiring.registry)

    def worker(
        self,
        concurrency: int = 4,
        consumers: Iterable[str] | None = None,
        *,
        lease: timedelta = Settings.LEASE,
        poll_interval: timedelta = Settings.POLL_INTERVAL,
        stop_timeout: timedelta = Settings.STOP_TIMEOUT,
    ) -> AsyncWorker:
        """As `Relayer.worker`, with tasks for threads."""
        return AsyncWorker(Supervisor(self, Settings.of(concurrency, consumers, lease, poll_interval, stop_timeout)))

    async def close(self) -> None:
        """Close the connections of an engine that was made from a URL. Await it before the event loop ends."""
        await bridge(self._close)


def _sync_bind(bind: Any) -> Any:
    if not isinstance(bind, async_sessionmaker):
        return getattr(bind, "sync_engine", bind)
    options = dict(bind.kw)
    options["bind"] = _sync_bind(options.get("bind"))
    options["binds"] = {key: _sync_bind(engine) for key, engine in (options.get("binds") or {}).items()} or None
    return sessionmaker(class_=options.pop("sync_session_class", None) or bind.class_.sync_session_class, **options)
