"""The statements between table versions 1 and 2, for Alembic and `create_tables()`. Once released they never change."""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.schema import CreateIndex, CreateTable, DropIndex, DropTable, ExecutableDDLElement

COMPATIBLE_FROM = 1

_Indexes = Mapping[str, tuple[str, ...]]  # by name: the table, the condition, then the columns

_IS_FROM_ANOTHER = "sender IS NOT NULL AND (subject IS NULL OR subject <> sender)"
_IS_ONLY_CORRELATED = "correlation_id IS NOT NULL AND subject IS NULL AND sender IS NULL"
_BEFORE = {
    "relayer_outbox_held": ("relayer_outbox", "held_since IS NOT NULL", "subject"),
    "relayer_outbox_timeout": ("relayer_outbox", "timeout IS NOT NULL", "subject"),
}
_AFTER = {
    "relayer_outbox_held": ("relayer_outbox", "held_since IS NOT NULL", "subject", "due_at"),
    "relayer_outbox_timeout": ("relayer_outbox", "timeout IS NOT NULL", "subject", "timeout"),
    "relayer_outbox_undo": ("relayer_outbox", "undo IS NOT NULL", "subject"),
    "relayer_outbox_step": ("relayer_outbox", "step IS NOT NULL", "subject"),
    "relayer_outbox_link": ("relayer_outbox", "link IS NOT NULL", "sender", "seq"),
    "relayer_outbox_subject": ("relayer_outbox", "subject IS NOT NULL AND timeout IS NULL", "subject"),
    "relayer_outbox_sender": ("relayer_outbox", _IS_FROM_ANOTHER, "sender"),
    "relayer_outbox_correlation": ("relayer_outbox", _IS_ONLY_CORRELATED, "correlation_id"),
    "relayer_outbox_id": ("relayer_outbox", "timeout IS NULL AND step IS NULL", "message_id"),
    "relayer_outbox_lane": ("relayer_outbox", "lane IS NOT NULL", "consumer", "lane", "ready_at", "seq"),
    "relayer_outbox_urgent": ("relayer_outbox", "priority > 0 AND due_at IS NOT NULL", "consumer", "due_at"),
    "relayer_outbox_running": ("relayer_outbox", "is_running IS NOT NULL", "consumer"),
    "relayer_dead_letters_sender": ("relayer_dead_letters", "sender IS NOT NULL", "sender", "seq"),
    "relayer_dead_letters_correlation": ("relayer_dead_letters", _IS_ONLY_CORRELATED, "correlation_id"),
    "relayer_dead_letters_id": ("relayer_dead_letters", "", "message_id"),
    "relayer_history_sender": ("relayer_history", _IS_FROM_ANOTHER, "sender"),
    "relayer_children_parent": ("relayer_children", "", "parent", "child"),
    "relayer_children_child": ("relayer_children", "", "child"),
}


def upgrade(schema: str | None) -> list[ExecutableDDLElement]:
    # Dropping takes the strongest lock, so it comes first: raising a lock could deadlock with a running worker.
    return [
        *map(DropIndex, _indexes(_BEFORE, schema)),
        *(_AlterColumn("ADD", column) for column in _new_columns(schema)),
        *map(CreateTable, _new_tables(schema)),
        *map(CreateIndex, _indexes(_AFTER, schema)),
    ]


def downgrade(schema: str | None) -> list[ExecutableDDLElement]:
    return [
        *map(DropIndex, _indexes(_AFTER, schema)),
        *map(DropTable, _new_tables(schema)),
        *(_AlterColumn("DROP", column) for column in _new_columns(schema)),
        *map(CreateIndex, _indexes(_BEFORE, schema)),
    ]


