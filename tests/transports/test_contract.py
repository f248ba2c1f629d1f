"""What every transport must do."""

import asyncio
from datetime import timedelta

import pytest

from relayer_sagas import Envelope
from relayer_sagas.transports import BrokerUnavailableError, MessageRefusedError, read_cloudevent
from tests.transports.links import declared, ids, numbered, publish, publishing, reading, stays_quiet, take
from tests.transports.rigs import NatsRig, RabbitRig

AWKWARD_HEADERS = {
    "traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
    "X-Request-Id": "as it is",
    "ce-subject": "50% of it",
    "": "no name",
    "empty": "",
    " padded ": " padded ",
    "lines": "one\r\nce-id: forged",
    "nul\0": "\0 \ud800 ☃",
    "n" * 300: "long name",
    "ce-id": "forged",
    "ce_type": "forged",
    "Content-Type": "text/plain",
    "CC": "another-queue",
    "Status": "408",
    "Nats-Expected-Stream": "another",
    "x-delivery-count": "7",
}


async def test_what_is_published_is_what_arrives(rig):
    envelopes = [
        numbered(1),
        numbered(2, body=b"", correlation_id=""),
        numbered(3, body=bytes(range(256)) * 2000, headers=AWKWARD_HEADERS),
        Envelope("é" * 255, "☃" * 255, b"{}", 7, ' %41 "s" ', " key\r\n\t%20 ", "cause é", "tenant: 1"),
    ]
    queue = await declared(rig)
    await publish(queue, envelopes)
    async with reading(queue) as subscription:
        arrivals = await take(subscription, len(envelopes))
    assert [read_cloudevent(arrival.message) for arrival in arrivals] == envelopes
    assert {arrival.message.topic for arrival in arrivals} == {queue.name}


async def test_only_the_unacknowledged_come_again(rig):
    queue = await declared(rig)
    await publish(queue, map(numbered, range(6)))
    async with reading(queue) as subscription:
        await take(subscription, 3)
        first = await take(subscription, 3, acknowledge=False)
    async with reading(queue) as subscription:
        again = await take(subscription, 3)
        assert await stays_quiet(subscription)
    assert sorted(ids(again)) == [3, 4, 5]
    assert {arrival.message.id for arrival in again} == {arrival.message.id for arrival in first}


async def test_each_queue_gets_every_message_of_its_topics_and_no_other(rig):
    broker = rig.broker()
    orders, payments, other = map(rig.name, ["orders", "payments", "other"])
    both = broker.queue(rig.name("both"), topics=[orders, payments])
    one = broker.queue(rig.name("one"), topics=[orders])
    async with reading(both) as reads_both, reading(one) as reads_one, reading(broker.queue(other)):
        for number, topic in enumerate([other, payments, orders]):
            async with publishing(broker, topic) as publisher:
                await publisher.publish(numbered(number), None)
        assert sorted(ids(await take(reads_both, 2))) == [1, 2]
        assert ids(await take(reads_one, 1)) == [2]
        assert all(await asyncio.gather(stays_quiet(reads_both), stays_quiet(reads_one)))


async def test_a_subscription_holds_no_more_than_its_prefetch(rig):
    queue = await declared(rig, prefetch=4)
    await publish(queue, map(numbered, range(80)))
    async with reading(queue) as subscription:
        held = await take(subscription, 4, acknowledge=False)
        assert await stays_quiet(subscription, 1.3)
        for arrival in held:
            await arrival.acknowledge()
        rest = await take(subscription, 76)
    assert ids(held + rest) == list(range(80))


async def test_a_message_in_hand_is_not_given_out_again(rig):
    queue = await declared(rig, rig.broker(timeout=timedelta(seconds=1.5)))
    await publish(queue, [numbered(1)])
    async with reading(queue) as subscription:
        await take(subscription, 1, acknowledge=False)
        assert await stays_quiet(subscription, 2.5)


async def test_a_replay_of_the_same_id_arrives(rig):
    queue = await declared(rig)
    await publish(queue, [numbered(1, headers={"Nats-Msg-Id": "1"})] * 2)
    async with reading(queue) as subscription:
        assert ids(await take(subscription, 2)) == [1, 1]


