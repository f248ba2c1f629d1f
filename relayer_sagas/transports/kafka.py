"""Kafka: a topic is a topic, and a queue is a consumer group. The client blocks, so each one has a thread."""

import asyncio
import logging
import queue as threadsafe
import threading
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.transports.errors import (
    BrokerUnavailableError,
    MessageRefusedError,
    MissingClientError,
    outage_on_failure,
)
from relayer_sagas.transports.offsets import Offsets
from relayer_sagas.transports.protocol import (
    CLOSE_SECONDS,
    DEFAULT_TIMEOUT,
    Arrival,
    Broker,
    Publisher,
    Queue,
    Subscription,
    Topic,
    checked_declare,
)
from relayer_sagas.transports.wire import CONTENT_TYPE, RawMessage, as_text, write_headers

try:
    from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition
    from confluent_kafka.admin import AdminClient
    from confluent_kafka.cimpl import NewTopic
except ImportError:
    raise MissingClientError.of("kafka", "confluent-kafka") from None

__all__ = ["Kafka"]

logger = logging.getLogger(__name__)

_PRODUCER_DEFAULTS = {
    "partitioner": "murmur2_random",
    "enable.idempotence": True,
    "linger.ms": 1,
    "message.max.bytes": 5 * 2**20,
}
_CONSUMER_DEFAULTS = {
    "auto.offset.reset": "earliest",
    # The client reads ahead 64 MiB by default, and then sleeps for a second.
    "queued.min.messages": 1000,
    "queued.max.messages.kbytes": 1024,
    "fetch.queue.backoff.ms": 10,
}
# With group.protocol=consumer the cluster decides this, and the client refuses to be told.
_CLASSIC_GROUP_DEFAULTS = {"session.timeout.ms": 10_000}
_GUARANTEES = {"acks", "request.required.acks", "group.id", "enable.auto.commit", "enable.auto.offset.store"}
_REFUSALS = {
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_MSG,
}
_POLL_SECONDS = 0.1
_STALL_SECONDS = 1.0


