"""Each broker as a test sees it: names that are cleaned up, another party that uses the plain client, and outages."""

import asyncio
import contextlib
import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import aio_pika
import confluent_kafka
import nats
from confluent_kafka.admin import AdminClient, NewTopic

from relayer_sagas.transports.kafka import Kafka
from relayer_sagas.transports.nats import Nats
from relayer_sagas.transports.rabbitmq import RabbitMQ
from tests.support.proxy import Proxy


def run(coroutine):
    """Run a coroutine to its end, whether or not this thread has a loop."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, coroutine).result()


class Rig:
    prefix = "ce-"

    def __init__(self, url):
        self.url = url
        self.tag = f"test{uuid.uuid4().hex[:12]}"
        self.names = set()
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        self._stack.callback(lambda: run(self._clean()))
        return self

    def __exit__(self, *_):
        self._stack.close()

    def name(self, word):
        self.names.add(name := f"{self.tag}.{word}")
        return name

    def broker(self, url=None, **options):
        return self.kind(url or self.url, **options)

    def fragile_broker(self):
        """A broker that `outage` takes away."""
        self.proxy = self._stack.enter_context(Proxy(self.url))
        return self.broker(self.proxy.url, timeout=timedelta(seconds=2))

    @contextlib.contextmanager
    def outage(self):
        self.proxy.refuse()
        self.proxy.cut()
        yield
        self.proxy.accept()

    def send(self, topic, body, headers=None, content_type=None):
        """Publish as another program would."""
        run(self._send(topic, body, dict(headers or {}), content_type))

    def take(self, queue, topic):
        """Read a queue's first message as another program would: its body, headers and content type."""
        return run(self._take(queue, topic))


class RabbitRig(Rig):
    kind = RabbitMQ

    @contextlib.asynccontextmanager
    async def channel(self):
        async with await aio_pika.connect(self.url) as connection:
            yield await connection.channel()

    def create_queue(self, name, arguments):
        """As an operator would."""

        async def create():
            async with self.channel() as channel:
                await channel.declare_queue(name, durable=True, arguments=arguments)

        run(create())

    async def _send(self, topic, body, headers, content_type, **properties):
        async with await aio_pika.connect(self.url) as connection:
            exchange = await (await connection.channel()).get_exchange(topic)
            await exchange.publish(aio_pika.Message(body, headers=headers, content_type=content_type, **properties), "")

    async def _take(self, queue, topic):
        async with await aio_pika.connect(self.url) as connection:
            message = await (await (await connection.channel()).get_queue(queue)).get()
            await message.ack()
            return message.body, message.headers, message.content_type

    async def _clean(self):
        async with await aio_pika.connect(self.url) as connection:
            channel = await connection.channel()
            for name in self.names:
                await channel.queue_delete(name)
                await channel.exchange_delete(name)


class NatsRig(Rig):
    kind = Nats

    @contextlib.asynccontextmanager
    async def jetstream(self):
        async with await nats.connect(self.url) as client:
            yield client.jetstream()

    async def ask(self, operation, **request):
        """Call JetStream's API, for settings that the client does not know."""
        async with await nats.connect(self.url) as client:
            answer = await client.request(f"$JS.API.{operation}", json.dumps(request).encode(), timeout=10)
        assert "error" not in json.loads(answer.data)

    async def _send(self, topic, body, headers, content_type):
        async with self.jetstream() as jetstream:
            headers |= {"Content-Type": content_type} if content_type else {}
            await jetstream.publish(topic, body, headers=headers or None)

    async def _take(self, queue, topic):
        async with self.jetstream() as jetstream:
            message = await jetstream.get_msg(await jetstream.find_stream_name_by_subject(topic), 1)
            return message.data, message.headers, message.headers["content-type"]

    async def _clean(self):
        async with self.jetstream() as jetstream:
            for stream in await jetstream.streams_info():
                if self.tag in stream.config.name:
                    await jetstream.delete_stream(stream.config.name)


class KafkaRig(Rig):
    kind = Kafka
    prefix = "ce_"

    def __init__(self, url, cluster=None):
        super().__init__(url)
        self.cluster = cluster

    def name(self, word, partitions=1):
        new = f"{self.tag}.{word}" not in self.names
        name = super().name(word)
        if new and self.cluster:
            self.cluster.create_topic(name, partitions)
        elif new:
            admin = AdminClient({"bootstrap.servers": self.url})
            admin.create_topics([NewTopic(name, partitions)])[name].result()
        return name

    def broker(self, url=None, **options):
        # The built-in cluster takes almost a session timeout over each rebalance; a real one allows none under 6 s.
        quick = {"session.timeout.ms": 2000, "heartbeat.interval.ms": 200} if self.cluster else {}
        return Kafka(url or self.url, consumer_config=quick | {"fetch.wait.max.ms": 20}, **options)

    def fragile_broker(self):
        return self.broker(timeout=timedelta(seconds=2), config={"reconnect.backoff.max.ms": 200})

    @contextlib.contextmanager
    def outage(self):
        self.cluster.stop()
        try:
            yield
        finally:
            self.cluster.start()

    def consumer(self, group):
        config = {"bootstrap.servers": self.url, "group.id": group, "enable.auto.commit": False}
        return contextlib.closing(confluent_kafka.Consumer(config))

    async def _send(self, topic, body, headers, content_type):
        producer = confluent_kafka.Producer({"bootstrap.servers": self.url})
        producer.produce(topic, body, headers=headers | ({"content-type": content_type} if content_type else {}))
        assert producer.flush(10) == 0

    async def _take(self, queue, topic):
        with self.consumer(f"{self.tag}.other") as consumer:
            consumer.assign([confluent_kafka.TopicPartition(topic, 0, 0)])
            message = consumer.poll(10)
        headers = dict(message.headers())
        return message.value(), headers, headers["content-type"].decode()

    async def _clean(self):
        if self.names and not self.cluster:
            admin = AdminClient({"bootstrap.servers": self.url})
            for deleted in admin.delete_topics(list(self.names)).values():
                deleted.result()
