"""One behaviour test for both APIs. In a folder's conftest.py:

    from tests.support.apps import api, app, apps, server_app, server_apps  # noqa: F401

`app` is an application on an empty database: sync and async, on each database. `server_app` leaves SQLite out, for
races, and `postgres_app` MySQL too. `apps(**options)` and the like make more on one database, like other processes.

Write the test, its sagas, handlers, middleware and hooks as for `Relayer`. In the async variants the application is a
real `AsyncRelayer` on a background thread's event loop, and the test's code reaches it as coroutines. Such code must
wait only with `Barrier`, `Event` and `sleep` from here, which leave the loop running.

Besides the public API, an application has `post`, `session`, `scalars`, `execute`, `create`, `is_async` and `real`.
"""

import asyncio
import functools
import inspect
import os
import threading
import time
import types
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy.util
from sqlalchemy import make_url, text
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session
from sqlalchemy.util import greenlet_spawn

from relayer_sagas import AsyncContext, AsyncFlow, AsyncRelayer, AsyncSaga, EnvelopeHook, Flow, Relayer, Saga, SagaHook
from relayer_sagas.flows.declaration import DeclaredStep, attachments_of
from relayer_sagas.sagas.subclasses import overrides, parameters_of

PATIENCE = 20

_await = getattr(sqlalchemy.util, "await_", None) or sqlalchemy.util.await_only


def _is_on_loop():
    return asyncio._get_running_loop() is not None


def blocking(function, *args):
    """Call something that blocks, from test code that may be running on the event loop."""
    return _await(asyncio.to_thread(function, *args)) if _is_on_loop() else function(*args)


def sleep(seconds):
    return _await(asyncio.sleep(seconds)) if _is_on_loop() else time.sleep(seconds)


class Barrier(threading.Barrier):
    def wait(self, timeout=PATIENCE):
        return blocking(super().wait, timeout)


class Event(threading.Event):
    def wait(self, timeout=PATIENCE):
        """Raises, rather than returning False, if it is never set."""
        if not blocking(super().wait, timeout):
            raise AssertionError(f"The event was not set within {timeout} s.")
        return True


def together(*functions):
    """Run each on a thread of its own, and return their results in order."""
    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result() for future in [pool.submit(function) for function in functions]]


class _Conveniences:
    def post(self, *messages, **options):
        """Send in one committed transaction, and return the ids."""
        with self.session() as session, session.begin():
            return [self.send(session, message, **options) for message in messages]

    def scalars(self, statement):
        """The first column of a query, or of SQL text, as a list. ORM objects come back detached."""
        with self.session() as session:
            return list(session.scalars(text(statement) if isinstance(statement, str) else statement))

    def execute(self, statement):
        with self.session() as session, session.begin():
            session.execute(text(statement) if isinstance(statement, str) else statement)

    def create(self, *metadatas):
        """`create_tables()`, and the tables of each `MetaData`."""
        self.create_tables()
        with self.session() as session, session.begin():
            self.run_sync(session, lambda sync: [each.create_all(sync.connection()) for each in metadatas])


class SyncApp(_Conveniences, Relayer):
    is_async = False

    @property
    def real(self):
        return self

    def session(self, **options):
        return Session(self.engine, **options)

    def run_sync(self, session, function):
        return function(session)


class _Loop:
    def __init__(self):
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(64))
        self._thread = threading.Thread(target=self._loop.run_forever, name="test-loop", daemon=True)
        self._thread.start()

    def call(self, function, *args, **kwargs):
        async def run():
            result = function(*args, **kwargs)
            return await result if inspect.iscoroutine(result) else result

        if not _is_on_loop():
            return asyncio.run_coroutine_threadsafe(run(), self._loop).result()
        result = function(*args, **kwargs)
        return _await(result) if inspect.iscoroutine(result) else result

    def close(self):
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(PATIENCE)
        self._loop.close()


class _Blocking:
    """An async object whose methods block, and whose `async with` is `with`."""

    def __init__(self, real, loop):
        self.real = real
        self._loop = loop

    def __getattr__(self, name):
        member = getattr(self.real, name)
        if not inspect.isroutine(member):
            return member
        return lambda *args, **kwargs: self._call(member, *args, **kwargs)

    def __enter__(self):
        return self._call(self.real.__aenter__)

    def __exit__(self, *exception):
        return self._call(self.real.__aexit__, *exception)

    def _call(self, function, *args, **kwargs):
        result = self._loop.call(function, *map(_real, args), **{name: _real(each) for name, each in kwargs.items()})
        return _Blocking(result, self._loop) if hasattr(result, "__aenter__") else result


def _real(value):
    return value.real if isinstance(value, _Blocking) else value


class _SyncContext:
    def __init__(self, real):
        self.real = real

    def __getattr__(self, name):
        return self.real.session.sync_session if name == "session" else getattr(self.real, name)

    def goto(self, step):
        """The async twin of a flow knows a step by the same name."""
        declared = getattr(type(getattr(step, "__self__", None)), getattr(step, "__name__", ""), None)
        self.real.goto(declared.options.name or declared.attribute if isinstance(declared, DeclaredStep) else step)

    def __eq__(self, other):
        return self.real is getattr(other, "real", None)

    def __hash__(self):
        return id(self.real)


def _sync_arguments(args):
    return [_SyncContext(each) if isinstance(each, AsyncContext) else each for each in args]


