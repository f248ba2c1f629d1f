"""Declaring a class as a message: its stored name, its version and its key."""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from types import FrameType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from relayer_sagas.base.errors import ConfigurationError, MessageError
from relayer_sagas.messages.codec import Codec
from relayer_sagas.messages.codec.values import field_names
from relayer_sagas.messages.keys import key_text

MAX_NAME_LENGTH = 255
MAX_VERSION = 2**31 - 1

_T = TypeVar("_T")
_DECLARATION = "__relayer_message__"


@dataclasses.dataclass(eq=False)
class MessageType:
    """What `@message` declared about a class. There is one for each class, so identity is equality."""

    name: str
    version: int
    cls: type[Any]
    key_fields: tuple[str, ...]
    _scope: FrameType | None = dataclasses.field(default=None, repr=False)
    _codec: Codec[Any] | None = dataclasses.field(default=None, repr=False, init=False)

    @property
    def codec(self) -> Codec[Any]:
        """Built on first use, when the classes that the annotations name exist. May raise `ConfigurationError`."""
        scope = self._scope  # Read first: a thread that races this one drops it once its own codec is in place.
        if self._codec is None:
            self._codec = Codec(self.cls, dict(scope.f_locals) if scope else None)
            self._scope = None
        return self._codec

    def key_of(self, message: object) -> str | None:
        """The text of the message's key, or `None` if its class declares no key."""
        if not self.key_fields:
            return None
        parts = []
        for name in self.key_fields:
            part = getattr(message, name, None)
            if part is None:
                raise MessageError(f"{self.cls.__name__}.{name} is the key of {self.name!r}, so it cannot be None.")
            parts.append(part)
        try:
            return key_text(parts)
        except MessageError as error:
            names = [name for name, part in zip(self.key_fields, parts, strict=True) if not _is_key(part)]
            where = " with ".join(f"{self.cls.__name__}.{name}" for name in names[:1] or self.key_fields)
            raise MessageError(f"{where} cannot be the key of {self.name!r}. {error}") from None


def message(name: str, *, key: str | tuple[str, ...] | None = None, version: int = 1) -> Callable[[type[_T]], type[_T]]:
    """Declare a pydantic model or a dataclass as a message.

    `name` is what is stored and sent, so the class may be renamed or moved. `key` names the field, or the fields of
    a composite primary key, that say which saga a message belongs to. Raise `version` when old bodies need an
    upcaster. A subclass is another message and needs a declaration of its own.
    """
    check_name(name, '@message("orders.placed")')
    check_version(version, f"The version of {name!r}")
    key_fields = _key_fields(name, key)

    def declare(cls: type[_T]) -> type[_T]:
        fields = field_names(cls) if isinstance(cls, type) else None
        if fields is None:
            raise ConfigurationError(
                f"@message({name!r}) needs a pydantic model or a dataclass, not {cls!r}. "
                "Derive it from pydantic.BaseModel, or put @dataclass on the line below @message."
            )
        if earlier := _declaration(cls):
            raise ConfigurationError(
                f"{cls.__name__} is already the message {earlier.name!r}. Declare a subclass as {name!r}."
            )
        for field in key_fields:
            if field not in fields:
                raise ConfigurationError(
                    f"The key of {name!r} is {field!r}, but {cls.__name__} has no such field. "
                    f"Its fields are: {', '.join(fields) or 'none'}."
                )
        # Annotations may name classes local to the declaring function, including ones it has yet to define.
        scope = sys._getframe(1)
        needs_scope = scope.f_locals is not scope.f_globals and not vars(cls).get("__pydantic_complete__")
        setattr(
            cls, _DECLARATION, MessageType(str.__str__(name), version, cls, key_fields, scope if needs_scope else None)
        )
        return cls

    return declare


def message_type(cls: type) -> MessageType:
    """What `@message` declared about exactly this class. Raises `MessageError` if it has no declaration."""
    if declared := _declaration(cls):
        return declared
    raise MessageError(_undeclared(cls))


def message_types(annotation: object) -> tuple[MessageType, ...]:
    """The messages that an annotation names, each once and in order: a class, or unions and aliases of classes."""
    return tuple(dict.fromkeys(_members(annotation, ())))


def check_name(name: object, example: str) -> None:
    """Refuse what cannot be a message's name."""
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise ConfigurationError(
            f"A message's name is 1 to {MAX_NAME_LENGTH} printable characters, as in {example}, not {name!a:.80}."
        )


def check_version(version: object, what: str) -> None:
    """Refuse what cannot be a message's version."""
    if type(version) is not int or not 1 <= version <= MAX_VERSION:
        raise ConfigurationError(f"{what} must be an int from 1 to {MAX_VERSION}, not {version!r}.")


def _key_fields(name: str, key: object) -> tuple[str, ...]:
    if key is None:
        return ()
    fields = tuple(key) if isinstance(key, tuple | list) else (key,)
    if not fields or not all(isinstance(field, str) for field in fields) or len(set(fields)) < len(fields):
        raise ConfigurationError(
            f"The key of {name!r} must be a field's name or a tuple of different names, not {key!r}."
        )
    return fields


def _is_key(part: object) -> bool:
    try:
        key_text([part])
    except MessageError:
        return False
    return True


def _declaration(cls: object) -> MessageType | None:
    declared: MessageType | None = getattr(cls, _DECLARATION, None)
    return declared if declared is not None and declared.cls is cls else None


def _undeclared(cls: object) -> str:
    name = getattr(cls, "__name__", type(cls).__name__)
    if inherited := getattr(cls, _DECLARATION, None):
        return (
            f"{name} is not a message: it derives from {inherited.cls.__name__}, but would lose its class if it "
            f'travelled as {inherited.name!r}. Give it a name of its own with @message("...").'
        )
    return f'{name} is not a message. Declare a pydantic model or a dataclass with @message("..."), and send instances.'


def _members(annotation: object, aliases: tuple[object, ...]) -> Iterator[MessageType]:
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from _members(get_args(annotation)[0], aliases)
    elif origin is Union or origin is UnionType:
        for member in get_args(annotation):
            yield from _members(member, aliases)
    elif type(annotation).__name__ == "TypeAliasType":  # Both typing's and typing_extensions'.
        if annotation not in aliases:
            yield from _members(_aliased(annotation), (*aliases, annotation))
    elif declared := _declaration(annotation):
        yield declared
    elif isinstance(annotation, type) and annotation not in (type(None), object, Any):
        raise ConfigurationError(_undeclared(annotation))
    else:
        raise ConfigurationError(
            f"{annotation!r} does not name messages. Use a class declared with @message, or a union of such classes "
            "like OrderPlaced | OrderPaid, without quotes and without None."
        )


def _aliased(alias: Any) -> object:
    try:
        return alias.__value__
    except NameError as error:
        raise ConfigurationError(f"The alias {alias} cannot be read: {error}. Define that class first.") from None
