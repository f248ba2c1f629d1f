"""The states that a unit of work has loaded or is creating, followed through its flushes and savepoints."""

import re
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from sqlalchemy import Dialect, Table
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import SessionTransaction

T = TypeVar("T")


class Restorable(Protocol):
    """Something that a savepoint takes back, and the ORM does not."""

    def mark(self) -> Any: ...
    def restore(self, mark: Any) -> None: ...


class Tracker(Restorable, Protocol):
    """Watches one versioned row."""

    row: Any

    def before_flush(self) -> None: ...
    def after_flush(self, *, is_last: bool) -> None: ...


class TrackedStates:
    __slots__ = ("_is_flushing", "_marks", "creating", "documents", "loaded", "preloaded")

    def __init__(self) -> None:
        self.loaded: list[Tracker] = []
        self.documents: list[Restorable] = []  # which may have no row yet
        self.creating: set[Table] = set()  # where a unique violation may be a lost race
        self.preloaded: dict[str, Any] = {}  # by saga id, the row in no session, or None where there is none
        self._marks: dict[SessionTransaction, Callable[[], None]] = {}
        self._is_flushing = False

    @property
    def watches_flush(self) -> bool:
        return bool(self.loaded or self.creating) and not self._is_flushing

    def before_flush(self) -> None:
        for tracker in self.loaded:
            tracker.before_flush()

    def flush(self, flush: Callable[[], T], *, is_last: bool) -> T:
        """`is_last`: none of the application's code will touch these states again."""
        self._is_flushing = True
        try:
            self.before_flush()
            result = flush()
            for tracker in self.loaded:
                tracker.after_flush(is_last=is_last)
            return result
        finally:
            self._is_flushing = False

    def was_inserting(self, error: IntegrityError, dialect: Dialect) -> bool:
        names = "|".join(re.escape(dialect.identifier_preparer.quote(table.name)) for table in self.creating)
        return bool(names and re.search(rf'INSERT INTO (\w+\.|["`][^"`]*["`]\.)?({names}) \(', error.statement or ""))

    def mark(self, savepoint: SessionTransaction) -> None:
        loaded, documents, creating = self.loaded[:], self.documents[:], set(self.creating)
        marks = [(each, each.mark()) for each in (*loaded, *documents)]

        def restore() -> None:
            self.loaded, self.documents, self.creating = loaded, documents, creating
            for each, mark in marks:
                each.restore(mark)

        self._marks[savepoint] = restore

    def restore(self, savepoint: SessionTransaction) -> None:
        if restore := self._marks.pop(savepoint, None):
            restore()

    def clear(self) -> None:
        self.loaded, self.documents, self.creating, self.preloaded, self._marks = [], [], set(), {}, {}
