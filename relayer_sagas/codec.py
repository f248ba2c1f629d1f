"""Turning a pydantic model or a dataclass into JSON and back, exactly or not at all.

Pydantic writes the body, and the body is read back and compared with what was sent. So no rule here has to foresee a
lossy type, serializer or validator: whatever would arrive changed is refused. Where pydantic's JSON is known not to
read back, a second, slower form is tried:

- A secret is written as its value.
- A field is written under the name that validation reads.
- NaN and the infinities are the strings "NaN", "Infinity" and "-Infinity".
- Bytes that are not UTF-8 are {"$base64": "..."}.

An aware datetime keeps its instant and its offset, not its zone's name. Private attributes are no part of a message.
"""

import base64
import copy
import dataclasses
import json
import math
import re
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any, Generic, Self, TypeVar
from uuid import UUID

import pydantic  # Its attributes are loaded on first use, so they are not imported by name.
from pydantic_core import ValidationError, to_json, to_jsonable_python

from relayer_sagas.errors import ConfigurationError, DecodeError, MessageError

_T = TypeVar("_T")
_Path = tuple[Any, ...]
_Schema = Mapping[str, Any]

_BINARY = "$base64"
_MISSING: Any = object()
_PLAIN = frozenset({int, str, bool, bytes, type(None), UUID, date})
_SEQUENCES = (list, tuple, deque)
_SETS = (set, frozenset)


