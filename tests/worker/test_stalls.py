"""A worker whose handlers hang, that freezes or dies, or that starts in bad circumstances."""

import signal
import threading
from datetime import timedelta

import pytest
from sqlalchemy import create_engine, event, text

from relayer_sagas import ConfigurationError, DatabaseUnavailableError
from relayer_sagas.operations import Operations
from relayer_sagas.storage.slot import ConnectionSlot
from relayer_sagas.worker import supervisor
from tests.delivery.shop import Counting, Ping, Pong, Step, deliver, expire_claims, note, notes, open_shop, outbox
from tests.support.apps import Apps, Barrier, Event, SyncApp, together
from tests.support.internals import claim, database_of, runner_of
from tests.support.postgres import connect, with_parts
from tests.support.processes import wait_until
from tests.support.proxy import Proxy

POLL = timedelta(milliseconds=20)
LEASE = timedelta(seconds=1)


def test_a_worker_goes_on_past_any_number_of_hung_handlers_and_says_that_it_needs_a_restart(postgres_url):
    engine = create_engine(postgres_url, pool_size=24, max_overflow=0, pool_timeout=1)
    app, watcher, ends = SyncApp(engine), SyncApp(postgres_url), threading.Event()

    def hang(ping: Ping, ctx):
        ends.wait(60)

    open_shop(app, app.consumer("pings").handler(hang).time_limit(timedelta(milliseconds=200)).retry([]))
    app.post(*[Ping()] * 96)
    try:
        with app.worker(concurrency=24):
            wait_until(lambda: len(watcher.dead_letters.find(limit=100)) == 96)
            app.post(Pong())
            wait_until(lambda: notes(watcher))
            assert "Restart the worker" in "".join(Operations(app).health().problems)
    finally:
        ends.set()
        engine.dispose()
        watcher.close()


def test_a_batch_that_was_left_behind_commits_nothing_when_it_wakes(url):
    app, hung, wakes = SyncApp(url), [], Event()

    def hang_once(ping: Ping, ctx):
        if not hung:
            hung.append(threading.current_thread())
            wakes.wait()
        note(ping, ctx)

    open_shop(app, app.consumer("pings").handler(hang_once).time_limit(timedelta(milliseconds=200)).batch(8))
    app.post(Ping(), Ping())
    with app.worker(concurrency=1):
        wait_until(lambda: Operations(app).health().warnings)
    wakes.set()
    hung[0].join(20)
    assert (notes(app), len(outbox(app))) == ([], 2)
    app.close()


@pytest.mark.parametrize("blocks_its_loop", [False, True])
def test_an_outside_call_keeps_its_claim_for_as_long_as_it_runs(apps, blocks_its_loop):
    app, other, calls, returns = apps(), SyncApp(apps.url), [], Event()

    def call(ping: Ping, ctx):
        calls.append(ping)
        # On SQLite, a blocked loop may hold the one lock, and then no other worker can claim either.
        threading.Event.wait(returns, 20) if blocks_its_loop and apps.is_postgres else returns.wait()

    open_shop(app, app.consumer("pings").handler(call, transaction=False))
    other.consumer("pings").handler(call, transaction=False).build()
    app.post(Ping())
    with app.worker(lease=LEASE):
        wait_until(lambda: calls)
        first = outbox(other)[0].claimed_until
        wait_until(lambda: other.run_until_idle() or outbox(other)[0].claimed_until > first + LEASE, timeout=10)
        returns.set()
        wait_until(lambda: not outbox(other))
    assert len(calls) == 1
    other.close()


def test_a_worker_does_not_take_over_its_own_outside_call_after_an_outage(server_app):
    app, calls, returns = server_app, [], Event()

    def call(ping: Ping, ctx):
        calls.append(ping)
        returns.wait()

    open_shop(app, app.consumer("pings").handler(call, transaction=False))
    app.post(Ping())
    with app.worker(poll_interval=POLL, lease=timedelta(minutes=1)):
        wait_until(lambda: calls)
        expire_claims(app)
        wait_until(lambda: outbox(app)[0].starts is not None)
        app.post(Pong())
        wait_until(lambda: notes(app))
        returns.set()
        wait_until(lambda: not outbox(app))
    assert len(calls) == 1


def test_a_takeover_is_void_if_the_first_worker_renews_in_time(url):
    app, calls, returns = SyncApp(url), [], Event()

    def call(ping: Ping, ctx):
        calls.append(ping)
        len(calls) == 1 and returns.wait()

    other = SyncApp(url)
    open_shop(app, app.consumer("pings").handler(call, transaction=False))
    other.consumer("pings").handler(call, transaction=False).build()
    app.post(Ping())
    with app.worker(poll_interval=timedelta(hours=1), lease=LEASE), ConnectionSlot(database_of(other)) as slot:
        wait_until(lambda: calls)
        [taken] = wait_until(lambda: expire_claims(other) or claim(slot, "pings", 1, 3600))
        wait_until(lambda: outbox(other)[0].claimed_until < taken.taken_until)
        assert runner_of(other, "pings").process(slot, [taken]) == [None]
        returns.set()
    assert (len(calls), outbox(other)) == (1, [])
    app.close()
    other.close()


