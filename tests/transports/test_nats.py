import pytest

from relayer_sagas.transports import BrokerUnavailableError, MessageRefusedError
from tests.transports.links import declared, ids, numbered, publish, publishing, reading, stays_quiet, take


async def test_only_the_asked_subjects_of_a_shared_stream_are_consumed(nats):
    broker = nats.broker()
    topics = [nats.name(word) for word in ("orders", "secrets", "payments")]
    async with nats.jetstream() as jetstream:
        await jetstream.add_stream(name=nats.tag, subjects=[f"{nats.tag}.>"])
    for number, topic in enumerate(topics):
        await publish(broker.queue(topic), [numbered(number)])
    async with reading(broker.queue("checkout", topics=topics[::2])) as subscription:
        assert sorted(ids(await take(subscription, 2))) == [0, 2]
        assert await stays_quiet(subscription)


async def test_a_message_that_looks_like_a_status_is_delivered(nats):
    queue = await declared(nats)
    nats.send(queue.name, b"", {"Status": "408"})
    async with reading(queue) as subscription:
        [arrival] = await take(subscription, 1)
    assert arrival.message.headers == {"Status": "408"}


async def test_a_streams_size_limit_refuses_a_message_but_a_full_stream_is_an_outage(nats):
    broker = nats.broker(stream_options={"max_msg_size": 1000, "max_msgs": 1, "discard": "new"})
    async with publishing(broker, nats.name("orders")) as publisher:
        with pytest.raises(MessageRefusedError):
            await publisher.publish(numbered(1, body=bytes(1000)), None)
        await publisher.publish(numbered(2), None)
        with pytest.raises(BrokerUnavailableError):
            await publisher.publish(numbered(3), None)


async def test_headers_over_the_servers_limit_are_refused(nats):
    with pytest.raises(MessageRefusedError):
        await publish(await declared(nats), [numbered(1, headers={"note": "x" * 65_500})])


async def test_a_reader_notices_that_its_stream_was_deleted(nats):
    queue = await declared(nats)
    async with reading(queue) as subscription:
        await nats._clean()
        with pytest.raises(BrokerUnavailableError):
            await take(subscription, 1)


async def test_a_consumer_may_become_ordered(nats):
    queue = await declared(nats)
    await publish(queue, map(numbered, range(2)))
    async with reading(queue, ordered=True) as subscription:
        await take(subscription, 1, acknowledge=False)
        assert await stays_quiet(subscription)
