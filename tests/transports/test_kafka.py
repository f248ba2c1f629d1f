import asyncio

import pytest
from confluent_kafka import KafkaError, TopicPartition, libversion

from relayer_sagas import ConfigurationError
from relayer_sagas.transports import BrokerUnavailableError, MessageRefusedError
from relayer_sagas.transports.kafka import Kafka
from relayer_sagas.transports.offsets import Offsets
from tests.support.processes import wait_until
from tests.transports.kafka_cluster import PRODUCE
from tests.transports.links import declared, ids, numbered, publish, publishing, reading, take

# What Java's Utils.murmur2 returns, from Kafka's own tests.
JAVA_HASHES = {"21": -973932308, "foobar": -790332482, "a-little-bit-long-string": -985981536, "abc": 479470107}


def committed(rig, queue):
    with rig.consumer(queue.name) as consumer:
        return consumer.committed([TopicPartition(queue.name, 0)], timeout=10)[0].offset


async def test_a_key_goes_to_the_partition_that_java_would_choose(kafka):
    queue = kafka.broker().queue(kafka.name("orders", partitions=13))
    for key in JAVA_HASHES:
        await publish(queue, [numbered(1)], key)
    async with reading(queue) as subscription:
        arrivals = await take(subscription, len(JAVA_HASHES))
    partitions = {arrival.message.key: int(arrival.message.id.split(":")[1]) for arrival in arrivals}
    assert partitions == {key: (hashed & 0x7FFFFFFF) % 13 for key, hashed in JAVA_HASHES.items()}


async def test_the_commit_never_passes_a_running_message_even_in_a_rebalance(kafka):
    queue = await declared(kafka)
    await publish(queue, map(numbered, range(12)))
    async with reading(queue) as first:
        await take(first, 10)
        await take(first, 1, acknowledge=False)
        await take(first, 1)
        # A broker may refuse commits once a rebalance has begun, and then finished messages come again.
        await asyncio.to_thread(wait_until, lambda: committed(kafka, queue) == 10)
        async with reading(queue) as second:
            waits = {asyncio.create_task(take(each, 2, acknowledge=False)) for each in (first, second)}
            [done], [idle] = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            idle.cancel()
            assert ids(done.result()) == [10, 11]
            assert committed(kafka, queue) == 10
    assert committed(kafka, queue) == 10


def test_gaps_between_offsets_hold_no_commit_back():
    offsets = Offsets()
    for offset in (3, 7, 20):
        offsets.start(offset)
    offsets.acknowledge(7)
    assert offsets.finished is None
    offsets.acknowledge(3)
    assert offsets.finished == 8


async def test_a_message_is_not_blamed_for_its_batch(own_kafka):
    async with publishing(own_kafka.broker(), own_kafka.name("orders")) as publisher:
        own_kafka.cluster.fail_next(PRODUCE, KafkaError.MSG_SIZE_TOO_LARGE)
        await publisher.publish(numbered(1), "key")
        own_kafka.cluster.fail_next(PRODUCE, *[KafkaError.MSG_SIZE_TOO_LARGE] * 2)
        with pytest.raises(MessageRefusedError):
            await publisher.publish(numbered(2), "key")


async def test_a_missing_permission_is_an_outage(own_kafka):
    own_kafka.cluster.fail_next(PRODUCE, KafkaError.TOPIC_AUTHORIZATION_FAILED)
    with pytest.raises(BrokerUnavailableError, match="authorization"):
        await publish(await declared(own_kafka), [numbered(1)])


async def test_a_record_with_no_value_or_odd_headers_is_delivered(kafka):
    queue = await declared(kafka)
    kafka.send(queue.name, None, {"binary": b"\xff", "null": None})
    async with reading(queue) as subscription:
        [arrival] = await take(subscription, 1)
    assert (arrival.message.body, arrival.message.headers) == (b"", {"binary": "\\xff", "null": ""})


async def test_settings_reach_the_client(own_kafka):
    with pytest.raises(ConfigurationError, match=r"ssl\.ca\.location"):
        await declared(own_kafka, own_kafka.broker(config={"security.protocol": "ssl", "ssl.ca.location": "missing"}))


@pytest.mark.skipif(libversion()[1] < 0x020C0000, reason="librdkafka supports this protocol from 2.12")
async def test_a_group_may_use_the_consumer_protocol(kafka):
    queue = await declared(kafka, Kafka(kafka.url, consumer_config={"group.protocol": "consumer"}))
    await publish(queue, map(numbered, range(3)))
    async with reading(queue) as subscription:
        assert ids(await take(subscription, 3)) == [0, 1, 2]
    assert committed(kafka, queue) == 3


async def test_told_not_to_declare_it_gets_no_topic_created(own_kafka):
    broker = own_kafka.broker(declare=False)
    with pytest.raises(BrokerUnavailableError, match="declare=False"):
        await publish(broker.queue("missing"), [numbered(1)])
    with pytest.raises(BrokerUnavailableError, match="declare=False"):
        await broker.declare(broker.queue("missing"))
    await publish(await declared(own_kafka, broker), [numbered(1)])
