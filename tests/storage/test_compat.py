"""Each private name of SQLAlchemy's that the library relies on does what it did, in the installed version."""

import ast
import asyncio
from functools import partial
from operator import attrgetter
from pathlib import Path
from uuid import uuid4

import pytest
from sqlalchemy import Column, Integer, Text, create_engine, event, inspect, make_url, select, text
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session, sessionmaker
from sqlalchemy.util import greenlet_spawn

from relayer_sagas.storage import compat
from tests.delivery.accounts import Account
from tests.delivery.test_session_set_ups import Basket, Tags

pytestmark = pytest.mark.database  # so that they run on every version of SQLAlchemy


@pytest.fixture
def engine(sqlite_url):
    engine = create_engine(sqlite_url, pool_size=3, max_overflow=2)
    Account.metadata.create_all(engine)
    yield engine
    engine.dispose()


def test_every_member_has_a_test_here():
    members = [each.name for each in ast.parse(Path(compat.__file__).read_text()).body if hasattr(each, "name")]
    assert [name for name in members if f"compat.{name}" not in Path(__file__).read_text()] == []


def test_commits_and_rollbacks_pass_through_the_connection(engine):
    seen = []

    class Noting(compat.InterceptedConnection):
        def around_commit(self, commit):
            seen.append("commit")
            commit()

        def around_rollback(self, roll_back):
            seen.append("rollback")
            roll_back()

    with Noting(engine) as connection:
        for end in (connection.commit, connection.rollback):
            connection.execute(text("SELECT 1"))
            end()
    assert seen == ["commit", "rollback"]


def test_the_drivers_connection_is_reached_and_rolled_back(engine):
    with engine.connect() as connection:
        connection.execute(text("DELETE FROM accounts"))
        driver = compat.driver_of(connection)
        assert driver.in_transaction
        compat.roll_back_driver(connection)
        assert not driver.in_transaction
        connection.invalidate()
        assert compat.driver_of(connection) is None


def test_autocommit_is_seen_however_it_was_set(engine):
    engines = [engine, engine.execution_options(isolation_level="AUTOCOMMIT")]
    engines.append(create_engine(engine.url, isolation_level="AUTOCOMMIT"))
    assert [compat.engine_is_autocommit(each) for each in engines] == [False, True, True]
    for each, expected in zip(engines, [False, True, True], strict=True):
        with each.connect() as connection:
            assert compat.is_autocommit(connection) is expected
        each.dispose()


def test_a_pools_capacity_is_known(engine):
    assert compat.pool_capacity(engine.pool) == 5
    assert compat.pool_capacity(create_engine(engine.url, max_overflow=-1).pool) is None


@pytest.mark.parametrize("nested", [False, True])
def test_a_transaction_is_known_to_be_committing_and_to_have_committed(engine, nested):
    seen = []
    with Session(engine) as session:
        transaction = session.begin_nested() if nested else compat.autobegin(session)

        def look(*_):
            seen.append((compat.is_committing(transaction), compat.has_committed(transaction)))

        event.listen(session, "before_commit", look)
        event.listen(session, "after_commit", look)
        look()
        transaction.commit()
    assert seen == [(False, False), (True, False), (True, True)]


def test_a_sessions_binds_are_listed(engine):
    assert list(compat.binds_of(Session(engine))) == []
    assert set(compat.binds_of(Session(binds={Account: engine}))) == {engine}


def test_an_object_is_seen_as_deleted_and_is_expunged_alone(engine):
    with Session(engine) as session:
        session.add_all([gone := Account(id=1), kept := Account(id=2)])
        session.flush()
        session.delete(gone)
        assert [compat.is_marked_deleted(session, inspect(each)) for each in (gone, kept)] == [True, False]
        compat.expunge_only(session, [inspect(gone)])
        assert list(session) == [kept]


def test_a_types_variants_and_a_statements_kind_are_read():
    other = Text()
    assert compat.variants_of(Integer().with_variant(other, "sqlite")) == {"sqlite": other}
    both = compat.with_variants(Integer().with_variant(Text(), "sqlite"), {"sqlite": other, "mysql": other})
    assert compat.variants_of(both) == {"sqlite": other, "mysql": other}
    statements = (select(Account), select(Account.__table__), text("SELECT 1"))
    assert [compat.is_orm_statement(each) for each in statements] == [True, False, False]


def test_an_async_engine_is_found_from_its_sync_one():
    engine = create_async_engine("sqlite+aiosqlite://")
    assert compat.async_engine_of(engine.sync_engine) is engine


@pytest.mark.direct_connection
@pytest.mark.parametrize("api", ["async"])
def test_asyncpg_names_no_statement_until_it_may_again(postgres_apps, postgres_url):
    app = postgres_apps(make_url(postgres_url).set(drivername="postgresql+asyncpg"))

    def named_after_each(session):
        connection, count = (
            session.connection(),
            "SELECT count(*) FROM pg_prepared_statements WHERE statement = 'SELECT {}'",
        )
        undo = compat.stop_naming_statements(connection.connection.dbapi_connection)
        connection.exec_driver_sql("SELECT 41")
        undo()
        connection.exec_driver_sql("SELECT 42")
        return [connection.exec_driver_sql(count.format(n)).scalar() for n in (41, 42)]

    with app.session() as session:
        assert app.run_sync(session, named_after_each) == [0, 1]


