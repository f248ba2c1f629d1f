"""Runs the same application code through a plain `Session` or through the library, on one database and driver."""

import asyncio
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from unittest import mock

from sqlalchemy import make_url
from sqlalchemy.ext.asyncio import async_sessionmaker
from sqlalchemy.orm import Session, sessionmaker
from sqlalchemy.util import greenlet_spawn

from relayer_sagas import AsyncRelayer, AsyncSaga, EnvelopeHook, Relayer, Saga, message

ASYNC_DRIVERS = {"psycopg_async", "asyncpg", "aiosqlite", "asyncmy"}


@message("ordinary_rows.step", key="key")
@dataclass
class Step:
    key: int
    number: int


@dataclass
class Code:
    """An application's own part. Its functions block, whatever the driver."""

    state: type
    create: Callable  # (step) -> state
    transition: Callable  # (state, step, ctx)
    session_class: type = Session
    session_options: dict = field(default_factory=dict)
    before_dispatch: Callable | None = None  # (session, number), for sync drivers


@dataclass(frozen=True)
class Way:
    batch: int = 1
    has_fast_paths: bool = True
    sends_one_batch_at_a_time: bool = False  # else where a batch begins depends on how much a claim takes

    def __str__(self):
        name = f"batch({self.batch})" if self.batch > 1 else "unbatched"
        return name if self.has_fast_paths else f"{name}, RELAYER_FAST_PATHS=0"


class Ctx:
    """What a transition gets. The library's `ctx.session` is asked for only when it is used, since it can tell."""

    def __init__(self, get_session, is_new, is_plain=False):
        self._get_session = get_session
        self.is_new = is_new
        self.is_plain = is_plain

    @property
    def session(self):
        return self._get_session()


class Stack:
    """`plainly` and `deliver` return the class name of each failed step's error, by the step's number."""

    def __init__(self, url, driver):
        url = make_url(url)
        self.is_async = driver in ASYNC_DRIVERS
        self._relayer = AsyncRelayer if self.is_async else Relayer
        self._owner = self._relayer(url.set(drivername=f"{url.get_backend_name()}+{driver}"))
        self._engine = self._owner.engine.sync_engine if self.is_async else self._owner.engine
        self._loop = asyncio.Runner()
        self._runs = itertools.count()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._finish(self._owner.close())
        self._loop.close()

    def transact(self, function):
        """Call `function(connection)` in a transaction of its own."""

        def run():
            with self._engine.begin() as connection:
                return function(connection)

        return self._block(run)

    def plainly(self, code, steps):
        sessions = sessionmaker(self._engine, class_=code.session_class, **code.session_options)
        failures = {}
        for step in steps:
            try:
                self._block(_apply_plainly, sessions, code, step)
            except Exception as error:
                failures[step.number] = type(error).__name__
        return failures

    def deliver(self, code, steps, way):
        run = next(self._runs)
        if run == 0:
            self._finish(self._owner.create_tables())
        with mock.patch.dict(os.environ, RELAYER_FAST_PATHS="0"):
            if way.has_fast_paths:
                del os.environ["RELAYER_FAST_PATHS"]
            app = self._relayer(self._bind(code))
        builder = app.consumer(f"run-{run}").saga(_async_saga(code) if self.is_async else _saga(code)).retry([])
        if code.before_dispatch:
            builder = builder.hook(_Hook(code.before_dispatch))
        (builder.batch(way.batch) if way.batch > 1 else builder).build()
        size = way.batch if way.sends_one_batch_at_a_time else len(steps)
        for start in range(0, len(steps), size):
            self._block(self._post, app, steps[start : start + size])
            self._finish(app.run_until_idle())
        letters = self._finish(app.dead_letters.find(consumer=f"run-{run}"))
        self._finish(app.close())
        return {int(letter.envelope.id): letter.error_type for letter in letters}

    def _post(self, app, steps):
        with Session(self._engine) as session, session.begin():
            for step in steps:
                app.send(session, step, id=str(step.number))

    def _bind(self, code):
        engine = self._owner.engine
        if code.session_class is Session and not code.session_options:
            return engine
        if self.is_async:
            return async_sessionmaker(engine, sync_session_class=code.session_class, **code.session_options)
        return sessionmaker(engine, class_=code.session_class, **code.session_options)

    def _block(self, function, *args):
        return self._loop.run(greenlet_spawn(function, *args)) if self.is_async else function(*args)

    def _finish(self, result):
        return self._loop.run(result) if self.is_async else result


def _apply_plainly(sessions, code, step):
    """The reference: load or create, change, mark the row as every delivery does, flush and commit."""
    with sessions() as session, session.begin():
        if code.before_dispatch:
            code.before_dispatch(session, step.number)
        state = session.get(code.state, step.key)
        if is_new := state is None:
            state = code.create(step)
            session.add(state)
        code.transition(state, step, Ctx(lambda: session, is_new, is_plain=True))
        state.saga_last_delivery = os.urandom(8).hex()
        state.saga_updated_at = datetime.now(UTC)
        session.flush()


def _saga(code):
    class Scripted(Saga[code.state, Step]):
        def create(self, step, ctx):
            return code.create(step)

        def transition(self, state, step, ctx):
            code.transition(state, step, Ctx(lambda: ctx.session, ctx.is_new))

    return Scripted()


def _async_saga(code):
    class Scripted(AsyncSaga[code.state, Step]):
        async def create(self, step, ctx):
            return code.create(step)

        async def transition(self, state, step, ctx):
            await greenlet_spawn(code.transition, state, step, Ctx(lambda: ctx.session.sync_session, ctx.is_new))

    return Scripted()


class _Hook(EnvelopeHook):
    def __init__(self, function):
        self._function = function

    def before_dispatch(self, envelope, ctx):
        self._function(ctx.session, int(envelope.id))
