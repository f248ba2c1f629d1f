"""Exchanges and queues that an operator, or an earlier release, has made."""

import aiormq
import pytest

from relayer_sagas import ConfigurationError
from relayer_sagas.transports import BrokerUnavailableError
from tests.transports.links import declared, ids, numbered, publish, reading, take

QUORUM = {"x-queue-type": "quorum"}
RELEASE_1 = QUORUM | {"x-delivery-limit": 2**31 - 1}
ONE_READER = {"x-single-active-consumer": True}


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("relayer_sagas")]


async def carries_a_message(queue, **options):
    async with reading(queue, **options) as subscription:
        await publish(queue, [numbered(1)])
        return ids(await take(subscription, 1)) == [1]


@pytest.mark.parametrize("word", ["orders", "n" * 103], ids=["short name", "longest name"])
async def test_an_ordered_queue_of_the_first_release_is_used_without_a_word(rabbitmq, caplog, word):
    queue = rabbitmq.broker().queue(rabbitmq.name(word))
    rabbitmq.create_queue(queue.name, RELEASE_1 | ONE_READER)
    assert await carries_a_message(queue, ordered=True)
    assert warnings(caplog) == []


@pytest.mark.parametrize(
    "arguments",
    [{}, QUORUM, QUORUM | {"x-dead-letter-exchange": "7", "x-max-length": 500, "x-overflow": "reject-publish"}],
    ids=["classic", "quorum", "with settings"],
)
async def test_an_operators_queue_with_a_single_active_consumer_serves_an_ordered_one(rabbitmq, arguments):
    queue = rabbitmq.broker().queue(rabbitmq.name("orders"))
    rabbitmq.create_queue(queue.name, arguments | ONE_READER)
    assert await carries_a_message(queue, ordered=True)


async def test_a_classic_queue_can_be_asked_for(rabbitmq):
    queue = await declared(rabbitmq, rabbitmq.broker(queue_arguments={"x-queue-type": "classic"}))
    assert await carries_a_message(queue)


async def test_arguments_that_rabbitmq_refuses_are_a_mistake_and_not_an_outage(rabbitmq):
    with pytest.raises(ConfigurationError, match="x-max-length"):
        await declared(rabbitmq, rabbitmq.broker(queue_arguments={"x-max-length": "ten"}))


@pytest.mark.parametrize(
    ("existing", "asked", "warning"),
    [
        (RELEASE_1 | {"x-max-length": 10}, {"x-max-length": 10}, "drops the oldest"),
        ({"x-max-length-bytes": 10_000}, {}, "drops the oldest"),
        (QUORUM | {"x-delivery-limit": 5}, {}, "delivered 5 times"),
        ({"x-message-ttl": 60_000}, {}, "x-message-ttl=60000"),
        ({}, {"x-max-length": 10}, "cannot set x-max-length"),
    ],
)
async def test_a_queue_that_drops_or_differs_is_used_and_warned_of_once(rabbitmq, caplog, existing, asked, warning):
    queue = rabbitmq.broker(queue_arguments=asked).queue(rabbitmq.name("orders"))
    rabbitmq.create_queue(queue.name, existing)
    await queue.broker.declare(queue)
    assert await carries_a_message(queue)
    [line] = warnings(caplog)
    assert warning in line


async def test_a_direct_exchange_is_refused_with_advice_that_works(rabbitmq, caplog):
    broker, name = rabbitmq.broker(), rabbitmq.name("orders")
    async with rabbitmq.channel() as channel:
        await channel.declare_exchange(name, "direct", durable=True)
        for _ in range(2):
            with pytest.raises(ConfigurationError, match=r"topics=\[\]"):
                await broker.declare(broker.queue(name))
        await broker.declare(broker.queue(name, topics=[]))
        await (await channel.get_queue(name)).bind(name, "orders.placed")
    assert warnings(caplog) == []
    # A queue that exists may have been bound by hand, as this one has.
    assert await carries_a_message(broker.queue(name))
    assert "is direct" in caplog.text


async def test_an_operators_headers_exchange_is_used_as_it_is(rabbitmq):
    async with rabbitmq.channel() as channel:
        await channel.declare_exchange(rabbitmq.name("orders"), "headers", durable=True)
    assert await carries_a_message(await declared(rabbitmq))


async def test_told_not_to_declare_it_asks_for_nothing_that_needs_leave_to_configure(rabbitmq, monkeypatch):
    queue = rabbitmq.broker(declare=False).queue(rabbitmq.name("orders"))
    with pytest.raises(BrokerUnavailableError, match="no queue"):
        await carries_a_message(queue)
    with pytest.raises(BrokerUnavailableError, match="no exchange"):
        await publish(queue, [numbered(1)])
    await declared(rabbitmq)
    asked, rpc = set(), aiormq.Channel.rpc

    def noting(self, frame, *arguments, **options):
        asked.add(frame.name)
        return rpc(self, frame, *arguments, **options)

    monkeypatch.setattr(aiormq.Channel, "rpc", noting)
    await queue.broker.declare(queue)
    assert await carries_a_message(queue)
    assert "Basic.Consume" in asked
    assert not [name for name in asked if name.startswith(("Queue.", "Exchange."))]
