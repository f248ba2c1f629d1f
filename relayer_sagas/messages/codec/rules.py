"""Validators that may judge the same value differently later: the application's own, and those that read the clock.

A send notes each rule that passed every value unchanged, and each that rejected every value. Whoever reads that body
still runs the rules, for what else they do, but the send's verdicts stand.
"""

import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from types import CodeType
from typing import Any
from zlib import crc32

from pydantic_core import to_json

from relayer_sagas.messages.codec.comparison import difference
from relayer_sagas.messages.codec.seal import RULE_BITS, Verdicts
from relayer_sagas.messages.codec.values import MISSING, PLAIN, field_names, other_attributes


class Review:
    """The rules' part in one reading of a body. `original` is what an upcaster made that body from."""

    def __init__(self, verdicts: Verdicts, original: bytes | None = None) -> None:
        self.verdicts = verdicts
        self.original = original
        self.upheld: Verdicts = {}  # the verdicts that their rules would no longer give
        self._outcomes: dict[int, bool | None] = {}

    def note(self, rule: int, passed: bool | None) -> None:
        """`None` stands for a value that the rule changed."""
        self._outcomes[rule] = passed if self._outcomes.get(rule, passed) is passed else None

    def outcomes(self) -> Verdicts:
        return {rule: passed for rule, passed in self._outcomes.items() if passed is not None}

    def start_again(self) -> None:
        self._outcomes.clear()
        self.upheld.clear()


REVIEW: ContextVar[Review | None] = ContextVar("review", default=None)


def is_rule(function: object) -> bool:
    function = _innermost(function)
    module = getattr(function, "__module__", None) or ""
    return module.partition(".")[0] != "pydantic" or getattr(function, "__name__", "") == "val_func"  # a Predicate


def rule_number(field: str, function: object) -> int:
    """The same in every process, and after the class is moved or renamed. Another, once the rule says other things."""
    function = _innermost(function)
    code = getattr(function, "__code__", None)
    words = [field, getattr(function, "__name__", type(function).__name__), *sorted(set(_words(code)) if code else ())]
    return crc32(ascii(words).encode()) >> (32 - RULE_BITS)


def _innermost(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    return inspect.unwrap(function)


def _words(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        elif isinstance(constant, str | int | float):
            yield str(constant)
        elif isinstance(constant, tuple | frozenset):
            yield from map(str, constant)


def reviewed(rule: int, function: Callable[..., Any]) -> Callable[..., Any]:
    """Put a before, after or plain validator under the current review."""

    def validator(value: Any, *arguments: Any) -> Any:
        review = REVIEW.get()
        if review is None:
            return function(value, *arguments)
        before = _fields(value)
        try:
            result = function(value, *arguments)
        except Exception:
            if not _overrules_error(review, rule, value, before):
                raise
            result = value
        return _settled(review, rule, value, before, result)

    return validator


def reviewed_wrap(rule: int, function: Callable[..., Any]) -> Callable[..., Any]:
    """Put a wrap validator under the current review. It is judged against what its handler makes of the input."""

    def validator(given: Any, handler: Callable[..., Any], *arguments: Any) -> Any:
        review = REVIEW.get()
        if review is None:
            return function(given, handler, *arguments)
        value, before = MISSING, None

        def watched(item: Any, *place: Any) -> Any:
            nonlocal value, before
            made = handler(item, *place)
            if item is given:
                value, before = made, _fields(made)
            return made

        try:
            result = function(given, watched, *arguments)
        except Exception:
            if value is MISSING and review.verdicts.get(rule):
                watched(given)
            if not _overrules_error(review, rule, value, before):
                raise
            result = value
        if value is MISSING and review.verdicts.get(rule):
            watched(given)
        return _settled(review, rule, value, before, result)

    return validator


def _fields(value: object) -> dict[str, Any] | None:
    """What a model or a dataclass holds now, since its validators change it in place."""
    kind: type = type(value)
    names = field_names(kind)
    return None if names is None else {name: getattr(value, name) for name in names if hasattr(value, name)}


def _overrules_error(review: Review, rule: int, value: object, before: dict[str, Any] | None) -> bool:
    kind: type = type(value)
    stands = review.verdicts.get(rule) and all(hasattr(value, name) for name in field_names(kind) or ())
    if stands and review.original is not None and before is None and not isinstance(value, dict):
        stands = to_json(value, serialize_unknown=True) in review.original  # The send never saw an upcaster's values.
    if stands:
        review.upheld[rule] = True
    else:
        review.note(rule, False)
    return bool(stands)


def _settled(review: Review, rule: int, value: Any, before: dict[str, Any] | None, result: Any) -> Any:
    verdict = review.verdicts.get(rule) if review.original is None else None
    if verdict is False:
        review.upheld[rule] = False
        review.note(rule, False)
        raise ValueError("The send rejected this member of the union")
    changed = [name for name, item in before.items() if _differ(item, getattr(value, name, MISSING))] if before else ()
    is_changed = bool(changed) or _differ(value, result)
    if is_changed and verdict:
        review.upheld[rule] = True
        for name in changed:
            object.__setattr__(value, name, (before or {})[name])
        result, is_changed = value, False
    # A rule that raised half way would leave out the attributes that it adds.
    review.note(rule, None if is_changed or (before is not None and other_attributes(value)) else True)
    return result


def _differ(one: object, other: object) -> bool:
    if type(one) is type(other) and type(one) in PLAIN:
        return one != other
    try:
        return one is not other and difference(one, other) is not None
    except Exception:
        return True
