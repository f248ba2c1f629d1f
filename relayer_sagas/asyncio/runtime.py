"""The runtime under asyncio: the library's blocking code runs in greenlets, and waits by awaiting."""

import asyncio
import contextvars
import inspect
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from time import monotonic
from typing import Any, TypeVar

from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session
from sqlalchemy.util import greenlet_spawn

from relayer_sagas.base.errors import DeliveryError
from relayer_sagas.base.runtime import Event, Job, Limit, Runtime, Scope, name_of
from relayer_sagas.storage.compat import wait_for

T = TypeVar("T")


async def bridge(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Await one of the library's blocking functions."""
    return await greenlet_spawn(function, *args, **kwargs)


class AsyncRuntime(Runtime):
    is_async = True

    def __init__(self, session_class: type[AsyncSession] = AsyncSession) -> None:
        self._session_class = session_class

    def call(self, function: Callable[..., Any], *args: Any, limit: Limit | None = None) -> Any:
        result = function(*args)
        if result is None or not inspect.isawaitable(result):
            return result
        return wait_for(result if limit is None else _limited(result, limit))

    def wrap(self, middleware: Callable[..., Any], *args: Any, inner: Callable[[], None], limit: Limit) -> None:
        calls = []

        def call_next() -> Awaitable[None]:
            calls.append(bridge(inner))
            return calls[-1]

        self.call(middleware, *args, call_next, limit=limit)
        if forgotten := [call for call in calls if inspect.getcoroutinestate(call) == inspect.CORO_CREATED]:
            for call in forgotten:
                call.close()
            raise DeliveryError(f"{name_of(middleware)} did not handle the message: write 'await call_next()'.")

    def scope(self) -> Scope:
        context = contextvars.copy_context()
        return lambda function: wait_for(_stepped_in(context, bridge(function)))

    def event(self) -> Event:
        return _Event()

    def sleep(self, seconds: float) -> None:
        wait_for(asyncio.sleep(seconds))

    def spawn(self, function: Callable[[], None], name: str) -> Job:
        return _Job(asyncio.create_task(bridge(function), name=name))

    def spawn_thread(self, function: Callable[[], None], name: str) -> Job:
        return super().spawn_thread(lambda: asyncio.run(bridge(function)), name)

    def cancel(self, job: Job) -> None:
        if isinstance(job, _Job):
            job.task.cancel()

    def is_cancellation(self, error: BaseException) -> bool:
        if isinstance(error, asyncio.CancelledError):
            # One that a handler let out of some other task is a failure like any other.
            task = asyncio.current_task()
            return task is None or task.cancelling() > 0
        return isinstance(error, KeyboardInterrupt | GeneratorExit) or type(error).__name__ == "GreenletExit"

    def async_session(self, session: Session) -> AsyncSession:
        """Around a delivery's session, of the application's own class."""
        return self._session_class(sync_session_class=lambda **options: session)  # type: ignore[arg-type]


async def _limited(awaitable: Awaitable[T], limit: Limit) -> T:
    """Cancel it at the deadline, unless it is waiting on the database: that ends in a timeout or is an outage."""
    loop = asyncio.get_running_loop()
    alarm: asyncio.TimerHandle

    def expire() -> None:
        nonlocal alarm
        if limit.is_waiting_on_database() or monotonic() <= limit.at:
            alarm = loop.call_later(0.02, expire)
        else:
            timeout.reschedule(0)

    async with asyncio.timeout(None) as timeout:
        alarm = loop.call_later(min(limit.at - monotonic(), 1e9), expire)
        try:
            return await awaitable
        finally:
            alarm.cancel()


@types.coroutine
def _stepped_in(context: contextvars.Context, coroutine: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """Await it with these context variables. A task of its own would do the same, but costs two turns of the loop."""
    step: Callable[[Any], Any] = coroutine.send
    value: Any = None
    while True:
        try:
            awaited = context.run(step, value)
        except StopIteration as done:
            result: T = done.value
            return result
        try:
            step, value = coroutine.send, (yield awaited)
        except BaseException as error:
            step, value = coroutine.throw, error


class _Event:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._is_set = False
        self._waiters: set[asyncio.Future[None]] = set()

    def set(self) -> None:
        self._is_set = True
        if self._waiters and not self._loop.is_closed():
            if asyncio._get_running_loop() is self._loop:
                self._release()
            else:
                self._loop.call_soon_threadsafe(self._release)

    def clear(self) -> None:
        self._is_set = False

    def is_set(self) -> bool:
        return self._is_set

    def wait(self, timeout: float | None = None) -> bool:
        waiter: asyncio.Future[None] = self._loop.create_future()
        self._waiters.add(waiter)  # before looking, so that a `set` from another thread is not missed
        alarm = None if timeout is None else self._loop.call_later(timeout, _resolve, waiter)
        try:
            if not self._is_set:
                wait_for(waiter)
        finally:
            self._waiters.discard(waiter)
            if alarm:
                alarm.cancel()
        return self._is_set

    def _release(self) -> None:
        for waiter in self._waiters:
            _resolve(waiter)


def _resolve(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class _Job:
    def __init__(self, task: asyncio.Task[None]) -> None:
        self.task = task

    def is_alive(self) -> bool:
        return not self.task.done()

    def join(self, timeout: float | None = None) -> None:
        wait_for(asyncio.wait([self.task], timeout=timeout))