class Codec(Generic[_T]):
    """Writes and reads the bodies of one class. `namespace` holds local names that its annotations use."""

    def __init__(self, cls: type[_T], namespace: Mapping[str, Any] | None = None) -> None:
        adapter = _adapter(cls, {**(namespace or {}), cls.__name__: cls})
        self.cls = cls
        self._schema = adapter.core_schema
        self._serializer = adapter.serializer
        self._validator = adapter.validator
        self._aliases = _aliases(self._schema)
        self._is_read_as_written = all(
            place == (written,) for fields in self._aliases.values() for written, place in fields.values()
        )
        self._decimal_names = _decimal_names(self._schema)
        names = b"|".join(re.escape(to_json(name)) for name in self._decimal_names)
        self._bare_decimal = re.compile(rb"(?:%s)\s*:\s*[-0-9[{]" % names) if names else None

    def encode(self, value: _T) -> bytes:
        """Return JSON that decodes to this very value, or raise `MessageError` naming the field that would not."""
        if self._is_read_as_written:
            try:
                body = self._serializer.to_json(value, by_alias=True, round_trip=True, warnings=False)
                if _difference(value, self._validator.validate_json(body)) is None:
                    return body
            except Exception:
                pass  # The second form either carries the value or says what is wrong with it.
        if type(value) is not self.cls:
            raise MessageError(f"A {type(value).__name__} cannot be stored as a {self.cls.__name__}.")
        try:
            body = to_json(self._repaired(value, self._dump(value)))
            change = _difference(value, self._read(body))
        except ValidationError as error:
            problem = f"it would not be read back. {self._invalid(error)}"
        except Exception as error:
            path = self._unwritable(value) or self._raised_in(error)
            problem = f"{self._where(path)} does not survive JSON: {type(error).__name__}: {error}"
        else:
            if change is None:
                return body
            problem = f"{self._where(change[0])} {_describe(*change[1:])}"
        # Raised out here so that it has no context: pydantic's errors quote their input.
        raise MessageError(f"This {self.cls.__name__} cannot be carried: {_redacted(problem, value)}")

    def decode(self, body: bytes) -> _T:
        """Return the value that a body holds, or raise `DecodeError` naming the field that does not fit."""
        try:
            if self._bare_decimal and self._bare_decimal.search(body):
                body = self._quote_decimals(body)
            return self._read(body)
        except ValidationError as error:
            problem = self._invalid(error)
        except Exception as error:
            where = self._where(self._raised_in(error))
            raise DecodeError(f"The body does not fit {where}: reading it raised {type(error).__name__}.") from error
        raise DecodeError(f"The body does not fit {self.cls.__name__}. {problem}")

    def _read(self, body: bytes) -> _T:
        value: _T
        try:
            value = self._validator.validate_json(body)
        except ValidationError as error:
            if _BINARY.encode() not in body or not _only_binary_is_wrong(error):
                raise
            # JSON input cannot give pydantic such bytes. Python input can, but it reads dates from text only when lax.
            value = self._validator.validate_python(json.loads(body, object_hook=_read_binary), strict=False)
        return value

    def _quote_decimals(self, body: bytes) -> bytes:
        """Other programs write amounts as JSON numbers, which pydantic would round to a float on the way to Decimal."""

        def quoted(data: Any, is_decimal: bool) -> Any:
            if isinstance(data, dict):
                return {name: quoted(item, is_decimal or name in self._decimal_names) for name, item in data.items()}
            if isinstance(data, list):
                return [quoted(item, is_decimal) for item in data]
            return data.text if is_decimal and isinstance(data, _Number) else data

        try:
            return dump_json(quoted(load_json(body), False))
        except (ValueError, RecursionError):
            return body  # Validation says what is wrong with it.

    def _dump(self, value: object, include: set[str] | None = None) -> Any:
        options: dict[str, Any] = {"mode": "json", "by_alias": True, "round_trip": True, "warnings": False}
        try:
            return self._serializer.to_python(value, include=include, **options)
        except ValueError:
            return self._serializer.to_python(_without_binary(value), include=include, **options)

    def _repaired(self, value: Any, data: Any) -> Any:
        """Put right what pydantic dumped as `data`, wherever that still has the shape of `value`."""
        kind = type(value)
        if kind in _PLAIN:
            return data
        if isinstance(value, float) and not math.isfinite(value) and not isinstance(data, str):
            return json.dumps(value)
        if _is_secret(value):
            if data != str(value):
                return data  # The model has a serializer of its own for it.
            inner = value.get_secret_value()
            return self._repaired(inner, to_jsonable_python(_without_binary(inner)))
        if getattr(kind, "__pydantic_root_model__", False):
            return self._repaired(value.root, data)
        if isinstance(data, dict) and (names := field_names(kind)) is not None:
            return self._repaired_record(value, names, data)
        if isinstance(data, dict) and isinstance(value, Mapping) and len(data) == len(value):
            pairs = zip(data.items(), value.values(), strict=True)
            return {name: self._repaired(value.get(name, item), dumped) for (name, dumped), item in pairs}
        if isinstance(data, list) and isinstance(value, _SEQUENCES + _SETS) and len(data) == len(value):
            return list(map(self._repaired, value, data))
        return data

    def _repaired_record(self, value: Any, names: tuple[str, ...], data: dict[str, Any]) -> dict[str, Any]:
        aliases = self._aliases.get(type(value), {})
        record: dict[str, Any] = {}
        for name in names:
            written, place = aliases.get(name) or (name, (name,))
            if written in data:
                _place(record, place, self._repaired(getattr(value, name), data.pop(written)))
        extras = getattr(value, "__pydantic_extra__", None) or {}
        return {name: self._repaired(extras.get(name), item) for name, item in data.items()} | record

    def _unwritable(self, value: object) -> _Path:
        """Find the field that cannot be dumped, since pydantic's error does not say."""
        for name, item in _children(value):
            if _fails(self._dump, value, {name}):
                path = [name]
                while len(path) < 8 and (inner := next(filter(_has_no_json, _children(item)), None)):
                    path.append(inner[0])
                    item = inner[1]
                return tuple(path)
        return ()

    def _raised_in(self, error: Exception) -> _Path:
        """Find the field whose validator raised. Pydantic says so only for ValueError and AssertionError."""
        running = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
        names = {
            name: None
            for record in _records(self._schema)
            for name, field in _fields(record)
            for node in _nodes(field, into_records=False)
            if getattr(node.get("function"), "__code__", None) in running
        }
        return (_Either(" or ".join(names)),) if names else ()

    def _invalid(self, error: ValidationError) -> str:
        errors = error.errors(include_url=False, include_input=False, include_context=False)
        lines = [f"{self._where(entry['loc'])}: {entry['msg'][:300].rstrip('.')}." for entry in errors[:5]]
        return " ".join(lines) + (f" And {len(errors) - 5} more." if len(errors) > 5 else "")

    def _where(self, path: _Path) -> str:
        steps = (
            f".{step}"
            if isinstance(step, _Either) or (isinstance(step, str) and len(step) < 100 and step.isidentifier())
            else f"[{step!a:.100}]"
            for step in path[:20]
        )
        return self.cls.__name__ + "".join(steps)


