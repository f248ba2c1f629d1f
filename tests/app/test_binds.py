"""What an application can be given for its database, and what it says when that is wrong."""

import subprocess
import sys
import traceback

import pytest
from sqlalchemy import create_engine, event, insert, inspect, text
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from relayer_sagas import ConfigurationError, DatabaseUnavailableError, MessageError, Outcome, Relayer
from tests.delivery.shop import Base, Counting, Note, Order, Ping, Pong, Step, deliver, note, notes, open_shop, outbox
from tests.support.apps import Apps, SyncApp, together
from tests.support.processes import free_port, wait_until


@pytest.fixture
def engine(url):
    engine = create_engine(url)
    yield engine
    engine.dispose()


def test_an_engine_is_used_as_it_is_and_left_open(engine):
    app = SyncApp(engine)
    open_shop(app, app.consumer("orders").saga(Counting()))
    app.post(Step(1), Step(1))
    assert app.run_until_idle() == 2
    pool = engine.pool
    app.close()
    assert app.engine is engine and engine.pool is pool and pool.checkedout() == 0
    assert app.sagas.get(Order, 1).count == 2


def test_a_delivery_gets_the_sessionmakers_class_options_and_listeners(engine):
    class ShopSession(Session):
        def write(self, text):
            self.add(Note(text=f"{text} for {self.info['shop']}"))

    maker = sessionmaker(engine, class_=ShopSession, autoflush=False, info={"shop": "acme"})
    app = SyncApp(maker)

    @event.listens_for(maker, "before_commit")
    def announce(session):
        if session.info.get("announces"):
            app.send(session, Pong("from the listener"))

    def write(ping: Ping, ctx):
        assert not ctx.session.autoflush
        ctx.session.write(ping.text)
        ctx.session.info["announces"] = True

    assert deliver(open_shop(app, app.consumer("writes").handler(write)), Ping()) is Outcome.APPLIED
    app.run_until_idle()
    assert notes(app) == ["ping for acme", "from the listener"]


def test_a_send_after_a_deliverys_commit_is_refused_and_joins_no_other_delivery(engine):
    maker = sessionmaker(engine)
    app, refusals = SyncApp(maker), []

    @event.listens_for(maker, "after_commit")
    def announce(session):
        try:
            app.send(session, Pong())
        except Exception as error:
            refusals.append(error)

    pipeline = open_shop(app, app.consumer("pings").handler(note))
    assert deliver(pipeline, Ping()) is Outcome.APPLIED
    assert (len(refusals), outbox(app)) == (1, [])


def test_scoped_sessions_and_sessions_on_a_connection_can_send(engine):
    app = SyncApp(engine)
    open_shop(app)
    scoped = scoped_session(sessionmaker(engine))
    app.send(scoped, Pong("scoped"))
    scoped.commit()
    scoped.remove()
    for ending in ("rollback", "commit"):
        with engine.connect() as connection:
            outer = connection.begin()
            with Session(connection) as session, session.begin():
                app.send(session, Pong(ending))
            getattr(outer, ending)()
    app.run_until_idle()
    assert notes(app) == ["scoped", "commit"]


@pytest.mark.parametrize("closed", [False, True])
def test_a_connection_cannot_commit_a_sessions_work_without_its_sends(engine, closed):
    app = SyncApp(engine)
    open_shop(app)
    with engine.connect() as connection:
        connection.begin()
        session = Session(connection)
        session.add(Note(text="mine"))
        app.send(session, Pong())
        session.flush()
        if closed:
            session.close()
        with pytest.raises(MessageError, match=r"session\.commit\(\)"):
            connection.commit()
        connection.rollback()
        session.close()
        with connection.begin(), session.begin():
            app.send(session, Pong("next"))
    app.run_until_idle()
    assert notes(app) == ["next"]


@pytest.mark.parametrize(("mode", "ending"), [("conditional_savepoint", "rollback"), ("create_savepoint", "close")])
def test_a_connection_commits_freely_once_its_session_has_taken_its_sends_back(engine, mode, ending):
    app = SyncApp(engine)
    open_shop(app)
    with engine.begin() as connection:
        connection.execute(insert(Note).values(text="mine"))
        session = Session(connection, join_transaction_mode=mode)
        app.send(session, Pong())
        getattr(session, ending)()
    app.run_until_idle()
    assert notes(app) == ["mine"]


def test_a_session_on_another_database_or_in_autocommit_cannot_send(engine, tmp_path):
    app = SyncApp(engine)
    open_shop(app)
    with pytest.raises(ConfigurationError, match=r"other\.db.*outbox"):
        app.send(Session(create_engine(f"sqlite:///{tmp_path}/other.db")), Pong())
    with pytest.raises(ConfigurationError, match="Session"):
        app.send(engine, Pong())
    automatic = engine.execution_options(isolation_level="AUTOCOMMIT")
    with pytest.raises(ConfigurationError, match="autocommit"), Session(automatic) as session, session.begin():
        app.send(session, Pong())
    assert outbox(app) == []


