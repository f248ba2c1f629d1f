"""Creating the tables without Alembic, and checking that they suit this code."""

from collections.abc import Iterable

from sqlalchemy import Connection, MetaData, Table, insert, inspect, select
from sqlalchemy.schema import CreateSchema

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.storage.database import Database
from relayer_sagas.storage.tables import SCHEMA_VERSION


def create(database: Database, connection: Connection, others: Iterable[MetaData]) -> None:
    tables = database.tables
    database.dialect.lock_schema(connection)  # several processes may start at once, and each would find them missing
    if tables.schema and not inspect(connection).has_schema(tables.schema):
        connection.execute(CreateSchema(tables.schema))
    if stored_version(database, connection) is None:
        tables.metadata.create_all(connection)
        connection.execute(insert(tables.version), {"version": SCHEMA_VERSION, "compatible_from": SCHEMA_VERSION})
    check(database, connection)
    for metadata in others:
        metadata.create_all(connection)


def stored_version(database: Database, connection: Connection) -> tuple[int, int] | None:
    """The tables' version, and the oldest whose code can use them; None without tables."""
    table = database.tables.version
    if not inspect(connection).has_table(table.name, table.schema):
        return None
    record = connection.execute(select(table.c.version, table.c.compatible_from)).first()
    return (record.version, record.compatible_from) if record else None


def check(database: Database, connection: Connection, states: Iterable[Table] = ()) -> None:
    """Raise `ConfigurationError`, naming the fix, unless this code can use the library's tables and these exist."""
    version, compatible_from = stored_version(database, connection) or (0, 0)
    schema = f", schema={database.tables.schema!r}" if database.tables.schema else ""
    revision = (
        f"run 'alembic upgrade head' with a revision that calls "
        f"relayer_sagas.migrations.migrate(from_version={version}, to_version={SCHEMA_VERSION}{schema})"
    )
    if version == 0:
        raise ConfigurationError(f"{database.label} has no relayer tables. Call app.create_tables(), or {revision}.")
    if version < SCHEMA_VERSION:
        raise ConfigurationError(f"The relayer tables are at version {version}, not {SCHEMA_VERSION}: {revision}.")
    if compatible_from > SCHEMA_VERSION:
        raise ConfigurationError(
            f"The relayer tables are at version {version}, which this release (version {SCHEMA_VERSION}) cannot use. "
            "Upgrade relayer-sagas."
        )
    for table in states:
        if not inspect(connection).has_table(table.name, connection.schema_for_object(table)):
            raise ConfigurationError(
                f"{database.label} has no table {table.fullname!r}. Call app.create_tables(), or migrate it."
            )