class _Either(str):
    """A step of a path that is shown as it is."""


@lru_cache(maxsize=4096)
def field_names(cls: type) -> tuple[str, ...] | None:
    """The fields of a pydantic model or a dataclass, or `None` for any other class."""
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return tuple(cls.model_fields) if issubclass(cls, pydantic.BaseModel) else None


def _adapter(cls: type[_T], namespace: dict[str, Any]) -> "pydantic.TypeAdapter[_T]":
    try:
        if issubclass(cls, pydantic.BaseModel):
            cls.model_rebuild(_types_namespace=namespace)
        adapter = pydantic.TypeAdapter(cls)
        adapter.rebuild(_types_namespace=namespace)
    except (pydantic.PydanticUndefinedAnnotation, pydantic.PydanticUserError) as error:
        raise ConfigurationError(
            f"The fields of {cls.__name__} cannot be stored as JSON. Each needs a type that pydantic supports and "
            f"that is defined at run time. {error.message}"
        ) from None
    return adapter


# What a class's schema says about its JSON.


def _nodes(schema: object, *, into_records: bool = True) -> Iterator[_Schema]:
    if isinstance(schema, dict):
        yield schema
        if into_records or schema.get("type") not in ("model", "dataclass", "typed-dict"):
            for name, item in schema.items():
                if name == "fields" and isinstance(item, dict):
                    item = list(item.values())  # Its keys are the application's, and may be "type" or "default".
                if name not in ("default", "metadata", "config", "serialization", "expected", "computed_fields"):
                    yield from _nodes(item, into_records=into_records)
    elif isinstance(schema, list | tuple):
        for item in schema:
            yield from _nodes(item, into_records=into_records)


def _records(schema: _Schema) -> Iterator[_Schema]:
    return (node for node in _nodes(schema) if node.get("type") in ("model", "dataclass", "typed-dict"))


def _fields(record: _Schema) -> Iterable[tuple[str, _Schema]]:
    if record.get("root_model"):
        return ()
    while "fields" not in record or record["type"] == "dataclass":
        if "schema" not in record:
            return ()
        record = record["schema"]
    fields = record["fields"]
    return fields.items() if isinstance(fields, dict) else [(field["name"], field) for field in fields]


def _read_paths(record: _Schema, name: str, field: _Schema) -> list[_Path]:
    """Every place in a JSON object where validation looks for this field."""
    config, alias = record.get("config", {}), field.get("validation_alias")
    if alias is None or config.get("validate_by_alias") is False:
        return [(name,)]
    choices = [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]
    by_name = config.get("populate_by_name") or config.get("validate_by_name")
    return [tuple(choice) for choice in choices] + ([(name,)] if by_name else [])


def _aliases(schema: _Schema) -> dict[type, dict[str, tuple[str, _Path]]]:
    """For each class and field, the name that pydantic writes and the place where it must stand to be read."""
    aliases: dict[type, dict[str, tuple[str, _Path]]] = {}
    for record in _records(schema):
        for name, field in _fields(record):
            written, paths = field.get("serialization_alias", name), _read_paths(record, name, field)
            place = (written,) if (written,) in paths else min(paths, key=len)
            aliases.setdefault(record.get("cls", dict), {})[name] = (written, place)
    return aliases


