"""Queues and streams that have no room. A Kafka topic is never full."""

import asyncio
import json

import pytest

from relayer_sagas import EnvelopeHook
from relayer_sagas.transports import BrokerUnavailableError, MessageRefusedError
from tests.support.processes import wait_until
from tests.transports.apps import Reserve
from tests.transports.links import declared, ids, numbered, publish, publishing, reading, take
from tests.transports.rigs import run

CLASSIC = {"x-queue-type": "classic"}
BYTES = {"x-max-length-bytes": 1000}


def routed(drive, broker, topic, **options):
    app = drive.app()
    app.route(Reserve, broker.topic(topic), **options)
    return app


async def fill(publisher, numbers, **fields):
    """Publish until the broker refuses. Returns the numbers that it confirmed."""
    confirmed = []
    for number in numbers:
        try:
            await publisher.publish(numbered(number, **fields), None)
        except BrokerUnavailableError:
            break
        confirmed.append(number)
    return confirmed


@pytest.mark.parametrize(
    ("name", "options"),
    [("rabbitmq", {"queue_arguments": {"x-max-length": 10}}), ("nats", {"stream_options": {"max_msgs": 10}})],
    ids=["rabbitmq", "nats"],
)
def test_a_hundred_sends_into_room_for_ten_wait_and_then_all_arrive(request, drive_server, caplog, name, options):
    drive, rig = drive_server, request.getfixturevalue(name)
    queue = run(declared(rig, rig.broker(**options)))
    app = routed(drive, queue.broker, queue.name)
    drive.send(app, *map(Reserve, range(100)))
    published = drive.call(app.run_until_idle())
    assert 10 <= published < 100
    assert drive.outbox() == [0] * (100 - published)
    assert "waits for room" in caplog.text

    async def read_all():
        orders = set()
        async with reading(queue) as subscription:
            while len(orders) < 100:
                [arrival] = await take(subscription, 1)
                orders.add(json.loads(arrival.message.body)["order_id"])
        return orders

    with drive.working(app):
        assert run(read_all()) == set(range(100))
        wait_until(lambda: not drive.outbox())
    assert drive.dead_letters(app) == []
    assert "keeps trying to connect" not in caplog.text


@pytest.mark.parametrize("limit", [CLASSIC | {"x-max-length": 3}, CLASSIC | BYTES, BYTES], ids=str)
async def test_every_kind_of_limit_on_a_queue_refuses(rabbitmq, limit):
    queue = await declared(rabbitmq, rabbitmq.broker(queue_arguments=limit))
    async with publishing(queue.broker, queue.name) as publisher:
        confirmed = await fill(publisher, range(30), body=bytes(300))
    assert 3 <= len(confirmed) < 30
    async with reading(queue) as subscription:
        assert ids(await take(subscription, len(confirmed))) == confirmed


# Whether an older server drops depends on how many bytes are left over, so the sizes step through one message.
@pytest.mark.parametrize(
    "limit", [{"max_msgs_per_subject": 3}, *({"max_bytes": n} for n in range(1000, 1400, 50))], ids=str
)
async def test_every_kind_of_limit_on_a_stream_refuses_with_two_publishers(nats, limit):
    queue = await declared(nats, nats.broker(stream_options=limit))
    async with publishing(queue.broker, queue.name) as one, publishing(queue.broker, queue.name) as other:
        first, second = await asyncio.gather(fill(one, range(10, 30)), fill(other, range(30, 50)))
    assert 2 <= len(first + second) < 20
    async with reading(queue) as subscription:
        assert sorted(ids(await take(subscription, len(first + second)))) == first + second


async def test_a_stream_makes_room_only_of_what_every_queue_has_acknowledged(nats):
    broker, topic = nats.broker(stream_options={"max_msgs": 3}), nats.name("orders")
    quick, slow = (broker.queue(name, topics=[topic]) for name in ("quick", "slow"))
    async with publishing(broker, topic) as publisher:
        assert await fill(publisher, range(9)) == [0, 1, 2]
        await broker.declare(slow)
        async with reading(quick) as subscription:
            await take(subscription, 3)
        assert await fill(publisher, range(3, 9)) == []
        async with reading(slow) as subscription:
            first, _, third = await take(subscription, 3, acknowledge=False)
            await first.acknowledge()
            await third.acknowledge()
        assert await fill(publisher, range(3, 9)) == [3]
    async with reading(slow) as subscription:
        assert sorted(ids(await take(subscription, 2))) == [1, 3]


async def test_a_stream_that_was_told_how_to_discard_loses_nothing_to_a_publisher(nats):
    queue = await declared(nats, nats.broker(stream_options={"max_msgs": 1, "discard": "new"}))
    await publish(queue, [numbered(1)])
    async with reading(queue) as subscription:
        await take(subscription, 1)
    with pytest.raises(BrokerUnavailableError, match="full"):
        await publish(queue, [numbered(2)])


@pytest.mark.parametrize(
    ("name", "options"),
    [("rabbitmq", {"queue_arguments": CLASSIC | BYTES}), ("nats", {"stream_options": {"max_bytes": 1000}})],
    ids=["rabbitmq", "nats"],
)
def test_a_message_that_can_never_fit_is_dead_lettered(request, drive_server, name, options):
    drive, rig = drive_server, request.getfixturevalue(name)
    queue = run(declared(rig, rig.broker(**options)))
    app = routed(drive, queue.broker, queue.name)
    drive.send(app, Reserve(1, "x" * 1000), Reserve(2))
    for _ in range(6):
        drive.call(app.run_until_idle())
        drive.skip_the_wait()
    [letter] = drive.dead_letters(app)
    assert (letter.attempts, drive.outbox()) == (6, [])
    assert MessageRefusedError.__name__ in letter.error and "is 1000" in letter.error


@pytest.mark.parametrize("hooks", [[], [EnvelopeHook()]], ids=["in batches", "one by one"])
def test_a_message_too_large_for_an_unseen_queue_spends_attempts_while_others_pass(drive_server, rabbitmq, hooks):
    drive = drive_server
    queue = run(declared(rabbitmq, rabbitmq.broker(queue_arguments=CLASSIC | BYTES | {"x-overflow": "reject-publish"})))
    app = routed(drive, rabbitmq.broker(), queue.name, hooks=hooks)
    drive.send(app, Reserve(-1, "x" * 1000), *map(Reserve, range(10)))
    with drive.working(app, concurrency=1):
        [error] = wait_until(lambda: len(errors := drive.outbox("last_error")) == 1 and all(errors) and errors)
    assert "Smaller messages keep getting in" in error


def test_a_full_queue_costs_the_other_queues_of_its_topic_one_copy_for_each_try(drive_server, rabbitmq):
    drive, topic = drive_server, rabbitmq.name("orders")
    no_room = CLASSIC | {"x-max-length": 0, "x-overflow": "reject-publish"}
    rabbitmq.create_queue(full := rabbitmq.name("full"), no_room)
    other = rabbitmq.broker().queue(rabbitmq.name("other"), topics=[topic])
    for queue in (other.broker.queue(full, topics=[topic]), other):
        run(queue.broker.declare(queue))
    app = routed(drive, other.broker, topic)
    drive.send(app, *map(Reserve, range(64)))

    async def first_copies():
        async with reading(other) as subscription:
            return [json.loads(arrival.message.body)["order_id"] for arrival in await take(subscription, 4)]

    with drive.working(app, concurrency=1):
        assert run(first_copies()) == [0] * 4
    assert drive.outbox() == [0] * 64
