"""The statements between table versions 1 and 2, for Alembic and `create_tables()`. Once released they never change."""

from collections.abc import Mapping

import sqlalchemy as sa
from sqlalchemy.schema import CreateIndex, DropIndex, ExecutableDDLElement

COMPATIBLE_FROM = 1

_BEFORE = {
    "relayer_outbox_held": ("held_since", "subject"),
    "relayer_outbox_timeout": ("timeout", "subject"),
}
_AFTER = {
    "relayer_outbox_held": ("held_since", "subject", "due_at"),
    "relayer_outbox_timeout": ("timeout", "subject", "timeout"),
    "relayer_outbox_undo": ("undo", "subject"),
}


def upgrade(schema: str | None) -> list[ExecutableDDLElement]:
    # Dropping takes the stronger lock, so it comes first: raising a lock could deadlock with a running worker.
    return [*map(DropIndex, _indexes(_BEFORE, schema)), *map(CreateIndex, _indexes(_AFTER, schema))]


def downgrade(schema: str | None) -> list[ExecutableDDLElement]:
    return [*map(DropIndex, _indexes(_AFTER, schema)), *map(CreateIndex, _indexes(_BEFORE, schema))]


def _indexes(given: Mapping[str, tuple[str, ...]], schema: str | None) -> list[sa.Index]:
    """Each is given as the column that must be set, then its own columns."""
    names = ("subject", "due_at", "timeout")
    outbox = sa.Table("relayer_outbox", sa.MetaData(schema=schema), *(sa.Column(name, sa.Text) for name in names))
    indexes = []
    for name, (is_set, *columns) in given.items():
        where = sa.text(f"{is_set} IS NOT NULL")
        indexes.append(
            sa.Index(name, *(outbox.c[each] for each in columns), postgresql_where=where, sqlite_where=where)
        )
    return indexes
