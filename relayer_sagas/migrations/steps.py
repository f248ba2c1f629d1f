"""Running the numbered steps, and keeping the version row."""

import sqlalchemy as sa
from alembic import op
from alembic.runtime.migration import MigrationContext
from sqlalchemy.schema import CreateSchema

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.migrations import step_1, step_2, step_mysql
from relayer_sagas.storage.types import MYSQL
from relayer_sagas.storage.urls import require_backend

STEPS = {1: step_1, 2: step_2}
LATEST = max(STEPS)


def migrate(from_version: int = 0, to_version: int = 1, schema: str | None = None) -> None:
    """Move the library's tables between two versions, up or down. Call it in a revision's `upgrade` or `downgrade`.

    Version 0 is no tables: going there drops them with all they hold. Steps that `create_tables()` has already taken
    are left out. `schema` is the one given to `Relayer`; it is created if missing, and only PostgreSQL uses it.
    """
    for version in (from_version, to_version):
        if type(version) is not int or not 0 <= version <= LATEST:
            raise ConfigurationError(
                f"This release knows the table versions 0 to {LATEST}, not {version!r}. "
                "Correct the revision, or upgrade relayer-sagas."
            )
    try:
        context = op.get_context()
    except (NameError, AttributeError):  # before the first migration of this process, and after it
        raise ConfigurationError("Call migrate() in an Alembic revision. Elsewhere, use app.create_tables().") from None
    schema = effective_schema(context, schema)
    stored = from_version if context.as_sql else stored_version(op.get_bind(), schema)
    if stored == to_version or from_version <= to_version < stored:
        return
    if not (min(from_version, to_version) <= stored <= LATEST):
        raise ConfigurationError(
            f"The relayer tables are at version {stored}, but this revision starts from version {from_version}. "
            "Check the order of the revisions, and that each gives the same schema."
        )
    # Even with IF NOT EXISTS it takes a privilege, which a role that was given its schema may lack.
    if schema and stored == 0 and (context.as_sql or not sa.inspect(op.get_bind()).has_schema(schema)):
        op.execute(CreateSchema(schema, if_not_exists=True))
    if context.dialect.name not in MYSQL:
        for version in range(stored + 1, to_version + 1):
            STEPS[version].upgrade(schema)
        for version in range(stored, to_version, -1):
            STEPS[version].downgrade(schema)
    elif stored == 0:
        step_mysql.upgrade()
    elif to_version == 0:
        step_mysql.downgrade()
    if to_version:
        _record(to_version, schema)


def effective_schema(context: MigrationContext, schema: str | None) -> str | None:
    require_backend(context.dialect.name)
    return schema if context.dialect.name == "postgresql" else None


def stored_version(connection: sa.Connection, schema: str | None) -> int:
    table = _version_table(schema)
    if not sa.inspect(connection).has_table(table.name, schema):
        return 0
    return connection.scalar(sa.select(table.c.version)) or 0


def _record(version: int, schema: str | None) -> None:
    table = _version_table(schema)
    values = {"version": version, "compatible_from": STEPS[version].COMPATIBLE_FROM}
    op.execute(sa.delete(table))
    # Literals, because a script written with --sql has no parameters.
    op.execute(sa.insert(table).values({name: op.inline_literal(value) for name, value in values.items()}))


def _version_table(schema: str | None) -> sa.TableClause:
    return sa.table("relayer_schema", sa.column("version"), sa.column("compatible_from"), schema=schema)
