"""NATS JetStream: a topic is a subject in a stream, and a queue is one durable pull consumer for each topic."""

import asyncio
import inspect
import json
import logging
from collections.abc import Mapping, Sequence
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
from relayer_sagas.transports.protocol import (
    CLOSE_SECONDS,
    DEFAULT_TIMEOUT,
    Arrival,
    Broker,
    Publisher,
    Queue,
    Subscription,
    Topic,
    public_address,
)
from relayer_sagas.transports.wire import CONTENT_TYPE, RawMessage, write_headers

try:
    from nats.aio.client import Client
    from nats.aio.msg import Msg
    from nats.errors import NoServersError
    from nats.js import api
    from nats.js.errors import APIError, NotFoundError
except ImportError:
    raise MissingClientError.of("nats", "nats-py") from None

__all__ = ["Nats"]

logger = logging.getLogger(__name__)

_STREAM_DEFAULTS: dict[str, Any] = {"storage": api.StorageType.FILE, "max_age": timedelta(days=7).total_seconds()}
_CLIENT_DEFAULTS = {"ping_interval": 10, "max_outstanding_pings": 2}
# Workers reconnect by themselves. Zero attempts would mean "for ever" to the client, so it gets one more, at once.
_NO_RECONNECT = {"allow_reconnect": False, "max_reconnect_attempts": 1, "reconnect_time_wait": 0}
_TOO_LARGE = {10054, 10097}  # JetStream's codes for a message, and for headers, over the stream's limit.
_PULL_SECONDS = 2
_PULL_EXPIRED = "408"


