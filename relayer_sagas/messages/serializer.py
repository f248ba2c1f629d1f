"""The only code that turns an application's objects into stored bodies, and back."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from relayer_sagas.base.errors import ConfigurationError, DecodeError, ErasedError, MessageError, MissingKeyError
from relayer_sagas.messages.codec import Codec
from relayer_sagas.messages.codec.seal import unsealed
from relayer_sagas.messages.encryption import Cipher, Encrypted
from relayer_sagas.messages.envelope import Envelope, stored_envelope
from relayer_sagas.messages.upcasting import Upcasters

ERASED = b"(erased)"  # what is left of a body in one saga's history, when the saga that sent it has been erased


class BodyType(Protocol):
    """A message's type, or a document's."""

    @property
    def name(self) -> str: ...

    @property
    def version(self) -> int: ...

    @property
    def codec(self) -> Codec[Any]: ...


class Serializer:
    """Bodies are in clear in memory. Storage has `cipher` encrypt each as it writes it, and reads it as `Encrypted`."""

    def __init__(self, max_body_size: int, max_headers_size: int, cipher: Cipher) -> None:
        for name, size in (("max_body_size", max_body_size), ("max_headers_size", max_headers_size)):
            if type(size) is not int or size < 1:
                raise ConfigurationError(f"{name} must be a positive number of bytes, not {size!r}.")
        self.upcasters = Upcasters()
        self.cipher = cipher
        self._max_body_size = max_body_size
        self._max_headers_size = max_headers_size

    def encode(self, kind: BodyType, value: object) -> bytes:
        return kind.codec.encode(value)

    def decode(self, kind: BodyType, body: bytes, version: int) -> Any:
        """Read a body that was written as `version`, lifting it to today's."""
        body = self.cipher.decrypt(body)
        if body == ERASED:
            raise ErasedError("Its body was erased with the saga that sent it.")
        return self.upcasters.decode(kind.codec, kind.name, body, stored=version, current=kind.version)

    def decrypted(self, envelope: Envelope) -> Envelope:
        """Raises `MissingKeyError`, or `DecodeError` if the stored body is damaged."""
        if type(envelope.body) is not Encrypted:
            return envelope
        return stored_envelope(vars(envelope) | {"body": self.cipher.decrypt(envelope.body)}, envelope.headers)

    def shown(self, envelope: Envelope, *, needs_key: bool) -> Envelope:
        """For a reader. A damaged body stays as it was stored; unless it `needs_key`, so does one without its key."""
        with suppress(DecodeError, *(() if needs_key else (MissingKeyError,))):
            return self.decrypted(envelope)
        return envelope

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
