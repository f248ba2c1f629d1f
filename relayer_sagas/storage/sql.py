"""Helpers for the statements that are written as text."""

from typing import Any

from pydantic_core import to_json
from sqlalchemy import CTE, Table, TextClause, text
from sqlalchemy.sql.expression import ColumnElement

from relayer_sagas.storage.tables import Tables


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
