"""Comparing what was sent with what would arrive."""

import math
from collections.abc import Iterable
from datetime import datetime, time
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from relayer_sagas.messages.codec.values import PLAIN, SEQUENCES, SETS, Path, field_names, is_secret

_MISSING: Any = object()


def difference(sent: Any, arrived: Any) -> tuple[Path, object, object] | None:
    """The first place where two values differ, and what each has there. `==` is too kind: to it, 1 is True."""
    kind, other_kind = type(sent), type(arrived)
    if kind is not other_kind:
        return None if _is_equivalent(sent, arrived) else ((), sent, arrived)
    pairs: Iterable[tuple[Any, Any, Any]]
    if (names := field_names(kind)) is not None:
        for name in names:
            ours, theirs = getattr(sent, name, _MISSING), getattr(arrived, name, _MISSING)
            if type(ours) in PLAIN and type(ours) is type(theirs) and ours == theirs:
                continue
            if (change := difference(ours, theirs)) and not _is_enum_value(sent, *change[1:]):
                return (name, *change[0]), change[1], change[2]
        extras = getattr(sent, "__pydantic_extra__", None)
        return None if extras is None else difference(extras, arrived.__pydantic_extra__ or {})
    if isinstance(sent, SEQUENCES) and len(sent) == len(arrived):
        pairs = zip(range(len(sent)), sent, arrived, strict=True)
    elif isinstance(sent, dict):
        keys = {key: key for key in arrived}
        for key in sent:
            twin = keys.pop(key, _MISSING)
            if not (type(key) is type(twin) is str) and difference(key, twin):
                return (key,), sent[key], _MISSING
        if keys:
            return (), sent, arrived
        pairs = ((key, item, arrived[key]) for key, item in sent.items())
    elif isinstance(sent, SETS) and len(sent) == len(arrived):
        members = {member: member for member in arrived}
        pairs = ((index, member, members.get(member, _MISSING)) for index, member in enumerate(sent))
    else:
        return None if _is_equal(sent, arrived) else ((), sent, arrived)
    for step, ours, theirs in pairs:
        if type(ours) in PLAIN and type(ours) is type(theirs) and ours == theirs:
            continue
        if change := difference(ours, theirs):
            return (step, *change[0]), change[1], change[2]
    return None


def _is_equal(sent: Any, arrived: Any) -> bool:
    if sent is arrived:
        return True
    if isinstance(sent, float):
        return (sent == arrived and math.copysign(1, sent) == math.copysign(1, arrived)) or (
            math.isnan(sent) and math.isnan(arrived)
        )
    if isinstance(sent, Decimal):
        return not sent.compare_total(arrived)
    if isinstance(sent, datetime):
        # In the hour that a zone repeats, a time is unequal to every time in another zone. Subtraction still works.
        return sent.utcoffset() == arrived.utcoffset() and not sent - arrived
    if isinstance(sent, time):
        return sent.utcoffset() == arrived.utcoffset() and bool(sent == arrived)
    if is_secret(sent):
        return difference(sent.get_secret_value(), arrived.get_secret_value()) is None
    compares_identity = not any("__eq__" in vars(base) for base in type(sent).__mro__[:-1])
    if compares_identity and not isinstance(sent, Enum | type) and getattr(sent, "__dict__", None):
        return difference(vars(sent), vars(arrived)) is None
    equal = sent == arrived
    return bool(equal.all() if hasattr(equal, "all") else equal)  # Arrays compare item by item.


def _is_equivalent(sent: object, arrived: object) -> bool:
    """Allow an int in a field for fractions, and the subclasses that drivers and clocks hand out."""
    if type(sent) is int and isinstance(arrived, float | Decimal):
        return sent == arrived
    is_value = isinstance(sent, datetime | UUID) and not isinstance(sent, Enum)
    return (
        is_value and type(arrived) in (datetime, UUID) and isinstance(sent, type(arrived)) and _is_equal(sent, arrived)
    )


def _is_enum_value(record: object, sent: object, arrived: object) -> bool:
    """A model with use_enum_values asks for plain values, yet leaves a member in a field that took its default."""
    return (
        isinstance(sent, Enum) and sent == arrived and getattr(record, "model_config", {}).get("use_enum_values", False)
    )


def describe(sent: object, arrived: object) -> str:
    """Say how a value would change. The values themselves stay out of it, since any of them may be a password."""
    if arrived is _MISSING:
        return "would not arrive under that key. JSON's keys are text, so declare their type, as in dict[int, str]."
    if type(sent) is not type(arrived):
        return (
            f"holds {type(sent).__name__} but would arrive as {type(arrived).__name__}. Declare the field with the "
            "type it holds, without excluding it, and give look-alike members of a union a Literal field each."
        )
    return (
        "would arrive with another value. Check that the field is not excluded, that its serializer loses nothing, "
        "and that its validators leave a valid value as it is."
    )
