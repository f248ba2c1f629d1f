"""Shorthand for tests that drive publishers and subscriptions directly."""

import asyncio
import contextlib

from relayer_sagas import Envelope
from relayer_sagas.transports import read_cloudevent


def numbered(number, **fields):
    return Envelope(**{"id": str(number), "type": "orders.placed", "body": b"{}"} | fields)


@contextlib.asynccontextmanager
async def opened(link):
    try:
        await link.open()
        yield link
    finally:
        await link.close()


def publishing(broker, topic):
    return opened(broker.publisher(broker.topic(topic)))


def reading(queue, **options):
    return opened(queue.broker.subscription(queue, **options))


async def declared(rig, broker=None, **options):
    """A queue that exists, on the topic of its own name."""
    queue = (broker or rig.broker()).queue(rig.name("orders"), **options)
    await queue.broker.declare(queue)
    return queue


async def publish(queue, envelopes, key="key"):
    async with publishing(queue.broker, queue.topics[0]) as publisher:
        for envelope in envelopes:
            await publisher.publish(envelope, key)


async def take(subscription, count, *, acknowledge=True):
    arrivals = []
    for _ in range(count):
        arrivals.append(await asyncio.wait_for(subscription.receive(), 30))
        if acknowledge:
            await arrivals[-1].acknowledge()
    return arrivals


async def stays_quiet(subscription, seconds=0.4):
    try:
        await asyncio.wait_for(subscription.receive(), seconds)
    except TimeoutError:
        return True
    return False


def ids(arrivals):
    return [int(read_cloudevent(arrival.message).id) for arrival in arrivals]
