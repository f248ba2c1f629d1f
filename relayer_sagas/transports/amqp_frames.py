"""Keeps one message's odd properties from ending a RabbitMQ connection.

The client hangs up on properties that it cannot parse, such as a timestamp in nanoseconds or a header name that is
not UTF-8. RabbitMQ would deliver that message first on every new connection, and so block its queue for good.
"""

import asyncio
import logging
import struct
from typing import Any, cast

import aio_pika
import pamqp.frame
from aiormq.connection import TCPTransportFactory, TLSTransportFactory, TransportFactory
from pamqp.commands import Basic
from pamqp.exceptions import PAMQPException
from pamqp.header import ContentHeader
from yarl import URL

from relayer_sagas.transports.wire import as_text

logger = logging.getLogger(__name__)

_FRAME_START = struct.Struct(">BHI")  # Kind, channel, size.
_HEADER_START = struct.Struct(">4xQH")  # The body's size, and which properties follow.
_CONTENT_HEADER = 2
_FIXED_SIZES = {"V": 0, "D": 5} | {
    kind: size for kinds, size in (("tbB", 1), ("su", 2), ("Iif", 4), ("lLdT", 8)) for kind in kinds
}


class TolerantConnection(aio_pika.Connection):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.kwargs["transport_factory"] = _Transports()

    def __del__(self) -> None:
        """Do nothing: the base would close a connection that never opened, on whichever loop collects it."""


class _Transports(TransportFactory):
    async def create(self, url: URL, **kwargs: Any) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        factory = TLSTransportFactory() if url.scheme == "amqps" else TCPTransportFactory()
        reader, writer = await factory.create(url, **kwargs)
        return cast(asyncio.StreamReader, _Frames(reader)), writer


class _Frames:
    """The part of a stream reader that the client uses. It never reads across the end of a frame."""

    def __init__(self, reader: asyncio.StreamReader) -> None:
        self._reader = reader
        self._rest = b""

    def at_eof(self) -> bool:
        return not self._rest and self._reader.at_eof()

    async def readexactly(self, count: int) -> bytes:
        if not self._rest:
            start = await self._reader.readexactly(_FRAME_START.size)
            kind, channel, size = _FRAME_START.unpack(start)
            self._rest = start + await self._reader.readexactly(size + 1)
            if kind == _CONTENT_HEADER:
                try:
                    pamqp.frame.unmarshal(self._rest)
                except (PAMQPException, ArithmeticError, OSError, RecursionError) as error:
                    logger.warning("Only a message's content type and text headers could be read: %s", error)
                    self._rest = pamqp.frame.marshal(_salvage(self._rest[_FRAME_START.size : -1]), channel)
        data, self._rest = self._rest[:count], self._rest[count:]
        return data


def _salvage(payload: bytes) -> ContentHeader:
    body_size, flags = _HEADER_START.unpack_from(payload)
    rest = payload[_HEADER_START.size :]
    found = {}
    for name, width in (("content_type", 1), ("content_encoding", 1), ("headers", 4)):
        if flags & Basic.Properties.flags[name]:
            found[name], rest = _split(rest, width)
    headers: dict[str, Any] = {}
    table = found.get("headers", b"")
    while table:
        key, table = _split(table, 1)
        kind, table = table[:1].decode("latin-1"), table[1:]
        if kind in _FIXED_SIZES:
            table = table[_FIXED_SIZES[kind] :]
        else:
            value, table = _split(table, 4)
            if kind in ("S", "x"):
                headers[as_text(key)] = as_text(value)
    content_type = found.get("content_type", b"").decode(errors="ignore")
    return ContentHeader(body_size=body_size, properties=Basic.Properties(content_type=content_type, headers=headers))


def _split(data: bytes, width: int) -> tuple[bytes, bytes]:
    """Take a value off the front, where its length comes first in `width` bytes."""
    end = width + int.from_bytes(data[:width])
    return data[width:end], data[end:]
