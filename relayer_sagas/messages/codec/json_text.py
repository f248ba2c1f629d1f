"""JSON whose numbers keep every digit, that can hold any bytes, and whose members can be marked as unset.

The mark is a tab and a space before the member's colon. Other readers skip it as whitespace, and no string can hold it.
"""

import base64
import copy
import json
import os
from collections.abc import Mapping
from typing import Any, Self

from pydantic_core import to_json

from relayer_sagas.base.errors import DecodeError
from relayer_sagas.messages.codec.values import SEQUENCES, SETS, children, fails, is_secret

BINARY = "$base64"

# Parsers and writers lose whitespace, so in plain data the mark is this ending of the member's name.
UNSET = "~" + os.urandom(8).hex()
_MARK, _ENDING = b'"\t :', b'%s":' % UNSET.encode()


class Number(float):
    """A float that remembers how it was written, so that it passes through unchanged and `Decimal(str(n))` is exact."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str | float) -> Self:
        number = super().__new__(cls, text)
        number.text = str(text)
        return number

    def __repr__(self) -> str:
        return self.text


class _UnsetName(str):
    """The name of a marked member. It keeps the mark, in whatever dict, for as long as it names the same value."""

    written: bytes


def has_marks(body: bytes) -> bool:
    return _MARK in body and b"\n" not in body  # Text that was laid out by hand may have tabs anywhere.


def marks_as_endings(body: bytes) -> bytes:
    return body.replace(_MARK, _ENDING)


def endings_as_marks(body: bytes) -> bytes:
    return body.replace(_ENDING, _MARK)


def load_json(body: bytes) -> Any:
    """Parse a body into plain data that `dump_json` writes back with the same digits and marks."""
    try:
        if has_marks(body):
            text = marks_as_endings(body).decode()
            return json.loads(text, parse_float=Number, parse_constant=Number, object_pairs_hook=_with_unset_names)
        return json.loads(body.decode(), parse_float=Number, parse_constant=Number)
    except (ValueError, RecursionError) as error:
        problem = str(error)
    raise DecodeError(f"The body is not JSON in UTF-8: {problem}.")


def _with_unset_names(members: list[tuple[str, Any]]) -> dict[str, Any]:
    data = {}
    for name, item in members:
        if name.endswith(UNSET):
            name = _UnsetName(name.removesuffix(UNSET))
            name.written = dump_json(item)
        data[name] = item
    return data


def dump_json(data: object) -> bytes:
    """Write plain data, and such values as Decimals, dates and UUIDs. Raises `ValueError` for what has no JSON form."""
    if isinstance(data, Number):
        return data.text.encode()
    if isinstance(data, dict):
        return b"{%s}" % b",".join([_member(name, dump_json(item)) for name, item in data.items()])
    if isinstance(data, SEQUENCES + SETS):
        return b"[%s]" % b",".join([dump_json(item) for item in data])
    if is_secret(data):
        return dump_json(data.get_secret_value())  # type: ignore[attr-defined]
    return to_json(without_binary(data), by_alias=True, round_trip=True)


def _member(name: object, written: bytes) -> bytes:
    start = to_json({name: 0})[1:-2]  # A dict of one pair lets pydantic spell a key that is not text.
    is_unset = isinstance(name, _UnsetName) and name.written == written
    return (start[:-2] + _MARK if is_unset else start) + written


def without_binary(value: Any) -> Any:
    """A copy in which bytes that are not UTF-8 have their JSON form, or the value itself if it holds none."""
    if isinstance(value, bytes):
        return {BINARY: base64.b64encode(value).decode()} if fails(value.decode) else value
    changed = {step: new for step, item in children(value) if (new := without_binary(item)) is not item}
    if not changed:
        return value
    if isinstance(value, Mapping):
        return {**value, **changed}
    if isinstance(value, SEQUENCES + SETS):
        items = [changed.get(index, item) for index, item in enumerate(value)]
        return tuple(items) if isinstance(value, tuple) else items
    clone = copy.copy(value)
    for name, item in changed.items():
        object.__setattr__(clone, name, item)
    return clone


def is_binary(data: object) -> bool:
    return isinstance(data, dict) and len(data) == 1 and isinstance(data.get(BINARY), str)


def read_binary(data: dict[str, Any]) -> object:
    if is_binary(data) and not fails(_from_base64, data[BINARY]):
        return _from_base64(data[BINARY])
    return data


def _from_base64(text: str) -> bytes:
    return base64.b64decode(text, validate=True)
