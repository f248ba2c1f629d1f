"""Creating NATS's streams and consumers, and judging those that exist."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from nats.js import api
from nats.js.errors import NotFoundError

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.transports.errors import BrokerUnavailableError
from relayer_sagas.transports.nats_link import DeniedError, Link
from relayer_sagas.transports.protocol import Queue

# Descriptions, which brokers store: they never change.
MAKES_ROOM = "relayer: acknowledged messages make room for new ones"
_ORDERED = "relayer: ordered"

_STREAM_DEFAULTS: dict[str, Any] = {"storage": api.StorageType.FILE, "max_age": timedelta(days=7).total_seconds()}
_UNLIMITED = -1
_SECOND = 10**9


@dataclass(frozen=True)
class Stream:
    name: str
    config: Mapping[str, Any] = field(default_factory=dict)  # empty if the user may not see it


@dataclass(frozen=True)
class Consumer:
    stream: str
    name: str
    config: Mapping[str, Any]


def with_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    """A full stream refuses, unless the application says what it should do."""
    chosen = _STREAM_DEFAULTS | dict(options)
    if "discard" not in options:
        description = ". ".join(filter(None, [options.get("description"), MAKES_ROOM]))
        chosen |= {"discard": api.DiscardPolicy.NEW, "description": description}
    if chosen["discard"] == api.DiscardPolicy.NEW and (chosen.get("max_msgs_per_subject") or 0) > 0:
        chosen.setdefault("discard_new_per_subject", True)
    return chosen


def miscounts_bytes(link: Link, stream: Stream) -> bool:
    """Before 2.10.5, a server may take a message that does not quite fit, and then drop the oldest."""
    version = link.client.connected_server_version
    is_old = (version.major, version.minor, version.patch) < (2, 10, 5)
    return is_old and stream.config.get("discard") == "new" and stream.config.get("max_bytes", 0) > 0


async def declare_stream(link: Link, topic: str) -> Stream:
    if not (names := (await link.ask("STREAM.NAMES", subject=topic)).get("streams")):
        if not link.settings.declares:
            raise BrokerUnavailableError(f"No stream has subject {topic!r}, and with declare=False none is created")
        names = [f"relayer_{_undotted(topic)}"]
        config = api.StreamConfig(name=names[0], subjects=[topic], **link.settings.stream_options)
        await link.answer(f"$JS.API.STREAM.CREATE.{names[0]}", link.jetstream.add_stream(config))
    try:
        info = await link.ask(f"STREAM.INFO.{names[0]}")
    except DeniedError:
        return Stream(names[0])
    stream = Stream(names[0], info["config"])
    for loss in _stream_losses(link, stream, topic):
        link.settings.warn(f"Stream {stream.name!r} is used as it is, and can lose messages: {loss}.")
    return stream


def _stream_losses(link: Link, stream: Stream, topic: str) -> Iterator[str]:
    """Apart from ways that the application asked for."""
    config, asked = stream.config, link.settings.stream_options
    if config.get("no_ack"):
        yield "it confirms nothing, so a route publishes its first message again and again. Turn no_ack off"
    if asked["discard"] == api.DiscardPolicy.NEW:
        if config["discard"] == "old" and max(config["max_msgs"], config["max_bytes"]) > 0:
            yield (
                "when full it drops the oldest, read or not. "
                f"Run: nats stream edit {stream.name} --discard new --description '{MAKES_ROOM}'"
            )
        if config.get("max_msgs_per_subject", 0) > 0 and not config.get("discard_new_per_subject"):
            yield "at max_msgs_per_subject it drops the oldest. Set discard to new, and discard_new_per_subject"
    if miscounts_bytes(link, stream) and config.get("subjects") != [topic]:
        yield "before 2.10.5, NATS may drop the oldest at max_bytes. Upgrade it, or limit max_msgs instead"
    if config["retention"] == "interest" and asked.get("retention") != api.RetentionPolicy.INTEREST:
        yield "its retention is by interest, so it keeps nothing for a queue that does not exist yet"
    if 0 < config["max_age"] < (asked["max_age"] or float("inf")) * _SECOND:
        yield f"it drops them after {timedelta(seconds=config['max_age'] / _SECOND)}, read or not"


async def declare_consumer(link: Link, queue: Queue, topic: str, ordered: bool) -> Consumer:
    # One consumer for each topic: servers before 2.10 ignore filter_subjects, and deliver the whole stream.
    stream, name = (await declare_stream(link, topic)).name, f"{_undotted(queue.name)}@{_undotted(topic)}"
    new, config = _new_consumer(link, name, topic), None
    with suppress(NotFoundError, *[DeniedError] * link.settings.declares):
        config = (await link.ask(f"CONSUMER.INFO.{stream}.{name}"))["config"]
    if not link.settings.declares:
        if config is None:
            raise BrokerUnavailableError(
                f"Stream {stream!r} has no consumer {name!r}, and with declare=False none is created"
            )
    elif (wanted := _with_order(config or new, new, ordered)) != config:
        created = await link.ask(f"CONSUMER.DURABLE.CREATE.{stream}.{name}", stream_name=stream, config=wanted)
        config = created["config"]
    consumer = Consumer(stream, name, config or {})
    _judge(link, consumer, ordered)
    return consumer


def _new_consumer(link: Link, name: str, topic: str) -> dict[str, Any]:
    return {
        "durable_name": name,
        "filter_subject": topic,
        "deliver_policy": "all",
        "ack_policy": "explicit",
        "ack_wait": int(link.seconds * _SECOND),
        "max_deliver": _UNLIMITED,
        "max_ack_pending": _UNLIMITED,
    }


def _with_order(config: dict[str, Any], new: dict[str, Any], ordered: bool) -> dict[str, Any]:
    """The one change made to a consumer that exists, and only to a limit that nobody else has set."""
    if ordered and config.get("max_ack_pending") == _UNLIMITED and not config.get("description"):
        return config | {"max_ack_pending": 1, "description": _ORDERED}
    # The first release wrote no description, so its limit is known by the settings around it.
    is_as_created = not config.get("description") and config.items() >= (new | {"max_ack_pending": 1}).items()
    if not ordered and config.get("max_ack_pending") == 1 and (config.get("description") == _ORDERED or is_as_created):
        return config | {"max_ack_pending": _UNLIMITED, "description": ""}
    return config


def _judge(link: Link, consumer: Consumer, ordered: bool) -> None:
    config, which = consumer.config, f"Consumer {consumer.name!r} of stream {consumer.stream!r}"
    if config.get("deliver_subject") or config.get("headers_only") or config["ack_policy"] != "explicit":
        raise ConfigurationError(
            f"{which} must be a pull consumer of whole messages, with explicit acknowledgements. "
            "Make it anew as one, or give the queue another name."
        )
    if ordered and config.get("max_ack_pending") != 1:
        raise ConfigurationError(
            f"{which} keeps order only with max_ack_pending=1. "
            f"Run: nats consumer edit {consumer.stream} {consumer.name} --max-pending 1"
        )
    if config.get("max_deliver", 0) > 0:
        link.settings.warn(f"{which} can lose messages: it gives one up after {config['max_deliver']} deliveries.")
    if config.get("inactive_threshold") and config["deliver_policy"] != "all":
        link.settings.warn(f"{which} can lose messages: its inactive_threshold deletes it while no worker runs.")


def _undotted(name: str) -> str:
    return name.replace(".", "~")
