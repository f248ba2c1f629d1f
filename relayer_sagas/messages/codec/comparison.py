"""Comparing what was sent with what would arrive."""

import math
from collections import deque
from collections.abc import Iterable
from datetime import datetime, time
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from relayer_sagas.messages.codec.values import (
    MISSING,
    PLAIN,
    SEQUENCES,
    SETS,
    Path,
    field_names,
    is_secret,
    other_attributes,
)

Change = tuple[Path, object, object]

_NO_FIELD = object()
_EXACTING = frozenset({float, Decimal, datetime, time})  # More must agree than `==` looks at.
_BUILT_IN = (str, int, float, bytes, list, tuple, set, frozenset, dict, deque)


def difference(sent: Any, arrived: Any) -> Change | None:
    """The first place where two values differ, and what each has there. `==` is too kind: to it, 1 is True."""
    return Comparison({}).difference(sent, arrived)


class Comparison:
    """One comparison. `declared` has, for each class's field, the classes that its annotation names."""

    def __init__(self, declared: dict[type, dict[str, tuple[type, ...]]]) -> None:
        self.keeps_unset = True  # whether the models compared so far agree on which of their fields are set
        self._declared = declared
        self._entered: set[tuple[int, int]] = set()

    def difference(self, sent: Any, arrived: Any, declared: tuple[type, ...] = (object,)) -> Change | None:
        kind = type(sent)
        if kind is not type(arrived):
            if not _is_declared_form(sent, arrived, declared):
                return None if _is_equivalent(sent, arrived) else ((), sent, arrived)
            if not isinstance(sent, (dict, *SEQUENCES, *SETS)):
                return None if _is_same_value(sent, arrived) else ((), sent, arrived)
        elif sent is arrived:
            return None
        elif kind in _EXACTING:
            return None if _is_same_value(sent, arrived) else ((), sent, arrived)
        elif (names := field_names(kind)) is not None:
            return self._in_record(sent, arrived, names)
        pairs: Iterable[tuple[Any, Any, Any]]
        if isinstance(sent, SEQUENCES) and len(sent) == len(arrived):
            pairs = zip(range(len(sent)), sent, arrived, strict=True)
        elif isinstance(sent, dict):
            keys = {key: key for key in arrived}
            for key in sent:
                twin = keys.pop(key, MISSING)
                if not (type(key) is type(twin) is str) and self.difference(key, twin, declared):
                    return (key,), sent[key], MISSING
            if keys:
                return (), sent, arrived
            pairs = ((key, item, arrived[key]) for key, item in sent.items())
        elif isinstance(sent, SETS) and len(sent) == len(arrived):
            members = {member: member for member in arrived}
            pairs = ((index, member, members.get(member, MISSING)) for index, member in enumerate(sent))
        else:
            return None if self._is_equal(sent, arrived) else ((), sent, arrived)
        for step, ours, theirs in pairs:
            if type(ours) in PLAIN and type(ours) is type(theirs) and ours == theirs:
                continue
            if change := self.difference(ours, theirs, declared):
                return (step, *change[0]), change[1], change[2]
        return None

    def _in_record(self, sent: Any, arrived: Any, names: tuple[str, ...]) -> Change | None:
        declared = self._declared.get(type(sent), {})
        for name in names:
            ours, theirs = getattr(sent, name, MISSING), getattr(arrived, name, MISSING)
            if type(ours) in PLAIN and type(ours) is type(theirs) and ours == theirs:
                continue
            if type(ours) is type(theirs) is Decimal and not ours.compare_total(theirs):
                continue
            change = self.difference(ours, theirs, declared.get(name, (object,)))
            if change and not _is_enum_value(sent, *change[1:]):
                return (name, *change[0]), change[1], change[2]
        if (fields_set := getattr(sent, "__pydantic_fields_set__", None)) is not None:
            if fields_set != arrived.__pydantic_fields_set__:
                self.keeps_unset = False
            extras = sent.__pydantic_extra__
            if extras is not None and (change := self.difference(extras, arrived.__pydantic_extra__ or {})):
                return change
            if len(sent.__dict__) == len(arrived.__dict__) == len(names):
                return None
        return self._in_other_attributes(sent, arrived)

    def _in_other_attributes(self, sent: object, arrived: object) -> Change | None:
        ours, theirs = other_attributes(sent), other_attributes(arrived)
        if (ours or theirs) and self._enter(sent, arrived):
            for name in ours | theirs:
                if self.difference(ours.get(name, MISSING), theirs.get(name, MISSING)):
                    return (name,), _NO_FIELD, None
        return None

    def _enter(self, sent: object, arrived: object) -> bool:
        """Whether this pair is new. An attribute may lead back to its owner."""
        pair = id(sent), id(arrived)
        is_new = pair not in self._entered
        self._entered.add(pair)
        return is_new

    def _is_equal(self, sent: Any, arrived: Any) -> bool:
        if sent is arrived:
            return True
        if is_secret(sent):
            return self.difference(sent.get_secret_value(), arrived.get_secret_value()) is None
        compares_identity = not any("__eq__" in vars(base) for base in type(sent).__mro__[:-1])
        if compares_identity and not isinstance(sent, Enum | type) and getattr(sent, "__dict__", None):
            return not self._enter(sent, arrived) or self.difference(vars(sent), vars(arrived)) is None
        return _is_same_value(sent, arrived)


def _is_same_value(sent: Any, arrived: Any) -> bool:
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
    equal = sent == arrived
    return bool(equal.all() if hasattr(equal, "all") else equal)  # Arrays compare item by item.


def _is_declared_form(sent: object, arrived: object, declared: tuple[type, ...]) -> bool:
    """Allow what a model does on construction and a dataclass does not, such as making a str of a StrEnum's member.

    A value of a class that the field names, and any value where it names `Any`, must arrive as that class.
    """
    kind, other_kind = type(sent), type(arrived)
    if kind is bool or object in declared or kind in declared:
        return False
    if isinstance(arrived, Enum):
        return kind in (str, int) and isinstance(arrived, kind)
    has_state = not isinstance(sent, Enum) and getattr(sent, "__dict__", None)
    return other_kind in _BUILT_IN and issubclass(kind, other_kind) and not has_state


def _is_equivalent(sent: object, arrived: object) -> bool:
    """Allow an int in a field for fractions, and the subclasses that drivers and clocks hand out."""
    if type(sent) is int and isinstance(arrived, float | Decimal):
        return sent == arrived
    is_value = isinstance(sent, datetime | UUID) and not isinstance(sent, Enum)
    return (
        is_value
        and type(arrived) in (datetime, UUID)
        and isinstance(sent, type(arrived))
        and _is_same_value(sent, arrived)
    )


def _is_enum_value(record: object, sent: object, arrived: object) -> bool:
    """A model with use_enum_values asks for plain values, yet leaves a member in a field that took its default."""
    return (
        isinstance(sent, Enum) and sent == arrived and getattr(record, "model_config", {}).get("use_enum_values", False)
    )


def describe(sent: object, arrived: object) -> str:
    """Say how a value would change. The values themselves stay out of it, since any of them may be a password."""
    if sent is _NO_FIELD:
        return "is not a field, and would not arrive as it is. Declare it as a field, or start its name with _."
    if arrived is MISSING:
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
