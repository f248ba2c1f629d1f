"""An event loop on a thread of its own, so that plain calls can drive async code from any test."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Self, TypeVar

T = TypeVar("T")


class Loop:
    def __enter__(self) -> Self:
        started: Future[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = Future()

        async def serve() -> None:
            stop = asyncio.Event()
            started.set_result((asyncio.get_running_loop(), stop))
            await stop.wait()

        self._thread = threading.Thread(target=lambda: asyncio.run(serve()), name="relayer-harness", daemon=True)
        self._thread.start()
        self._loop, self._stop = started.result()
        return self

    def __exit__(self, *exception: object) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def run(self, start: Callable[[], Awaitable[T]]) -> T:
        """Block until it is done. It sees the caller's context variables."""

        async def guarded() -> T | _Raised:
            try:
                return await start()
            except BaseException as error:  # carried out as a value: SystemExit in a task would end the whole loop
                return _Raised(error)

        future = asyncio.run_coroutine_threadsafe(guarded(), self._loop)
        try:
            result = future.result()
        finally:
            future.cancel()
        if isinstance(result, _Raised):
            raise result.error
        return result


class _Raised:
    def __init__(self, error: BaseException) -> None:
        self.error = error
