import aio_pika
import pytest

from relayer_sagas import ConfigurationError
from relayer_sagas.transports import BrokerUnavailableError, MessageRefusedError
from tests.transports.links import declared, ids, numbered, publish, publishing, reading, take


async def test_an_unroutable_message_is_refused_until_a_queue_is_bound(rabbitmq):
    async with publishing(rabbitmq.broker(), rabbitmq.name("orders")) as publisher:
        with pytest.raises(MessageRefusedError, match="No queue is bound"):
            await publisher.publish(numbered(1), None)
        async with reading(await declared(rabbitmq)) as subscription:
            await publisher.publish(numbered(2), None)
            assert ids(await take(subscription, 1)) == [2]


async def test_headers_too_large_for_a_frame_are_refused_and_the_connection_lives(rabbitmq):
    queue = await declared(rabbitmq)
    async with publishing(queue.broker, queue.name) as publisher:
        with pytest.raises(MessageRefusedError, match="frame_max"):
            await publisher.publish(numbered(1, headers={"note": "\1" * 60_000}), None)
        await publisher.publish(numbered(2), None)


async def test_a_full_queue_is_an_outage_and_not_the_fault_of_a_message(rabbitmq):
    broker = rabbitmq.broker(queue_arguments={"x-max-length": 1, "x-overflow": "reject-publish"})
    with pytest.raises(BrokerUnavailableError):
        await publish(await declared(rabbitmq, broker), map(numbered, range(100)))


async def test_a_message_outlives_more_than_twenty_redeliveries(rabbitmq):
    queue = await declared(rabbitmq)
    await publish(queue, [numbered(1)])
    for _ in range(25):
        async with reading(queue) as subscription:
            [arrival] = await take(subscription, 1, acknowledge=False)
    assert arrival.message.headers["x-delivery-count"] == "24"  # Only a quorum queue counts.


async def test_an_operators_queue_and_exchange_are_used_as_they_are(rabbitmq):
    queue = rabbitmq.broker().queue(rabbitmq.name("orders"))
    async with await aio_pika.connect(rabbitmq.url) as connection:
        channel = await connection.channel()
        await channel.declare_exchange(queue.name, "fanout", durable=True)
        await channel.declare_queue(queue.name, durable=True)
    async with reading(queue) as subscription:
        await publish(queue, [numbered(1)])
        assert ids(await take(subscription, 1)) == [1]


async def test_a_queue_that_cannot_keep_order_is_refused_to_an_ordered_consumer(rabbitmq):
    queue = await declared(rabbitmq)
    with pytest.raises(ConfigurationError, match="x-single-active-consumer"):
        await queue.broker.declare(queue, ordered=True)


async def test_a_reader_notices_that_its_queue_was_deleted(rabbitmq):
    queue = await declared(rabbitmq)
    async with reading(queue) as subscription, await aio_pika.connect(rabbitmq.url) as connection:
        await (await connection.channel()).queue_delete(queue.name)
        with pytest.raises(BrokerUnavailableError, match="withdrew"):
            await take(subscription, 1)


async def test_a_wrong_password_is_reported_without_the_password(rabbitmq, caplog):
    broker = rabbitmq.broker(f"amqp://nobody:s3cret@{rabbitmq.url.rpartition('@')[2]}")
    with pytest.raises(BrokerUnavailableError, match="ACCESS_REFUSED") as failure:
        await declared(rabbitmq, broker)
    assert "s3cret" not in f"{failure.value} {caplog.text}"


@pytest.mark.parametrize(
    ("written", "garbled"),
    [(b"NAME", b"N\xffME"), (b"TYPE", b"T\xffPE"), ((1_700_000_000).to_bytes(8), (17 * 10**17).to_bytes(8))],
    ids=["header name", "property", "timestamp in nanoseconds"],
)
async def test_properties_that_the_client_cannot_parse_block_nothing(rabbitmq, monkeypatch, written, garbled):
    queue = await declared(rabbitmq)
    properties = type(aio_pika.Message(b"").properties)
    marshal = properties.marshal
    with monkeypatch.context() as patch:  # Other languages' clients write these; this one has to be made to.
        patch.setattr(properties, "marshal", lambda self: marshal(self).replace(written, garbled))
        headers = {"ce-id": "1", "ce-type": "t", "NAME": "x", "a": [1], "b": 70_000, "c": None, "d": True}
        await rabbitmq._send(queue.name, b"first", headers, None, app_id="TYPE", timestamp=1_700_000_000)
    await publish(queue, [numbered(2)])
    async with reading(queue) as subscription:
        arrivals = await take(subscription, 2)
    assert ids(arrivals) == [1, 2]
    assert arrivals[0].message.body == b"first"
