"""Creating and upgrading the tables without Alembic, and checking that they suit this code."""

from collections.abc import Iterable

from sqlalchemy import Connection, MetaData, Table, insert, inspect, update
from sqlalchemy.exc import CompileError
from sqlalchemy.schema import CreateSchema

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.storage.database import Database
from relayer_sagas.storage.sql import statement
from relayer_sagas.storage.state.states import missing_columns
from relayer_sagas.storage.tables import COMPATIBLE_FROM, SCHEMA_VERSION


def create(database: Database, connection: Connection, others: Iterable[MetaData]) -> None:
    dialect, tables = database.dialect, database.tables
    current = {"version": SCHEMA_VERSION, "compatible_from": COMPATIBLE_FROM}
    dialect.check_connection(connection)
    with dialect.lock_schema(connection):  # several processes may start at once, and each would find them missing
        if tables.schema and not inspect(connection).has_schema(tables.schema):
            connection.execute(CreateSchema(tables.schema))
        stored = stored_version(database, connection)
        if stored is None:
            dialect.create_tables(connection)
            connection.execute(insert(tables.version), current)
        elif 0 < stored[0] < SCHEMA_VERSION:
            for version in range(stored[0] + 1, SCHEMA_VERSION + 1):
                dialect.upgrade_tables(connection, version)
            connection.execute(update(tables.version), current)
        check(database, connection)
        for metadata in others:
            try:
                metadata.create_all(connection)
            except CompileError as error:
                raise ConfigurationError(
                    f"A table cannot be made on this database as it is declared: {error}"
                ) from error


def stored_version(database: Database, connection: Connection) -> tuple[int, int] | None:
    """The tables' version, and the oldest whose code can use them; None without tables."""
    tables = database.dialect.tables
    schema = tables.schema if database.dialect.has_schemas else connection.schema_for_object(tables.version)
    if not inspect(connection).has_table(tables.version.name, schema):
        return None
    record = connection.execute(statement(tables, "SELECT version, compatible_from FROM {schema}")).first()
    return (record.version, record.compatible_from) if record else None


def check(database: Database, connection: Connection, states: Iterable[Table] = ()) -> None:
    """Raise `ConfigurationError`, naming the fix, unless this code can use the library's tables and these exist."""
    database.dialect.check_connection(connection)
    database.dialect.locate_tables(connection)
    version, compatible_from = stored_version(database, connection) or (0, 0)
    schema = f", schema={database.schema!r}" if database.schema and database.dialect.has_schemas else ""
    fix = (
        "Call app.create_tables(), or run 'alembic upgrade head' with a revision that calls "
        f"relayer_sagas.migrations.migrate(from_version={version}, to_version={SCHEMA_VERSION}{schema})."
    )
    if version == 0:
        raise ConfigurationError(f"{database.label} has no relayer tables. {fix}")
    if version < SCHEMA_VERSION:
        raise ConfigurationError(f"The relayer tables are at version {version}, not {SCHEMA_VERSION}. {fix}")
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


def check_for_deliveries(database: Database, connection: Connection) -> None:
    """Refuse a set-up under which messages could only spend their attempts."""
    database.dialect.check_server(connection)
    check(database, connection, database.state_tables)
    mappers = (each for mapper in database.state_mappers for each in mapper.self_and_descendants)
    for table in dict.fromkeys(table for mapper in mappers for table in mapper.tables):
        if missing := missing_columns(connection, table):
            raise ConfigurationError(
                f"The table {table.name!r} of {database.label} lacks the columns {', '.join(missing)}. "
                "Migrate it, with 'alembic upgrade head' for instance; create_tables() adds no columns."
            )
    for mapper in database.state_mappers:
        database.dialect.check_state(connection, mapper)