def test_what_one_engine_compiled_serves_the_next(engine):
    event.listen(engine, "do_execute", lambda *_: heard.append(None))
    heard, hits, second = [], [], create_engine(engine.url)
    for each in (engine, second):
        with each.connect() as connection:
            hits.append(connection.execute(select(Account.id)).context.cache_hit.name)
        compat.give_compiled(second, compat.take_compiled(engine))
    second.dispose()
    assert (hits, len(heard)) == (["CACHE_MISS", "CACHE_HIT"], 1)


def test_preparing_calls_before_commit_and_flushes_once_and_leaves_the_commit_to_come(engine):
    seen = []
    with Session(engine) as session:
        event.listen(session, "before_commit", lambda session: seen.append(len(session.new)))
        event.listen(session, "after_commit", lambda session: seen.append("committed"))
        connection = session.connection()
        session.add(Account(id=1))
        compat.prepare_to_commit(session)
        assert (seen, connection.scalar(select(Account.id))) == ([1], 1)
        session.commit()
    assert seen == [1, "committed"]


def test_an_attached_object_is_found_and_its_changes_are_listed(engine):
    with Session(engine, expire_on_commit=False) as session, session.begin():
        session.add(old := Account(id=1))
    with Session(engine) as session:
        compat.attach(session, old)
        assert session.get(Account, 1) is old
        assert not any(compat.changes_of(session))
        old.total += 1
        session.add(new := Account(id=2))
        new_ones, changed, deletes = compat.changes_of(session)
        assert (list(new_ones), list(changed), deletes) == ([inspect(new)], [inspect(old)], False)
        session.delete(old)
        assert compat.changes_of(session)[2]


def test_a_default_that_takes_the_context_is_told_from_one_that_does_not():
    functions = [lambda context: 1, lambda: 1, dict, uuid4, partial(int, "1"), lambda optional=1: 1]
    taking = [compat.takes_context(Column("c", Integer, default=each).default) for each in functions]
    assert taking == [True, False, False, False, False, False]


def test_blocking_code_awaits_through_the_greenlet():
    assert asyncio.run(greenlet_spawn(lambda: compat.wait_for(asyncio.sleep(0, "done")))) == "done"


@pytest.mark.parametrize("target", ["the session", "its class"])
def test_a_listener_is_seen_wherever_it_was_added(target):
    session = sessionmaker()()
    events = attrgetter("before_flush", "after_commit")
    assert not compat.may_have_listeners(events(session.dispatch))
    event.listen(session if target == "the session" else type(session), "after_commit", lambda session: None)
    assert compat.may_have_listeners(events(session.dispatch))


def test_a_connections_options_can_be_taken_back(engine):
    with engine.connect() as connection:
        before = connection.get_execution_options()
        compat.set_options(connection.execution_options(logging_token="x"), before)
        assert "logging_token" not in connection.get_execution_options()


@pytest.mark.filterwarnings("error")
def test_sessions_that_share_a_transaction_each_roll_back(engine):
    heard = []
    with engine.connect() as connection:
        connection.begin()
        sessions = [Session(connection, join_transaction_mode="rollback_only") for _ in range(2)]
        for session in sessions:
            session.execute(text("DELETE FROM accounts"))
            event.listen(session, "after_rollback", heard.append)
        for session in sessions:
            compat.roll_back_session(session)
        assert heard == sessions
        assert not connection.in_transaction()


def test_a_value_put_straight_into_an_object_is_made_mutable():
    basket = Basket()
    basket.__dict__["tags"] = []
    compat.coerce_mutables(inspect(basket), ["tags"])
    assert type(basket.tags) is Tags


def test_a_sessions_connections_are_known_without_asking_for_one(engine):
    with Session(engine) as session, session.begin():
        assert compat.connections_of(session) == set()
        assert {session.connection()} == compat.connections_of(session)


def test_a_querys_values_are_known_and_a_writes_are_left_out(engine):
    with engine.connect() as connection:
        assert compat.values_of_query(connection.execute(select(Account).where(Account.id == 7))) == [7]
        assert compat.values_of_query(connection.execute(Account.__table__.delete().where(Account.id == 7))) == []


def test_a_locking_read_is_known_though_sqlite_does_not_spell_it(engine):
    found = []

    @event.listens_for(engine, "after_cursor_execute")
    def note(connection, cursor, sql, parameters, context, many):
        found.append(compat.lock_of(context.compiled.statement))

    with Session(engine) as session:
        session.get(Account, 1, with_for_update=True)
        session.get(Account, 1, with_for_update={"read": True})
        session.get(Account, 1)
        session.execute(text("SELECT 1"))
    assert found == ["update", "share", None, None]


def test_a_result_can_be_given_other_rows(engine):
    @event.listens_for(engine, "after_cursor_execute")
    def answer(connection, cursor, sql, parameters, context, many):
        compat.replace_rows(context, [(2,), (3,)])

    with engine.connect() as connection:
        assert connection.scalars(text("SELECT 1")).all() == [2, 3]