def test_a_delivery_is_read_committed_whatever_the_engine_says(postgres_url):
    engine = create_engine(postgres_url, isolation_level="SERIALIZABLE")
    app, levels = SyncApp(engine), []

    def look(ping: Ping, ctx):
        levels.append(ctx.session.scalar(text("SHOW transaction_isolation")))

    deliver(open_shop(app, app.consumer("looks").handler(look)), Ping())
    assert levels + app.scalars("SHOW transaction_isolation") == ["read committed", "serializable"]
    engine.dispose()


@pytest.mark.parametrize("schema", ["queue", 'Odd "na:me" {x}'])
def test_the_librarys_tables_can_live_in_a_schema(postgres_apps, schema):
    app, plain = postgres_apps(schema=schema), postgres_apps()
    open_shop(app, app.consumer("orders").saga(Counting(lambda order, step, ctx: ctx.send(Pong()))))
    with plain.session() as session:
        public = plain.run_sync(session, lambda sync: inspect(sync.connection()).get_table_names())
    assert sorted(public) == sorted(Base.metadata.tables)
    open_shop(plain, plain.consumer("orders").saga(Counting()))
    app.post(Step(1))
    assert plain.run_until_idle() == 0
    assert app.run_until_idle() == 2
    assert notes(app) == ["pong"]


@pytest.mark.parametrize("scheme", ["postgres", "postgresql"])
def test_each_spelling_of_a_postgresql_url_works(server_apps, scheme):
    app = server_apps(server_apps.url.replace("postgresql+psycopg", scheme, 1))
    assert deliver(open_shop(app, app.consumer("pings").handler(note)), Ping()) is Outcome.APPLIED


@pytest.mark.parametrize(
    ("bind", "fix"),
    [
        ("user:hunter2@host/db", "Write it like"),
        ("postgresql://user:hunter2@host:port/db", "Write it like"),
        ("oracle://user:hunter2@host/db", "MariaDB or SQLite"),
        ("postgresql+asyncpg://user:hunter2@host/db", "AsyncRelayer"),
        (None, "URL"),
        (sessionmaker(), "bind=engine"),
    ],
    ids=["no scheme", "bad port", "oracle", "async driver", "none", "unbound"],
)
def test_a_wrong_database_is_refused_with_the_fix_and_without_the_password(bind, fix):
    with pytest.raises(ConfigurationError, match=fix) as raised:
        Relayer(bind)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_an_unreachable_database_raises_on_first_use_without_the_password(server_apps, caplog):
    app = server_apps(f"postgresql+psycopg://user:hunter2@127.0.0.1:{free_port()}/shop")
    pipeline = app.consumer("pings").handler(note).build()
    with app.worker():
        assert "keeps trying" in caplog.text
    for use in (lambda: deliver(pipeline, Ping()), app.run_until_idle, app.create_tables):
        with pytest.raises(DatabaseUnavailableError, match=r"127\.0\.0\.1") as raised:
            use()
        assert "hunter2" not in "".join(traceback.format_exception(raised.value)) + caplog.text


def test_importing_the_library_loads_no_dialect():
    program = (
        "import sys, relayer_sagas; print([name for name in sys.modules if name.startswith('sqlalchemy.dialects.')])"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "postgresql" not in loaded and "sqlite" not in loaded


def test_a_missing_driver_names_the_extra():
    program = (
        "import sys; sys.modules['psycopg'] = None\n"
        "from relayer_sagas import Relayer; Relayer('postgresql://127.0.0.1/shop').engine"
    )
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "'postgres' extra" in errors.splitlines()[-1]


def test_without_tables_every_use_names_the_fix(app):
    pipeline = app.consumer("pings").handler(note).build()
    uses = (app.run_until_idle, app.worker().run, app.dead_letters.find, lambda: deliver(pipeline, Ping()))
    for use in (*uses, lambda: app.post(Ping())):
        with pytest.raises(ConfigurationError, match=r"create_tables\(\).*alembic"):
            use()


def test_a_missing_state_table_is_named_at_start_up(app):
    app.create_tables()
    app.consumer("orders").saga(Counting()).build()
    with pytest.raises(ConfigurationError, match="no table 'orders'"):
        app.worker().run()


def test_a_newer_schema_is_accepted_only_if_it_is_compatible(apps):
    first, second, third = apps(), apps(), apps()
    first.create_tables()
    first.execute("UPDATE relayer_schema SET version = 99")
    assert second.run_until_idle() == 0
    first.execute("UPDATE relayer_schema SET compatible_from = 99")
    with pytest.raises(ConfigurationError, match="Upgrade relayer-sagas"):
        third.run_until_idle()


def test_several_processes_may_create_the_tables_at_once(apps):
    several = [apps() for _ in range(4)]
    for app in several:
        app.consumer("orders").saga(Counting()).build()
    together(*(app.create_tables for app in several))
    assert several[0].scalars("SELECT count(*) FROM relayer_schema") == [1]


def test_an_in_memory_database_is_the_same_for_every_thread(api):
    with Apps("sqlite:///:memory:", api, "") as apps:
        app, other = apps(), apps()
        open_shop(app)
        open_shop(other)
        with app.worker():
            app.post(Pong())
            wait_until(lambda: notes(app) == ["pong"])
        assert notes(other) == []
