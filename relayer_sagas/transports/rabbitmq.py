"""RabbitMQ: a topic is an exchange, and a queue is a quorum queue bound to the exchanges of its topics."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any
from urllib.parse import parse_qs, urlsplit

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.transports.errors import (
    BrokerFullError,
    BrokerUnavailableError,
    MessageRefusedError,
    MissingClientError,
    outage_on_failure,
)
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
    public_address,
    warning_once,
)
from relayer_sagas.transports.wire import CONTENT_TYPE, RawMessage, as_text, write_headers

try:
    import aio_pika
    from aio_pika.abc import AbstractChannel, AbstractConnection
    from aiormq import exceptions
    from aiormq.abc import DeliveredMessage

    from relayer_sagas.transports.amqp_frames import TolerantConnection
    from relayer_sagas.transports.rabbitmq_declarations import Declarations, largest_body, with_defaults
except ImportError:
    raise MissingClientError.of("rabbitmq", "aio-pika") from None

__all__ = ["RabbitMQ"]

logger = logging.getLogger(__name__)

_CERTIFICATES = {"cafile", "capath", "cadata", "certfile", "keyfile"}
_FRAME_MARGIN = 1024  # For the frame's own bytes, and the headers that RabbitMQ adds on delivery.
_MOST_CHANNELS = 64


class RabbitMQ(Broker):
    """`options` go to `aio_pika.connect`, such as `ssl_context=`. `queue_arguments` go to each queue it declares.

    With `declare=False` it neither creates, binds nor looks up any exchange or queue.
    """

    _needs_topics = False

    def __init__(
        self,
        url: str,
        *,
        timeout: timedelta = DEFAULT_TIMEOUT,
        queue_arguments: Mapping[str, Any] | None = None,
        declare: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(public_address(url, ("amqp", "amqps"), "amqp://user:password@host:5672/vhost"), timeout)
        warn = warning_once(logger)
        if not url.lower().startswith("amqps:"):
            if options.keys() & {"ssl", "ssl_context", "ssl_options"}:
                raise ConfigurationError("TLS options have no effect on an amqp:// URL: write amqps://")
            if _CERTIFICATES & {*options, *parse_qs(urlsplit(url).query)}:
                warn(f"{self} is given certificates, but connects in clear text. For TLS, write amqps://")
        options = options if "heartbeat=" in url else {"heartbeat": 10} | options
        self._settings = _Settings(url, options, with_defaults(queue_arguments or {}), checked_declare(declare), warn)

    def publisher(self, topic: Topic) -> Publisher:
        return _Publisher(self._link(), topic.name)

    def subscription(self, queue: Queue, *, ordered: bool = False) -> Subscription:
        return _Subscription(self._link(), queue, ordered)

    async def declare(self, queue: Queue, *, ordered: bool = False) -> None:
        if not self._settings.declares:
            return
        link = self._link()
        try:
            async with link.guard():
                await link.open()
                await link.declare_queue(queue, ordered)
        finally:
            await link.close()

    def _link(self) -> "_Link":
        return _Link(self, self._settings)


@dataclass(frozen=True, repr=False)
class _Settings:
    url: str
    options: dict[str, Any]
    queue_arguments: dict[str, Any]
    declares: bool
    warn: Callable[[str], None]


class _Link:
    """One connection."""

    connection: AbstractConnection

    def __init__(self, broker: Broker, settings: _Settings) -> None:
        self.broker = broker
        self.settings = settings
        self.guard = partial(outage_on_failure, broker, broker.timeout.total_seconds())

    async def open(self) -> None:
        settings = self.settings
        self.connection = await aio_pika.connect(settings.url, connection_class=TolerantConnection, **settings.options)
        self._declarations = Declarations(self.connection, settings.queue_arguments, settings.warn)

    async def declare_exchange(self, name: str) -> None:
        if self.settings.declares:
            await self._declarations.exchange(name)

    async def declare_queue(self, queue: Queue, ordered: bool) -> None:
        if self.settings.declares:
            await self._declarations.queue(queue, ordered)

    async def close(self) -> None:
        if hasattr(self, "connection"):
            with suppress(BrokerUnavailableError):
                async with outage_on_failure(self.broker, CLOSE_SECONDS):
                    await self.connection.close()


class _Publisher(Publisher):
    """Gives each publish in flight its own channel, since RabbitMQ refuses a message by closing the channel."""

    def __init__(self, link: _Link, exchange: str) -> None:
        self._link = link
        self._exchange = exchange
        self._idle: list[AbstractChannel] = []
        self._slots = asyncio.Semaphore(_MOST_CHANNELS)

    async def open(self) -> None:
        async with self._link.guard():
            await self._link.open()
            await self._link.declare_exchange(self._exchange)

    async def publish(self, envelope: Envelope, key: str | None) -> None:
        message = aio_pika.Message(
            envelope.body,
            headers=dict(write_headers(envelope, "ce-")),
            content_type=CONTENT_TYPE,
            delivery_mode=aio_pika.DeliveryMode.PERSISTENT,
            message_id=_short(envelope.id),
        )
        async with self._slots, self._link.guard():
            self._check_headers(message)
            channel = self._idle.pop() if self._idle else await self._link.connection.channel(on_return_raises=True)
            exchange = await channel.get_exchange(self._exchange, ensure=False)
            try:
                await exchange.publish(message, _short(envelope.type), mandatory=True)
            except exceptions.PublishError as error:
                self._idle.append(channel)
                raise MessageRefusedError(
                    f"No queue is bound to topic {self._exchange!r} for type {envelope.type!r}. "
                    "Start the worker whose source reads that topic."
                ) from error
            except exceptions.DeliveryError as error:
                self._idle.append(channel)
                raise self._no_room(len(envelope.body)) from error
            except exceptions.ChannelPreconditionFailed as error:
                raise MessageRefusedError(f"{self._link.broker} refused the message: {error}") from error
            self._idle.append(channel)

    def _no_room(self, size: int) -> BrokerFullError | MessageRefusedError:
        limit = largest_body(self._link.settings.queue_arguments)
        if limit is not None and size > limit:
            return MessageRefusedError(f"The body takes {size} bytes, and the queue's x-max-length-bytes is {limit}")
        # RabbitMQ says neither which queue nor why.
        text = f"A queue of topic {self._exchange!r} on {self._link.broker} is full, or cannot store for now"
        return BrokerFullError(text, may_never_fit=True)

    def _check_headers(self, message: aio_pika.Message) -> None:
        # Headers cannot span frames, and RabbitMQ answers a frame that is too large by closing the connection.
        transport = self._link.connection.transport
        assert transport is not None
        limit = transport.connection.connection_tune.frame_max - _FRAME_MARGIN
        if 0 < limit < (size := len(message.properties.marshal())):
            raise MessageRefusedError(f"The headers take {size} bytes, and RabbitMQ's frame_max leaves them {limit}")

    async def close(self) -> None:
        await self._link.close()


class _Subscription(Subscription):
    def __init__(self, link: _Link, queue: Queue, ordered: bool) -> None:
        super().__init__()
        self._link = link
        self._queue = queue
        self._ordered = ordered

    async def open(self) -> None:
        async with self._link.guard():
            await self._link.open()
            await self._link.declare_queue(self._queue, self._ordered)
            self._channel = await self._link.connection.channel(publisher_confirms=False)
            await self._channel.set_qos(prefetch_count=self._queue.prefetch)
            # One level down, because aio-pika drops a message whose properties it cannot convert.
            channel = await self._channel.get_underlay_channel()
            self._channel.close_callbacks.add(lambda _, error: self._end(f"closed the channel: {error!r}"))
            channel.on_consumer_cancel_callbacks.add(lambda _: self._end(f"withdrew queue {self._queue.name!r}"))
            await channel.basic_consume(self._queue.name, self._take)

    def _end(self, reason: str) -> None:
        self._fail(BrokerUnavailableError(f"{self._link.broker} {reason}"))

    async def _take(self, delivered: DeliveredMessage) -> None:
        properties = delivered.header.properties
        headers = {name: as_text(value) for name, value in (properties.headers or {}).items()}
        if properties.content_type:
            headers["content-type"] = properties.content_type
        message = RawMessage(
            delivered.body,
            delivered.exchange or self._queue.name,
            headers,
            id=properties.message_id or None,
            key=delivered.routing_key,
        )
        self._arrivals.put_nowait(Arrival(message, partial(self._acknowledge, delivered)))

    async def _acknowledge(self, delivered: DeliveredMessage) -> None:
        assert delivered.delivery_tag is not None
        async with self._link.guard():
            await delivered.channel.basic_ack(delivered.delivery_tag)

    async def close(self) -> None:
        if hasattr(self, "_channel"):
            # RabbitMQ answers a channel's close after the acknowledgements before it; a connection's may overtake them.
            with suppress(BrokerUnavailableError):
                async with outage_on_failure(self._link.broker, CLOSE_SECONDS):
                    await self._channel.close()
        await self._link.close()


def _short(text: str) -> str:
    """Fit AMQP's 255 bytes. The whole value is in a header."""
    return text.encode()[:255].decode(errors="ignore")