class Kafka(Broker):
    """`config` holds librdkafka's settings for every client, such as `security.protocol`.

    `producer_config` and `consumer_config` hold those for one kind of client. With `declare=False` it creates no topic,
    and asks the cluster not to create one by itself.
    """

    def __init__(
        self,
        servers: str | Sequence[str],
        config: Mapping[str, Any] | None = None,
        *,
        timeout: timedelta = DEFAULT_TIMEOUT,
        producer_config: Mapping[str, Any] | None = None,
        consumer_config: Mapping[str, Any] | None = None,
        declare: bool = True,
    ) -> None:
        address = servers if isinstance(servers, str) else ",".join(servers)
        if not address or "@" in address:
            raise ConfigurationError("Kafka's servers must look like host:9092,other:9092; credentials go in config")
        super().__init__(address, timeout)
        self._declares = checked_declare(declare)
        restraint = {} if declare else {"allow.auto.create.topics": False}
        self._common = {"bootstrap.servers": address, "logger": logger, **restraint, **(config or {})}
        patience = {"message.timeout.ms": max(10, timeout // timedelta(milliseconds=1))}
        self._producer = {**_PRODUCER_DEFAULTS, **patience, **self._common, **(producer_config or {})}
        self._consumer = {**_CONSUMER_DEFAULTS, **self._common, **(consumer_config or {})}
        if str(self._consumer.get("group.protocol")).lower() != "consumer":
            self._consumer = _CLASSIC_GROUP_DEFAULTS | self._consumer
        for each in (self._producer, self._consumer):
            if "security.protocol" not in each and any(name.startswith("ssl.") for name in each):
                logger.warning("%s has ssl settings, but connects in clear text. For TLS, set security.protocol.", self)
                break
        if taken := sorted(_GUARANTEES & {*self._producer, *self._consumer}):
            raise ConfigurationError(f"No message is lost only if the library sets {', '.join(taken)}: remove it")

    def publisher(self, topic: Topic) -> Publisher:
        return _Publisher(self, topic.name, self._producer, partial(self._declare_topics, [topic.name]))

    def subscription(self, queue: Queue, *, ordered: bool = False) -> Subscription:
        return _Subscription(self, queue, self._consumer)

    async def declare(self, queue: Queue, *, ordered: bool = False) -> None:
        await self._declare_topics(queue.topics)

    async def _declare_topics(self, names: Sequence[str]) -> None:
        seconds = self.timeout.total_seconds()

        def declare() -> None:
            admin = _client(AdminClient, self._common)
            try:
                for name in names:
                    error = admin.list_topics(name, timeout=seconds).topics[name].error
                    if error is not None and error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                        if not self._declares:
                            raise BrokerUnavailableError(
                                f"{self} has no topic {name!r}, and with declare=False none is created"
                            )
                        created = admin.create_topics([NewTopic(name, -1, -1)], request_timeout=seconds)[name]
                        failure = created.exception()
                        if failure is not None and failure.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                            raise failure
                    elif error is not None and error.code() != KafkaError.LEADER_NOT_AVAILABLE:
                        raise KafkaException(error)
            finally:
                admin.poll(0)  # Logs why a connection failed, such as a bad certificate.

        async with outage_on_failure(self, seconds + 1):
            await _in_thread(declare)


class _Publisher(Publisher):
    def __init__(
        self, broker: Broker, topic: str, config: dict[str, Any], declare: Callable[[], Awaitable[None]]
    ) -> None:
        self._config, self._declare = config, declare
        self._broker = broker
        self._topic = topic
        self._closing = threading.Event()
        self._producers: dict[bool, Producer] = {}
        self._threads: list[asyncio.Future[None]] = []

    async def open(self) -> None:
        self._producer(alone=False)
        await self._declare()

    def _producer(self, *, alone: bool) -> Producer:
        if alone not in self._producers:
            config = self._config | {"acks": "all"} | ({"batch.num.messages": 1} if alone else {})
            self._producers[alone] = _client(Producer, config)
            self._threads.append(_in_thread(partial(self._serve, self._producers[alone])))
        return self._producers[alone]

    def _serve(self, producer: Producer) -> None:
        while not self._closing.is_set():
            producer.poll(_POLL_SECONDS)
        producer.purge()
        producer.poll(0)

    async def publish(self, envelope: Envelope, key: str | None) -> None:
        try:
            await self._produce(envelope, key, alone=False)
        except MessageRefusedError:
            # Kafka refuses whole batches, so only a batch of one shows which message is at fault.
            await self._produce(envelope, key, alone=True)

    async def _produce(self, envelope: Envelope, key: str | None, *, alone: bool) -> None:
        headers = write_headers(envelope, "ce_") | {"content-type": CONTENT_TYPE}
        report = asyncio.get_running_loop().create_future()
        async with outage_on_failure(self._broker, self._broker.timeout.total_seconds() + 1):
            try:
                self._producer(alone=alone).produce(
                    self._topic,
                    envelope.body,
                    key=None if key is None else key.encode(),
                    headers=[(name, value.encode()) for name, value in headers.items()],
                    on_delivery=lambda error, _: _resolve(report, KafkaException(error) if error else None),
                )
                await report
            except KafkaException as error:
                if error.args[0].code() in _REFUSALS:
                    raise MessageRefusedError(f"{self._broker} refused the message: {error.args[0].str()}") from error
                raise

    async def close(self) -> None:
        self._closing.set()
        self._producers.clear()
        await _join(self._threads)


class _Subscription(Subscription):
    """Only the reading thread touches the consumer and the offsets."""

    def __init__(self, broker: Broker, queue: Queue, config: dict[str, Any]) -> None:
        self._config = config
        super().__init__()
        self._broker = broker
        self._queue = queue
        self._loop = asyncio.get_running_loop()
        self._closing = threading.Event()
        self._threads: list[asyncio.Future[None]] = []
        self._acknowledged: threadsafe.SimpleQueue[tuple[Offsets, int]] = threadsafe.SimpleQueue()
        self._partitions: dict[tuple[str, int], Offsets] = {}
        self._paused: set[tuple[str, int]] = set()
        self._held = 0
        self._committing = False
        self._committed_at = 0.0

    async def open(self) -> None:
        await self._broker.declare(self._queue)
        ours = {"group.id": self._queue.name, "enable.auto.commit": False, "enable.auto.offset.store": False}
        consumer = _client(Consumer, self._config | ours | {"on_commit": self._on_commit})
        self._threads.append(_in_thread(partial(self._serve, consumer)))

    def _serve(self, consumer: Consumer) -> None:
        try:
            consumer.subscribe(list(self._queue.topics), on_revoke=self._on_revoke, on_lost=self._on_lost)
            while not self._closing.is_set():
                self._collect(_STALL_SECONDS if self._held >= self._queue.prefetch and not self._paused else 0)
                self._commit_soon(consumer)
                self._throttle(consumer)
                # One at a time: a batch can hold messages from before a rebalance that ran inside the same call.
                message = consumer.poll(0.005 if self._held or self._paused else _POLL_SECONDS)
                if message is not None:
                    self._take(message)
        except Exception as error:
            self._loop.call_soon_threadsafe(self._fail, BrokerUnavailableError(f"{self._broker} failed: {error}"))
        finally:
            consumer.close()  # Revokes the partitions, which commits them.

    def _collect(self, wait: float) -> None:
        with suppress(threadsafe.Empty):
            while True:
                offsets, offset = self._acknowledged.get(block=wait > 0, timeout=wait)
                offsets.acknowledge(offset)
                self._held -= 1
                wait = 0

    def _throttle(self, consumer: Consumer) -> None:
        """Pause instead of not polling, which would cost the group's membership. It drops what was read ahead."""
        is_full = self._held >= self._queue.prefetch
        wanted = {(each.topic, each.partition) for each in consumer.assignment()} if is_full else set()
        if pause := wanted - self._paused:
            consumer.pause([TopicPartition(*place) for place in pause])
        if resume := self._paused - wanted:
            consumer.resume([TopicPartition(*place) for place in resume])
        self._paused = wanted

    def _take(self, message: Message) -> None:
        if (error := message.error()) is not None:
            if error.fatal():
                raise KafkaException(error)
            logger.warning("%s, queue %r: %s", self._broker, self._queue.name, error.str())
            return
        topic, partition, offset, key = message.topic(), message.partition(), message.offset(), message.key()
        assert topic is not None and partition is not None and offset is not None
        offsets = self._partitions.setdefault((topic, partition), Offsets())
        offsets.start(offset)
        self._held += 1
        raw = RawMessage(
            message.value() or b"",
            topic,
            _headers(message),
            id=f"{topic}:{partition}:{offset}:{message.timestamp()[1]}",
            key=None if key is None else as_text(key),
        )
        arrival = Arrival(raw, partial(self._acknowledge, offsets, offset))
        self._loop.call_soon_threadsafe(self._arrivals.put_nowait, arrival)

    async def _acknowledge(self, offsets: Offsets, offset: int) -> None:
        # After a rebalance these offsets are no longer the partition's, so a late acknowledgement commits nothing.
        self._acknowledged.put((offsets, offset))

    def _finished(self) -> list[TopicPartition]:
        return [
            TopicPartition(*place, offsets.finished)
            for place, offsets in self._partitions.items()
            if offsets.finished is not None and offsets.finished != offsets.committed
        ]

    def _commit_soon(self, consumer: Consumer) -> None:
        if not self._committing and time.monotonic() - self._committed_at > _POLL_SECONDS:
            self._committed_at = time.monotonic()
            if finished := self._finished():
                self._committing = True
                consumer.commit(offsets=finished, asynchronous=True)

    def _on_commit(self, error: KafkaError | None, partitions: list[TopicPartition]) -> None:
        self._committing = False
        for each in partitions:
            if not error and not each.error and (offsets := self._partitions.get((each.topic, each.partition))):
                offsets.committed = each.offset

    def _on_revoke(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._collect(0)
        if finished := self._finished():
            with suppress(KafkaException):  # The next owner then reads them again, and the inbox knows them.
                consumer.commit(offsets=finished, asynchronous=False)
        self._on_lost(consumer, partitions)

    def _on_lost(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        # The client remembers a pause from one assignment to the next.
        consumer.resume(partitions)
        for each in partitions:
            self._partitions.pop((each.topic, each.partition), None)
            self._paused.discard((each.topic, each.partition))

    async def close(self) -> None:
        self._closing.set()
        self._acknowledged.put((Offsets(), 0))  # Wakes the thread if it waits for room.
        await _join(self._threads)


def _headers(message: Message) -> dict[str, str]:
    try:
        return {name: as_text(value) for name, value in dict(message.headers() or ()).items()}
    except (UnicodeDecodeError, SystemError):
        return {}  # A name is not UTF-8, and the client gives all or none. The message is dead-lettered for its id.


def _client(kind: Callable[[dict[str, Any]], Any], config: Mapping[str, Any]) -> Any:
    try:
        return kind(dict(config))
    except KafkaException as error:
        raise ConfigurationError(f"Kafka's client rejects its settings: {error.args[0].str()}") from None


def _resolve(future: asyncio.Future[None], error: BaseException | None) -> None:
    """Finish a future from another thread."""

    def finish() -> None:
        if not future.done():
            future.set_exception(error) if error else future.set_result(None)

    with suppress(RuntimeError):  # Its loop has closed, so nobody is waiting.
        future.get_loop().call_soon_threadsafe(finish)


def _in_thread(work: Callable[[], None]) -> asyncio.Future[None]:
    """Use a daemon thread: a call that is stuck on a dead broker must not keep the process from exiting."""
    future = asyncio.get_running_loop().create_future()

    def run() -> None:
        try:
            work()
        except Exception as error:
            _resolve(future, error)
        else:
            _resolve(future, None)

    threading.Thread(target=run, name="relayer-kafka", daemon=True).start()
    return future


async def _join(threads: list[asyncio.Future[None]]) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*threads, return_exceptions=True), CLOSE_SECONDS)
