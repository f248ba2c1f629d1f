"""A message as it is stored and carried: its bytes and its identity."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self, TypedDict, Unpack

from relayer_sagas.base.errors import MessageError
from relayer_sagas.messages.declare import MAX_NAME_LENGTH, MAX_VERSION, message_type
from relayer_sagas.messages.encryption import Encrypted
from relayer_sagas.messages.keys import key_problem

if sys.version_info >= (3, 14):
    from uuid import uuid7
else:
    from uuid_utils import uuid7


def new_id() -> str:
    """Make a message id: a UUIDv7, so that ids made close in time sit close in an index."""
    return str(uuid7())


class _Headers(dict[str, str]):
    """A dict that cannot change. Unlike a mapping proxy it hashes, pickles and dumps as JSON."""

    __slots__ = ()

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("An envelope's headers cannot change. Use dataclasses.replace(envelope, headers=...).")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Headers, (dict(self),)


_NO_HEADERS = _Headers()


class _Fields(TypedDict, total=False):
    source: str
    correlation_id: str | None
    causation_id: str | None
    tenant: str | None
    headers: Mapping[str, str] | None


@dataclass(frozen=True, init=False)
class Envelope:
    """A message's bytes with its identity. A field that could not be stored as it is raises `MessageError`.

    The body and the headers may hold secrets, so `repr` leaves them out.
    """

    id: str
    type: str
    body: bytes = field(repr=False)
    version: int = 1
    source: str = "relayer"
    correlation_id: str | None = None
    causation_id: str | None = None
    tenant: str | None = None
    headers: Mapping[str, str] = field(default=_NO_HEADERS, repr=False)

    def __init__(
        self,
        id: str,
        type: str,
        body: bytes,
        version: int = 1,
        source: str = "relayer",
        correlation_id: str | None = None,
        causation_id: str | None = None,
        tenant: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        # Every send and delivery builds one, and a frozen dataclass's own __init__ costs a call for each field.
        fields = self.__dict__
        fields["id"] = _name("id", id)
        fields["type"] = _name("type", type)
        fields["body"] = body if body.__class__ is bytes else _body(body)
        fields["version"] = _version(version)
        fields["source"] = _name("source", source)
        fields["correlation_id"] = None if correlation_id is None else _correlation_id(correlation_id)
        fields["causation_id"] = None if causation_id is None else _name("causation_id", causation_id)
        fields["tenant"] = None if tenant is None else _name("tenant", tenant)
        fields["headers"] = _NO_HEADERS if headers is None else _headers(headers)

    @classmethod
    def of(cls, message: object, *, id: str | None = None, **fields: Unpack[_Fields]) -> Self:
        """Wrap an instance of a `@message` class. Its id is a new UUIDv7 unless one is given."""
        kind = message_type(type(message))
        body = kind.codec.encode(message)
        kind.key_of(message)
        return cls(new_id() if id is None else id, kind.name, body, kind.version, **fields)


def stored_envelope(fields: dict[str, Any], headers: Mapping[str, str] | None) -> Envelope:
    """From the fields of one that was checked before it was stored. Checking again costs more than reading it."""
    envelope = object.__new__(Envelope)
    envelope.__dict__.update(fields, headers=_Headers(headers) if headers else _NO_HEADERS)
    return envelope


def _text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise MessageError(f"The envelope's {what} must be a str, not {type(value).__name__}.")
    return str.__str__(value)  # Plain text also for a subclass, such as an enum's member.


def _name(what: str, value: object) -> str:
    text = value if type(value) is str else _text(what, value)
    if not 0 < len(text) <= MAX_NAME_LENGTH:
        raise MessageError(f"The envelope's {what} must have 1 to {MAX_NAME_LENGTH} characters, not {len(text)}.")
    if not text.isprintable():
        raise MessageError(f"The envelope's {what} must have only printable characters, not {text!a}.")
    return text


def _correlation_id(value: object) -> str:
    text = value if type(value) is str else _text("correlation_id", value)
    if problem := key_problem(text):
        raise MessageError(f"The envelope's correlation_id {problem}.")
    return text


def _version(value: object) -> int:
    if type(value) is not int or not 1 <= value <= MAX_VERSION:
        raise MessageError(f"The envelope's version must be an int from 1 to {MAX_VERSION}.")
    return value


def _body(value: object) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise MessageError(
            f"The envelope's body must be bytes, not {type(value).__name__}. To wrap a message, use Envelope.of()."
        )
    return value if type(value) is Encrypted else bytes(value)


def _headers(value: object) -> _Headers:
    if type(value) is _Headers:
        return value
    if type(value) is not dict and not isinstance(value, Mapping):
        raise MessageError(f"The envelope's headers must be a mapping of str to str, not {type(value).__name__}.")
    headers = _Headers(value)
    for name, text in headers.items():
        if type(name) is not str or type(text) is not str or not (name.isascii() and text.isascii()):
            return _Headers(_header(*pair) for pair in headers.items())
    return headers


def _header(name: object, value: object) -> tuple[str, str]:
    name = _text("headers' names each", name)
    what = f"headers[{name[:MAX_NAME_LENGTH]!a}]"
    value = _text(what, value)
    for text in (name, value):
        # JSON's escapes are UTF-16, so the two halves of a surrogate pair would be read back as one character.
        if text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass") != text:
            raise MessageError(f"The envelope's {what} holds a surrogate pair. Write it as the character it means.")
    return name, value
