"""Finding the body that carries a value exactly, and turning failures into the library's errors."""

import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic_core import ValidationError

from relayer_sagas.base.errors import DecodeError, MessageError
from relayer_sagas.messages.codec.comparison import Change, Comparison
from relayer_sagas.messages.codec.layouts import Field, declared_in, layouts_in
from relayer_sagas.messages.codec.problems import Problems
from relayer_sagas.messages.codec.proof import proof_for
from relayer_sagas.messages.codec.reader import Reader
from relayer_sagas.messages.codec.rules import Review
from relayer_sagas.messages.codec.schemas import adapter_for
from relayer_sagas.messages.codec.seal import Verdicts, sealed, verdicts_of
from relayer_sagas.messages.codec.unset import UnsetFields
from relayer_sagas.messages.codec.values import printable
from relayer_sagas.messages.codec.writer import Writer

_MOST_REMEMBERED = 256
_EXACT = 2


class _Trial(NamedTuple):
    """What came of reading one form back."""

    body: bytes = b""
    fault: Exception | Change | None = None
    keeps_unset: bool = False
    leans_on_defaults: bool = False

    @property
    def rank(self) -> int:
        """0 if a value would change, 1 if only the set fields would, and else `_EXACT`."""
        return 0 if self.fault is not None else 1 + self.keeps_unset


class Carrier:
    def __init__(self, cls: type[Any], namespace: Mapping[str, Any]) -> None:
        adapter = adapter_for(cls, {**namespace, cls.__name__: cls})
        schema = adapter.core_schema
        layouts = layouts_in(schema)
        self._cls = cls
        self._unset = UnsetFields(layouts)
        self._declared = declared_in(schema)
        self._proof = proof_for(schema, layouts, allows_unset=False)
        self._proof_with_unset = proof_for(schema, layouts, allows_unset=True) if self._unset.are_possible else None
        self._writer = Writer(adapter.serializer, layouts, self._unset)
        self._reader = Reader(schema, adapter.validator, self._unset)
        self._problems = Problems(cls.__name__, schema, self._writer)
        # For each set of defaults that could be dropped, those that had to be.
        self._dropped: dict[tuple[Field, ...], list[Field]] = {}
        # By id, the values that were read only because a send's verdicts stood. So a document can be saved again.
        self._upheld: dict[int, Verdicts] = {}

    def encode(self, value: object) -> bytes:
        if self._proof:
            try:
                if self._proof(value):
                    return self._writer.plain(value, marks_unset=False)
                if self._proof_with_unset and self._proof_with_unset(value):
                    return self._writer.plain(value, marks_unset=True)
            except Exception:
                pass  # What follows either carries the value or says what is wrong with it.
        if type(value) is not self._cls:
            raise MessageError(f"A {type(value).__name__} cannot be stored as a {self._cls.__name__}.")
        best = _Trial(fault=ValueError())
        for trial in self._trials(value):
            if trial.rank == _EXACT:
                return trial.body
            best = trial if trial.rank > best.rank or not best.rank else best
        if best.fault is None:
            return best.body  # Its values arrive. A model that is not written field by field has nothing to mark.
        # No exception is being handled here, so this one has no context: pydantic's errors quote their input.
        problem = self._problems.of_send(value, best.fault)
        raise MessageError(f"This {self._cls.__name__} cannot be carried: {printable(problem)}")

    def decode(self, body: bytes, lifted_from: bytes | None) -> Any:
        if self._reader.has_rules and (verdicts := verdicts_of(lifted_from or body)):
            try:
                return self._read_sealed(body, Review(verdicts, lifted_from))
            except Exception:
                pass  # A class that has changed since may need its validators to change the value.
        try:
            return self._reader.read(body)[0]
        except ValidationError as error:
            problem = self._problems.invalid(error)
        except Exception as error:
            where = self._problems.where(self._problems.raised_in(error))
            raise DecodeError(f"The body does not fit {where}: reading it raised {type(error).__name__}.") from error
        raise DecodeError(f"The body does not fit {self._cls.__name__}. {printable(problem)}")

    def _read_sealed(self, body: bytes, review: Review) -> Any:
        value, _ = self._reader.read(body, review)
        if review.upheld:
            with suppress(TypeError):  # A class with slots may allow no weak reference.
                weakref.finalize(value, self._upheld.pop, id(value), None)
                self._upheld[id(value)] = review.upheld
        return value

    def _trials(self, value: object) -> Iterator[_Trial]:
        """The forms from the best to the last resort."""
        if self._writer.is_read_as_written:
            try:
                body = self._writer.plain(value, marks_unset=self._unset.are_possible)
            except Exception:
                pass  # The next form raises it again, or has the cure.
            else:
                # A default that is put back would hide what this form loses, such as a secret, from all but us.
                if not (trial := self._read_back(value, body)).leans_on_defaults:
                    yield trial
        whole, droppable = self._repaired(value, ())
        yield whole
        if droppable:
            trial = self._without_defaults(value, droppable)
            is_about_another = isinstance(whole.fault, tuple) and all(f.name not in whole.fault[0] for f in droppable)
            yield whole if trial.fault is not None and is_about_another else trial

    def _without_defaults(self, value: object, droppable: list[Field]) -> _Trial:
        """Drop the fewest defaults that will do. No reader could take one that the class rejects as input."""
        key = tuple(droppable)
        if key in self._dropped and (known := self._repaired(value, self._dropped[key])[0]).rank == _EXACT:
            return known
        dropped, best = droppable, self._repaired(value, droppable)[0]
        for field in droppable:
            fewer = [each for each in dropped if each is not field]
            if fewer and (trial := self._repaired(value, fewer)[0]).rank >= max(best.rank, 1):
                dropped, best = fewer, trial
        if best.rank == _EXACT and len(self._dropped) < _MOST_REMEMBERED:
            self._dropped.setdefault(key, dropped)
        return best

    def _repaired(self, value: object, dropped: Collection[Field]) -> tuple[_Trial, list[Field]]:
        try:
            body, droppable = self._writer.repaired(value, dropped)
        except Exception as error:
            return _Trial(fault=error), []
        return self._read_back(value, body), droppable

    def _read_back(self, value: object, body: bytes) -> _Trial:
        review = Review(self._upheld.get(id(value), {})) if self._reader.has_rules else None
        comparison = Comparison(self._declared)
        try:
            arrived, leans_on_defaults = self._reader.read(body, review)
            change = comparison.difference(value, arrived)
        except Exception as error:
            return _Trial(fault=error)
        body = sealed(body, review.outcomes()) if review else body
        return _Trial(body, change, comparison.keeps_unset, leans_on_defaults)