def _decimal_names(schema: _Schema) -> frozenset[str]:
    """The JSON names that hold nothing but Decimals, wherever in a body they stand."""
    wrappers = {None, "default", "nullable", "list", "tuple", "set", "frozenset", "dict", "str", "no-info", "with-info"}
    wrappers |= {"function-after", "function-before", "function-wrap"}
    decimal: set[str] = set()
    other: set[str] = set()
    for record in _records(schema):
        for name, field in _fields(record):
            kinds = {node.get("type") for node in _nodes(field["schema"], into_records=False)}
            found = decimal if kinds - wrappers == {"decimal"} else other
            for path in _read_paths(record, name, field):
                found.add(next(step for step in reversed(path) if isinstance(step, str)))
    return frozenset(decimal - other)


def _place(record: dict[str, Any], path: _Path, item: object) -> None:
    holder: Any = record
    for step, following in zip(path, (*path[1:], None), strict=True):
        if isinstance(step, int):
            holder.extend([None] * (max(step + 1, -step) - len(holder)))
        if following is None:
            holder[step] = item
        elif (holder[step] if isinstance(step, int) else holder.get(step)) is None:
            holder[step] = [] if isinstance(following, int) else {}
        holder = holder[step]


# Comparing what was sent with what would arrive.


def _difference(sent: Any, arrived: Any) -> tuple[_Path, object, object] | None:
    """The first place where two values differ, and what each has there. `==` is too kind: to it, 1 is True."""
    kind: type = type(sent)
    if kind is not type(arrived):
        return None if _is_equivalent(sent, arrived) else ((), sent, arrived)
    pairs: Iterable[tuple[Any, Any, Any]]
    if (names := field_names(kind)) is not None:
        for name in names:
            ours, theirs = getattr(sent, name, _MISSING), getattr(arrived, name, _MISSING)
            if type(ours) in _PLAIN and type(ours) is type(theirs) and ours == theirs:
                continue
            if (change := _difference(ours, theirs)) and not _is_enum_value(sent, *change[1:]):
                return (name, *change[0]), change[1], change[2]
        extras = getattr(sent, "__pydantic_extra__", None)
        return None if extras is None else _difference(extras, arrived.__pydantic_extra__ or {})
    if isinstance(sent, _SEQUENCES) and len(sent) == len(arrived):
        pairs = zip(range(len(sent)), sent, arrived, strict=True)
    elif isinstance(sent, dict):
        keys = {key: key for key in arrived}
        for key in sent:
            twin = keys.pop(key, _MISSING)
            if not (type(key) is type(twin) is str) and _difference(key, twin):
                return (key,), sent[key], _MISSING
        if keys:
            return (), sent, arrived
        pairs = ((key, item, arrived[key]) for key, item in sent.items())
    elif isinstance(sent, _SETS) and len(sent) == len(arrived):
        members = {member: member for member in arrived}
        pairs = ((index, member, members.get(member, _MISSING)) for index, member in enumerate(sent))
    else:
        return None if _is_equal(sent, arrived) else ((), sent, arrived)
    for step, ours, theirs in pairs:
        if type(ours) in _PLAIN and type(ours) is type(theirs) and ours == theirs:
            continue
        if change := _difference(ours, theirs):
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
        return sent.utcoffset() == arrived.utcoffset() and sent == arrived
    if _is_secret(sent):
        return _difference(sent.get_secret_value(), arrived.get_secret_value()) is None
    if type(sent).__eq__ is object.__eq__ and not isinstance(sent, Enum | type) and getattr(sent, "__dict__", None):
        return _difference(vars(sent), vars(arrived)) is None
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


def _describe(sent: object, arrived: object) -> str:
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


# Walking values.


def _is_secret(value: object) -> bool:
    return hasattr(type(value), "get_secret_value")


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    kind: type = type(value)
    if (names := field_names(kind)) is not None:
        extras = getattr(value, "__pydantic_extra__", None) or {}
        return [*((name, getattr(value, name, None)) for name in names), *extras.items()]
    if isinstance(value, Mapping):
        return value.items()
    return enumerate(value) if isinstance(value, _SEQUENCES + _SETS) else ()