def test_outside_calls_that_a_dead_worker_left_run_again_side_by_side(server_app):
    app, all_four = server_app, Barrier(4)

    def call(ping: Ping, ctx):
        all_four.wait()

    open_shop(app, app.consumer("pings").handler(call, transaction=False).retry([]))
    app.post(*[Ping()] * 4)
    app.execute("UPDATE relayer_outbox SET claim = 1, claimed_until = now()")
    with app.worker():
        wait_until(lambda: not outbox(app))
    assert app.dead_letters.find() == []


OUTSIDE = """
import os, signal, sys
from datetime import timedelta
from sqlalchemy import event
from tests.delivery.shop import Ping
from tests.support.apps import SyncApp

url, freezes_after = sys.argv[1:]
app = SyncApp(url)

def call(ping: Ping, ctx):
    os.kill(os.getpid(), signal.SIGKILL)

@event.listens_for(app.engine, "after_cursor_execute")
def freeze(connection, cursor, sql, *rest):
    if freezes_after in sql:
        print("frozen")
        os.kill(os.getpid(), signal.SIGSTOP)

limit = timedelta(seconds=300 if freezes_after == "nothing" else 0.3)
app.consumer("pings").handler(call, transaction=False).time_limit(limit).build()
app.worker(lease=timedelta(seconds=1)).run()
"""


def take_over(url, processes, freezes_after, wait):
    app = SyncApp(url)
    open_shop(app, app.consumer("pings").handler(note, transaction=False))
    app.post(Ping())
    wait(processes.python("-c", OUTSIDE, url, freezes_after))
    wait_until(app.run_until_idle, interval=0.1)
    assert notes(app) == ["ping"]
    app.close()


def test_an_outside_call_whose_worker_is_killed_runs_again_after_the_lease(url, processes):
    take_over(url, processes, "nothing", lambda worker: worker.wait() == -signal.SIGKILL or pytest.fail(worker.output))


def test_a_worker_that_freezes_before_an_outside_call_loses_its_locks(postgres_url, processes):
    take_over(postgres_url, processes, "relayer_inbox", lambda worker: worker.wait_for_output("frozen"))


