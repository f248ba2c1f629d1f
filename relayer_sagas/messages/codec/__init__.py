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

import json
import math
import traceback
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from pydantic_core import ValidationError, to_json, to_jsonable_python

from relayer_sagas.base.errors import DecodeError, MessageError
from relayer_sagas.messages.codec.comparison import describe, difference
from relayer_sagas.messages.codec.json_text import BINARY, is_binary, read_binary, without_binary
from relayer_sagas.messages.codec.schemas import DecimalQuoter, adapter_for, aliases_in, fields_of, nodes, records
from relayer_sagas.messages.codec.values import (
    PLAIN,
    SEQUENCES,
    SETS,
    Path,
    children,
    fails,
    field_names,
    is_secret,
    printable,
    redacted,
)

_T = TypeVar("_T")


class Codec(Generic[_T]):
    """Writes and reads the bodies of one class. `namespace` holds local names that its annotations use."""

    def __init__(self, cls: type[_T], namespace: Mapping[str, Any] | None = None) -> None:
        adapter = adapter_for(cls, {**(namespace or {}), cls.__name__: cls})
        self.cls = cls
        self._schema = adapter.core_schema
        self._serializer = adapter.serializer
        self._validator = adapter.validator
        self._aliases = aliases_in(self._schema)
        self._is_read_as_written = all(
            place == (written,) for fields in self._aliases.values() for written, place in fields.values()
        )
        self._decimals = DecimalQuoter(self._schema)

    def encode(self, value: _T) -> bytes:
        """Return JSON that decodes to this very value, or raise `MessageError` naming the field that would not."""
        if self._is_read_as_written:
            try:
                body = self._serializer.to_json(value, by_alias=True, round_trip=True, warnings=False)
                if difference(value, self._read(body)) is None:
                    return body
            except Exception:
                pass  # The second form either carries the value or says what is wrong with it.
        if type(value) is not self.cls:
            raise MessageError(f"A {type(value).__name__} cannot be stored as a {self.cls.__name__}.")
        try:
            body = to_json(self._repaired(value, self._dump(value)))
            change = difference(value, self._read(body))
        except ValidationError as error:
            problem = f"it would not be read back. {self._invalid(error, value)}"
        except Exception as error:
            cause = f"{type(error).__name__}: {redacted(str(error), value)}"
            path = self._unwritable(value) or self._raised_in(error)
            problem = f"{self._where(path)} does not survive JSON: {cause}"
        else:
            if change is None:
                return body
            problem = f"{self._where(change[0])} {describe(*change[1:])}"
        # Raised out here so that it has no context: pydantic's errors quote their input.
        raise MessageError(f"This {self.cls.__name__} cannot be carried: {printable(problem)}")

    def decode(self, body: bytes) -> _T:
        """Return the value that a body holds, or raise `DecodeError` naming the field that does not fit."""
        try:
            return self._read(body)
        except ValidationError as error:
            problem = self._invalid(error)
        except Exception as error:
            where = self._where(self._raised_in(error))
            raise DecodeError(f"The body does not fit {where}: reading it raised {type(error).__name__}.") from error
        raise DecodeError(f"The body does not fit {self.cls.__name__}. {printable(problem)}")

    def _read(self, body: bytes) -> _T:
        if self._decimals.is_needed:
            body = self._decimals.quote(body)
        value: _T
        try:
            value = self._validator.validate_json(body)
        except ValidationError as error:
            if BINARY.encode() not in body or not _only_binary_is_wrong(error):
                raise
            # JSON input cannot give pydantic such bytes. Python input can, but it reads dates from text only when lax.
            value = self._validator.validate_python(json.loads(body, object_hook=read_binary), strict=False)
        return value

    def _dump(self, value: object, include: set[str] | None = None) -> Any:
        options: dict[str, Any] = {"mode": "json", "by_alias": True, "round_trip": True, "warnings": False}
        try:
            return self._serializer.to_python(value, include=include, **options)
        except ValueError:
            return self._serializer.to_python(without_binary(value), include=include, **options)

    def _repaired(self, value: Any, data: Any) -> Any:
        """Put right what pydantic dumped as `data`, wherever that still has the shape of `value`."""
        kind = type(value)
        if kind in PLAIN:
            return data
        if isinstance(value, float) and not math.isfinite(value) and not isinstance(data, str):
            return json.dumps(value)
        if is_secret(value):
            if data not in (str(value), "**********", ""):
                return data  # The model has a serializer of its own for it.
            inner = value.get_secret_value()
            return self._repaired(inner, to_jsonable_python(without_binary(inner)))
        if getattr(kind, "__pydantic_root_model__", False):
            return self._repaired(value.root, data)
        if isinstance(data, dict) and (names := field_names(kind)) is not None:
            return self._repaired_record(value, names, data)
        if isinstance(data, dict) and isinstance(value, Mapping) and len(data) == len(value):
            pairs = zip(data.items(), value.values(), strict=True)
            return {name: self._repaired(value.get(name, item), dumped) for (name, dumped), item in pairs}
        if isinstance(data, list) and isinstance(value, SEQUENCES + SETS) and len(data) == len(value):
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

    def _unwritable(self, value: object) -> Path:
        """Find the field that cannot be dumped, since pydantic's error does not say."""
        for name, item in children(value):
            if fails(lambda only: to_json(self._dump(value, only)), {name}):
                path = [name]
                while len(path) < 8 and (inner := next(filter(_has_no_json, children(item)), None)):
                    path.append(inner[0])
                    item = inner[1]
                return tuple(path)
        return ()

    def _raised_in(self, error: Exception) -> Path:
        """Find the field whose validator raised. Pydantic says so only for ValueError and AssertionError."""
        running = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
        names = {
            name: None
            for record in records(self._schema)
            for name, field in fields_of(record)
            for node in nodes(field, into_records=False)
            if getattr(node.get("function"), "__code__", None) in running
        }
        return (_Either(" or ".join(names)),) if names else ()

    def _invalid(self, error: ValidationError, sent: object = None) -> str:
        errors = error.errors(include_url=False, include_input=False, include_context=False)
        lines = [
            f"{self._where(entry['loc'])}: {redacted(entry['msg'], sent)[:300].rstrip('.')}." for entry in errors[:5]
        ]
        return " ".join(lines) + (f" And {len(errors) - 5} more." if len(errors) > 5 else "")

    def _where(self, path: Path) -> str:
        steps = (
            f".{step}"
            if isinstance(step, _Either) or (isinstance(step, str) and len(step) < 100 and step.isidentifier())
            else f"[{step!a:.100}]"
            for step in path[:20]
        )
        return self.cls.__name__ + "".join(steps)


class _Either(str):
    """A step of a path that is shown as it is."""


def _place(record: dict[str, Any], path: Path, item: object) -> None:
    holder: Any = record
    for step, following in zip(path, (*path[1:], None), strict=True):
        if isinstance(step, int):
            holder.extend([None] * (max(step + 1, -step) - len(holder)))
        if following is None:
            holder[step] = item
        elif (holder[step] if isinstance(step, int) else holder.get(step)) is None:
            holder[step] = [] if isinstance(following, int) else {}
        holder = holder[step]


def _has_no_json(child: tuple[Any, Any]) -> bool:
    return fails(lambda: to_json(without_binary(child[1])))


def _only_binary_is_wrong(error: ValidationError) -> bool:
    """Whether every field that failed holds binary data. The other members of a union fail beside it."""
    errors = error.errors(include_url=False, include_context=False)
    return {entry["loc"][:1] for entry in errors} == {entry["loc"][:1] for entry in errors if is_binary(entry["input"])}
