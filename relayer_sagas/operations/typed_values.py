"""Reading a value as a person types it, for a column or a document's field, and writing it so that it reads back."""

import json
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from math import isclose, isnan
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import PydanticSchemaGenerationError, TypeAdapter, ValidationError
from sqlalchemy import DateTime, Float, Numeric, String
from sqlalchemy import Enum as SqlEnum
from sqlalchemy.types import TypeEngine

from relayer_sagas.base.text import visible
from relayer_sagas.storage.records import storable


class Typed(str):
    """Text from a command line or a form. Even for a column of text, `null` is no value, and `"null"` is that word."""

    __slots__ = ()


def text_for(value: Any, annotation: Any, *, is_json: bool) -> str:
    """For a JSON value: what to type to set it."""
    is_plain = isinstance(value, str) and value == visible(value) == value.strip() == _unquoted(value)
    if is_plain and not is_json and (_holds_text(annotation) or _is_scalar(annotation)):
        return str(value)
    text = json.dumps(value, ensure_ascii=False, indent=2)
    return text if text == visible(text, keeping="\n") else json.dumps(value, indent=2)


def read(given: Any, annotation: Any, *, is_json: bool = False) -> Any:
    """Raises `ValueError`, with the end of a sentence. With `is_json`, it is checked and stays as JSON has it."""
    kinds = _members(annotation)
    if isinstance(given, str) and not isinstance(given, Enum):
        if is_json or not (_holds_text(annotation) or _is_scalar(annotation)):
            return _from_json(given, annotation, converts=not is_json)
        if not _holds_text(annotation):
            given = _unquoted(given.strip())
            given = given if given is None else _from_text(given, kinds)
        else:
            given = _unquoted(given) if isinstance(given, Typed) else given
    if given is None or is_json or annotation is Any:
        return given
    return _validated(given, annotation)


def fitted(value: Any, column_type: TypeEngine[Any]) -> Any:
    """Refuse what a database would round, cut or misread, or what only some would take."""
    if isinstance(value, str) and storable(value, len(value)) != value:
        raise ValueError("it holds a character that a database cannot store")
    if isinstance(column_type, SqlEnum):
        if column_type.enum_class is None:
            return _chosen(value, [(each, each) for each in column_type.enums])
    elif isinstance(column_type, String) and isinstance(value, str) and len(value) > (column_type.length or len(value)):
        raise ValueError(f"it has {len(value):,} characters, and the column holds {column_type.length:,}")
    if isinstance(column_type, Numeric) and not isinstance(column_type, Float) and column_type.precision is not None:
        number, scale = Decimal(str(value)), column_type.scale or 0
        if len(f"{number:f}".partition(".")[2].rstrip("0")) > scale:
            raise ValueError(f"the column keeps {scale} decimal places")
        if abs(number) >= 10 ** (column_type.precision - scale):
            raise ValueError(f"the column holds {column_type.precision - scale} digits before the point")
    if isinstance(column_type, DateTime) and isinstance(value, datetime):
        if column_type.timezone and value.utcoffset() is None:
            raise ValueError("it needs a time zone, as in 2030-01-31T09:00:00Z")
        if not column_type.timezone and value.utcoffset() is not None:
            raise ValueError("the column keeps no time zone, so leave that out")
        return value.astimezone(UTC) if column_type.timezone else value  # SQLite would drop the offset
    return value


def require_kept(written: Any, stored: Any) -> None:
    """A float is only ever near. A database that keeps no zones was given UTC."""
    if isinstance(written, list) and isinstance(stored, list) and len(written) == len(stored):
        for pair in zip(written, stored, strict=True):
            require_kept(*pair)
        return
    if isinstance(written, datetime) and isinstance(stored, datetime) and stored.tzinfo is None:
        written = written.replace(tzinfo=None)
    is_near = isinstance(stored, float) and (
        isclose(written, stored, rel_tol=1e-5) or (isnan(written) and isnan(stored))
    )
    if not (is_near or written == stored):
        raise ValueError(f"the database would keep it as {stored}")


def problem_in(error: ValidationError) -> str:
    first = error.errors(include_url=False)[0]
    place = ".".join(map(str, first["loc"]))
    return f"{place}: {first['msg']}" if place else first["msg"]


def _members(annotation: Any) -> list[Any]:
    origin = get_origin(annotation)
    if origin is Annotated:
        return _members(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return [kind for each in get_args(annotation) for kind in _members(each)]
    if origin is Literal:
        return [type(each) for each in get_args(annotation)]
    return [] if annotation is NoneType else [origin or getattr(annotation, "__supertype__", annotation)]


def _holds_text(annotation: Any) -> bool:
    return any(
        isinstance(each, type) and issubclass(each, str) and not issubclass(each, Enum) for each in _members(annotation)
    )


def _is_scalar(annotation: Any) -> bool:
    """Whether it is typed bare, and not as JSON."""
    return not any(
        each in (Any, object)
        or hasattr(each, "__pydantic_fields__")
        or hasattr(each, "__dataclass_fields__")
        or (isinstance(each, type) and issubclass(each, Iterable) and not issubclass(each, str | bytes | Enum))
        for each in _members(annotation)
    )


def _unquoted(text: str) -> str | None:
    if text in ("null", "NULL"):
        return None
    if text.startswith('"'):
        with suppress(ValueError):
            return str(json.loads(text))
    return str.__str__(text)


def _from_text(text: str, kinds: list[Any]) -> Any:
    kind = kinds[0] if len(kinds) == 1 else None
    if isinstance(kind, type) and issubclass(kind, Enum):
        return _chosen(text, list(kind.__members__.items()), [(str(each.value), each) for each in kind])
    if kind in (datetime, date):  # pydantic would take a bare year for seconds since 1970
        try:
            return kind.fromisoformat(text)
        except ValueError:
            example = "2030-01-31T09:00:00Z" if kind is datetime else "2030-01-31"
            raise ValueError(f"write it as ISO 8601 does, like {example}") from None
    if kind is bytes:
        try:
            return bytes.fromhex(text)
        except ValueError:
            raise ValueError("write bytes in hexadecimal") from None
    return text


def _chosen(text: str, named: list[tuple[str, Any]], others: Iterable[tuple[str, Any]] = ()) -> Any:
    choices = [*named, *others]
    alike = {value for name, value in choices if name.casefold() == text.strip().casefold()}
    for value in (value for name, value in choices if name == text or alike == {value}):
        return value
    raise ValueError(f"it must be one of {', '.join(name for name, _ in named)}")


def _from_json(text: str, annotation: Any, *, converts: bool) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(f"it has no {constant}")

    try:
        value = json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it must be JSON, with double quotes around text: {error}") from None
    if value is None or annotation is Any:
        return value
    converted = _validated(value, annotation)
    return converted if converts else value


def _validated(value: Any, annotation: Any) -> Any:
    try:
        adapter = TypeAdapter[Any](annotation)
    except PydanticSchemaGenerationError:
        if any(isinstance(each, type) and isinstance(value, each) for each in _members(annotation)):
            return value
        name = getattr(_members(annotation)[0], "__name__", annotation)
        raise ValueError(f"a {name} cannot be made from it. Give one to Operations.edit()") from None
    try:
        return adapter.validate_python(value, strict=False)
    except ValidationError as error:
        raise ValueError(problem_in(error)) from None
