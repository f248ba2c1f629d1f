"""One connection to NATS, and requests that end as soon as no answer can come."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from nats.aio.client import Client
from nats.errors import NoServersError
from nats.js.errors import APIError

from relayer_sagas.transports.errors import BrokerUnavailableError, outage_on_failure
from relayer_sagas.transports.protocol import CLOSE_SECONDS, Broker

logger = logging.getLogger("relayer_sagas.transports.nats")

T = TypeVar("T")

# Workers reconnect by themselves. Zero attempts would mean "for ever" to the client, so it gets one more, at once.
NO_RECONNECT = {"allow_reconnect": False, "max_reconnect_attempts": 1, "reconnect_time_wait": 0}


class DeniedError(BrokerUnavailableError):
    """The user may not make this request."""


@dataclass(frozen=True, repr=False)
class Settings:
    urls: list[str]
    options: dict[str, Any]
    stream_options: dict[str, Any]
    declares: bool
    warn: Callable[[str], None]


class Link:
    def __init__(self, broker: Broker, settings: Settings) -> None:
        self.broker = broker
        self.settings = settings
        self.seconds = broker.timeout.total_seconds()
        self.guard = partial(outage_on_failure, broker, self.seconds)
        self.client = Client()
        self.jetstream = self.client.jetstream(timeout=self.seconds)
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._denials: dict[asyncio.Future[None], str] = {}  # for each request that waits, its subject

    async def open(self) -> None:
        problems: list[Exception] = []

        async def note(error: Exception) -> None:
            problems[:] = [error]
            # A permission that is missing is reported here and nowhere else.
            is_news = not self._deny(str(error).lower()) and self.client.is_connected
            logger.log(logging.WARNING if is_news else logging.DEBUG, "%s: %s", self.broker, error)

        async def mark_closed() -> None:
            if not self.closed.done():
                self.closed.set_result(None)

        options: dict[str, Any] = self.settings.options | NO_RECONNECT
        try:
            await self.client.connect(list(self.settings.urls), error_cb=note, closed_cb=mark_closed, **options)
        except NoServersError as error:
            raise (problems[0] if problems else error) from None

    async def ask(self, operation: str, **request: Any) -> dict[str, Any]:
        """Call JetStream's API. The client's own methods leave out the settings that it does not know."""
        subject, body = f"$JS.API.{operation}", json.dumps(request).encode() if request else b""
        reply = await self.answer(subject, self.client.request(subject, body, timeout=self.seconds))
        answer: dict[str, Any] = json.loads(reply.data)
        if "error" in answer:
            APIError.from_error(answer["error"])  # Raises.
        return answer

    async def answer(self, subject: str, request: Awaitable[T]) -> T:
        """The client would wait out its timeout on a closed connection, and for a request that was denied."""
        asking, denied = asyncio.ensure_future(request), asyncio.get_running_loop().create_future()
        self._denials[denied] = subject
        try:
            ends: list[asyncio.Future[Any]] = [asking, denied, self.closed]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if asking.done():
                return asking.result()
            if denied.done():
                raise DeniedError(f"{self.broker} does not let this user publish to {subject}")
            raise BrokerUnavailableError(f"{self.broker} closed the connection")
        finally:
            del self._denials[denied]
            asking.cancel()

    def _deny(self, complaint: str) -> bool:
        named = [each for each, subject in self._denials.items() if f'publish to "{subject.lower()}"' in complaint]
        for denied in named:
            if not denied.done():
                denied.set_result(None)
        return bool(named)

    async def close(self) -> None:
        with suppress(BrokerUnavailableError):
            async with outage_on_failure(self.broker, CLOSE_SECONDS):
                await self.client.close()
