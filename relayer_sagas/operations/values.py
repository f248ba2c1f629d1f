"""Checking what callers pass, and putting stored values into words."""

import getpass
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import Any

from pydantic_core import to_jsonable_python

from relayer_sagas.base.errors import MessageError
from relayer_sagas.messages.codec.seal import unsealed
from relayer_sagas.messages.encryption import Encrypted
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.storage.records import storable

LARGEST_PAGE = 1000
LARGEST_ID = 2**63 - 1

_UNITS = ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s"))


def page_size(limit: int) -> int:
    if type(limit) is not int or not 1 <= limit <= LARGEST_PAGE:
        raise MessageError(f"A page holds 1 to {LARGEST_PAGE:,} items, not {limit!r}. Page on with after=.")
    return limit


def position(given: int | str, what: str) -> int:
    text = str(given)
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= LARGEST_ID):
        raise MessageError(f"{what} must be a whole number that a listing gave, not {given!r:.80}.")
    return int(text)


def searchable(text: str | None, what: str) -> str | None:
    if text is not None and not (isinstance(text, str) and storable(text) == text):
        raise MessageError(f"{what} must be text that a database can hold, not {text!a:.80}.")
    return text


def operator(by: str | None) -> str | None:
    """Unless a name is given, that of the account that this process runs under."""
    if by is None:
        with suppress(KeyError, OSError):  # as in a container
            by = getpass.getuser()
    return by and storable(str(by), 200)


def as_json_value(value: object) -> Any:
    return to_jsonable_python(value, fallback=str, bytes_mode="hex", inf_nan_mode="strings")


def ago(now: datetime, seconds: float) -> datetime:
    return max(now - timedelta(seconds=seconds), datetime(1900, 1, 1, tzinfo=UTC))


def spell(duration: timedelta) -> str:
    """In its two largest units, such as '3 h 5 min'."""
    left = int(abs(duration.total_seconds()))
    for (size, unit), (smaller, next_unit) in pairwise(_UNITS):
        if left >= size:
            rest = left % size // smaller
            return f"{left // size} {unit} {rest} {next_unit}" if rest else f"{left // size} {unit}"
    return f"{left} s"


def without_traceback(error: str) -> str:
    return error.partition("\n\n")[0]


def readable(envelope: Envelope) -> bytes:
    """Its body, or the reason why that cannot be shown."""
    if type(envelope.body) is Encrypted:
        return b"(Encrypted with a key that this application lacks, or damaged.)"
    return unsealed(envelope.body)


def tallied(names: Iterable[str]) -> list[str]:
    """Each once, with how often it came if that is more."""
    return [
        name if count == 1 else f"{name} \N{MULTIPLICATION SIGN}{count:,}" for name, count in Counter(names).items()
    ]


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
