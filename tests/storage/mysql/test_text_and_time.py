"""MySQL's defaults fold text, cut it, and round time. None of that may reach an id, a key or a timer."""

from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone

import pytest
from sqlalchemy import (
    Column,
    DateTime,
    ForeignKey,
    ForeignKeyConstraint,
    String,
    Table,
    Text,
    TypeDecorator,
    create_engine,
    select,
)
from sqlalchemy.dialects.mysql import VARCHAR
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from relayer_sagas import ConfigurationError, Relayer, Saga, SagaDocument, SagaState, TenantSagaState, message
from relayer_sagas.migrations import autogenerate
from relayer_sagas.storage.tables import tables_in
from tests.migrations.environment import Environment
from tests.support import mysql
from tests.support.apps import SyncApp

ALIKE = ["resume", "Resume", "résumé", "resume ", "🙂", "🙃"]
OUTBOX = tables_in(None).outbox


@message("words.said", key="word")
@dataclass
class Said:
    word: str


class Trimmed(TypeDecorator):
    impl, cache_ok = String(20), True


def declare(mixin=SagaState, key_type=None, **table_options):
    class Base(DeclarativeBase):
        pass

    class Word(mixin, Base):
        __tablename__, __table_args__ = "words", table_options
        word: Mapped[str] = mapped_column(String(20) if key_type is None else key_type, primary_key=True)
        count: Mapped[int] = mapped_column(default=0)

    if mixin is SagaState:

        class Use(Base):
            __tablename__ = "uses"
            id: Mapped[int] = mapped_column(primary_key=True)
            word: Mapped[str] = mapped_column(String(20), ForeignKey("words.word"))

        Word.uses = relationship(Use)
    return Word


def serve(app, state):
    class Counting(Saga[state, Said]):
        def create(self, message, ctx):
            return state() if issubclass(state, SagaDocument) else state(word=message.word)

        def transition(self, word, message, ctx):
            word.count += 1
            ctx.set_timeout("later", message, after=timedelta(days=1))

    app.consumer("words").saga(Counting()).retry([]).build()
    return app


def say_each_twice(app, state):
    for word in ALIKE * 2:
        app.post(Said(word))
    app.run_until_idle()
    assert [app.sagas.get(state, word).count for word in ALIKE] == [2] * len(ALIKE)
    assert [len(app.sagas.history(state, word)) for word in ALIKE] == [2] * len(ALIKE)
    assert sorted(app.scalars(select(OUTBOX.c.key))) == sorted(ALIKE)


class Tally(SagaDocument, name="tally"):
    count: int = 0


@pytest.mark.parametrize(
    "make", [declare, lambda: declare(key_type=Trimmed), lambda: Tally], ids=["plain", "custom", "doc"]
)
@pytest.mark.parametrize("charset", ["utf8mb4", "utf8mb3"])
def test_keys_that_differ_in_case_accents_or_trailing_spaces_are_different_sagas(mysql_server, make, charset):
    with mysql.scratch_database(mysql_server, f"CHARACTER SET {charset}") as url, closing(SyncApp(url)) as app:
        serve(app, state := make()).create_tables()
        say_each_twice(app, state)


def test_so_are_those_in_tables_that_autogenerate_wrote(mysql_url, tmp_path):
    environment = Environment(tmp_path, mysql_url)
    environment.metadata, environment.options = declare().metadata, {"compare_server_default": True, **autogenerate()}
    environment.autogenerate()
    environment.upgrade()
    environment.metadata = (state := declare()).metadata
    assert "op." not in environment.autogenerate()
    with closing(SyncApp(mysql_url)) as app:
        say_each_twice(serve(app, state), state)


def test_a_key_that_autogenerate_widens_stays_exact(mysql_url, tmp_path):
    environment = Environment(tmp_path, mysql_url)
    for length in (20, 40):
        state = declare(TenantSagaState, String().with_variant(String(length), "mysql"))
        environment.metadata, environment.options = state.metadata, autogenerate()
        environment.autogenerate()
        environment.upgrade()
    with closing(SyncApp(mysql_url)) as app:
        serve(app, state).post(Said("w" * 40), Said("W" * 40), tenant="t")
        app.run_until_idle()
        assert app.scalars(select(state.count)) == [1, 1]


def test_a_key_that_refers_to_a_column_that_folds_is_refused():
    state = declare(TenantSagaState)
    Table("users", state.metadata, Column("email", String(20), primary_key=True))
    state.__table__.append_constraint(ForeignKeyConstraint(["word"], ["users.email"]))
    with pytest.raises(ConfigurationError, match=r"refers to users\.email"):
        serve(Relayer("mysql://nobody@127.0.0.1/none"), state)


