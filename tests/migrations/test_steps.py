import secrets
from contextlib import closing

import pytest
from alembic import command
from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext
from sqlalchemy import MetaData, select, update

from relayer_sagas import ConfigurationError, Relayer
from relayer_sagas.migrations import migrate
from relayer_sagas.migrations.steps import LATEST
from relayer_sagas.storage.tables import SCHEMA_VERSION, tables_in
from tests.migrations.environment import Environment, describe, engine_for, run_script

SCHEMAS = [None, "sagas", 'Odd "name": 1']


def tables(url, schema=None):
    return tables_in(schema if url.startswith("postgres") else None)


def snapshot(url, schema=None):
    with engine_for(url).connect() as connection:
        return describe(url), connection.execute(select(tables(url, schema).version)).all()


def create_tables(url, schema=None):
    with closing(Relayer(url, schema=schema)) as app:
        app.create_tables()


def expected_by_create_tables(url, schema=None):
    """Leaves the database empty again."""
    create_tables(url, schema)
    expected = snapshot(url, schema)
    with engine_for(url).begin() as connection:
        tables(url, schema).metadata.drop_all(connection)
        connection.exec_driver_sql("DROP TABLE IF EXISTS relayer_locks")  # which only MySQL has
        if name := tables(url, schema).schema:
            connection.exec_driver_sql(f"DROP SCHEMA {connection.dialect.identifier_preparer.quote(name)}")
    assert expected[0] and not describe(url)
    return expected


def add_revision(environment, schema=None):
    environment.write(f"migrate(0, {LATEST}, {schema!r})", f"migrate({LATEST}, 0, {schema!r})")


def test_there_is_a_step_for_the_current_tables():
    assert LATEST == SCHEMA_VERSION


@pytest.mark.parametrize("schema", SCHEMAS)
def test_migrating_equals_create_tables(environment, url, schema):
    expected = expected_by_create_tables(url, schema)
    add_revision(environment, schema)
    environment.upgrade()
    assert snapshot(url, schema) == expected


@pytest.mark.parametrize("schema", SCHEMAS)
def test_an_offline_script_equals_create_tables_and_can_be_undone(environment, url, schema):
    expected = expected_by_create_tables(url, schema)
    add_revision(environment, schema)
    run_script(url, environment.sql(command.upgrade, "head"))
    assert snapshot(url, schema) == expected
    run_script(url, environment.sql(command.downgrade, "head:base"))
    assert describe(url) == []


def test_the_applications_naming_convention_renames_nothing_of_ours(environment, url):
    expected = expected_by_create_tables(url)
    environment.metadata = MetaData(naming_convention={"pk": "pk_%(table_name)s", "ix": "ix_%(constraint_name)s"})
    add_revision(environment)
    environment.upgrade()
    assert snapshot(url) == expected


@pytest.mark.parametrize("schema", SCHEMAS[:2])
def test_a_downgrade_leaves_nothing_and_can_be_followed_by_an_upgrade(environment, url, schema):
    add_revision(environment, schema)
    environment.upgrade()
    first = snapshot(url, schema)
    environment.downgrade()
    assert describe(url) == []
    environment.upgrade()
    assert snapshot(url, schema) == first


def test_tables_made_by_create_tables_are_adopted_with_their_rows(environment, url):
    create_tables(url)
    run_script(url, "INSERT INTO relayer_timeouts VALUES ('a', 'b', 'c')")
    add_revision(environment)
    environment.upgrade()
    with engine_for(url).connect() as connection:
        assert connection.execute(select(tables(url).timeouts)).all() == [("a", "b", "c")]


def test_tables_at_another_version_than_the_revision_expects_are_left_alone(environment, url):
    add_revision(environment)
    environment.upgrade()
    with engine_for(url).begin() as connection:
        connection.execute(update(tables(url).version).values(version=99))
    before = snapshot(url)
    with pytest.raises(ConfigurationError, match=f"at version 99, but this revision starts from version {LATEST}"):
        environment.downgrade()
    assert snapshot(url) == before


def test_a_role_that_owns_only_its_schema_can_migrate(tmp_path, postgres_url):
    role = f"tenant_{secrets.token_hex(4)}"
    run_script(postgres_url, f"CREATE ROLE {role}; CREATE SCHEMA sagas AUTHORIZATION {role}")
    try:
        environment = Environment(tmp_path, postgres_url)
        environment.write(f"op.execute('SET LOCAL ROLE {role}'); migrate(schema='sagas'); op.execute('RESET ROLE')")
        environment.upgrade()
        assert snapshot(postgres_url, "sagas")[1] == [(1, 1)]
    finally:
        run_script(postgres_url, f"DROP OWNED BY {role}; DROP ROLE {role}")


@pytest.mark.parametrize("version", [LATEST + 1, -1, "1", True, None])
def test_an_unknown_version_is_refused(version):
    with pytest.raises(ConfigurationError, match="knows the table versions"):
        migrate(0, version)


def test_migrate_outside_a_revision_names_the_alternative():
    with pytest.raises(ConfigurationError, match="create_tables"):
        migrate()


def test_the_second_step_rewrites_no_table(postgres_url):
    engine = engine_for(postgres_url)
    files = "SELECT relname, relfilenode FROM pg_class WHERE relname ~ '^relayer_' AND relkind = 'r' ORDER BY 1"
    with engine.begin() as connection, Operations.context(MigrationContext.configure(connection)):
        migrate()
        before = connection.exec_driver_sql(files).all()
        assert connection.exec_driver_sql("SELECT * FROM relayer_schema").all() == [(1, 1)]
        migrate(1, 2)
        assert set(connection.exec_driver_sql(files)) > set(before)
        assert connection.exec_driver_sql("SELECT * FROM relayer_schema").all() == [(2, 1)]
        migrate()  # an old revision, after create_tables() has gone further
        assert connection.exec_driver_sql("SELECT * FROM relayer_schema").all() == [(2, 1)]
