"""Two transactions at once, on a database that runs one at a time.

Under READ COMMITTED, another transaction can run and commit between any two statements of this one, unless it must
wait for a lock. To get that order, the other runs first, and this one is then given the answers that its first reads
had before. Its writes are real, so versions, constraints and `SET n = n - 1` do what they would.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from sqlalchemy import Connection, Engine, Insert, event

from relayer_sagas.storage import compat
from relayer_sagas.testing.database.snapshots import SEQUENCES, Snapshot

_WRITES = re.compile(
    r"\b(?<!FOR )(?<!KEY )(UPDATE|DELETE|REPLACE\s+INTO|MERGE|ON\s+CONFLICT|OR\s+(REPLACE|IGNORE))\b", re.I
)
_LOCKS = re.compile(r"\bFOR\s+(NO\s+KEY\s+|KEY\s+)?(UPDATE|SHARE)\b", re.I)
_NAMED_LOCK = re.compile(r"advisory\w*lock|^\s*(LOCK|CALL|DO)\b", re.I)
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
_OWN = re.compile(r"\brelayer_(?!documents\b)")


class Kind(Enum):
    READ = auto()
    INSERT = auto()
    SHARED_LOCK = auto()
    LOCK = auto()
    WRITE = auto()
    BARRIER = auto()  # it may keep any other transaction out


_SEEING = [each for each in Kind if each is not Kind.INSERT]


@dataclass(frozen=True, slots=True)
class Statement:
    sql: str
    kind: Kind
    tables: frozenset[str]
    rows: list[tuple[Any, ...]]  # that it read
    loads_state: bool  # whether it is the library's own reading of one table, which a version guards
    is_apart: bool  # on a connection of the application's own, which commits when it likes
    is_numbered: bool  # for an insert, whether the database may choose the key
    matched_nothing: bool


@dataclass(frozen=True)
class Footprint:
    """What one delivery did to the application's tables."""

    statements: Sequence[Statement]
    changed: frozenset[str]
    replaced: dict[str, set[tuple[Any, ...]]]  # the rows that it updated or deleted, as they were

    @classmethod
    def of(cls, statements: Sequence[Statement], before: Snapshot, after: Snapshot) -> "Footprint":
        changed = frozenset(name for name in before if holds_state(name) and before[name] != after[name])
        return cls(statements, changed, {name: set(before[name]) - set(after[name]) for name in changed})

    def shares_rows(self, other: "Footprint", tables: Iterable[str]) -> bool:
        return any(self.replaced.get(name, set()) & other.replaced.get(name, set()) for name in tables)

    def tables(self, *kinds: Kind) -> set[str]:
        return {name for each in self.statements if each.kind in kinds for name in each.tables}


def holds_state(table: str) -> bool:
    """Whether it is the application's, or holds its documents."""
    return table == "relayer_documents" or not (table.startswith("relayer_") or table == SEQUENCES)


