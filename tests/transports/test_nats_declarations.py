"""Servers, streams and consumers that an operator, or an earlier release, has set up."""

import pytest

from relayer_sagas import ConfigurationError
from relayer_sagas.transports import BrokerUnavailableError
from relayer_sagas.transports.nats import Nats
from tests.transports.links import declared, ids, numbered, publish, reading, stays_quiet, take
from tests.transports.servers import nats_server


async def set_up(nats, stream=None, consumer=None, **options):
    """A queue whose stream, and whose consumer if one is described, exist already."""
    topic = nats.name("orders")
    async with nats.jetstream() as jetstream:
        await jetstream.add_stream(name=nats.tag, subjects=[topic], **(stream or {}))
        if consumer is not None:
            await jetstream.add_consumer(nats.tag, durable_name=f"packing@{nats.tag}~orders", **consumer)
    return nats.broker(**options).queue("packing", topics=[topic])


async def consumer_of(nats):
    async with nats.jetstream() as jetstream:
        [consumer] = await jetstream.consumers_info(nats.tag)
    return consumer.config


async def carries(queue, count, **options):
    async with reading(queue, **options) as subscription:
        await publish(queue, map(numbered, range(count)))
        return ids(await take(subscription, count)) == list(range(count))


async def test_a_servers_limit_on_a_request_is_kept_to(tmp_path):
    with nats_server(tmp_path, jetstream="limits { max_request_batch: 25 }") as server:
        assert await carries(Nats(server.url).queue("orders"), 60)


async def test_a_consumers_limit_on_how_long_a_request_waits_is_kept_to(nats):
    queue = await set_up(nats)
    config = {"durable_name": f"packing@{nats.tag}~orders", "ack_policy": "explicit", "max_expires": 10**8}
    await nats.ask(f"CONSUMER.DURABLE.CREATE.{nats.tag}.{config['durable_name']}", stream_name=nats.tag, config=config)
    before = await consumer_of(nats)
    assert await carries(queue, 1)
    assert await consumer_of(nats) == before


async def test_an_operators_consumer_is_left_as_it_is_and_its_short_wait_is_met(nats):
    queue = await set_up(nats, consumer={"ack_wait": 0.9, "max_ack_pending": 1, "deliver_policy": "new"})
    before = await consumer_of(nats)
    async with reading(queue) as subscription:
        await publish(queue, [numbered(1)])
        await take(subscription, 1, acknowledge=False)
        assert await stays_quiet(subscription, 1.2)
    assert await consumer_of(nats) == before


@pytest.mark.parametrize(
    "consumer",
    [{"ack_policy": "none"}, {"ack_policy": "all"}, {"headers_only": True}, {"deliver_subject": "x"}],
    ids=str,
)
async def test_a_consumer_that_cannot_serve_is_refused(nats, consumer):
    queue = await set_up(nats, consumer=consumer)
    with pytest.raises(ConfigurationError, match="pull consumer of whole messages"):
        await queue.broker.declare(queue)


async def test_an_operators_consumer_is_not_made_ordered_but_the_advice_works(nats):
    queue = await set_up(nats, consumer={"max_ack_pending": 50})
    with pytest.raises(ConfigurationError, match="max_ack_pending=1"):
        await queue.broker.declare(queue, ordered=True)
    async with nats.jetstream() as jetstream:
        await jetstream.add_consumer(nats.tag, await consumer_of(nats), max_ack_pending=1)
    assert await carries(queue, 2, ordered=True)


async def test_a_consumer_of_the_first_release_becomes_ordered_and_back_and_keeps_the_rest(nats):
    queue = await set_up(nats, consumer={"max_ack_pending": -1, "max_deliver": -1, "ack_wait": 77})
    for ordered, limit in [(True, 1), (False, -1)]:
        await queue.broker.declare(queue, ordered=ordered)
        config = await consumer_of(nats)
        assert (config.max_ack_pending, config.ack_wait) == (limit, 77)


async def test_a_consumer_that_the_first_release_made_ordered_stops_being_so(nats):
    released = {"max_ack_pending": 1, "max_deliver": -1, "ack_wait": 10, "filter_subject": nats.name("orders")}
    queue = await set_up(nats, consumer=released)
    await queue.broker.declare(queue)
    assert (await consumer_of(nats)).max_ack_pending == -1


@pytest.mark.parametrize(
    ("stream", "consumer", "warning"),
    [
        ({"max_msgs": 10}, None, "--discard new"),
        ({"max_msgs_per_subject": 10, "discard": "new"}, None, "discard_new_per_subject"),
        ({"retention": "interest"}, None, "by interest"),
        ({"max_age": 3600}, None, "after 1:00:00"),
        ({}, {"max_deliver": 3}, "after 3 deliveries"),
    ],
)
async def test_what_can_drop_messages_is_used_and_warned_of_once(nats, caplog, stream, consumer, warning):
    assert await carries(await set_up(nats, stream, consumer), 1)
    [line] = caplog.messages
    assert warning in line


async def test_a_stream_that_drops_on_request_is_not_warned_of(nats, caplog):
    queue = await declared(nats, nats.broker(stream_options={"max_msgs": 1, "discard": "old", "max_age": 600}))
    await publish(queue, map(numbered, range(3)))
    assert caplog.messages == []


async def test_a_user_who_may_not_look_at_streams_or_consumers_is_served(tmp_path):
    denied = '["$JS.API.STREAM.INFO.>", "$JS.API.CONSUMER.INFO.>"]'
    user = (
        f"authorization {{ users: [{{ user: shop, password: x, permissions: {{ publish: {{ deny: {denied} }} }} }}] }}"
    )
    with nats_server(tmp_path, settings=user) as server:
        assert await carries(Nats(server.url, user="shop", password="x").queue("orders"), 2)


async def test_told_not_to_declare_it_creates_and_changes_nothing(nats):
    with pytest.raises(BrokerUnavailableError, match="No stream"):
        await declared(nats, nats.broker(declare=False))
    queue = await set_up(nats, declare=False)
    with pytest.raises(BrokerUnavailableError, match="no consumer 'packing@"):
        await queue.broker.declare(queue)
    await nats.broker().declare(queue)
    with pytest.raises(ConfigurationError, match="max_ack_pending=1"):
        await queue.broker.declare(queue, ordered=True)
    assert await carries(queue, 2)
