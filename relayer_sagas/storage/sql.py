"""Helpers for the statements that are written as text, or that planners need spelled in different ways."""

from collections.abc import Sequence
from typing import Any

from pydantic_core import to_json
from sqlalchemy import CTE, Table, TextClause, and_, bindparam, literal, or_, text, tuple_
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.expression import ColumnElement, FunctionElement

from relayer_sagas.storage.tables import Tables
from relayer_sagas.storage.types import MYSQL


class _Either(FunctionElement[Any]):
    """Two spellings of one condition. The second is for MySQL."""

    inherit_cache = True


@compiles(_Either)
def _spell(element: _Either, compiler: Any, **options: Any) -> str:
    return f"({compiler.process(element.clauses.clauses[compiler.dialect.name in MYSQL], **options)})"


def in_index_order(column: ColumnElement[str], value: Any) -> ColumnElement[bool]:
    """Equality, for the first rows by this column and a sequence.

    With `=`, PostgreSQL may walk the whole table by its key. With a range, MySQL does so in a subquery.
    """
    return _Either(and_(column >= value, column <= value), column == value)


def beyond(key: Sequence[ColumnElement[Any]], place: Sequence[object]) -> ColumnElement[bool]:
    """The rows after this place in the order of these columns. MySQL uses no index to compare tuples."""
    given = [literal(value, column.type) for column, value in zip(key, place, strict=True)]
    spelled_out = key[-1] > given[-1]
    for column, value in zip(key[-2::-1], given[-2::-1], strict=True):
        spelled_out = or_(column > value, and_(column == value, spelled_out))
    return _Either(tuple_(*key) > tuple_(*given), spelled_out)


def statement(tables: Tables, sql: str) -> TextClause:
    """Fill in `{outbox}`, `{inbox}`, `{history}`, and so on for each table."""
    prefix = ""
    if tables.schema:
        prefix = '"' + tables.schema.replace('"', '""').replace(":", "\\:") + '".'
    names = (
        "outbox",
        "inbox",
        "history",
        "timeouts",
        "dead_letters",
        "progress",
        "children",
        "waiters",
        "pauses",
        "schema",
    )
    return text(sql.format(**{name: f"{prefix}relayer_{name}" for name in names}))


def ctes(tables: Tables, steps: dict[str, str]) -> list[CTE]:
    """Named steps for a statement's WITH clause, which refer to each other by name."""
    return [statement(tables, sql).columns().cte(name) for name, sql in steps.items()]


def columns(table: Table, names: tuple[str, ...]) -> list[ColumnElement[Any]]:
    return [table.c[name] for name in names]


def as_json(value: object) -> str:
    """Many rows as one parameter: drivers spend far more time on each parameter than on its length."""
    return to_json(value, bytes_mode="hex").decode()


def is_given(column: ColumnElement[Any], name: str, *, is_one: bool) -> ColumnElement[bool]:
    """Whether it is in the parameter `name`: a list, or with `is_one` a value or None, which costs less to send."""
    return column == bindparam(name) if is_one else column.in_(bindparam(name, expanding=True))
