"""All that differs between threads and asyncio, so that the rest is written once, as blocking code."""

import contextvars
import inspect
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from relayer_sagas.base.errors import ConfigurationError

T = TypeVar("T")


class Event(Protocol):
    """`set` may be called from any thread."""

    def set(self) -> None: ...
    def clear(self) -> None: ...
    def is_set(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> bool: ...


class Job(Protocol):
    def is_alive(self) -> bool: ...
    def join(self, timeout: float | None = None) -> None: ...


class Limit(Protocol):
    """What the time limit of a call to application code depends on."""

    at: float  # by `monotonic`

    def is_waiting_on_database(self) -> bool: ...


Scope = Callable[[Callable[[], Any]], Any]


class Runtime:
    """Threads. `relayer_sagas.asyncio.runtime` has the counterpart, which blocks only a greenlet."""

    is_async = False

    def call(self, function: Callable[..., Any], *args: Any, limit: Limit | None = None) -> Any:
        """Call application code. Under asyncio, await what it returns."""
        result = function(*args)
        if result is not None and inspect.iscoroutine(result):
            result.close()
            raise ConfigurationError(f"{name_of(function)} returned a coroutine. Use AsyncRelayer for async code.")
        return result

    def wrap(self, middleware: Callable[..., Any], *args: Any, inner: Callable[[], None], limit: Limit) -> None:
        """Call middleware with `inner` as its last argument, which it awaits under asyncio."""
        self.call(middleware, *args, inner)

    def scope(self) -> Scope:
        """A runner whose functions share one copy of the context variables, so that what they set leaks nowhere."""
        return contextvars.copy_context().run

    def event(self) -> Event:
        return threading.Event()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def spawn(self, function: Callable[[], None], name: str) -> Job:
        return self.spawn_thread(function, name)

    def spawn_thread(self, function: Callable[[], None], name: str) -> Job:
        """Under asyncio it has an event loop of its own, and so needs connections of its own."""
        # A daemon, so that a hung handler cannot keep the process from exiting.
        thread = threading.Thread(target=function, name=name, daemon=True)
        thread.start()
        return thread

    def cancel(self, job: Job) -> None:
        """Interrupt a job where that is possible; a thread cannot be."""

    def is_cancellation(self, error: BaseException) -> bool:
        """Whether this asks the caller to stop. Anything else, `SystemExit` too, is a failure of the attempt."""
        return isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread()


def name_of(function: object) -> str:
    return getattr(function, "__qualname__", None) or type(function).__qualname__


def is_async_function(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