def test_so_are_ids_and_tenants(app):
    serve(app, state := declare(TenantSagaState)).create_tables()
    for tenant in ALIKE:
        for id in ALIKE * 2:
            app.post(Said("a"), id=id, tenant=tenant)
    app.run_until_idle()
    assert [app.sagas.get(state, "a", tenant=tenant).count for tenant in ALIKE] == [len(ALIKE)] * len(ALIKE)


def test_the_longest_names_fit_every_index(app):
    class Longest(SagaDocument, name="🙂" * 100):
        pass

    class Keeping(Saga[Longest, Said]):
        def create(self, message, ctx):
            return Longest()

        def transition(self, state, message, ctx):
            ctx.set_timeout("🙂" * 100, message, after=timedelta(days=1))

    app.consumer("c" * 100).saga(Keeping()).ordered().fair().build()
    app.create_tables()
    for last in "🙂🙃":
        long = "🙂" * 254 + last
        app.post(Said(long), id=long, tenant="🙂" * 255, source=long)
    app.run_until_idle()
    assert len(set(app.scalars("SELECT subject FROM relayer_timeouts"))) == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"key_type": String(20, collation="utf8mb4_general_ci")}, "collation utf8mb4_general_ci"),
        ({"key_type": String(20, collation="utf8mb4_bin")}, "trailing spaces"),
        ({"key_type": DateTime}, "whole seconds"),
        ({"key_type": Text}, "String with a length"),
        ({"key_type": VARCHAR(20, charset="ascii")}, "character set"),
        ({"mysql_engine": "MyISAM"}, "no transactions"),
    ],
)
def test_a_state_that_cannot_work_is_refused_when_it_is_built(options, cause):
    with pytest.raises(ConfigurationError, match=cause):
        serve(Relayer("mysql://nobody@127.0.0.1/none"), declare(**options))


@pytest.mark.parametrize("change", ["ENGINE=MyISAM", "MODIFY word VARCHAR(20) COLLATE utf8mb4_general_ci"])
def test_a_stored_table_that_cannot_work_is_refused_with_the_statement_that_mends_it(apps, change):
    state = declare(TenantSagaState)
    app = serve(apps(), state)
    app.create_tables()
    app.execute(f"ALTER TABLE words MODIFY tenant_id VARCHAR(20) COLLATE {collation_of(app)}, {change}")
    app.post(Said("a"), tenant="t")
    with pytest.raises(ConfigurationError, match="ALTER TABLE") as refusal:
        app.run_until_idle()
    app.execute("ALTER" + str(refusal.value).partition("ALTER")[2])
    assert app.run_until_idle() == 1


def collation_of(app):
    return app.scalars("SELECT collation(name) FROM relayer_pauses RIGHT JOIN (SELECT 1) AS one ON true")[0]


@pytest.fixture
def lax(mysql_url):
    """An application on an engine whose sessions are not strict, and are thirteen hours from UTC."""
    engine = create_engine(mysql_url, pool_size=1, connect_args={"init_command": "SET sql_mode='', time_zone='+13:00'"})
    yield SyncApp(engine)
    engine.dispose()


def test_without_strict_mode_a_key_that_is_too_long_is_still_not_cut(lax):
    serve(lax, state := declare()).create_tables()
    lax.post(Said("w" * 21), Said("w" * 20))
    lax.run_until_idle()
    assert [each.error_type for each in lax.dead_letters.find()] == ["DataError"]
    assert lax.sagas.get(state, "w" * 20).count == 1


def test_the_application_gets_its_connection_back_as_it_was(lax):
    settings = "SELECT concat_ws(' ', @@sql_mode, @@wait_timeout, @@innodb_lock_wait_timeout, connection_id())"
    serve(lax, declare()).create_tables()
    lax.execute("SET sql_mode = 'NO_ZERO_DATE', wait_timeout = 1234")
    before = lax.scalars(settings)
    lax.post(Said("a"))
    lax.run_until_idle()
    assert lax.scalars(settings) == before


def test_times_keep_their_microseconds_whatever_the_sessions_zone(lax):
    serve(lax, state := declare()).create_tables()
    at = datetime(2999, 1, 1, 9, 0, 0, 123456, timezone(timedelta(hours=-5)))
    lax.post(Said("later"), at=at)
    assert lax.scalars(select(OUTBOX.c.due_at)) == [at]
    lax.post(Said("now"))
    lax.execute("INSERT INTO words (word, count) VALUES ('by hand', 0)")
    assert lax.run_until_idle() == 1
    for word in ("now", "by hand"):
        assert abs(lax.sagas.get(state, word).saga_updated_at - datetime.now(UTC)) < timedelta(minutes=10)
