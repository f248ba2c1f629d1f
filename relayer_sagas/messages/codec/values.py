"""Looking inside the values that a message holds."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from datetime import date
from functools import cached_property, lru_cache
from types import MemberDescriptorType
from typing import Any
from uuid import UUID

import pydantic  # Its attributes are loaded on first use, so they are not imported by name.

from relayer_sagas.base.text import visible

Path = tuple[Any, ...]

MISSING: Any = object()
PLAIN = frozenset({int, str, bool, bytes, type(None), UUID, date})
SEQUENCES = (list, tuple, deque)
SETS = (set, frozenset)


def _field_names(cls: type) -> tuple[str, ...] | None:
    """The fields of a pydantic model or a dataclass, or `None` for any other class."""
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return tuple(cls.model_fields) if issubclass(cls, pydantic.BaseModel) else None


field_names: Callable[[type], tuple[str, ...] | None] = lru_cache(maxsize=4096)(_field_names)


def _slot_names(cls: type) -> tuple[str, ...]:
    members = (pair for base in cls.__mro__ for pair in vars(base).items())
    return tuple(name for name, member in members if isinstance(member, MemberDescriptorType) and name[0] != "_")


slot_names: Callable[[type], tuple[str, ...]] = lru_cache(maxsize=4096)(_slot_names)


def other_attributes(record: object) -> dict[str, Any]:
    """What a model or a dataclass holds beside its fields, unless that is private or a cache."""
    kind: type = type(record)
    held = getattr(record, "__dict__", {})
    if slots := slot_names(kind):
        held = held | {name: getattr(record, name) for name in slots if hasattr(record, name)}
    if not (others := held.keys() - (field_names(kind) or ())):
        return {}
    return {
        name: held[name]
        for name in sorted(others)
        if not name.startswith("_") and not isinstance(getattr(kind, name, None), cached_property)
    }


def is_secret(value: object) -> bool:
    return hasattr(type(value), "get_secret_value")


def children(value: Any) -> Iterable[tuple[Any, Any]]:
    kind: type = type(value)
    if (names := field_names(kind)) is not None:
        extras = getattr(value, "__pydantic_extra__", None) or {}
        return [*((name, getattr(value, name, None)) for name in names), *extras.items()]
    if isinstance(value, Mapping):
        return value.items()
    return enumerate(value) if isinstance(value, SEQUENCES + SETS) else ()


def redacted(text: str, value: object) -> str:
    """Hide the value's secrets, which a validator's own error may quote."""
    spellings: set[str] = set()
    pending, seen = [value], {id(value): value}
    while pending:
        item: Any = pending.pop()
        if is_secret(item):
            secret = item.get_secret_value()
            spellings.add(secret.decode(errors="replace") if isinstance(secret, bytes) else str(secret))
            if isinstance(secret, str | bytes):
                spellings.add(repr(secret).removeprefix("b")[1:-1])
        unseen = {id(child): child for _, child in children(item) if id(child) not in seen}
        seen |= unseen
        pending += unseen.values()
    for spelling in sorted(spellings - {""}, key=len, reverse=True):
        text = text.replace(spelling, "**********")
    return text


def printable(text: str) -> str:
    """Shorten and escape text from elsewhere, so that a log, a terminal and a text column can all hold it."""
    return visible(text[:2000])


def fails(function: Callable[..., object], *args: object) -> bool:
    try:
        function(*args)
    except Exception:
        return True
    return False