def test_every_transaction_is_bounded_and_no_large_body_travels_with_a_lock(postgres_url):
    app, unbounded, locked_bodies = SyncApp(postgres_url), [], []

    def fail(ping: Ping, ctx):
        raise ValueError

    open_shop(app, app.consumer("pings").handler(fail).handler(note).retry([]))
    app.post(Ping("x" * 3_000_000), Ping("y" * 10_000))

    @event.listens_for(app.engine, "after_cursor_execute")
    def inspect(connection, cursor, sql, parameters, *rest):
        asked = "SELECT current_setting('idle_in_transaction_session_timeout'), pg_current_xact_id_if_assigned()"
        limit, has_written = connection.connection.driver_connection.execute(asked).fetchone()
        result = cursor.pgresult
        cells = [result.get_value(row, column) for row in range(result.ntuples) for column in range(result.nfields)]
        if limit == "0":
            unbounded.append(sql)
        if has_written and len(str(parameters)) + sum(len(cell or b"") for cell in cells) > 9000:
            locked_bodies.append(sql)

    app.run_until_idle()
    assert (unbounded, locked_bodies) == ([], [])
    assert [len(letter.envelope.body) // 1000 for letter in app.dead_letters.find()] == [3000, 10]
    app.close()


@pytest.mark.direct_connection
@pytest.mark.parametrize("hiding", ["role = {owner}", "track_activities = off"])
def test_a_long_statement_that_the_server_does_not_show_is_left_to_run(postgres_url, monkeypatch, hiding):
    monkeypatch.setattr(supervisor, "SILENCE_SECONDS", 0.5)
    name, runs = postgres_url.rpartition("/")[2], []
    login, owner = f"{name}_login", f"{name}_owner"

    def slow(ping: Ping, ctx):
        runs.append(ping)
        ctx.session.execute(text("SELECT pg_sleep(1.3)"))
        note(ping, ctx)

    with connect(postgres_url) as admin:
        admin.execute(f"CREATE ROLE {owner}; CREATE ROLE {login} LOGIN PASSWORD 'x' IN ROLE {owner}")
        try:
            admin.execute(f"GRANT ALL ON SCHEMA public TO {owner}; ALTER ROLE {login} SET {hiding.format(owner=owner)}")
            app = SyncApp(with_parts(postgres_url, username=login, password="x"))
            open_shop(app, app.consumer("pings").handler(slow).retry([]))
            app.post(Ping())
            with app.worker():
                wait_until(lambda: not outbox(app))
            assert (len(runs), notes(app)) == (1, ["ping"])
            app.close()
        finally:
            admin.execute(f"DROP OWNED BY {owner}, {login}; DROP ROLE {login}, {owner}")


def test_a_state_that_lacks_a_column_is_refused_before_any_attempt(apps):
    first, app = apps(), apps()
    open_shop(first, first.consumer("orders").saga(Counting()))
    pipeline = app.consumer("orders").saga(Counting()).build()
    first.execute("ALTER TABLE orders DROP COLUMN count")
    first.post(Step(1))
    for start in (app.worker().run, app.run_until_idle, lambda: deliver(pipeline, Step(2))):
        with pytest.raises(ConfigurationError, match=r"'orders' .* lacks the columns count\. Migrate it"):
            start()
    assert [row.attempts for row in outbox(first)] == [0]


def test_a_sqlite_that_is_too_old_is_refused(sqlite_url):
    app = SyncApp(sqlite_url)
    open_shop(app)
    app.engine.dialect.server_version_info = (3, 34, 1)
    with pytest.raises(ConfigurationError, match=r"SQLite 3\.34\.1, and delivering needs 3\.35"):
        app.worker().run()
    app.close()


@pytest.mark.direct_connection
@pytest.mark.parametrize("driver", ["psycopg_async", "asyncpg"])
def test_a_urls_options_work_or_are_refused_by_name(postgres_url, driver):
    url = with_parts(postgres_url, drivername=f"postgresql+{driver}")
    with Apps(postgres_url, "async", "") as apps:
        open_shop(apps(f"{url}?sslmode=prefer"))
        with pytest.raises(ConfigurationError, match="sslmood"):
            apps(f"{url}?sslmood=prefer").create_tables()


@pytest.mark.direct_connection
@pytest.mark.parametrize("wrong", [{"database": "no_such_one"}, {"username": "no_such_one"}])
def test_a_database_or_a_login_that_does_not_exist_is_not_waited_for(server_apps, postgres_url, wrong):
    app = server_apps(with_parts(postgres_url, **wrong))
    app.consumer("pings").handler(note).build()
    with pytest.raises(DatabaseUnavailableError, match="no_such_one"):
        app.worker().run()


def test_a_worker_waits_for_a_database_that_is_down_at_its_start(server_apps, direct_postgres_url):
    direct = server_apps(direct_postgres_url)
    open_shop(direct, direct.consumer("pings").handler(note))
    direct.post(Ping())
    with Proxy(direct_postgres_url) as proxy:
        proxy.refuse()
        app = server_apps(proxy.url)
        app.consumer("pings").handler(note).build()
        with app.worker(poll_interval=POLL):
            proxy.accept()
            wait_until(lambda: notes(direct))


def test_a_wrong_set_up_that_an_outage_hid_stops_the_worker(server_apps, direct_postgres_url, caplog):
    with Proxy(direct_postgres_url) as proxy:
        proxy.refuse()
        app = server_apps(proxy.url)
        app.consumer("pings").handler(note).build()
        with pytest.raises(ConfigurationError, match="no relayer tables"):
            together(app.worker().run, lambda: (wait_until(lambda: "keeps trying" in caplog.text), proxy.accept()))


@pytest.mark.direct_connection
def test_a_worker_ends_a_silent_transaction_that_the_server_has_stopped_timing(postgres_app, postgres_url, monkeypatch):
    monkeypatch.setattr("relayer_sagas.worker.upkeep._PATROL_SECONDS", 0.1)
    app, frozen = postgres_app, SyncApp(postgres_url)
    open_shop(app, app.consumer("pings").handler(note))
    app.post(Ping())
    with ConnectionSlot(database_of(frozen)) as slot, connect(postgres_url, autocommit=False) as bystander:
        bystander.execute("SELECT 1")
        connection = slot.connect()
        slot.database.dialect.limit_time(connection, 0.1)
        connection.execute(text("SELECT 1 FROM relayer_outbox FOR UPDATE"))
        pgconn = connection.connection.driver_connection.pgconn
        pgconn.send_flush_request()  # as psycopg does after executemany
        pgconn.flush()
        with app.worker(poll_interval=POLL):
            wait_until(lambda: notes(app), timeout=15)
        connection.severed = True
        assert bystander.execute("SELECT 2").fetchone() == (2,)
    frozen.close()
