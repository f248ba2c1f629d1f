"""Servers and connections that are set up in other ways, restart, or close what is idle."""

from contextlib import closing
from datetime import timedelta

import pytest
from cryptography.fernet import Fernet
from sqlalchemy import create_engine, event, inspect, make_url

from relayer_sagas import ConfigurationError, DatabaseUnavailableError, Relayer
from relayer_sagas.migrations.steps import LATEST
from relayer_sagas.storage.tables import tables_in
from relayer_sagas.testing import Harness, explore
from tests.delivery.shop import Ping, note, notes, open_shop, outbox
from tests.flows import travel
from tests.migrations.environment import Environment, describe
from tests.support import mysql
from tests.support.apps import Apps, SyncApp, together
from tests.support.postgres import with_parts
from tests.support.processes import wait_until
from tests.support.proxy import Proxy

POLL = timedelta(milliseconds=50)


def serve(app, handler=note):
    open_shop(app, app.consumer("pings").handler(handler).retry([]))
    return app


def test_the_tables_have_every_column_that_the_code_knows(mysql_url):
    with closing(Relayer(mysql_url)) as app:
        app.create_tables()
        inspector = inspect(app.engine)
        for name, table in tables_in(None).metadata.tables.items():
            stored = {each["name"]: each["nullable"] for each in inspector.get_columns(name)}
            assert stored.items() >= {each.name: each.nullable for each in table.columns}.items()
            assert inspector.get_pk_constraint(name)["constrained_columns"] == table.primary_key.columns.keys()


@pytest.mark.parametrize("by", ["alembic", "create_tables"])
def test_a_migration_that_was_cut_short_is_run_again(mysql_url, tmp_path, by):
    def cut(connection, cursor, statement, *_):
        if "relayer_children" in statement:
            raise KeyboardInterrupt

    with closing(Relayer(mysql_url)) as app:
        event.listen(app.engine, "before_cursor_execute", cut)
        with pytest.raises(KeyboardInterrupt):
            app.create_tables()
    assert 0 < len(describe(mysql_url)) < 15
    environment = Environment(tmp_path, mysql_url)
    environment.write(f"migrate(0, {LATEST})")
    with closing(SyncApp(mysql_url)) as app:
        environment.upgrade() if by == "alembic" else app.create_tables()
        assert (len(describe(mysql_url)), app.scalars("SELECT version FROM relayer_schema")) == (15, [LATEST])


def test_several_processes_may_create_the_tables_at_once(apps):
    together(*(apps().create_tables for _ in range(3)))
    assert apps().scalars("SELECT version FROM relayer_schema") == [LATEST]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"connect_args": {"charset": "utf8mb3"}}, "charset=utf8mb4"),
        ({"connect_args": {"client_flag": 0}}, "FOUND_ROWS"),
        ({"connect_args": {"autocommit": True}}, "autocommit"),
        ({"execution_options": {"schema_translate_map": {None: "other"}}}, "schema_translate_map"),
    ],
)
def test_a_connection_that_cannot_keep_the_guarantees_is_refused(mysql_url, options, cause):
    engine = create_engine(mysql_url, **options)
    with pytest.raises(ConfigurationError, match=cause):
        Relayer(engine).create_tables()
    engine.dispose()


def test_the_largest_body_fits_a_packet_and_a_limit_that_would_not_is_refused(apps):
    app = apps(encryption_keys=[Fernet.generate_key()])
    sizes = []

    def measure(ping: Ping, ctx):
        sizes.append(len(ping.text))

    serve(app, measure).post(*[Ping("'" * (4 * 2**20 - 100))] * 3)
    app.run_until_idle()
    assert sizes == [4 * 2**20 - 100] * 3
    with pytest.raises(ConfigurationError, match="max_allowed_packet"):
        apps(max_body_size=2**29).create_tables()


@pytest.mark.parametrize("parts", [{"password": "wrong"}, {"database": "no_such_database"}])
def test_a_worker_that_is_refused_says_so_and_does_not_wait(apps, mysql_url, parts):
    app = apps(with_parts(mysql_url, **parts))
    app.consumer("pings").handler(note).build()
    # Without TLS, asyncmy declines to send MySQL a password at all.
    with pytest.raises(DatabaseUnavailableError, match=r"Access denied|Unknown database|Public key"), app.worker():
        pass


def test_a_mariadb_url_works_on_a_mariadb(apps, mysql_url):
    is_mariadb = "MariaDB" in mysql.execute(mysql_url, "SELECT version()")[0][0]
    app = apps(make_url(mysql_url).set(drivername="mariadb" if is_mariadb else "mysql"))
    travel.serve(app, travel.Approving(), lambda consumer: consumer.ordered().batch(4))
    assert travel.run(app, travel.Requested(), travel.Approved()).is_completed


@pytest.mark.parametrize("is_async", [False, True])
def test_the_harness_works_in_a_database_of_its_own_and_the_explorer_refuses(mysql_url, is_async):
    with Apps("sqlite://", "async" if is_async else "sync", "") as apps:
        app = apps()
        app.consumer("trips").saga(travel.Approving()).build()
        with Harness(app.real, url=mysql_url) as harness:
            name = app.real.engine.url.database
            harness.send(travel.Requested())
            harness.advance(timedelta(days=4))
            assert harness.state(travel.Trip, 1).saga_status == "rejected"
        assert (name,) not in mysql.execute(mysql_url, "SHOW DATABASES")
        with pytest.raises(ConfigurationError, match="Leave url= out"):
            explore(app.real, [travel.Requested()], url=mysql_url)


def test_a_worker_outlives_idle_timeouts_a_read_only_spell_a_crash_and_a_lost_commit(own_mysql, api, caplog):
    own_mysql.execute("SET GLOBAL wait_timeout = 1")
    sessions = "SELECT id FROM information_schema.processlist WHERE user = 'app'"
    with Proxy(own_mysql.url) as proxy, Apps(proxy.url, api, "") as apps:
        app, direct = serve(apps()), apps(own_mysql.url)
        direct.consumer("pings").handler(note).build()
        wait_until(lambda: not own_mysql.execute(sessions))
        app.post(Ping("after idling"))

        own_mysql.execute("SET GLOBAL read_only = ON")
        with app.worker(poll_interval=POLL, lease=timedelta(seconds=1)):
            wait_until(lambda: "read-only" in caplog.text)
            own_mysql.execute("SET GLOBAL read_only = OFF")
            wait_until(lambda: len(notes(direct)) == 1)

            own_mysql.restart("immediate")
            lost = proxy.lose_commit_reply(after="notes")
            direct.post(Ping("after the crash"))
            assert lost.wait(30)
            direct.post(Ping("last"))
            wait_until(lambda: not outbox(direct))
        assert (sorted(notes(direct)), direct.dead_letters.find()) == (["after idling", "after the crash", "last"], [])
