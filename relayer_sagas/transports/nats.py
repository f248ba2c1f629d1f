"""NATS JetStream: a topic is a subject in a stream, and a queue is one durable pull consumer for each topic."""

import inspect
import logging
import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.transports.errors import MissingClientError
from relayer_sagas.transports.protocol import (
    DEFAULT_TIMEOUT,
    Broker,
    Publisher,
    Queue,
    Subscription,
    Topic,
    checked_declare,
    public_address,
    warning_once,
)

try:
    from nats.aio import client
    from nats.js import api

    from relayer_sagas.transports.nats_declarations import declare_consumer, with_defaults
    from relayer_sagas.transports.nats_link import NO_RECONNECT, Link, Settings
    from relayer_sagas.transports.nats_publisher import NatsPublisher
    from relayer_sagas.transports.nats_subscription import NatsSubscription
except ImportError:
    raise MissingClientError.of("nats", "nats-py") from None

__all__ = ["Nats"]

logger = logging.getLogger(__name__)

_CLIENT_DEFAULTS = {"ping_interval": 10, "max_outstanding_pings": 2}


class Nats(Broker):
    """`options` go to `nats.connect`, such as `tls=` or `user_credentials=`.

    `stream_options` are `StreamConfig` fields for the streams it creates. `timeout` is also how long the messages
    of a worker that died wait before they go to another, on the consumers it creates. With `declare=False` it
    creates and changes no stream or consumer.
    """

    def __init__(
        self,
        url: str | Sequence[str],
        *,
        timeout: timedelta = DEFAULT_TIMEOUT,
        stream_options: Mapping[str, Any] | None = None,
        declare: bool = True,
        **options: Any,
    ) -> None:
        urls = [one.strip() for one in (url.split(",") if isinstance(url, str) else url)] or [""]
        addresses = [public_address(one, ("nats", "tls", "ws", "wss"), "nats://host:4222") for one in urls]
        super().__init__(",".join(addresses), timeout)
        stream_options = with_defaults(stream_options or {})
        if taken := sorted(options.keys() & {*NO_RECONNECT, "servers", "closed_cb", "error_cb"}):
            raise ConfigurationError(f"Workers manage the connection to NATS themselves: remove {', '.join(taken)}")
        try:
            inspect.signature(client.Client.connect).bind(None, **options)
            api.StreamConfig(name="", subjects=[], **stream_options)
        except TypeError as error:
            raise ConfigurationError(f"nats-py does not take these options: {error}") from None
        _require_safe_tls(addresses, options)
        declares = checked_declare(declare)
        self._settings = Settings(urls, _CLIENT_DEFAULTS | options, stream_options, declares, warning_once(logger))

    def publisher(self, topic: Topic) -> Publisher:
        return NatsPublisher(Link(self, self._settings), topic.name)

    def subscription(self, queue: Queue, *, ordered: bool = False) -> Subscription:
        return NatsSubscription(Link(self, self._settings), queue, ordered)

    async def declare(self, queue: Queue, *, ordered: bool = False) -> None:
        link = Link(self, self._settings)
        try:
            async with link.guard():
                await link.open()
                for topic in queue.topics:
                    await declare_consumer(link, queue, topic, ordered)
        finally:
            await link.close()


def _require_safe_tls(addresses: list[str], options: Mapping[str, Any]) -> None:
    """The extra asks for a newer client, but an older one may have been installed without it."""
    schemes = {address.partition(":")[0] for address in addresses}
    is_tls_from_the_start = schemes == {"wss"} or options.get("tls_handshake_first")
    wants_tls = schemes & {"tls", "wss"} or options.get("tls")
    version = tuple(map(int, re.findall(r"\d+", client.__version__)[:2]))
    if wants_tls and not is_tls_from_the_start and (2, 0) <= version < (2, 17):
        raise ConfigurationError(
            f"nats-py {client.__version__} goes on in clear text if the server does not ask for TLS. "
            "Run: pip install 'nats-py>=2.17'"
        )
