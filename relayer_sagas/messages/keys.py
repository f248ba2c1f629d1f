"""A saga's key as text, and back again as primary-key values."""

import json
import re
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, time
from decimal import Context, Decimal
from enum import Enum
from uuid import UUID

from relayer_sagas.base.errors import MessageError

MAX_KEY_LENGTH = 255

_TOO_LONG = f"is longer than {MAX_KEY_LENGTH} characters"
_INT_BOUND = 10 ** (MAX_KEY_LENGTH - 1)
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
# Python's own parsers also take blanks, underscores and other scripts' digits, which would merge distinct keys.
_INTEGER = re.compile(r"[+-]?[0-9]+")
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_HEX = re.compile(r"[0-9a-fA-F]*")
_UUID = re.compile(r"(urn:uuid:)?\{?[0-9a-fA-F-]+\}?")
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_dump_array = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def key_text(parts: Sequence[object]) -> str:
    """Spell a key the one way it is stored: a single part as its text, several as a JSON array of their texts."""
    if len(parts) == 1:
        part = parts[0]
        if type(part) is int and -_INT_BOUND < part < _INT_BOUND:
            return str(part)
        return _checked(part if type(part) is str else _text_of(part))
    if not parts:
        raise MessageError("A key needs at least one part.")
    return _checked(_dump_array([_checked(_text_of(part)) for part in parts]))


def key_parts(text: str, types: Sequence[type | None]) -> tuple[object, ...]:
    """Read a key as one value for each of `types`. A type of `None` leaves its part as text.

    Passing the result to `key_text` gives the stored spelling, so that "007" and "7" meet in an integer column.
    """
    _checked(text)
    if len(types) == 1:
        return (_value_of(text, types[0]),)
    texts = _split(text)
    if texts is None or len(texts) != len(types):
        example = _dump_array([str(number + 1) for number in range(len(types))])
        raise MessageError(
            f"The key {text!r} has the wrong number of parts: {1 if texts is None else len(texts)}, where the primary "
            f"key has {len(types)}. Name a field for each column, as in key=(...), or write the key like {example}."
        )
    return tuple(_value_of(_checked(part), kind) for part, kind in zip(texts, types, strict=True))


def key_problem(text: str) -> str | None:
    """Say why this text cannot be stored as a key, as the end of a sentence, or `None` if it can."""
    if len(text) > MAX_KEY_LENGTH:
        return _TOO_LONG
    if not text.isprintable() and _UNSTORABLE.search(text):
        return "contains NUL or a lone surrogate, which a database cannot store as text"
    return None


def _checked(text: str) -> str:
    if problem := key_problem(text):
        raise MessageError(f"The key {problem}.")
    return text


def _text_of(part: object) -> str:
    match part:
        case None:
            raise MessageError("The key is None, so it names no saga.")
        case Enum():
            return _text_of(part.value)
        case str():
            return str.__str__(part)
        case bool():
            return "true" if part else "false"
        case int():
            if abs(part) >= _INT_BOUND * 10:
                raise MessageError(f"The key {_TOO_LONG}.")
            return int.__repr__(part)
        case UUID():
            return str(part)
        case datetime() if part.utcoffset() is not None:
            try:
                return part.astimezone(UTC).isoformat()
            except OverflowError:
                raise MessageError(f"The key {part.isoformat()} is out of range in UTC.") from None
        case date() | time():
            return part.isoformat()
        case Decimal():
            return _decimal_text(part)
        case float():
            return _decimal_text(Decimal(float.__repr__(part)))
        case bytes() | bytearray() | memoryview():
            return part.hex()
    kind = type(part)
    if getattr(kind, "__pydantic_root_model__", False):
        return _text_of(vars(part)["root"])
    # An id type such as a ULID or an IP address spells itself. A secret would spell every key as asterisks.
    spells_itself = any("__str__" in vars(base) for base in kind.__mro__[:-1])
    if spells_itself and not hasattr(kind, "get_secret_value") and not hasattr(kind, "__pydantic_fields__"):
        return str(part)
    raise MessageError(f"A {kind.__name__} cannot be a key. Use text, a number, a UUID, a date or an enum.")


def _decimal_text(number: Decimal) -> str:
    if not number.is_finite():
        raise MessageError(f"The key is {number}, which is not a finite number.")
    if not number:
        return "0"
    if abs(number.adjusted()) > MAX_KEY_LENGTH:
        raise MessageError(f"The key {_TOO_LONG}.")
    # The ambient context would round to 28 digits.
    return format(number.normalize(Context(prec=len(number.as_tuple().digits))), "f")


def _split(text: str) -> list[str] | None:
    try:
        parts = json.loads(text, parse_int=str, parse_float=str)
    except ValueError:
        return None
    return parts if isinstance(parts, list) and all(isinstance(part, str) for part in parts) else None


def _spelled(pattern: re.Pattern[str], parse: Callable[[str], object]) -> Callable[[str], object]:
    def read(text: str) -> object:
        if not pattern.fullmatch(text):
            raise ValueError(text)
        return parse(text)

    return read


def _read_datetime(text: str) -> datetime:
    moment = datetime.fromisoformat(text)
    return moment.astimezone(UTC) if moment.tzinfo else moment


_READERS: dict[type | None, Callable[[str], object]] = {
    None: str,
    object: str,
    str: str,
    int: _spelled(_INTEGER, int),
    bool: lambda text: _BOOLEANS[text.lower()],
    UUID: _spelled(_UUID, UUID),
    Decimal: _spelled(_NUMBER, Decimal),
    float: _spelled(_NUMBER, float),
    bytes: _spelled(_HEX, bytes.fromhex),
    date: date.fromisoformat,
    time: time.fromisoformat,
    datetime: _read_datetime,
}


def _value_of(text: str, kind: type | None) -> object:
    try:
        if kind is None or kind in _READERS:
            return _READERS[kind](text)
        if issubclass(kind, Enum):
            return {_text_of(member): member for member in kind if member.value is not None}[text]
        parse: Callable[[str], object] = kind
        return parse(text)
    except (ValueError, TypeError, KeyError, ArithmeticError):
        problem = f"The key value {text!r} does not fit the primary key's type, {getattr(kind, '__name__', kind)}."
        if len(_split(text) or ()) > 1:
            problem += " It has the wrong number of parts: several, for one column."
        raise MessageError(problem) from None