def _coroutine_function(function):
    if not callable(function) or inspect.iscoroutinefunction(function):
        return function

    @functools.wraps(function)
    async def adapted(*args):
        return await greenlet_spawn(function, *_sync_arguments(args))

    return adapted


def _async_saga(saga):
    if not isinstance(saga, Saga | Flow):
        return saga
    names = ["load", "create", "on_missing", "on_rejected", "on_late"]
    names += ["transition", "compensate"] if isinstance(saga, Saga) else []
    body = {name: staticmethod(_coroutine_function(getattr(saga, name))) for name in names if overrides(saga, name)}
    base = (AsyncSaga if isinstance(saga, Saga) else AsyncFlow)[parameters_of(saga)]
    return types.new_class(type(saga).__name__, (base,), exec_body=lambda it: it.update(body | _async_steps(saga)))()


def _async_steps(flow):
    def twin_of(name):
        @functools.wraps(getattr(flow, name).__func__)
        async def twin(self, *args):
            return await greenlet_spawn(getattr(flow, name), *_sync_arguments(args))

        return twin

    body = {}
    for name, member in (pair for cls in reversed(type(flow).__mro__) for pair in vars(cls).items()):
        if isinstance(member, DeclaredStep):
            body[name] = DeclaredStep(twin_of(name), member.options)
        elif attachments_of(member):
            body[name] = twin_of(name)  # with the marks, which name their steps by attribute
    return body


def _async_hook(hook):
    if not isinstance(hook, EnvelopeHook) or isinstance(hook, SagaHook):
        return hook
    adapted = type(type(hook).__name__, (EnvelopeHook,), {})()
    adapted.prepare_scope = lambda *args: hook.prepare_scope(*_sync_arguments(args))
    for name in ("before_dispatch", "after_dispatch", "abandon_scope"):
        if overrides(hook, name):
            setattr(adapted, name, _coroutine_function(getattr(hook, name)))
    return adapted


def _async_middleware(middleware):
    @functools.wraps(middleware)
    def adapted(message, ctx, call_next):
        return middleware(message, ctx, lambda: _await(call_next()))

    return _coroutine_function(adapted)


_ADAPTERS = {
    "saga": _async_saga,
    "hook": _async_hook,
    "use": _async_middleware,
    "handler": _coroutine_function,
    "on_dead_letter": _coroutine_function,
    "settle": _coroutine_function,
}


class _Builder:
    def __init__(self, real, loop):
        self._real = real
        self._loop = loop

    def __getattr__(self, name):
        def method(*args, **kwargs):
            if name in _ADAPTERS:
                args = (_ADAPTERS[name](args[0]), *args[1:])
            getattr(self._real, name)(*args, **kwargs)
            return self

        return method

    def build(self):
        return _Blocking(self._real.build(), self._loop)


class AsyncApp(_Conveniences, _Blocking):
    is_async = True

    def __init__(self, real, loop):
        super().__init__(real, loop)
        self.sagas = _Blocking(real.sagas, loop)
        self.dead_letters = _Blocking(real.dead_letters, loop)

    def blocking(self, real):
        return _Blocking(real, self._loop)

    def consumer(self, name):
        return _Builder(self.real.consumer(name), self._loop)

    def route(self, messages, topic, *, hooks=(), **options):
        self.real.route(messages, topic, hooks=[_async_hook(hook) for hook in hooks], **options)

    def session(self, **options):
        """An `AsyncSession` behind blocking methods. Use `begin()` and `begin_nested()` only in a `with`."""
        return _Blocking(AsyncSession(self.real.engine, **options), self._loop)

    def run_sync(self, session, function):
        return session.run_sync(function)


class Apps:
    """Makes applications on one database, or on the `url` given, and closes them."""

    def __init__(self, url, api, test_name):
        self.url = url
        self.is_async = api == "async"
        self.is_postgres = url.startswith("postgres")
        # The two async PostgreSQL drivers take half of the tests each.
        is_pooled = os.environ.get("RELAYER_TEST_PGBOUNCER") == "1"
        self._driver = "asyncpg" if zlib.crc32(test_name.encode()) % 2 and not is_pooled else "psycopg"
        self._loop = _Loop() if self.is_async else None
        self._made = []

    def __call__(self, url=None, **options):
        url = make_url(url or self.url)
        if not self.is_async:
            self._made.append(SyncApp(url, **options))
        else:
            if url.drivername == "postgresql+psycopg":
                url = url.set(drivername=f"postgresql+{self._driver}")
            self._made.append(AsyncApp(AsyncRelayer(url, **options), self._loop))
        return self._made[-1]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for app in self._made:
            app.close()
        if self._loop:
            self._loop.close()


@pytest.fixture(params=["sync", "async"])
def api(request):
    return request.param


@pytest.fixture
def apps(request, url, api):
    with Apps(url, api, request.node.name) as made:
        yield made


@pytest.fixture
def postgres_apps(request, postgres_url, api):
    with Apps(postgres_url, api, request.node.name) as made:
        yield made


@pytest.fixture
def server_apps(request, server_url, api):
    with Apps(server_url, api, request.node.name) as made:
        yield made


@pytest.fixture
def server_app(server_apps):
    return server_apps()


@pytest.fixture
def app(apps):
    return apps()


@pytest.fixture
def postgres_app(postgres_apps):
    return postgres_apps()
