"""What a transport provides: a publisher for a topic, and a subscription to a queue.

A broker object holds settings only. Connections belong to publishers and subscriptions, which live on the event
loop that opened them and never reconnect: after `BrokerUnavailableError` the owner closes one and opens another.
"""

import asyncio
import inspect
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import ClassVar
from urllib.parse import urlsplit

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.transports.errors import BrokerUnavailableError
from relayer_sagas.transports.wire import RawMessage, read_cloudevent

DEFAULT_TIMEOUT = timedelta(seconds=10)
CLOSE_SECONDS = 2.0

_NAME = re.compile(r"[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*")
_LONGEST_NAME = 120  # NATS joins a queue's name to a topic's, within 255 characters.


@dataclass(frozen=True)
class Topic:
    """Where a route publishes. Made by `broker.topic`."""

    broker: "Broker"
    name: str


@dataclass(frozen=True)
class Queue:
    """A durable subscription that workers share. Made by `broker.queue`."""

    broker: "Broker"
    name: str
    topics: tuple[str, ...]
    decode: Callable[[RawMessage], Envelope]
    prefetch: int


@dataclass(frozen=True)
class Arrival:
    """A message that the broker delivers again unless `acknowledge` is awaited."""

    message: RawMessage
    acknowledge: Callable[[], Awaitable[None]]


class Publisher(ABC):
    @abstractmethod
    async def open(self) -> None:
        """Connect, and declare the topic."""

    @abstractmethod
    async def publish(self, envelope: Envelope, key: str | None) -> None:
        """Return once the broker has stored the message. Calls may overlap, and one's refusal spares the others.

        Raises `MessageRefusedError` or `BrokerUnavailableError`. After the latter the broker may have the message.
        """

    @abstractmethod
    async def close(self) -> None:
        """Disconnect, in any state. Never raises, and never waits long."""


class Subscription(ABC):
    """Holds at most `queue.prefetch` unacknowledged messages, for as long as it stays open."""

    def __init__(self) -> None:
        self._arrivals: asyncio.Queue[Arrival | None] = asyncio.Queue()
        self._failure: BrokerUnavailableError | None = None

    @abstractmethod
    async def open(self) -> None:
        """Connect, declare the queue and its topics, and start consuming."""

    @abstractmethod
    async def close(self) -> None:
        """Disconnect, in any state, and give back what is unacknowledged. Never raises, and never waits long."""

    async def receive(self) -> Arrival:
        """Wait for the next message. Cancelling the wait loses none."""
        if self._failure is None and (arrival := await self._arrivals.get()) is not None:
            return arrival
        self._arrivals.put_nowait(None)  # Wakes the next waiter.
        raise BrokerUnavailableError(str(self._failure))

    async def receive_many(self) -> list[Arrival]:
        """Wait for the next message, and take with it those that have already arrived."""
        batch = [await self.receive()]
        while self._failure is None and not self._arrivals.empty():
            batch.append(await self.receive())
        return batch

    def _fail(self, failure: BrokerUnavailableError) -> None:
        if self._failure is None:
            self._failure = failure
            self._arrivals.put_nowait(None)


class Broker(ABC):
    """The settings of one broker. Making one does no I/O, and any number of applications and workers may share it."""

    _needs_topics: ClassVar[bool] = True

    def __init__(self, address: str, timeout: timedelta) -> None:
        if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
            raise ConfigurationError(f"timeout must be a positive timedelta, not {timeout!r}")
        self._address = address
        self.timeout = timeout

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._address})"

    def topic(self, name: str) -> Topic:
        """Name a destination for `app.route`."""
        return Topic(self, _checked(name, "topic"))

    def queue(
        self,
        name: str,
        topics: Iterable[str] | None = None,
        *,
        decode: Callable[[RawMessage], Envelope] = read_cloudevent,
        prefetch: int = 64,
    ) -> Queue:
        """Name a source for a consumer. It gets every message of `topics`: by default, of the topic of its own name.

        `decode` turns what arrives into an envelope; if it raises, the message is dead-lettered with its bytes.
        """
        _checked(name, "queue")
        if isinstance(topics, str):
            raise ConfigurationError(f"topics is a list of names: write topics=[{topics!r}]")
        names = (name,) if topics is None else tuple(dict.fromkeys(_checked(topic, "topic") for topic in topics))
        if not names and self._needs_topics:
            raise ConfigurationError(f"Queue {name!r} would receive nothing: name at least one topic")
        if not isinstance(prefetch, int) or not 1 <= prefetch <= 2000:
            raise ConfigurationError(f"prefetch must be a whole number from 1 to 2000, not {prefetch!r}")
        if not callable(decode) or inspect.iscoroutinefunction(decode):
            raise ConfigurationError("decode must be a plain function from a RawMessage to an Envelope")
        return Queue(self, name, names, decode, prefetch)

    @abstractmethod
    def publisher(self, topic: Topic) -> Publisher:
        """Make a publisher that is not yet open."""

    @abstractmethod
    def subscription(self, queue: Queue, *, ordered: bool = False) -> Subscription:
        """Make a subscription that is not yet open.

        With `ordered`, the messages of one topic and key are never with two subscriptions at once.
        """

    @abstractmethod
    async def declare(self, queue: Queue, *, ordered: bool = False) -> None:
        """See that what is published from now on is kept for the queue, without consuming any of it."""


def public_address(url: str, schemes: tuple[str, ...], example: str) -> str:
    """Check a URL, and return it without the parts that may hold a secret."""
    try:
        parts = urlsplit(url)
        # An unescaped "/", "?" or "#" in a password moves the rest of it out of the authority.
        if parts.scheme in schemes and parts.hostname and parts.port != 0 and url.count("@") == parts.netloc.count("@"):
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
    except (ValueError, AttributeError):
        pass
    raise ConfigurationError(f"The broker's URL must look like {example}, with any password percent-encoded")


def checked_declare(declare: object) -> bool:
    if not isinstance(declare, bool):
        raise ConfigurationError(f"declare must be True or False, not {declare!r}")
    return declare


def warning_once(logger: logging.Logger) -> Callable[[str], None]:
    """For what a worker finds again each time that it connects."""
    return cache(lambda text: logger.warning("%s", text))


def _checked(name: str, kind: str) -> str:
    if not isinstance(name, str) or len(name) > _LONGEST_NAME or not _NAME.fullmatch(name):
        raise ConfigurationError(
            f"{name!r:.200} cannot name a {kind}: use up to {_LONGEST_NAME} letters, digits, '_' and '-', "
            "with single dots between words"
        )
    return name
