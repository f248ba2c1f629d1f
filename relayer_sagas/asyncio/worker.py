"""The worker of an `AsyncRelayer`."""

import asyncio
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Self

from relayer_sagas.asyncio.runtime import bridge
from relayer_sagas.worker.supervisor import Supervisor


class AsyncWorker:
    """Await `run()`, or use `async with` to have it run in the background, as in a web application's lifespan."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._task: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Until `stop()` or cancellation. Raises if the set-up is wrong, and waits for a database that is out."""
        async with self:
            await self._ended()

    def stop(self) -> Awaitable[None]:
        """Ask it to stop. The result may be awaited, to wait until it has."""
        self._supervisor.stop()
        return _Stopped(self._ended)

    async def __aenter__(self) -> Self:
        await bridge(self._supervisor.start)
        self._task = asyncio.create_task(bridge(self._supervisor.supervise), name="relayer-worker")
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.stop()
        self._supervisor.raise_if_failed()

    async def _ended(self) -> None:
        if self._task is not None:
            await asyncio.shield(self._task)


class _Stopped:
    def __init__(self, ended: Callable[[], Awaitable[None]]) -> None:
        self._ended = ended

    def __await__(self) -> Generator[Any, None, None]:
        return self._ended().__await__()
