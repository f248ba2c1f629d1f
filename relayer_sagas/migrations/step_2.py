"""Version 2: indexes that find one saga's held messages, one of its timers, and its compensation."""

from alembic import op

from relayer_sagas.storage import version_2

COMPATIBLE_FROM = version_2.COMPATIBLE_FROM


def upgrade(schema: str | None) -> None:
    for statement in version_2.upgrade(schema):
        op.execute(statement)


def downgrade(schema: str | None) -> None:
    for statement in version_2.downgrade(schema):
        op.execute(statement)