def _identifier() -> sa.Text:
    return sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def _new_columns(schema: str | None) -> list[sa.Column[Any]]:
    """They may be null and have no default, so no table is rewritten."""
    moment = sa.DateTime(timezone=True)
    relations: dict[str, Any] = {
        "step": sa.Text(),
        "sender": _identifier(),
        "link": sa.Text(),
        "priority": sa.Integer(),
    }
    waiting = {"lane": _identifier(), "ready_at": moment, "is_running": sa.Boolean(), "deferred_since": moment}
    added: dict[str, dict[str, Any]] = {
        "relayer_outbox": relations | waiting,
        "relayer_dead_letters": relations,
        "relayer_history": {"step": sa.Text(), "sender": _identifier()},
        "relayer_documents": {"saga_step": sa.String(100)},
    }
    metadata = sa.MetaData(schema=schema)
    tables = (sa.Table(name, metadata, *map(sa.Column, types, types.values())) for name, types in added.items())
    return [column for table in tables for column in table.columns]


def _new_tables(schema: str | None) -> list[sa.Table]:
    metadata = sa.MetaData(schema=schema)
    return [
        sa.Table(
            "relayer_progress",
            metadata,
            sa.Column("subject", _identifier(), primary_key=True),
            sa.Column("children", sa.Integer, nullable=False),
            sa.Column("consumer", _identifier()),
            sa.Column("tenant", sa.Text),
            sa.Column("rejection", sa.Text),
            sa.Column("position", sa.Text),
        ),
        sa.Table(
            "relayer_children",
            metadata,
            sa.Column("id", _identifier(), primary_key=True),
            sa.Column("parent", _identifier(), nullable=False),
            sa.Column("child", _identifier(), nullable=False),
            sa.Column("is_required", sa.Boolean, nullable=False),
            sa.Column("consumer", _identifier(), nullable=False),
            sa.Column("tenant", sa.Text),
            sa.Column("key", sa.Text, nullable=False),
            sa.Column("status", sa.Text),
            sa.Column("reason", sa.Text),
        ),
        sa.Table(
            "relayer_waiters",
            metadata,
            sa.Column("subject", _identifier(), primary_key=True),
            sa.Column("channel", _identifier(), primary_key=True),
            sa.Column("expires_at", sa.DateTime(timezone=True), nullable=False),
        ),
        sa.Table(
            "relayer_pauses",
            metadata,
            sa.Column("name", _identifier(), primary_key=True),
            sa.Column("paused_at", sa.DateTime(timezone=True), nullable=False),
        ),
        sa.Table(
            "relayer_starts",
            metadata,
            sa.Column("name", _identifier(), primary_key=True),
            sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
            sa.Column("expires_at", sa.DateTime(timezone=True), nullable=False),
        ),
        sa.Table(
            "relayer_schedules",
            metadata,
            sa.Column("name", _identifier(), primary_key=True),
            sa.Column("rule", sa.Text, nullable=False),
            sa.Column("since", sa.DateTime(timezone=True), nullable=False),
            sa.Column("served_at", sa.DateTime(timezone=True), nullable=False),
            sa.Column("last_tick", sa.DateTime(timezone=True)),
            sa.Column("next_tick", sa.DateTime(timezone=True)),
            sa.Column("error", sa.Text),
        ),
        sa.Table(
            "relayer_forms",
            metadata,
            sa.Column("id", _identifier(), primary_key=True),
            sa.Column("result", sa.Text),
            sa.Column("expires_at", sa.DateTime(timezone=True), nullable=False),
        ),
    ]


def _indexes(given: _Indexes, schema: str | None) -> list[sa.Index]:
    indexes = []
    for name, (table_name, condition, *names) in given.items():
        table = sa.Table(table_name, sa.MetaData(schema=schema), *(sa.Column(each, sa.Text) for each in names))
        where = sa.text(condition) if condition else None
        indexes.append(sa.Index(name, *table.columns, postgresql_where=where, sqlite_where=where))
    return indexes


class _AlterColumn(ExecutableDDLElement):
    """SQLAlchemy has no such statement, and `create_tables()` does not load Alembic."""

    def __init__(self, verb: str, column: sa.Column[Any]) -> None:
        self.verb, self.column = verb, column


@compiles(_AlterColumn)
def _alter_column(element: _AlterColumn, compiler: Any, **options: Any) -> str:
    column, preparer = element.column, compiler.preparer
    described = compiler.get_column_specification(column) if element.verb == "ADD" else preparer.format_column(column)
    return f"ALTER TABLE {preparer.format_table(column.table)} {element.verb} COLUMN {described}"
