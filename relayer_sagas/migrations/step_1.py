"""Version 1: all the tables. Revisions in other people's repositories run this, so once released it never changes."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.schema import CreateIndex, CreateTable, DropTable

COMPATIBLE_FROM = 1

_SEQUENCE = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_IDENTIFIER = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
_TIME = sa.DateTime(timezone=True)
_OUTBOX_STORAGE = (
    "fillfactor = 70, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000, "
    "autovacuum_vacuum_cost_delay = 0, vacuum_index_cleanup = on, vacuum_truncate = false"
)


def upgrade(schema: str | None) -> None:
    for table in _tables(schema):
        # Not op.create_table, which would rename keys and indexes by the application's naming convention.
        op.execute(CreateTable(table))
        for index in sorted(table.indexes, key=lambda index: str(index.name)):
            op.execute(CreateIndex(index))
        if table.name == "relayer_outbox" and op.get_context().dialect.name == "postgresql":
            storage = sa.DDL(f"ALTER TABLE %(fullname)s SET ({_OUTBOX_STORAGE})")  # type: ignore[no-untyped-call]
            op.execute(storage.against(table))


def downgrade(schema: str | None) -> None:
    for table in _tables(schema):
        op.execute(DropTable(table))


def _tables(schema: str | None) -> list[sa.Table]:
    metadata = sa.MetaData(schema=schema)
    sa.Table(
        "relayer_schema",
        metadata,
        sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("compatible_from", sa.Integer, nullable=False),
    )
    sa.Table(
        "relayer_outbox",
        metadata,
        sa.Column("seq", _SEQUENCE, primary_key=True),
        *_envelope(),
        *_address(),
        sa.Column("created_at", _TIME, nullable=False),
        sa.Column("due_at", _TIME),
        sa.Column("attempts", sa.Integer, nullable=False, server_default=sa.text("0")),
        sa.Column("last_error", sa.Text),
        sa.Column("held_since", _TIME),
        sa.Column("claim", sa.BigInteger),
        sa.Column("claimed_until", _TIME),
        sa.Column("starts", sa.Integer),
        _index("relayer_outbox_due", "consumer", "due_at", "seq", where="due_at IS NOT NULL"),
        _index("relayer_outbox_line", "line", "seq", where="line IS NOT NULL"),
        _index("relayer_outbox_held", "subject", where="held_since IS NOT NULL"),
        _index("relayer_outbox_timeout", "subject", where="timeout IS NOT NULL"),
        sqlite_autoincrement=True,
    )
    sa.Table(
        "relayer_inbox",
        metadata,
        sa.Column("message_id", _IDENTIFIER, primary_key=True),
        sa.Column("scope", _IDENTIFIER, primary_key=True),
        sa.Column("consumer", _IDENTIFIER, nullable=False),
        sa.Column("received_at", _TIME, nullable=False),
        sa.Column("pending", sa.BigInteger),
        _index("relayer_inbox_age", "received_at", where="pending IS NULL"),
    )
    sa.Table(
        "relayer_dead_letters",
        metadata,
        sa.Column("seq", _SEQUENCE, primary_key=True, autoincrement=False),
        *_envelope(),
        *_address(),
        sa.Column("created_at", _TIME, nullable=False),
        sa.Column("failed_at", _TIME, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("error_type", _IDENTIFIER, nullable=False),
        sa.Column("error", sa.Text, nullable=False),
        sa.Index("relayer_dead_letters_cause", "consumer", "type", "error_type"),
        _index("relayer_dead_letters_line", "line", "seq", where="line IS NOT NULL"),
        _index("relayer_dead_letters_subject", "subject", where="subject IS NOT NULL"),
    )
    sa.Table(
        "relayer_history",
        metadata,
        sa.Column("seq", _SEQUENCE, primary_key=True),
        *_envelope(),
        sa.Column("subject", _IDENTIFIER, nullable=False),
        sa.Column("role", sa.Text, nullable=False),
        sa.Column("outcome", sa.Text, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("reason", sa.Text),
        sa.Column("sent", sa.Text, nullable=False),
        sa.Column("recorded_at", _TIME, nullable=False),
        sa.Index("relayer_history_subject", "subject", "seq"),
        sqlite_autoincrement=True,
    )
    sa.Table(
        "relayer_timeouts",
        metadata,
        sa.Column("subject", _IDENTIFIER, primary_key=True),
        sa.Column("name", _IDENTIFIER, primary_key=True),
        sa.Column("message_id", _IDENTIFIER, nullable=False),
    )
    sa.Table(
        "relayer_documents",
        metadata,
        sa.Column("name", _IDENTIFIER, primary_key=True),
        sa.Column("tenant", _IDENTIFIER, primary_key=True),
        sa.Column("key", _IDENTIFIER, primary_key=True),
        sa.Column("body", sa.LargeBinary, nullable=False),
        sa.Column("body_version", sa.Integer, nullable=False),
        sa.Column("saga_version", sa.BigInteger, nullable=False),
        sa.Column("saga_status", sa.String(16), nullable=False),
        sa.Column("saga_updated_at", _TIME, nullable=False),
        sa.Column("saga_last_delivery", sa.String(64)),
    )
    return list(metadata.tables.values())


def _envelope() -> list[sa.Column[Any]]:
    return [
        sa.Column("consumer", _IDENTIFIER, nullable=False),
        sa.Column("message_id", _IDENTIFIER, nullable=False),
        sa.Column("type", _IDENTIFIER, nullable=False),
        sa.Column("body", sa.LargeBinary, nullable=False),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("source", sa.Text, nullable=False),
        *(sa.Column(name, sa.Text) for name in ("correlation_id", "causation_id", "tenant", "headers")),
    ]


def _address() -> list[sa.Column[Any]]:
    return [
        sa.Column("key", sa.Text),
        sa.Column("subject", _IDENTIFIER),
        sa.Column("line", _IDENTIFIER),
        sa.Column("timeout", sa.Text),
        sa.Column("undo", sa.Text),
    ]


def _index(name: str, *columns: str, where: str) -> sa.Index:
    return sa.Index(name, *columns, postgresql_where=sa.text(where), sqlite_where=sa.text(where))
