"""One way for a test to drive a sync or an async application."""

import asyncio
import contextlib
import inspect
import threading
from dataclasses import dataclass

from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from relayer_sagas import AsyncRelayer, Relayer, message
from tests.support.postgres import with_parts


@message("stock.reserve", key="order_id")
@dataclass(frozen=True)
class Reserve:
    order_id: int
    note: str = ""


@message("stock.cancel", key="order_id")
@dataclass(frozen=True)
class Cancel:
    order_id: int


class Driver:
    """Makes applications on one database. Async ones live on a loop in another thread."""

    def __init__(self, url, is_async):
        self.url, self.is_async = url, is_async
        self._apps = []
        self._engine = create_engine(
            with_parts(url, drivername="postgresql+psycopg") if url.startswith("postgres") else url
        )
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def close(self):
        for app in self._apps:
            self.call(app.close())
        self._engine.dispose()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def call(self, result):
        return asyncio.run_coroutine_threadsafe(result, self._loop).result() if inspect.iscoroutine(result) else result

    def app(self, url=None, **options):
        self._apps.append(app := (AsyncRelayer if self.is_async else Relayer)(url or self.url, **options))
        self.call(app.create_tables())
        return app

    def consumer(self, app, queue, handle, name="warehouse"):
        """An unbuilt consumer that gives each `Reserve` and `Cancel` to `handle(message, ctx)`, which may block."""

        def plain(command: Reserve | Cancel, ctx):
            handle(command, ctx)

        async def awaited(command: Reserve | Cancel, ctx):
            await asyncio.to_thread(handle, command, ctx)

        return app.consumer(name).handler(awaited if self.is_async else plain).source(queue)

    def send(self, app, *messages, **fields):
        def add(session):
            for each in messages:
                app.send(session, each, **fields)

        async def add_and_commit():
            async with AsyncSession(app.engine) as session, session.begin():
                add(session)

        if self.is_async:
            self.call(add_and_commit())
        else:
            with Session(app.engine) as session, session.begin():
                add(session)

    @contextlib.contextmanager
    def working(self, app, **options):
        worker = app.worker(**options)
        self.call(worker.__aenter__() if self.is_async else worker.__enter__())
        try:
            yield worker
        finally:
            self.call(worker.__aexit__() if self.is_async else worker.__exit__())

    def dead_letters(self, app):
        return self.call(app.dead_letters.find())

    def outbox(self, column="attempts"):
        """A column of the rows that are waiting."""
        with self._engine.connect() as connection:
            return list(connection.scalars(text(f"SELECT {column} FROM relayer_outbox ORDER BY seq")))

    def skip_the_wait(self):
        """Make every retry due now."""
        with self._engine.begin() as connection:
            connection.execute(text("UPDATE relayer_outbox SET due_at = created_at WHERE attempts > 0"))
