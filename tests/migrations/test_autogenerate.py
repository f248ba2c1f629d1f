from contextlib import closing
from dataclasses import dataclass

import pytest
from alembic import command
from alembic.script import ScriptDirectory
from alembic.util import CommandError
from sqlalchemy import Column, Integer, MetaData, Table, Text, inspect
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from relayer_sagas import Relayer, Saga, SagaState, TenantSagaState, XminSagaState, message
from relayer_sagas.migrations import autogenerate
from tests.migrations.environment import Environment, describe, engine_for, run_script


@message("counted", key="id")
@dataclass
class Counted:
    id: int


def declare(mixin=SagaState):
    class Base(DeclarativeBase):
        pass

    class Counter(mixin, Base):
        __tablename__ = "counters"
        id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
        count: Mapped[int] = mapped_column(default=0)

    return Counter


def count_twice(url, state, schema=None, tenant=None):
    class Counting(Saga[state, Counted]):
        def create(self, message, ctx):
            return state(id=message.id)

        def transition(self, counter, message, ctx):
            counter.count += 1

    with closing(Relayer(url, schema=schema)) as app:
        app.consumer("counting").saga(Counting()).build()
        with Session(app.engine) as session, session.begin():
            app.send(session, Counted(1), tenant=tenant)
            app.send(session, Counted(1), tenant=tenant)
        app.run_until_idle()
        return app.sagas.get(state, 1, tenant=tenant).count


def customers(metadata):
    return Table("customers", metadata, Column("id", Integer, primary_key=True), Column("name", Text)).metadata


def is_empty(revision):
    return "op." not in revision and "migrate(" not in revision


@pytest.mark.parametrize("schema", [None, "sagas"])
def test_an_existing_history_keeps_one_head_and_the_second_diff_is_empty(environment, url, schema):
    environment.metadata = customers(MetaData())
    environment.autogenerate()
    environment.upgrade()
    state = declare()
    environment.metadata = customers(state.metadata)
    environment.options = {"compare_server_default": True, **autogenerate(schema)}
    environment.options["include_schemas"] = not url.startswith("mysql")  # where they are all the server's databases

    first = environment.autogenerate()
    environment.upgrade()
    assert "drop_" not in first.partition("def downgrade")[0]
    assert count_twice(url, state, schema) == 2
    assert is_empty(environment.autogenerate())
    assert len(ScriptDirectory.from_config(environment.config()).get_heads()) == 1

    environment.downgrade("-1")
    assert describe(url) == []
    assert set(inspect(engine_for(url)).get_table_names()) == {"alembic_version", "customers"}


def test_a_revision_names_nothing_of_ours_but_migrate(environment, url):
    state = declare(TenantSagaState)
    environment.metadata, environment.options = state.metadata, autogenerate()
    assert [line.strip() for line in environment.autogenerate().splitlines() if "relayer" in line] == [
        "import relayer_sagas.migrations",
        "relayer_sagas.migrations.migrate(from_version=0, to_version=2)",
        "relayer_sagas.migrations.migrate(from_version=2, to_version=0)",
    ]
    environment.upgrade()
    assert count_twice(url, state, tenant="acme") == 2


@pytest.mark.parametrize("written_on_sqlite", [True, False])
def test_a_revision_written_on_one_database_runs_on_the_other(tmp_path, sqlite_url, postgres_url, written_on_sqlite):
    first, second = (sqlite_url, postgres_url) if written_on_sqlite else (postgres_url, sqlite_url)
    state, environment = declare(), Environment(tmp_path, first)
    environment.metadata, environment.options = state.metadata, autogenerate("sagas")
    environment.autogenerate()
    environment.url = second
    environment.upgrade()
    run_script(second, "INSERT INTO counters (id, count) VALUES (1, 5)")
    assert count_twice(second, state, "sagas") == 7


def test_xmin_is_never_created(tmp_path, postgres_url):
    state, environment = declare(XminSagaState), Environment(tmp_path, postgres_url)
    environment.metadata, environment.options = state.metadata, autogenerate()
    assert "xmin" not in environment.autogenerate()
    environment.upgrade()
    assert count_twice(postgres_url, state) == 2
    assert is_empty(environment.autogenerate())


def test_a_table_that_has_rows_can_become_a_state(environment, url):
    run_script(url, "CREATE TABLE counters (id integer NOT NULL PRIMARY KEY, count integer NOT NULL)")
    run_script(url, "INSERT INTO counters VALUES (1, 5)")
    state = declare()
    environment.metadata, environment.options = state.metadata, {"render_as_batch": True, **autogenerate()}
    environment.autogenerate()
    environment.upgrade()
    assert count_twice(url, state) == 7


def test_our_tables_are_left_alone_when_they_are_newer_or_in_the_applications_metadata(environment, url):
    environment.metadata, environment.options = MetaData(), autogenerate()
    environment.autogenerate()
    environment.upgrade()
    run_script(url, "CREATE TABLE relayer_future (id integer); UPDATE relayer_schema SET version = 99")
    Table("relayer_outbox", environment.metadata, Column("seq", Text))
    assert is_empty(environment.autogenerate())


def test_the_applications_own_table_may_have_our_prefix(environment):
    environment.metadata, environment.options = MetaData(), autogenerate()
    Table("relayer_fees", environment.metadata, Column("cents", Integer))
    assert "create_table('relayer_fees'" in environment.autogenerate()
    environment.upgrade()
    assert is_empty(environment.autogenerate())


def test_alembic_check_fails_until_our_tables_are_migrated(environment):
    environment.metadata, environment.options = MetaData(), autogenerate()
    with pytest.raises(CommandError, match="migrate_relayer_tables"):
        command.check(environment.config())
    environment.autogenerate()
    environment.upgrade()
    command.check(environment.config())


def test_the_applications_own_hooks_still_run(environment, url):
    run_script(url, "CREATE TABLE legacy (id integer)")
    seen = []
    environment.metadata = customers(MetaData())
    environment.options = autogenerate(
        include_object=lambda item, name, *_: name != "legacy",
        render_item=lambda kind, item, context: kind == "type" and isinstance(item, Text) and "sa.UnicodeText()",
        process_revision_directives=lambda context, revision, scripts: seen.extend(scripts[0].upgrade_ops.as_diffs()),
    )
    revision = environment.autogenerate()
    assert "legacy" not in revision
    assert "sa.UnicodeText()" in revision
    assert [diff[0] for diff in seen] == ["migrate_relayer_tables", "add_table"]


def test_a_revision_to_be_written_by_hand_stays_empty(environment):
    environment.metadata, environment.options = MetaData(), autogenerate()
    script = command.revision(environment.config(revision_environment="true"))
    assert is_empty((environment.folder / "versions" / script.path).read_text())
