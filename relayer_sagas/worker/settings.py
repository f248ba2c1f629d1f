"""What a worker is told, and the checks before it starts."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import ClassVar

from sqlalchemy import QueuePool

from relayer_sagas.base.durations import seconds
from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.storage.compat import pool_capacity
from relayer_sagas.storage.database import Database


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


def check_pool(database: Database, concurrency: int) -> None:
    if database.owns_engine:
        return
    pool = database.engine.pool
    if database.has_one_connection:
        raise ConfigurationError(
            "A worker needs connections of its own, which this engine cannot give. Pass the URL in place of the "
            "engine, use a file, or call run_until_idle()."
        )
    capacity = pool_capacity(pool) if isinstance(pool, QueuePool) else None
    if capacity is not None and capacity < concurrency:
        raise ConfigurationError(
            f"A concurrency of {concurrency} needs as many connections, but the engine's pool holds at most "
            f"{capacity}. Raise pool_size, or lower the concurrency."
        )
