"""Cancellation rolls back. The folder's conftest checks that no test leaves a connection or a task behind."""

import asyncio
from contextlib import suppress
from datetime import timedelta
from itertools import count

import pytest
from sqlalchemy import event, select, text

from relayer_sagas import AsyncRelayer, Envelope, EnvelopeHook, Outcome
from tests.asyncio.shop import Counting, notes, open_shop, outbox, post, until_idle
from tests.delivery.shop import Note, Order, Ping, Pong, Step


class Hanging(Counting):
    """Writes and sends, then hangs, the first time."""

    def __init__(self):
        self.started = asyncio.Event()

    async def then(self, order, step, ctx):
        ctx.send(Pong())
        await ctx.session.flush()
        if not self.started.is_set():
            self.started.set()
            await asyncio.Event().wait()


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.parametrize("has_hook", [False, True])
async def test_a_cancelled_delivery_rolls_back_and_can_be_delivered_again(app, has_hook):
    saga, envelope = Hanging(), Envelope.of(Step(1))
    builder = app.consumer("orders").saga(saga)
    pipeline = await open_shop(app, builder.hook(EnvelopeHook()) if has_hook else builder)
    delivering = asyncio.create_task(pipeline.deliver(envelope))
    await saga.started.wait()
    at_the_gate = asyncio.create_task(pipeline.deliver(Envelope.of(Step(1))))
    await asyncio.sleep(0)
    await cancel(at_the_gate)
    await cancel(delivering)
    assert app.engine.pool.checkedout() == 0
    assert (await app.sagas.get(Order, 1), await outbox(app)) == (None, [])
    assert await pipeline.deliver(envelope) is Outcome.APPLIED


@pytest.mark.parametrize("fails", [False, True])
async def test_cancelled_at_any_statement_a_message_is_still_handled_once(app, fails):
    async def send(order, step, ctx):
        ctx.send(Pong())
        if fails:
            raise ValueError

    pipeline = await open_shop(app, app.consumer("orders").saga(Counting(send)).retry([]))
    countdown = 0

    def tick(*_):
        nonlocal countdown
        countdown -= 1
        if countdown == 0:
            asyncio.current_task().cancel()

    for name in ("before_cursor_execute", "commit", "rollback"):
        event.listen(app.engine.sync_engine, name, tick)
    await app.run_until_idle()
    for number in count(1):
        countdown, envelope = number, Envelope.of(Step(number))
        with suppress(asyncio.CancelledError):
            await asyncio.create_task(pipeline.deliver(envelope))
        was_cancelled, countdown = countdown <= 0, 0
        assert app.engine.pool.checkedout() == 0, number
        await pipeline.deliver(envelope)
        if not was_cancelled:
            break
    assert number > 3
    assert (len(await outbox(app)), len(await app.dead_letters.find())) == ((0, number) if fails else (number, 0))


async def test_a_cancelled_run_until_idle_gives_its_claims_back(app):
    saga = Hanging()
    await open_shop(app, app.consumer("orders").saga(saga))
    await post(app, Step(1), Step(1))
    running = asyncio.create_task(app.run_until_idle())
    await saga.started.wait()
    await cancel(running)
    assert [(row.claim, row.attempts) for row in await outbox(app)] == [(None, 0)] * 2
    assert (await app.run_until_idle(), await notes(app)) == (4, ["pong"] * 2)


async def test_a_cancelled_worker_rolls_back_what_hangs_and_gives_it_back(app):
    saga = Hanging()
    await open_shop(app, app.consumer("orders").saga(saga))
    await post(app, Step(1), Step(1))
    running = asyncio.create_task(app.worker(stop_timeout=timedelta(milliseconds=50)).run())
    await saga.started.wait()
    await cancel(running)
    assert [(row.claim, row.attempts) for row in await outbox(app)] == [(None, 0)] * 2
    assert await app.sagas.get(Order, 1) is None


async def test_a_cancellation_that_leaks_from_another_task_is_an_ordinary_failure(app):
    async def leak(ping: Ping, ctx):
        other = asyncio.create_task(asyncio.sleep(60))
        other.cancel()
        await other

    async def group(pong: Step, ctx):
        async def fail():
            raise ValueError

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(fail())

    await open_shop(app, app.consumer("leaks").handler(leak).handler(group).retry([]))
    async with app.worker(concurrency=1):
        await post(app, Ping(), Step(1), Ping(), Pong())
        await until_idle(app)
    found = [each.error_type for each in await app.dead_letters.find()]
    assert (found, await notes(app)) == (["CancelledError", "ExceptionGroup", "CancelledError"], ["pong"])


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
async def test_a_handlers_own_timeout_around_a_statement_spends_an_attempt(direct_postgres_url, driver):
    async def impatient(ping: Ping, ctx):
        ctx.session.add(Note(text=ping.text))
        with suppress(TimeoutError if ping.text == "hidden" else ()):
            async with asyncio.timeout(0.05):
                await ctx.session.execute(select(text("pg_sleep(600)")))

    app = AsyncRelayer(direct_postgres_url.replace("psycopg", driver))
    await open_shop(app, app.consumer("pings").handler(impatient).retry([]))
    await post(app, Ping("raised"), Ping("hidden"))
    assert await app.run_until_idle() == 2
    assert (len(await app.dead_letters.find()), await notes(app)) == (2, [])
    await app.close()