def _redacted(text: str, value: object) -> str:
    """Hide the value's secrets, which a validator's own error may quote, and whatever a log could not hold."""
    pending, seen = [value], {id(value)}
    while pending:
        item: Any = pending.pop()
        if _is_secret(item):
            secret = item.get_secret_value()
            for spelling in (
                repr(secret),
                str(secret),
                repr(secret).removeprefix("b")[1:-1] * isinstance(secret, str | bytes),
            ):
                if spelling:
                    text = re.sub(rf"(?<![^\W_]){re.escape(spelling)}(?![^\W_])", "**********", text)
        for _, child in _children(item):
            if id(child) not in seen:
                seen.add(id(child))
                pending.append(child)
    return _printable(text)


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text[:2000])


def _fails(function: Callable[..., object], *args: object) -> bool:
    try:
        function(*args)
    except Exception:
        return True
    return False


def _has_no_json(child: tuple[Any, Any]) -> bool:
    return _fails(lambda: to_json(_without_binary(child[1])))


def _without_binary(value: Any) -> Any:
    """A copy in which bytes that are not UTF-8 have their JSON form, or the value itself if it holds none."""
    if isinstance(value, bytes):
        return {_BINARY: base64.b64encode(value).decode()} if _fails(value.decode) else value
    changed = {step: new for step, item in _children(value) if (new := _without_binary(item)) is not item}
    if not changed:
        return value
    if isinstance(value, Mapping):
        return {**value, **changed}
    if isinstance(value, _SEQUENCES + _SETS):
        items = [changed.get(index, item) for index, item in enumerate(value)]
        return tuple(items) if isinstance(value, tuple) else items
    clone = copy.copy(value)
    for name, item in changed.items():
        object.__setattr__(clone, name, item)
    return clone


def _is_binary(data: object) -> bool:
    return isinstance(data, dict) and len(data) == 1 and isinstance(data.get(_BINARY), str)


def _read_binary(data: dict[str, Any]) -> object:
    if _is_binary(data) and not _fails(_from_base64, data[_BINARY]):
        return _from_base64(data[_BINARY])
    return data


def _from_base64(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _only_binary_is_wrong(error: ValidationError) -> bool:
    """Whether every field that failed holds binary data. The other members of a union fail beside it."""
    errors = error.errors(include_url=False, include_context=False)
    return {entry["loc"][:1] for entry in errors} == {
        entry["loc"][:1] for entry in errors if _is_binary(entry["input"])
    }


# JSON whose numbers keep every digit.


class _Number(float):
    """A float that remembers how it was written, so that it passes through unchanged and `Decimal(str(n))` is exact."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str | float) -> Self:
        number = super().__new__(cls, text)
        number.text = str(text)
        return number

    def __repr__(self) -> str:
        return self.text


def load_json(body: bytes) -> Any:
    """Parse a body into plain data that `dump_json` writes back with the same digits."""
    try:
        return json.loads(body.decode(), parse_float=_Number, parse_constant=_Number)
    except (ValueError, RecursionError) as error:
        problem = str(error)
    raise DecodeError(f"The body is not JSON in UTF-8: {problem}.")


def dump_json(data: object) -> bytes:
    """Write plain data, and such values as Decimals, dates and UUIDs. Raises `ValueError` for what has no JSON form."""
    if isinstance(data, _Number):
        return data.text.encode()
    if isinstance(data, dict):
        # A dict of one pair lets pydantic spell a key that is not text.
        return b"{%s}" % b",".join([to_json({name: 0})[1:-2] + dump_json(item) for name, item in data.items()])
    if isinstance(data, _SEQUENCES + _SETS):
        return b"[%s]" % b",".join([dump_json(item) for item in data])
    if _is_secret(data):
        return dump_json(data.get_secret_value())  # type: ignore[attr-defined]
    return to_json(_without_binary(data), by_alias=True, round_trip=True)