class Nats(Broker):
    """`options` go to `nats.connect`, such as `tls=` or `user_credentials=`.

    `stream_options` are `StreamConfig` fields for the streams it creates. `timeout` is also how long the messages
    of a worker that died wait before they go to another.
    """

    def __init__(
        self,
        url: str | Sequence[str],
        *,
        timeout: timedelta = DEFAULT_TIMEOUT,
        stream_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._urls = [one.strip() for one in (url.split(",") if isinstance(url, str) else url)] or [""]
        addresses = (public_address(one, ("nats", "tls", "ws", "wss"), "nats://host:4222") for one in self._urls)
        super().__init__(",".join(addresses), timeout)
        self._stream_options: dict[str, Any] = _STREAM_DEFAULTS | dict(stream_options or {})
        self._options = _CLIENT_DEFAULTS | options
        if taken := sorted(options.keys() & {*_NO_RECONNECT, "servers", "closed_cb", "error_cb"}):
            raise ConfigurationError(f"Workers manage the connection to NATS themselves: remove {', '.join(taken)}")
        try:
            inspect.signature(Client.connect).bind(None, **options)
            api.StreamConfig(name="", subjects=[], **self._stream_options)
        except TypeError as error:
            raise ConfigurationError(f"nats-py does not take these options: {error}") from None

    def publisher(self, topic: Topic) -> Publisher:
        return _Publisher(self._link(), topic.name)

    def subscription(self, queue: Queue, *, ordered: bool = False) -> Subscription:
        return _Subscription(self._link(), queue, ordered)

    async def declare(self, queue: Queue, *, ordered: bool = False) -> None:
        link = self._link()
        try:
            async with link.guard():
                await link.open()
                for topic in queue.topics:
                    await link.declare_consumer(queue, topic, ordered)
        finally:
            await link.close()

    def _link(self) -> "_Link":
        return _Link(self, self._urls, self._options, self._stream_options)


class _Link:
    """One connection, and the declarations made through it."""

    def __init__(
        self, broker: Broker, urls: list[str], options: dict[str, Any], stream_options: dict[str, Any]
    ) -> None:
        self.broker = broker
        self._urls, self._options, self._stream_options = urls, options, stream_options
        self.seconds = broker.timeout.total_seconds()
        self.guard = partial(outage_on_failure, broker, self.seconds)
        self.client = Client()
        self.jetstream = self.client.jetstream(timeout=self.seconds)
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def open(self) -> None:
        problems: list[Exception] = []

        async def note(error: Exception) -> None:
            problems[:] = [error]
            # A permission that is missing is reported here and nowhere else.
            logger.log(logging.WARNING if self.client.is_connected else logging.DEBUG, "%s: %s", self.broker, error)

        async def mark_closed() -> None:
            if not self.closed.done():
                self.closed.set_result(None)

        options: dict[str, Any] = self._options | _NO_RECONNECT
        try:
            await self.client.connect(list(self._urls), error_cb=note, closed_cb=mark_closed, **options)
        except NoServersError as error:
            raise (problems[0] if problems else error) from None

    async def declare_stream(self, topic: str) -> str:
        try:
            return await self.jetstream.find_stream_name_by_subject(topic)
        except NotFoundError:
            name = f"relayer_{_undotted(topic)}"
            await self.jetstream.add_stream(api.StreamConfig(name=name, subjects=[topic], **self._stream_options))
            return name

    async def declare_consumer(self, queue: Queue, topic: str, ordered: bool) -> tuple[str, str]:
        # One consumer for each topic: servers before 2.10 ignore filter_subjects, and deliver the whole stream.
        stream = await self.declare_stream(topic)
        name = f"{_undotted(queue.name)}@{_undotted(topic)}"
        config = api.ConsumerConfig(
            durable_name=name,
            filter_subject=topic,
            deliver_policy=api.DeliverPolicy.ALL,
            ack_policy=api.AckPolicy.EXPLICIT,
            ack_wait=self.seconds,
            max_deliver=-1,
            max_ack_pending=1 if ordered else -1,
        )
        await self.jetstream.add_consumer(stream, config)
        return stream, name

    async def close(self) -> None:
        with suppress(BrokerUnavailableError):
            async with outage_on_failure(self.broker, CLOSE_SECONDS):
                await self.client.close()


class _Publisher(Publisher):
    def __init__(self, link: _Link, subject: str) -> None:
        self._link = link
        self._subject = subject

    async def open(self) -> None:
        async with self._link.guard():
            await self._link.open()
            await self._link.declare_stream(self._subject)

    async def publish(self, envelope: Envelope, key: str | None) -> None:
        # No Nats-Msg-Id: the stream would swallow a replay inside its duplicate window. The inbox deduplicates.
        headers = write_headers(envelope, "ce-", percent_encoded=True)
        headers["ce-datacontenttype"] = headers["content-type"] = CONTENT_TYPE
        # The client measures only the body. The server counts the headers too, and hangs up on what is too large.
        size = len(envelope.body) + len("NATS/1.0\r\n\r\n") + sum(len(f"{n}: {v}\r\n") for n, v in headers.items())
        if size > (limit := self._link.client.max_payload):
            raise MessageRefusedError(f"The message takes {size} bytes, and this NATS server's max_payload is {limit}")
        async with self._link.guard():
            request = asyncio.ensure_future(self._link.jetstream.publish(self._subject, envelope.body, headers=headers))
            try:
                # The client lets a request wait out its timeout on a connection that it knows is closed.
                either: list[asyncio.Future[Any]] = [request, self._link.closed]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if not request.done():
                    raise BrokerUnavailableError(f"{self._link.broker} closed the connection")
                request.result()
            except APIError as error:
                if error.err_code in _TOO_LARGE:
                    raise MessageRefusedError(f"The stream refused the message: {error.description}") from error
                raise
            finally:
                request.cancel()

    async def close(self) -> None:
        await self._link.close()


class _Subscription(Subscription):
    """Makes its own pull requests: the client's `fetch` mistakes a message with a `Status` header for the server's."""

    def __init__(self, link: _Link, queue: Queue, ordered: bool) -> None:
        super().__init__()
        self._link = link
        self._queue = queue
        self._ordered = ordered
        # A request on a quiet topic keeps its places until it expires, so each topic has a share of its own.
        self._share = max(1, queue.prefetch // len(queue.topics))
        self._held: dict[str, set[str]] = {topic: set() for topic in queue.topics}
        self._room = {topic: asyncio.Event() for topic in queue.topics}
        self._tasks: list[asyncio.Task[None]] = []
        self._inboxes: list[Any] = []
        self._consumers: list[tuple[str, str]] = []

    async def open(self) -> None:
        async with self._link.guard():
            await self._link.open()
            for topic in self._queue.topics:
                stream, name = await self._link.declare_consumer(self._queue, topic, self._ordered)
                self._consumers.append((stream, name))
                self._tasks.append(asyncio.create_task(self._pull(topic, f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{name}")))
        self._tasks.append(asyncio.create_task(self._keep_held()))
        lost = BrokerUnavailableError(f"{self._link.broker} closed the connection")
        self._link.closed.add_done_callback(lambda _: self._fail(lost))

    async def _pull(self, topic: str, requests: str) -> None:
        client, held, room = self._link.client, self._held[topic], self._room[topic]
        answers: asyncio.Queue[Msg] = asyncio.Queue()

        async def take(answer: Msg) -> None:
            if answer.reply:
                held.add(answer.reply)
                self._arrivals.put_nowait(self._arrival(topic, answer))
            answers.put_nowait(answer)

        try:
            async with outage_on_failure(self._link.broker, None):
                inbox = await client.subscribe(client.new_inbox(), cb=take, pending_bytes_limit=0)
                self._inboxes.append(inbox)
                while True:
                    while len(held) > self._share * 3 // 4:
                        room.clear()
                        await room.wait()
                    wanted = self._share - len(held)
                    request = json.dumps({"batch": wanted, "expires": _PULL_SECONDS * 10**9})
                    await client.publish(requests, request.encode(), reply=inbox.subject)
                    await self._await_answers(answers, wanted)
        except BrokerUnavailableError as error:
            self._fail(error)

    async def _await_answers(self, answers: asyncio.Queue[Msg], wanted: int) -> None:
        for _ in range(wanted):
            async with asyncio.timeout(_PULL_SECONDS + self._link.seconds):
                answer = await answers.get()
            if not answer.reply:
                status = answer.headers or {}
                if status.get(api.Header.STATUS) == _PULL_EXPIRED:
                    return
                raise BrokerUnavailableError(f"{self._link.broker} ended the pull: {' '.join(status.values())}")

    def _arrival(self, topic: str, answer: Msg) -> Arrival:
        about = answer.metadata
        # The time tells apart two streams that had the same name, one after the other.
        place = f"{about.stream}:{about.sequence.stream}:{about.timestamp.timestamp():.0f}"
        message = RawMessage(answer.data, topic, dict(answer.headers or {}), id=place, percent_encoded=True)
        return Arrival(message, partial(self._acknowledge, topic, answer.reply))

    async def _acknowledge(self, topic: str, reply: str) -> None:
        async with self._link.guard():
            await self._link.client.publish(reply, b"+ACK")
        self._held[topic].discard(reply)
        self._room[topic].set()

    async def _keep_held(self) -> None:
        try:
            while True:
                await asyncio.sleep(self._link.seconds / 3)
                async with self._link.guard():
                    await self._answer_held(b"+WPI")
        except BrokerUnavailableError as error:
            self._fail(error)

    async def _answer_held(self, verb: bytes) -> None:
        for reply in [reply for replies in self._held.values() for reply in replies]:
            await self._link.client.publish(reply, verb)

    async def close(self) -> None:
        # Closing comes before waiting for the tasks, because the client swallows a cancellation while it flushes.
        for task in self._tasks:
            task.cancel()
        if self._link.client.is_connected:
            with suppress(BrokerUnavailableError):
                async with outage_on_failure(self._link.broker, CLOSE_SECONDS):
                    for inbox in self._inboxes:
                        await inbox.drain()
                    for stream, name in self._consumers:
                        # Makes the server forget our open request, on which 2.9 would waste a returned message.
                        await self._link.jetstream.consumer_info(stream, name)
                    await self._answer_held(b"-NAK")
                    await self._link.client.flush()
        await self._link.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


def _undotted(name: str) -> str:
    return name.replace(".", "~")
