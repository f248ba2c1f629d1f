"""The async API as its users write it, on each driver. The behaviour tests reach it too, through adapters."""

import asyncio
from contextlib import suppress
from contextvars import ContextVar
from datetime import timedelta

import pytest
from sqlalchemy import create_engine, func, select
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, async_sessionmaker, create_async_engine

from relayer_sagas import AsyncRelayer, ConfigurationError, Envelope, Outcome, Relayer
from tests.asyncio.shop import Counting, notes, open_shop, outbox, post, until_idle
from tests.delivery import shop
from tests.delivery.shop import Note, Order, Ping, Pong, Step


async def test_a_saga_awaits_its_session_and_commits_with_its_sends(app):
    class Querying(Counting):
        async def load(self, message, ctx):
            if message.name == "by query":
                return await ctx.session.scalar(select(Order).where(Order.id == message.order_id))
            return await super().load(message, ctx)

        async def on_late(self, state, message, ctx):
            ctx.send(Pong("late"))

    async def report(order, step, ctx):
        async with ctx.session.begin_nested() as savepoint:
            ctx.send(Pong("undone"))
            await savepoint.rollback()
        ctx.send(Pong(f"{await ctx.session.scalar(select(func.sum(Order.count)))} so far"))
        if order.count == 2:
            ctx.complete()

    pipeline = await open_shop(app, app.consumer("orders").saga(Querying(report)))
    outcomes = [await pipeline.deliver(Envelope.of(Step(1, name))) for name in ("by key", "by query", "by key")]
    assert outcomes == [Outcome.APPLIED, Outcome.APPLIED, Outcome.LATE]
    assert await app.run_until_idle() == 3
    assert await notes(app) == ["1 so far", "2 so far", "late"]
    assert (await app.sagas.get(Order, 1)).is_completed


async def test_a_handler_cannot_end_its_async_session(app):
    async def leave_a_block(session):
        async with session:
            pass

    async def begin(session):
        await session.begin()

    endings = {"commit": AsyncSession.commit, "rollback": AsyncSession.rollback, "with": leave_a_block, "begin": begin}

    async def end(ping: Ping, ctx):
        ctx.session.add(Note(text=ping.text))
        with suppress(Exception):
            await endings[ping.text](ctx.session)

    await open_shop(app, app.consumer("ends").handler(end).retry([]))
    await post(app, *map(Ping, endings))
    await app.run_until_idle()
    assert [each.error_type for each in await app.dead_letters.find()] == ["DeliveryError"] * 4
    assert await notes(app) == []


async def test_middleware_that_forgets_to_await_does_not_swallow_the_message(app):
    async def forgetful(message, ctx, call_next):
        call_next()

    pipeline = await open_shop(app, app.consumer("orders").use(forgetful).saga(Counting()).retry([]))
    assert await pipeline.deliver(Envelope.of(Step(1))) is Outcome.DEAD_LETTERED
    assert "await call_next()" in (await app.dead_letters.find())[0].error


async def test_what_middleware_sets_in_a_context_variable_reaches_the_saga(app):
    current, seen = ContextVar("current"), []

    async def scope(step, ctx, call_next):
        token = current.set(step.order_id)
        await asyncio.sleep(0)
        await call_next()
        current.reset(token)

    async def look(order, step, ctx):
        await asyncio.sleep(0)
        seen.append((order.id, current.get()))

    pipeline = await open_shop(app, app.consumer("orders").use(scope).saga(Counting(look)))
    await asyncio.gather(*(pipeline.deliver(Envelope.of(Step(key))) for key in range(4)))
    assert sorted(seen) == [(key, key) for key in range(4)]


async def test_deliveries_of_one_key_take_turns_without_blocking_the_loop(app):
    counts = []

    async def linger(order, step, ctx):
        await asyncio.sleep(0.001)
        counts.append(order.count)

    pipeline = await open_shop(app, app.consumer("orders").saga(Counting(linger)))
    await asyncio.gather(*(pipeline.deliver(Envelope.of(Step(1))) for _ in range(20)))
    assert counts == list(range(1, 21))


async def test_the_time_limit_cancels_a_coroutine(app):
    async def hang(order, step, ctx):
        await asyncio.Event().wait()

    builder = app.consumer("orders").saga(Counting(hang)).time_limit(timedelta(seconds=0.2)).retry([])
    assert await (await open_shop(app, builder)).deliver(Envelope.of(Step(1))) is Outcome.DEAD_LETTERED
    assert (await app.dead_letters.find())[0].error_type == "TimeLimitError"


async def test_a_worker_runs_in_a_lifespan_and_can_be_awaited_to_stop(app):
    await open_shop(app, app.consumer("orders").saga(Counting()))
    async with app.worker():
        await post(app, Step(1), Pong())
        await until_idle(app)
    worker = app.worker()
    running = asyncio.create_task(worker.run())
    await post(app, Step(1))
    await until_idle(app)
    await worker.stop()
    await running
    assert ((await app.sagas.get(Order, 1)).count, await notes(app)) == (2, ["pong"])


async def test_an_async_sessionmaker_gives_deliveries_its_class(async_url):
    class ShopSession(AsyncSession):
        async def write(self):
            self.add(Note(text=self.info["shop"]))

    async def write(ping: Ping, ctx):
        await ctx.session.write()

    engine = create_async_engine(async_url)
    maker = async_sessionmaker(engine, class_=ShopSession, info={"shop": "acme"})
    app = AsyncRelayer(maker)
    await open_shop(app, app.consumer("writes").handler(write).saga(Counting()))
    scoped = async_scoped_session(maker, asyncio.current_task)
    app.send(scoped, Ping())
    await scoped.commit()
    await scoped.remove()
    await app.run_until_idle()
    assert (await notes(app), await outbox(app)) == (["acme"], [])
    assert app.engine is engine and AsyncRelayer(engine).engine is engine
    await engine.dispose()


def test_sync_and_async_parts_do_not_mix():
    mixtures = [
        (lambda: Relayer("sqlite://").consumer("orders").saga(Counting()).build(), "AsyncRelayer"),
        (lambda: AsyncRelayer("sqlite://").consumer("orders").saga(shop.Counting()).build(), "AsyncSaga"),
        (lambda: Relayer(create_async_engine("sqlite+aiosqlite://")), "use AsyncRelayer"),
        (lambda: AsyncRelayer(create_engine("sqlite://")), "AsyncEngine"),
        (lambda: AsyncRelayer("sqlite+pysqlite://"), "out of the URL"),
    ]
    for mix, fix in mixtures:
        with pytest.raises(ConfigurationError, match=fix):
            mix()
