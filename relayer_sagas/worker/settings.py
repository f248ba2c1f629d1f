"""What a worker is told, what it serves, and the checks before it starts."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, ClassVar, Protocol

from sqlalchemy import QueuePool, StaticPool

from relayer_sagas.base.durations import seconds
from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.storage.database import Database
from relayer_sagas.storage.engines import is_in_memory
from relayer_sagas.storage.records import Row
from relayer_sagas.storage.slot import Link

if TYPE_CHECKING:
    from relayer_sagas.app.relayer import BaseRelayer


class Processor(Protocol):
    """A consumer or a route, as a worker sees it."""

    @property
    def name(self) -> str: ...

    @property
    def batch_size(self) -> int:
        """How many rows `process` takes at once."""

    @property
    def is_paused(self) -> bool:
        """While true, none of its rows are claimed."""

    def process(self, link: Link, rows: Sequence[Row], lease: float) -> Sequence[Outcome | None]:
        """Handle claimed rows; None stands for one that was not. On `DatabaseUnavailableError` the claims go back."""

    def fail(self, link: Link, row: Row, error: BaseException) -> Outcome | None:
        """Record the failure of a row that was still running at `link.overdue_at`."""


class Service(Protocol):
    """Something that lives as long as a worker that serves its processor, such as a broker's subscription."""

    def start(self, concurrency: int, *, draining: bool) -> Callable[[float], None]:
        """Returns once it has tried to start, with a function that stops it within so many seconds.

        `draining` is true for `run_until_idle`, which handles only what is in the outbox.
        """


@dataclass(frozen=True)
class Settings:
    LEASE: ClassVar[timedelta] = timedelta(seconds=10)
    POLL_INTERVAL: ClassVar[timedelta] = timedelta(milliseconds=500)
    STOP_TIMEOUT: ClassVar[timedelta] = timedelta(seconds=10)

    concurrency: int
    consumers: tuple[str, ...] | None
    lease: float
    poll_interval: float
    stop_timeout: float

    @classmethod
    def of(
        cls,
        concurrency: int = 1,
        consumers: Iterable[str] | None = None,
        lease: timedelta = LEASE,
        poll_interval: timedelta = POLL_INTERVAL,
        stop_timeout: timedelta = STOP_TIMEOUT,
    ) -> "Settings":
        if type(concurrency) is not int or concurrency < 1:
            raise ConfigurationError(f"Concurrency must be a whole number from 1, not {concurrency!r}.")
        return cls(
            concurrency,
            None if consumers is None else (consumers,) if isinstance(consumers, str) else tuple(consumers),
            seconds(lease, "The lease", positive=True),
            seconds(poll_interval, "The poll interval", positive=True),
            seconds(stop_timeout, "The stop timeout"),
        )


def choose_processors(app: "BaseRelayer", names: tuple[str, ...] | None) -> dict[str, Processor]:
    if app._unbuilt:
        raise ConfigurationError(f"The consumer {app._unbuilt[0].name!r} was never built. End its chain with .build().")
    for name in names or ():
        if name not in app._processors:
            known = ", ".join(app._processors) or "none"
            raise ConfigurationError(f"There is no consumer named {name!r}. This application has: {known}.")
    return {name: each for name, each in app._processors.items() if names is None or name in names}


def check_pool(database: Database, concurrency: int) -> None:
    if database.owns_engine:
        return
    pool = database.engine.pool
    if is_in_memory(database.url) or isinstance(pool, StaticPool):
        raise ConfigurationError(
            "A worker needs connections of its own, which this engine cannot give. Pass the URL in place of the "
            "engine, use a file, or call run_until_idle()."
        )
    if isinstance(pool, QueuePool) and pool.size() and 0 <= pool._max_overflow < concurrency - pool.size():
        raise ConfigurationError(
            f"A concurrency of {concurrency} needs as many connections, but the engine's pool holds at most "
            f"{pool.size() + pool._max_overflow}. Raise pool_size, or lower the concurrency."
        )
