import asyncio
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from relayer_sagas import AsyncRelayer, AsyncSaga, ConfigurationError, Relayer
from relayer_sagas.operations import AsyncOperations, DeadLetterFilter, Operations, QueueStatus, health
from tests.operations.shop import Charge, Event, Note, Order, Shop
from tests.support.postgres import connect


def test_each_message_is_in_exactly_one_count(shop, ops):
    shop.broken.add("slow")
    shop.run(Event(1, "wait"), Event(1, "postpone"), Event(2, "fail"), Charge(1), Note("k", "x"), Note("k"), Note("k"))
    shop.send(Event(3), at=datetime.now(UTC) - timedelta(hours=2))
    shop.sql("UPDATE relayer_outbox SET due_at = NULL WHERE consumer = 'notes'")

    queues = {queue.consumer: queue for queue in ops.status()}

    age = queues["checkout"].oldest_due_age
    assert age // timedelta(minutes=10) == 12
    assert queues["checkout"] == QueueStatus("checkout", due=1, scheduled=1, held=1, dead=1, oldest_due_age=age)
    assert queues["payments"] == QueueStatus("payments", retrying=1)
    assert queues["notes"] == QueueStatus("notes", behind=2, dead=1)
    assert queues["seats"] == QueueStatus("seats")


def test_messages_of_a_consumer_that_this_code_lacks_are_still_counted(shop, url):
    shop.send(Charge(1))
    stranger = Relayer(url)
    [queue] = Operations(stranger).status()
    stranger.close()

    assert replace(queue, oldest_due_age=None) == QueueStatus("payments", due=1, is_known=False)


def test_a_message_due_for_too_long_is_a_problem_and_a_timer_is_not(shop, ops):
    shop.run(Event(1, "wait"))
    assert ops.health(max_due_age=timedelta(0)).ok

    shop.send(Charge(1), at=datetime.now(UTC) - timedelta(hours=2))
    assert ops.health().ok
    [problem] = ops.health(max_due_age=timedelta(hours=1)).problems
    assert "payments has been due for 2 h" in problem


def test_a_long_transaction_is_reported_and_loses_nothing_and_an_outage_is_a_problem(own_postgres, monkeypatch):
    monkeypatch.setattr(health, "_LONG_TRANSACTION", timedelta(0))
    shop = Shop(own_postgres.url)
    shop.app.create_tables()
    ops = Operations(shop.app)

    def size_after_vacuum(connection):
        connection.execute("VACUUM FULL relayer_outbox")
        return connection.execute("SELECT pg_relation_size('relayer_outbox')").fetchone()[0]

    with connect(own_postgres.url) as holder, connect(own_postgres.url) as other:
        holder.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        [(pid,)] = holder.execute("SELECT pg_backend_pid()")
        shop.run(*map(Charge, range(20)))
        first, second = ops.health(), ops.health()
        assert first.ok and f"process id {pid}" in first.warnings[0]
        assert second.oldest_transaction_age > first.oldest_transaction_age > timedelta(0)
        assert shop.charged == list(range(20))
        assert size_after_vacuum(other) > 0

        holder.execute("COMMIT")
        assert (ops.health().warnings, ops.health().oldest_transaction_age) == ((), None)
        assert size_after_vacuum(other) == 0

    own_postgres.stop()
    assert "is unavailable" in ops.health().problems[0]
    shop.app.close()


@pytest.mark.database
@pytest.mark.parametrize("driver", ["sqlite+aiosqlite", "postgresql+psycopg", "postgresql+asyncpg"])
def test_an_async_application_has_the_same_operations(request, driver):
    url = request.getfixturevalue("sqlite_url" if "sqlite" in driver else "direct_postgres_url")
    shop = Shop(url)
    shop.app.create_tables()
    shop.broken.add("provider")
    shop.run(Event(1, "charge"), Event(2, "charge"), Event(3, "complete"), Event(4))
    app = AsyncRelayer(f"{driver}:{url.partition(':')[2]}")

    class Checkout(AsyncSaga[Order, Event]):
        async def transition(self, order, message, ctx):
            pass

    async def charge(command: Charge, ctx):
        pass

    app.consumer("checkout").saga(Checkout()).build()
    app.consumer("payments").handler(charge).build()

    async def operate():
        ops = AsyncOperations(app)
        assert [queue.dead for queue in await ops.status()] == [0, 2]
        assert (await ops.health()).ok and (await ops.check()).checked["history entries"] == 3
        assert (await ops.saga("orders", 1)).is_stuck and not await ops.find_sagas(10**12)
        page = await ops.sagas("orders", status="active", idle_for=timedelta(0), limit=2)
        assert [each.key for each in (await ops.sagas("orders", after=page.next)).items] == ["3", "4"]
        assert (await ops.dead_letter_groups())[0].count == 2
        assert (await ops.replay(DeadLetterFilter(key="1"))).count == 1
        assert (await ops.discard(DeadLetterFilter(containing="is down"))).count == 1
        assert await ops.reject("orders", 4, "why")
        assert (await ops.purge(ended_sagas=timedelta(0))).sagas == 1
        assert await AsyncOperations(shop.app).saga_counts() != ()

    async def operate_and_close():
        try:
            await operate()
        finally:
            await app.close()

    asyncio.run(operate_and_close())
    shop.app.close()
    with pytest.raises(ConfigurationError, match="AsyncOperations"):
        Operations(app)
