"""Creating RabbitMQ's exchanges and queues, and judging those that exist.

AMQP cannot ask how a queue is set up. But a declaration that differs is refused with the first difference, so
declaring again with each one taken over reveals the settings, and changes nothing.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import aio_pika
from aio_pika.abc import AbstractConnection
from aiormq.exceptions import ChannelAccessRefused, ChannelNotFoundEntity, ChannelPreconditionFailed

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.transports.errors import BrokerUnavailableError
from relayer_sagas.transports.protocol import Queue

_TYPE = "x-queue-type"
_OVERFLOW = "x-overflow"
_DELIVERY_LIMIT = "x-delivery-limit"
_ONE_READER = "x-single-active-consumer"
# RabbitMQ 4 drops a message after 20 deliveries unless told otherwise, and 3 does not accept -1 for "never".
_NEVER = 2**31 - 1
_DEFAULTS: dict[str, dict[str, Any]] = {
    "quorum": {_OVERFLOW: "reject-publish", _DELIVERY_LIMIT: _NEVER},
    "classic": {_OVERFLOW: "reject-publish"},
}
_DIFFERENCE = re.compile(r"inequivalent arg '([^']+)'")
_CURRENT = re.compile(r"but current is (?:none|(?:the value )?'(.*?)'(?: of type '(\w+)')?)$")
_MOST_DIFFERENCES = 24


def with_defaults(arguments: Mapping[str, Any]) -> dict[str, Any]:
    kind = arguments.get(_TYPE, "quorum")
    return {_TYPE: kind} | _DEFAULTS.get(kind, {}) | dict(arguments)


def largest_body(arguments: Mapping[str, Any]) -> int | None:
    """What an empty queue with these arguments has room for. A quorum queue takes anything while it is not full."""
    return arguments.get("x-max-length-bytes") if arguments[_TYPE] == "classic" else None


class Declarations:
    def __init__(self, connection: AbstractConnection, arguments: dict[str, Any], warn: Callable[[str], None]) -> None:
        self._connection = connection
        self._arguments = arguments
        self._warn = warn

    async def exchange(self, name: str) -> None:
        # Asking first accepts an operator's exchange as it is. Some versions let only those ask who may configure.
        try:
            async with self._connection.channel() as channel:
                await channel.declare_exchange(name, passive=True)
        except ChannelAccessRefused:
            pass
        except ChannelNotFoundEntity:
            await self._declare_exchange(name)

    async def queue(self, queue: Queue, ordered: bool) -> None:
        for topic in queue.topics:
            await self.exchange(topic)
            if await self._is_direct(topic):
                await self._require_operators_bindings(queue, topic)
        try:
            await self._declare_queue(queue.name, ordered)
        except ChannelAccessRefused as error:
            self._warn(f"Queue {queue.name!r} may not be declared, so it is used as it is, unchecked. ({error})")
        async with self._connection.channel() as channel:
            declared = await channel.get_queue(queue.name, ensure=False)
            for topic in queue.topics:
                try:
                    await declared.bind(topic, "#")
                except ChannelAccessRefused as error:
                    raise BrokerUnavailableError(
                        f"Queue {queue.name!r} may not be bound to {topic!r}. If an operator has bound it, "
                        f"pass declare=False to RabbitMQ(). ({error})"
                    ) from error

    async def _declare_exchange(self, name: str) -> None:
        async with self._connection.channel() as channel:
            await channel.declare_exchange(name, aio_pika.ExchangeType.TOPIC, durable=True)

    async def _is_direct(self, exchange: str) -> bool:
        try:
            await self._declare_exchange(exchange)
        except (ChannelPreconditionFailed, ChannelAccessRefused) as error:
            return "but current is 'direct'" in str(error)
        return False

    async def _require_operators_bindings(self, queue: Queue, topic: str) -> None:
        advice = (
            f"Exchange {topic!r} is direct, so queue {queue.name!r} gets only the routing keys that you bind it to. "
            "Bind it to each message type's name, and write topics=[]."
        )
        try:
            async with self._connection.channel() as channel:
                await channel.declare_queue(queue.name, passive=True)
        except ChannelNotFoundEntity:
            raise ConfigurationError(advice) from None
        except ChannelAccessRefused:
            pass
        self._warn(advice)

    async def _declare_queue(self, name: str, ordered: bool) -> None:
        wanted = {"durable": True, "auto_delete": False} | self._arguments | ({_ONE_READER: True} if ordered else {})
        found, tried = dict(wanted), []
        while True:
            try:
                async with self._connection.channel() as channel:
                    arguments = dict(found)
                    durable, auto_delete = arguments.pop("durable", False), arguments.pop("auto_delete", False)
                    await channel.declare_queue(name, durable=durable, auto_delete=auto_delete, arguments=arguments)
                break
            except ChannelPreconditionFailed as error:
                tried.append(found)
                found = _with_difference(found, str(error))
                if found in tried or len(tried) > _MOST_DIFFERENCES:
                    await self._use_unseen(name, ordered, error)
                    return
        if ordered and not found.get(_ONE_READER):
            raise ConfigurationError(
                f"An ordered consumer needs queue {name!r} to have {_ONE_READER}, and RabbitMQ cannot add it to a "
                "queue. Use a new name, or delete the queue once it is empty."
            )
        defaults = with_defaults({})
        if unmet := [key for key, value in self._arguments.items() if value not in (found.get(key), defaults.get(key))]:
            self._warn(f"Queue {name!r} exists, and is used as it is: queue_arguments cannot set {', '.join(unmet)}.")
        for loss in _losses(wanted, found, self._is_version_3()):
            self._warn(f"Queue {name!r} is used as it is, and can lose messages: {loss}.")

    async def _use_unseen(self, name: str, ordered: bool, error: ChannelPreconditionFailed) -> None:
        try:
            async with self._connection.channel() as channel:
                await channel.declare_queue(name, passive=True)
        except ChannelNotFoundEntity:
            raise ConfigurationError(f"RabbitMQ refuses the queue_arguments for queue {name!r}: {error}") from error
        if ordered:
            raise ConfigurationError(
                f"An ordered consumer needs queue {name!r} to have {_ONE_READER}, and its settings cannot be read. "
                f"If it has that, pass declare=False to RabbitMQ(); otherwise use a new name. ({error})"
            ) from error
        self._warn(f"Queue {name!r} has other settings, which cannot be read. It is used as it is. ({error})")

    def _is_version_3(self) -> bool:
        assert self._connection.transport is not None
        return str(self._connection.transport.connection.server_properties.get("version")).startswith("3.")


def _with_difference(settings: dict[str, Any], refusal: str) -> dict[str, Any]:
    """The settings, with the one that the refusal names as the queue has it."""
    if not (difference := _DIFFERENCE.search(refusal)):
        return settings
    name, current = difference[1], _CURRENT.search(refusal)
    # RabbitMQ cuts a refusal at 255 bytes. The likeliest rest is that the queue lacks the setting.
    if current is None or current[1] is None:
        return {key: value for key, value in settings.items() if key != name}
    text, kind = current.groups()
    value: Any = text
    if kind != "longstr":
        value = int(text) if re.fullmatch(r"-?\d+", text) else {"true": True, "false": False}.get(text, text)
    return settings | {name: value}


def _losses(wanted: dict[str, Any], found: dict[str, Any], is_version_3: bool) -> Iterator[str]:
    """How the queue drops messages, apart from ways that the application asked for. Policies cannot be seen."""

    def is_unasked(name: str) -> bool:
        return found.get(name) != wanted.get(name)

    is_limited = "x-max-length" in found or "x-max-length-bytes" in found
    if is_limited and found.get(_OVERFLOW, "drop-head") == "drop-head" != wanted.get(_OVERFLOW):
        yield "when full it drops the oldest. Make it anew with x-overflow=reject-publish, or use a new name"
    if found.get(_TYPE) == "quorum" and is_unasked(_DELIVERY_LIMIT):
        limit = found.get(_DELIVERY_LIMIT, _NEVER if is_version_3 else 20)
        if isinstance(limit, int) and 0 <= limit < _NEVER:
            yield f"it drops one that was delivered {limit} times, unless a policy sets another delivery-limit"
    if found.get(_TYPE) == "stream":
        yield "it is a stream, and a worker reads only what arrives while it is connected"
    for name in ("x-message-ttl", "x-expires", "durable", "auto_delete"):
        if name in found and is_unasked(name):
            yield f"it has {name}={found[name]}"
