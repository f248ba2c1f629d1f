"""A worker's connection to a route's topic."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from relayer_sagas.base.runtime import Runtime
from relayer_sagas.storage.records import QueuedMessage
from relayer_sagas.transports.connector import Connector
from relayer_sagas.transports.errors import BrokerUnavailableError
from relayer_sagas.transports.protocol import Publisher, Topic


class Outlet:
    def __init__(self, runtime: Runtime, topic: Topic, on_connect: Callable[[], None]) -> None:
        purpose = f"topic {topic.name!r}"
        self.connector = Connector(runtime, purpose, partial(topic.broker.publisher, topic), self._use)
        self._on_connect = on_connect
        self._open: tuple[Publisher, asyncio.Future[None]] | None = None

    @property
    def is_connected(self) -> bool:
        return self._open is not None

    def publish(self, rows: Sequence[QueuedMessage]) -> list[BaseException | None]:
        """Publish them side by side. Returns for each its error, or None if the broker confirmed it."""
        try:
            return self.connector.call(partial(self._publish, rows))
        except BrokerUnavailableError as error:
            return [error] * len(rows)

    async def _use(self, publisher: Publisher) -> None:
        lost = asyncio.get_running_loop().create_future()
        self._open = publisher, lost
        self._on_connect()
        try:
            await lost
        finally:
            self._open = None

    async def _publish(self, rows: Sequence[QueuedMessage]) -> list[BaseException | None]:
        if self._open is None:
            raise BrokerUnavailableError("The worker is not connected")
        publisher, lost = self._open
        errors = await asyncio.gather(
            *(publisher.publish(row.envelope, row.key) for row in rows), return_exceptions=True
        )
        outage = next((error for error in errors if isinstance(error, BrokerUnavailableError)), None)
        if outage and not lost.done():
            self._open = None
            lost.set_exception(outage)
        stopped = BrokerUnavailableError("The worker is stopping")
        return [stopped if isinstance(error, asyncio.CancelledError) else error for error in errors]
