"""Version 1 on MySQL, which has the tables of version 2 already."""

from alembic import op

from relayer_sagas.storage import version_2_mysql


def upgrade() -> None:
    for statement in version_2_mysql.CREATE:
        op.execute(statement)


def downgrade() -> None:
    for statement in version_2_mysql.DROP:
        op.execute(statement)
