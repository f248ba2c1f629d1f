"""Keeping a broker connected for a worker, sync or async.

The client runs on an event loop and a thread of its own, so that a busy application never costs it a heartbeat.
"""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.base.runtime import Runtime
from relayer_sagas.delivery.failure.text import summary
from relayer_sagas.transports.errors import BrokerUnavailableError
from relayer_sagas.transports.protocol import Publisher, Subscription

logger = logging.getLogger("relayer_sagas")

T = TypeVar("T")
Client = TypeVar("Client", Publisher, Subscription)

_BACKOFF_SECONDS = (0.1, 2.0)
_STEADY_SECONDS = 5.0  # a connection that lasted this long ends the backoff
_CLOSING_SECONDS = 1.0  # allowed even when a stop has no time left


def wait_for(runtime: Runtime, future: Future[Any], seconds: float | None = None) -> bool:
    """Block this thread, or under asyncio only this task, until the future is done."""
    done = runtime.event()
    future.add_done_callback(lambda _: done.set())
    return done.wait(seconds)


def in_background(work: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
    """Run a coroutine on a new loop. The thread is a daemon, so that a silent broker cannot hold up an exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(asyncio.run(work()))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="relayer-broker", daemon=True).start()
    return future


class Connector(Generic[Client]):
    """Opens a client and hands it to `use`, and whenever either raises, does so again with a new one."""

    def __init__(
        self, runtime: Runtime, purpose: str, make: Callable[[], Client], use: Callable[[Client], Awaitable[None]]
    ) -> None:
        self._runtime = runtime
        self._purpose = purpose
        self._make: Callable[[], Client] = make
        self._use: Callable[[Client], Awaitable[None]] = use
        self._tried: Future[None] = Future()
        self._stop: Future[float] = Future()
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._busy = 0

    def start(self) -> None:
        """Return once it has tried. An outage is logged and outlasted; a mistake in the settings is raised."""
        self._ended = in_background(self._run)
        try:
            wait_for(self._runtime, self._tried)
            self._tried.result()
        except BaseException:
            self._stop.set_result(0.0)
            raise

    def stop(self, seconds: float) -> None:
        """Let `busy` work finish, within the time, and disconnect."""
        self._stop.set_result(seconds)
        wait_for(self._runtime, self._ended, seconds + _CLOSING_SECONDS)

    def call(self, function: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """From a worker's thread or task: run a coroutine beside the client, with the caller's context variables."""
        with self._lock:
            future = asyncio.run_coroutine_threadsafe(function(), self._loop) if self._loop else None
        if future:
            wait_for(self._runtime, future)
        if future is None or future.cancelled():
            raise BrokerUnavailableError("The worker is stopping")
        return future.result()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Around what a stop should not cut short."""
        with self._lock:
            self._busy += 1
        try:
            yield
        finally:
            with self._lock:
                self._busy -= 1

    async def _run(self) -> None:
        self._loop = loop = asyncio.get_running_loop()
        connecting = asyncio.create_task(self._keep_connected())
        try:
            deadline = await asyncio.wrap_future(self._stop) + loop.time()
            while self._busy and loop.time() < deadline:
                await asyncio.sleep(0.005)
            connecting.cancel()
            with suppress(asyncio.CancelledError):
                await connecting
        finally:
            with self._lock:
                self._loop = None
            await asyncio.sleep(0)  # Calls already made become tasks, which the loop's end cancels.

    async def _keep_connected(self) -> None:
        loop, backoff, reported = asyncio.get_running_loop(), _BACKOFF_SECONDS[0], None
        while not self._stop.done():
            client, opened_at = None, None
            try:
                client = self._make()
                await client.open()
                opened_at = loop.time()
                if reported:
                    logger.warning("The broker is back for %s.", self._purpose)
                    reported = None
                loop.call_soon(self._note_tried)  # Once `use` has begun.
                await self._use(client)
            except Exception as error:
                if isinstance(error, ConfigurationError) and not self._tried.done():
                    self._tried.set_exception(error)
                    return
                if (reason := summary(error)) != reported:
                    reported = reason
                    message = "The worker keeps trying to connect for %s; no attempt is spent. %s"
                    is_expected = isinstance(error, BrokerUnavailableError | ConfigurationError)
                    logger.warning(message, self._purpose, ascii(reason)[1:-1], exc_info=not is_expected)
                self._note_tried()
            finally:
                if client:
                    await client.close()
            if opened_at is not None and loop.time() - opened_at > _STEADY_SECONDS:
                backoff = _BACKOFF_SECONDS[0]
            await asyncio.sleep(backoff)
            backoff = min(backoff * 2, _BACKOFF_SECONDS[1])

    def _note_tried(self) -> None:
        if not self._tried.done():
            self._tried.set_result(None)
