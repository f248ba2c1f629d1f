"""Publishing to a NATS stream, which may be full."""

import asyncio
from contextlib import suppress
from typing import Any

from nats.js.errors import APIError

from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.transports.errors import BrokerFullError, MessageRefusedError
from relayer_sagas.transports.nats_declarations import MAKES_ROOM, declare_stream, miscounts_bytes
from relayer_sagas.transports.nats_link import DeniedError, Link
from relayer_sagas.transports.protocol import Publisher
from relayer_sagas.transports.wire import CONTENT_TYPE, write_headers

# JetStream's codes.
_TOO_LARGE = {10054, 10097}  # a message, and headers, over the stream's limit
_WRONG_LAST_SEQUENCE = 10071
_NOT_STORED = 10077

_AFTER = "Nats-Expected-Last-Sequence"
_AFTER_BYTES = len(f"{_AFTER}: {2**64}\r\n")
_RECORD_BYTES = 34  # what a stream counts for a message, besides its subject, headers and body
_MOST_REMOVED = 128


class NatsPublisher(Publisher):
    def __init__(self, link: Link, subject: str) -> None:
        self._link = link
        self._subject = subject
        self._counting, self._clearing = asyncio.Lock(), asyncio.Lock()
        self._counted: tuple[int, int] | None = None  # a last sequence, and the free bytes then
        self._clearings = 0

    async def open(self) -> None:
        async with self._link.guard():
            await self._link.open()
            self._stream = stream = await declare_stream(self._link, self._subject)
        self._counts_bytes = miscounts_bytes(self._link, stream) and stream.config["subjects"] == [self._subject]

    async def publish(self, envelope: Envelope, key: str | None) -> None:
        # No Nats-Msg-Id: the stream would swallow a replay inside its duplicate window. The inbox deduplicates.
        headers = write_headers(envelope, "ce-", percent_encoded=True)
        headers["ce-datacontenttype"] = headers["content-type"] = CONTENT_TYPE
        # The client measures only the body. The server counts the headers too, and hangs up on what is too large.
        size = len(envelope.body) + len("NATS/1.0\r\n\r\n") + sum(len(f"{n}: {v}\r\n") for n, v in headers.items())
        size += _AFTER_BYTES if self._counts_bytes else 0
        if size > (limit := self._link.client.max_payload):
            raise MessageRefusedError(f"The message takes {size} bytes, and this NATS server's max_payload is {limit}")
        size += _RECORD_BYTES + len(self._subject)
        async with self._link.guard():
            while True:
                clearings = self._clearings
                try:
                    if self._counts_bytes:
                        return await self._send_counted(envelope.body, headers, size)
                    await self._send(envelope.body, headers)
                    return
                except BrokerFullError:
                    if not await self._make_room(size, clearings):
                        raise

    async def _send(self, body: bytes, headers: dict[str, str]) -> int:
        try:
            request = self._link.jetstream.publish(self._subject, body, headers=headers)
            return (await self._link.answer(self._subject, request)).seq
        except APIError as error:
            if error.err_code in _TOO_LARGE:
                raise MessageRefusedError(f"The stream refused the message: {error.description}") from error
            if error.err_code == _NOT_STORED and "maximum" in (error.description or ""):
                raise self._full(error.description) from error
            raise

    async def _send_counted(self, body: bytes, headers: dict[str, str], size: int) -> None:
        """Count the free bytes here. They can only have grown while the stream's last message is the same."""
        async with self._counting:
            while True:
                if self._counted is None or size >= self._counted[1]:
                    info = await self._info()
                    limit, state = info["config"]["max_bytes"], info["state"]
                    self._counted = state["last_seq"], (limit - state["bytes"] if limit > 0 else 2**63)
                (last, free), self._counted = self._counted, None
                if size >= free:
                    raise self._full("maximum bytes exceeded")
                try:
                    self._counted = await self._send(body, headers | {_AFTER: str(last)}), free - size
                    return
                except APIError as error:
                    if error.err_code != _WRONG_LAST_SEQUENCE:
                        raise

    async def _make_room(self, size: int, clearings: int) -> bool:
        """A stream keeps what has been read, so without this it would stay full. Returns whether to try again."""
        with suppress(DeniedError):
            async with self._clearing:
                if clearings != self._clearings:
                    return True
                info = await self._info()
                if 0 < (limit := info["config"]["max_bytes"]) <= size:
                    raise MessageRefusedError(f"The message takes {size} bytes, and the stream's max_bytes is {limit}")
                if MAKES_ROOM not in info["config"].get("description", ""):
                    return False
                first, last = max(1, info["state"]["first_seq"]), await self._last_read_by_all()
                # One by one, since a purge makes older servers forget which messages are unacknowledged.
                removed = await asyncio.gather(*map(self._remove, range(first, last + 1)[:_MOST_REMOVED]))
                self._clearings += any(removed)
        return clearings != self._clearings

    async def _last_read_by_all(self) -> int:
        floors: list[int] = []
        while True:
            page = await self._link.ask(f"CONSUMER.LIST.{self._stream.name}", offset=len(floors))
            if page.get("missing") or not page.get("consumers"):
                return 0
            floors += [consumer["ack_floor"]["stream_seq"] for consumer in page["consumers"]]
            if len(floors) >= page["total"]:
                return min(floors)

    async def _remove(self, sequence: int) -> bool:
        try:
            await self._link.ask(f"STREAM.MSG.DELETE.{self._stream.name}", seq=sequence, no_erase=True)
        except (APIError, DeniedError):  # Another worker was first, or it is not allowed.
            return False
        return True

    async def _info(self) -> dict[str, Any]:
        return await self._link.ask(f"STREAM.INFO.{self._stream.name}")

    def _full(self, reason: str | None) -> BrokerFullError:
        return BrokerFullError(f"Stream {self._stream.name!r} of {self._link.broker} is full: {reason}")

    async def close(self) -> None:
        await self._link.close()