async def test_an_ordered_queue_keeps_order_between_two_readers_and_across_a_handover(rig):
    queue = rig.broker().queue(rig.name("orders"), prefetch=4)
    seen = []

    async def read():
        async with reading(queue, ordered=True) as subscription:
            for _ in range(10):
                [arrival] = await take(subscription, 1, acknowledge=False)
                await asyncio.sleep(0.02 * (ids([arrival])[0] % 2))  # Time for the other reader to overtake.
                seen.extend(ids([arrival]))
                await arrival.acknowledge()

    await queue.broker.declare(queue, ordered=True)
    await asyncio.gather(read(), read(), publish(queue, map(numbered, range(40))))
    first_times = list(dict.fromkeys(seen))
    assert first_times == list(range(max(10, len(first_times))))


async def test_one_oversized_message_is_refused_alone(rig):
    if isinstance(rig, RabbitRig):
        oversized = numbered(-1, body=bytes(128 * 2**20 + 1))
    else:
        oversized = numbered(-1, body=bytes(2**20 - 10 if isinstance(rig, NatsRig) else 6 * 2**20))
    queue = await declared(rig, rig.broker(timeout=timedelta(seconds=60)))
    async with publishing(queue.broker, queue.name) as publisher:
        envelopes = [oversized, *map(numbered, range(100))]
        results = await asyncio.gather(
            *(publisher.publish(each, each.id) for each in envelopes), return_exceptions=True
        )
        await publisher.publish(numbered(100), None)
    assert isinstance(results[0], MessageRefusedError)
    assert results[1:] == [None] * 100
    async with reading(queue) as subscription:
        assert sorted(ids(await take(subscription, 101))) == list(range(101))


async def test_an_outage_blames_no_message_and_a_new_connection_carries_on(fragile_rig):
    queue = await declared(fragile_rig, fragile_rig.fragile_broker())
    async with publishing(queue.broker, queue.name) as publisher:
        await publisher.publish(numbered(1), "key")
        with fragile_rig.outage():
            with pytest.raises(BrokerUnavailableError):
                await publisher.publish(numbered(2), "key")
            with pytest.raises(BrokerUnavailableError):
                await publish(queue, [])
            with pytest.raises(BrokerUnavailableError):
                async with reading(queue):
                    pass
    await publish(queue, [numbered(3)])
    async with reading(queue) as subscription:
        assert ids(await take(subscription, 2)) == [1, 3]


@pytest.mark.parametrize("name", ["rabbitmq", "nats"])
@pytest.mark.parametrize("fault", ["cut", "silence"])
def test_a_reader_notices_a_lost_connection_and_its_messages_come_again(request, name, fault):
    rig = request.getfixturevalue(name)
    rig.fragile_broker()
    broker = rig.broker(rig.proxy.url, timeout=timedelta(seconds=1), **({"heartbeat": 1} if name == "rabbitmq" else {}))
    # NATS gives a message out again only after the timeout that its queue was declared with.
    declarer = rig.broker(timeout=timedelta(seconds=2)) if name == "nats" else rig.broker()

    async def scenario():
        queue = await declared(rig, declarer)
        await publish(queue, [numbered(1)])
        async with reading(broker.queue(queue.name)) as subscription:
            await take(subscription, 1, acknowledge=False)
            getattr(rig.proxy, fault)()
            with pytest.raises(BrokerUnavailableError):
                await take(subscription, 1)
        async with reading(queue) as subscription:
            assert ids(await take(subscription, 1)) == [1]

    asyncio.run(scenario())


def test_one_broker_object_serves_one_loop_after_another(rig):
    queue = asyncio.run(declared(rig))
    asyncio.run(publish(queue, [numbered(1)]))
    asyncio.run(publish(queue, [numbered(2)]))

    async def read():
        async with reading(queue) as subscription:
            return ids(await take(subscription, 2))

    assert asyncio.run(read()) == [1, 2]