class Recorder:
    """Notes the statements on the application's tables, and can answer reads as they were answered before."""

    def __init__(
        self,
        columns: Mapping[str, Sequence[str]],
        is_delivery_connection: Callable[[Connection], bool],
        is_loading: Callable[[], bool],
    ) -> None:
        self.statements: list[Statement] | None = None  # None while nothing is recorded
        self.earlier: deque[Statement] = deque()  # what the next statements are expected to be
        self._is_delivery_connection, self._is_loading = is_delivery_connection, is_loading
        bare = {name: name.rpartition(".")[2].strip('"') for name in columns if holds_state(name)}
        self.states = {name for name, names in columns.items() if "saga_status" in names}
        self._patterns = {name: re.compile(rf"(?<!\w){re.escape(each)}(?!\w)", re.I) for name, each in bare.items()}

    def listen(self, engine: Engine) -> None:
        event.listen(engine, "after_cursor_execute", self._note)

    def _note(self, connection: Connection, cursor: Any, sql: str, parameters: Any, context: Any, many: bool) -> None:
        if self.statements is None or _OWN.search(sql):
            return
        tables = frozenset(name for name, pattern in self._patterns.items() if pattern.search(sql))
        statement = getattr(context.compiled, "statement", None)
        kind = _kind_of(sql, statement)
        if not tables and kind is not Kind.BARRIER:
            return
        if self.earlier and self.earlier[0].sql != sql:
            self.earlier.clear()
        earlier, rows = self.earlier.popleft() if self.earlier else None, []
        if kind in (Kind.READ, Kind.SHARED_LOCK, Kind.LOCK) and cursor.description:
            rows = [tuple(row) for row in cursor.fetchall()]
            rows = earlier.rows if earlier else rows
            compat.replace_rows(context, deepcopy(rows))  # the application may change a JSON value in place
        is_apart = not self._is_delivery_connection(connection)
        loads_state = len(tables) == 1 and tables <= self.states and not is_apart and self._is_loading()
        is_numbered = (
            not isinstance(statement, Insert) or getattr(statement.table, "autoincrement_column", 1) is not None
        )
        facts = (
            loads_state,
            is_apart,
            is_numbered,
            kind is Kind.WRITE and not cursor.description and not cursor.rowcount,
        )
        self.statements.append(Statement(sql, kind, tables, rows, *facts))


def is_write(sql: str) -> bool:
    return _kind_of(sql, None) in (Kind.INSERT, Kind.WRITE)


def _kind_of(sql: str, statement: Any) -> Kind:
    sql = _QUOTED.sub("", sql)
    if _NAMED_LOCK.search(sql):
        return Kind.BARRIER
    if _WRITES.search(sql):
        return Kind.WRITE
    if re.search(r"\bINSERT\b", sql, re.I):
        return Kind.INSERT
    spelled = _LOCKS.search(sql)
    lock = compat.lock_of(statement) or (spelled and spelled[2].lower())
    return Kind.READ if not lock else Kind.SHARED_LOCK if lock == "share" else Kind.LOCK


def before_waiting(mine: Footprint, other: Footprint) -> list[Statement]:
    """My statements that can all come before the other's transaction, since none would make it wait."""
    found: list[Statement] = []
    for statement in mine.statements:
        if _may_block(statement, mine, other):
            break
        inserted = {name for each in found if each.kind is Kind.INSERT and each.is_numbered for name in each.tables}
        if statement.kind is not Kind.INSERT and statement.tables & inserted & other.changed:
            break  # my new row has another number once the other has inserted its own
        found.append(statement)
    return found


def _may_block(statement: Statement, mine: Footprint, other: Footprint) -> bool:
    """SQL does not say which rows it concerns, so in doubt it does. That can miss an order, but never invents one."""
    if statement.is_apart and statement.kind is not Kind.READ and statement.tables & other.tables(*_SEEING):
        return True  # once it is committed, the other would see it
    if statement.kind in (Kind.READ, Kind.INSERT):
        return False
    if statement.kind is Kind.BARRIER or mine.shares_rows(other, statement.tables):
        return True
    if statement.matched_nothing and not statement.tables & other.changed:
        return False
    locking = (Kind.LOCK,) if statement.kind is Kind.SHARED_LOCK else (Kind.LOCK, Kind.SHARED_LOCK)
    theirs = other.tables(*locking, Kind.WRITE, Kind.BARRIER) | {name for name, rows in other.replaced.items() if rows}
    if not (contested := statement.tables & theirs):
        return False
    if statement.kind is not Kind.WRITE:
        locks = [each for each in other.statements if each.kind in locking and each.tables & contested]
        return not locks or not all(_lock_other_rows(statement, each) for each in locks)
    only_they_lock = other.tables(*locking) - mine.tables(Kind.LOCK)
    return any(not mine.replaced.get(name) or name in only_they_lock for name in contested)


def _lock_other_rows(one: Statement, other: Statement) -> bool:
    are_two_sagas = one.loads_state and other.loads_state
    return are_two_sagas or (one.sql == other.sql and not any(row in other.rows for row in one.rows))
