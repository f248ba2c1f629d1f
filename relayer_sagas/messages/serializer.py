"""The only code that turns an application's objects into stored bodies, and back."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from relayer_sagas.base.errors import ConfigurationError, MessageError
from relayer_sagas.messages.codec import Codec
from relayer_sagas.messages.codec.seal import unsealed
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.messages.upcasting import Upcasters


class BodyType(Protocol):
    """A message's type, or a document's."""

    @property
    def name(self) -> str: ...

    @property
    def version(self) -> int: ...

    @property
    def codec(self) -> Codec[Any]: ...


class Serializer:
    def __init__(self, max_body_size: int, max_headers_size: int) -> None:
        for name, size in (("max_body_size", max_body_size), ("max_headers_size", max_headers_size)):
            if type(size) is not int or size < 1:
                raise ConfigurationError(f"{name} must be a positive number of bytes, not {size!r}.")
        self.upcasters = Upcasters()
        self._max_body_size = max_body_size
        self._max_headers_size = max_headers_size

    def encode(self, kind: BodyType, value: object) -> bytes:
        return kind.codec.encode(value)

    def decode(self, kind: BodyType, body: bytes, version: int) -> Any:
        """Read a body that was written as `version`, lifting it to today's."""
        return self.upcasters.decode(kind.codec, kind.name, body, stored=version, current=kind.version)

    def vet(self, kind: BodyType | None, envelope: Envelope) -> Envelope:
        """An arrival from outside. Anyone can write a seal, so it stays only if the validators agree with it now."""
        bare = unsealed(envelope.body)
        if bare is envelope.body:
            return envelope
        with suppress(Exception):
            if kind and self.decode(kind, bare, envelope.version) == self.decode(kind, envelope.body, envelope.version):
                return envelope
        return replace(envelope, body=bare)

    def check_size(self, envelope: Envelope) -> None:
        if len(envelope.body) > self._max_body_size:
            raise MessageError(
                f"The body of {envelope.type!r} is {len(envelope.body):,} bytes, over the limit of "
                f"{self._max_body_size:,}. Send a reference to the data, or raise Relayer(max_body_size=)."
            )
        if envelope.headers:
            size = len(json.dumps(envelope.headers, ensure_ascii=False).encode(errors="surrogatepass"))
            if size > self._max_headers_size:
                raise MessageError(
                    f"The headers of {envelope.type!r} are {size:,} bytes, over the limit of "
                    f"{self._max_headers_size:,}. Shorten them, or raise Relayer(max_headers_size=)."
                )
