"""Making a model or a dataclass from fields that a changed schema validated.

Given the class itself, pydantic would use the validator that the class has, and ignore the changed schema. So it fills
a draft instead.
"""

import copy
import dis
from collections.abc import Callable, Hashable
from typing import Any

from relayer_sagas.messages.codec.comparison import difference
from relayer_sagas.messages.codec.rules import reviewed, rule_number
from relayer_sagas.messages.codec.schemas import Schema, fields_of, post_init_of
from relayer_sagas.messages.codec.values import MISSING

_MODEL_SLOTS = ("__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")


class _StandsFor(type):
    real: type

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.real)  # A validator may hand over a finished instance.


class _Draft:
    __slots__ = ("__dict__", "__post_init_arguments__", *_MODEL_SLOTS)
    __post_init_arguments__: tuple[Any, ...]

    def __post_init__(self, *arguments: Any) -> None:
        self.__post_init_arguments__ = arguments


def outside_init(record: Schema) -> dict[str, Schema]:
    """The default of each `field(init=False)`, which pydantic writes and does not read."""
    fields = fields_of(record) if record["type"] == "dataclass" else ()
    return {name: f["schema"] for name, f in fields if f.get("init") is False and f["schema"]["type"] == "default"}


def drafted(record: dict[str, Any]) -> Schema:
    """A schema that gives what `record` gives. That is the caller's own copy, and is changed."""
    cls, defaults = record["cls"], outside_init(record)
    post_init = post_init_of(record)
    name = "__post_init__" if record["type"] == "dataclass" else record.get("post_init")
    assigned = _assigned_by(post_init)
    for key, field in fields_of(record):
        if key in defaults and isinstance(field, dict):
            field["init"] = True
            field["schema"] = {"type": "default", "schema": defaults[key]["schema"], "default": MISSING}
            field["schema"]["validate_default"] = False
    draft = _StandsFor(cls.__name__, (_Draft,), {"real": cls})
    has_post_init = bool(record.get("post_init"))

    def complete(value: Any, *arguments: Any) -> Any:
        getattr(value, str(name))(*arguments)
        return value

    checked: Callable[..., Any] = reviewed(rule_number("", post_init), complete) if post_init else complete

    def finish(filled: Any) -> Any:
        if type(filled) is not draft:
            return filled
        fields = filled.__dict__
        late = _apply_defaults(fields, defaults)
        value = cls.__new__(cls)
        if record.get("slots"):
            for key, item in fields.items():
                object.__setattr__(value, key, item)
        else:
            object.__setattr__(value, "__dict__", fields)
        for slot in _MODEL_SLOTS:
            if hasattr(filled, slot):
                object.__setattr__(value, slot, getattr(filled, slot))
        if has_post_init:
            checked(value, *filled.__post_init_arguments__)
        for key, (default, given) in late.items():
            if key not in assigned and difference(getattr(value, key), default) is None:
                object.__setattr__(value, key, given)
        return value

    record["cls"] = draft
    if has_post_init and record["type"] == "model":
        record["post_init"] = "__post_init__"
    return inside(finish, record)


def inside(function: Callable[..., Any], schema: dict[str, Any], kind: str = "function-after") -> Schema:
    """`schema` inside a validator function, which takes over its name."""
    outer = {"type": kind, "function": {"type": "no-info", "function": function}, "schema": schema}
    return outer | {"ref": schema.pop("ref")} if "ref" in schema else outer


def _apply_defaults(fields: dict[str, Any], defaults: dict[str, Schema]) -> dict[str, tuple[Any, Any]]:
    """Give `__post_init__` what it saw at the send: a generated id as in the body, and else the default.

    Returns each default that took the place of a value from the body, with that value.
    """
    late = {}
    for name, schema in defaults.items():
        if factory := schema.get("default_factory"):
            default = factory(fields) if schema.get("default_factory_takes_data") else factory()
        else:
            default = schema["default"]
        given = fields[name]
        if given is MISSING or not (factory and isinstance(default, Hashable) and default):
            fields[name] = default
            if given is not MISSING:
                late[name] = (default if isinstance(default, Hashable) else copy.deepcopy(default)), given
    return late


def _assigned_by(method: Any) -> set[object]:
    """The attributes that a method assigns. In a frozen class, it names them in text."""
    steps = dis.get_instructions(method) if hasattr(method, "__code__") else ()
    return {step.argval for step in steps if step.opname in ("STORE_ATTR", "LOAD_CONST") and type(step.argval) is str}
