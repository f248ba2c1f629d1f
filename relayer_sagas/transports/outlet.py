"""A worker's connection to a route's topic."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from relayer_sagas.base.runtime import Runtime
from relayer_sagas.delivery import telemetry
from relayer_sagas.storage.records import QueuedMessage
from relayer_sagas.transports.connector import Connector
from relayer_sagas.transports.errors import BrokerUnavailableError
from relayer_sagas.transports.protocol import Publisher, Topic
from relayer_sagas.transports.throttle import Throttle


class _Open(NamedTuple):
    publisher: Publisher
    throttle: Throttle
    lost: asyncio.Future[None]


class Outlet:
    def __init__(self, runtime: Runtime, topic: Topic, system: str, on_ready: Callable[[], None]) -> None:
        purpose = f"topic {topic.name!r}"
        self.connector = Connector(runtime, purpose, partial(topic.broker.publisher, topic), self._use)
        self._topic = topic
        self._system = system
        self._on_ready = on_ready
        self._open: _Open | None = None

    @property
    def is_ready(self) -> bool:
        return (current := self._open) is not None and not current.throttle.is_paused

    def admits(self, rows: Sequence[QueuedMessage]) -> bool:
        """Whether `publish` would try any of them."""
        return (current := self._open) is not None and any(map(current.throttle.admits, rows))

    def publish(self, rows: Sequence[QueuedMessage]) -> list[BaseException | None]:
        """Publish them side by side. Returns for each its error, or None if the broker confirmed it."""
        try:
            return self.connector.call(partial(self._publish, rows))
        except BrokerUnavailableError as error:
            return [error] * len(rows)

    async def _use(self, publisher: Publisher) -> None:
        lost = asyncio.get_running_loop().create_future()
        self._open = _Open(publisher, Throttle(self._topic.broker.timeout.total_seconds() / 2, self._on_ready), lost)
        self._on_ready()
        try:
            await lost
        finally:
            self._open = None

    async def _publish(self, rows: Sequence[QueuedMessage]) -> list[BaseException | None]:
        if self._open is None:
            raise BrokerUnavailableError("The worker is not connected")
        publisher, throttle, lost = self._open
        errors = await asyncio.gather(
            *(throttle.send(row, partial(self._send, publisher, row)) for row in rows), return_exceptions=True
        )
        if throttle.outage and not lost.done():
            self._open = None
            lost.set_exception(throttle.outage)
        stopped = BrokerUnavailableError("The worker is stopping")
        return [stopped if isinstance(error, asyncio.CancelledError) else error for error in errors]

    async def _send(self, publisher: Publisher, row: QueuedMessage) -> None:
        try:
            await publisher.publish(row.envelope, row.key)
        except Exception as error:
            telemetry.count_sent(self._system, self._topic.name, error)
            raise
        telemetry.count_sent(self._system, self._topic.name, None)
