"""What a worker does behind a pooler, after a failover, and on a connection that goes silent."""

import asyncio
import signal
import threading
import time
from dataclasses import dataclass
from datetime import timedelta

import pytest
from sqlalchemy import create_engine, event, text

from relayer_sagas import DatabaseUnavailableError, Envelope, Outcome, message
from relayer_sagas.worker import supervisor, upkeep
from tests.delivery.shop import once
from tests.support.apps import Apps, Event, SyncApp, sleep
from tests.support.postgres import connect, with_parts
from tests.support.processes import wait_until
from tests.support.proxy import Proxy

POLL = timedelta(milliseconds=50)
LEASE = timedelta(seconds=1)
SLACK = 5  # seconds past a stated bound, for a busy machine to reconnect and deliver


@message("notes.written", key="number")
@dataclass
class Note:
    number: int


on_psycopg = pytest.mark.parametrize("notebook", ["sync-psycopg", "async-psycopg_async"], indirect=True)


@pytest.fixture(params=["sync-psycopg", "async-psycopg_async", "async-asyncpg"])
def notebook(request):
    """Makes an application whose handler calls `before()`, then stores its note with the attempt's number."""
    api, driver = request.param.split("-")
    with Apps("postgresql://", api, request.node.name) as apps:
        yield lambda url, before=lambda: None: equip(apps(with_parts(url, drivername=f"postgresql+{driver}")), before)


def equip(app, before=lambda: None, time_limit=timedelta(minutes=5)):
    def store(note: Note, ctx):
        before()
        ctx.session.execute(text("INSERT INTO notes VALUES (:n, :attempt)"), {"n": note.number, "attempt": ctx.attempt})

    # With no retries, an attempt that is spent leaves a dead letter in place of a note.
    app.pipeline = app.consumer("notebook").handler(store).retry(delays=[]).time_limit(time_limit).build()
    app.create_tables()
    app.execute("CREATE TABLE IF NOT EXISTS notes (number int, attempt int)")
    return app


def await_notes(url, count, timeout=20):
    """Wait for notes 0 to `count` - 1, and check that each was stored once, at the first attempt."""
    with connect(url) as connection:
        wait_until(lambda: connection.execute("SELECT count(*) FROM notes").fetchone()[0] >= count, timeout=timeout)
        assert connection.execute("SELECT * FROM notes ORDER BY 1").fetchall() == [(n, 1) for n in range(count)]


@pytest.fixture
def proxy(direct_postgres_url):
    with Proxy(direct_postgres_url) as proxy:
        yield proxy


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(supervisor, "SILENCE_SECONDS", 0.7)


@on_psycopg
def test_behind_pgbouncer_each_poll_finds_what_another_process_sent(notebook, pgbouncer, direct_postgres_url):
    pooled, handled = pgbouncer.route(direct_postgres_url), threading.Semaphore(0)
    app, sender = notebook(pooled, before=handled.release), notebook(pooled)
    with app.worker(poll_interval=timedelta(milliseconds=5)):
        # Each note needs a poll of its own, and there are enough of each statement that a driver would prepare it.
        # The deadline is for 0.2 s of polls. At the default interval they would take 20 s.
        deadline = time.monotonic() + 9
        for number in range(40):
            sender.post(Note(number))
            assert handled.acquire(timeout=deadline - time.monotonic()), f"Only {number} notes were found."
        await_notes(direct_postgres_url, 40)


@on_psycopg
def test_behind_pgbouncer_no_setting_is_left_for_other_clients(notebook, pgbouncer, direct_postgres_url):
    pooled = pgbouncer.route(direct_postgres_url)
    app = notebook(pooled)
    app.post(*map(Note, range(10)))
    with app.worker(poll_interval=POLL):
        await_notes(direct_postgres_url, 10)
    left_behind = "SELECT name FROM pg_settings WHERE source = 'session' UNION SELECT pg_listening_channels()"
    with connect(pooled) as connection:
        seen = {name for _ in range(20) for (name,) in connection.execute(left_behind)}
    assert seen <= {"client_encoding", "application_name"}  # PgBouncer sets these itself.


def test_a_read_only_server_is_an_outage_that_ends_with_its_promotion(notebook, own_postgres, caplog):
    with own_postgres.standby() as standby, Proxy(own_postgres.url) as proxy:
        app = notebook(proxy.url)
        with app.worker(poll_interval=POLL, lease=LEASE):
            app.post(Note(0))
            await_notes(own_postgres.url, 1)
            proxy.target = ("127.0.0.1", standby.port)
            proxy.cut()
            with pytest.raises(DatabaseUnavailableError, match="read-only"):
                app.pipeline.deliver(Envelope.of(Note(1)))
            notebook(own_postgres.url).post(Note(1))
            own_postgres.stop("immediate")
            standby.promote()
            await_notes(standby.url, 2)
    assert "unexpected error" not in caplog.text


def test_pooled_connections_to_a_read_only_server_are_replaced(notebook, own_postgres):
    with own_postgres.standby() as standby, Proxy(own_postgres.url) as proxy:
        app = notebook(proxy.url)
        proxy.target = ("127.0.0.1", standby.port)
        proxy.cut()
        with pytest.raises(Exception, match=r"(?i)connection"):
            app.scalars("SELECT 1")
        with app.session() as first, app.session() as second, app.session() as third, app.session() as fourth:
            for session in (first, second, third, fourth):
                assert session.scalar(text("SELECT pg_is_in_recovery()"))
        # As when a name moves to the new primary: the old connections stay open, and only new ones can write.
        proxy.target = ("127.0.0.1", own_postgres.port)
        wait_until(lambda: standby.execute("SELECT to_regclass('notes')") != [(None,)])
        assert app.pipeline.deliver(Envelope.of(Note(0))) is Outcome.APPLIED
        await_notes(own_postgres.url, 1)


def test_an_idle_worker_replaces_its_silent_connections(notebook, proxy, direct_postgres_url, impatient):
    app, sender = notebook(proxy.url), notebook(direct_postgres_url)
    with app.worker(poll_interval=POLL, lease=LEASE):
        sender.post(Note(0))
        await_notes(direct_postgres_url, 1)
        assert proxy.silence()
        sender.post(Note(1))
        await_notes(direct_postgres_url, 2)


def test_an_idle_workers_silent_connection_is_replaced_within_the_stated_eleven_seconds(proxy, direct_postgres_url):
    """The one test that waits out the real bound, which `impatient` shortens for the others."""
    app, sender = equip(SyncApp(proxy.url)), equip(SyncApp(direct_postgres_url))
    with app.worker(concurrency=1, poll_interval=POLL):
        trips = proxy.round_trips
        wait_until(lambda: proxy.round_trips > trips + 30)  # it is polling
        assert proxy.silence()
        sender.post(Note(0))
        await_notes(direct_postgres_url, 1, timeout=11 + SLACK)
        proxy.cut()  # or the stop waits for the other silent connections
    app.close()
    sender.close()


def test_a_silent_connection_is_replaced_a_second_past_a_shorter_time_limit(proxy, direct_postgres_url):
    silence = once(proxy.silence)
    app = equip(SyncApp(proxy.url), before=silence, time_limit=timedelta(seconds=1))
    app.post(Note(0))
    with app.worker(concurrency=1, poll_interval=POLL, lease=LEASE):
        await_notes(direct_postgres_url, 1, timeout=1 + 1 + SLACK)
        proxy.cut()  # or the stop waits for the other silent connections
    app.close()


def test_silence_during_a_delivery_frees_its_locks_and_spends_no_attempt(
    notebook, proxy, direct_postgres_url, impatient
):
    silences = [proxy.silence]
    app = notebook(proxy.url, before=lambda: silences and silences.pop()())
    app.post(Note(0))
    with app.worker(poll_interval=POLL, lease=LEASE):
        await_notes(direct_postgres_url, 1)
    assert not silences


def test_silence_while_a_connection_is_being_set_up_is_noticed(notebook, proxy, direct_postgres_url, impatient):
    app, sender = notebook(proxy.url), notebook(direct_postgres_url)
    silenced = Event()

    def silence_the_new_connection(*_):
        if armed and "relayer-executor" in running_as():
            armed.clear()
            proxy.silence()
            silenced.set()

    armed = []
    event.listen(getattr(app.engine, "sync_engine", app.engine), "connect", silence_the_new_connection, insert=True)
    with app.worker(poll_interval=POLL, lease=LEASE):
        armed.append(True)
        proxy.cut()
        silenced.wait()
        sender.post(Note(0))
        await_notes(direct_postgres_url, 1)


def test_silence_during_the_ping_of_an_engine_that_pings_is_noticed(proxy, direct_postgres_url, impatient):
    engine = create_engine(proxy.url, pool_pre_ping=True)
    app, sender = equip(SyncApp(engine)), equip(SyncApp(direct_postgres_url))
    with app.worker(concurrency=1, poll_interval=POLL, lease=LEASE):
        sender.post(Note(0))
        await_notes(direct_postgres_url, 1)
        with engine.connect(), engine.connect():
            pass  # these are left in the pool, where the worker finds them after it gives up on its own
        assert proxy.silence()
        sender.post(Note(1))
        await_notes(direct_postgres_url, 2)
    sender.close()
    engine.dispose()


def running_as():
    loop = asyncio._get_running_loop()
    return asyncio.current_task().get_name() if loop else threading.current_thread().name


def test_a_slow_statement_is_not_taken_for_silence(notebook, direct_postgres_url, impatient):
    calls = []
    app = notebook(direct_postgres_url, before=lambda: calls.append(1))
    app.post(Note(0))
    with connect(direct_postgres_url) as blocker, blocker.transaction():
        blocker.execute("LOCK notes")
        with app.worker(poll_interval=POLL, lease=LEASE):
            wait_until(lambda: calls)
            sleep(2 * supervisor.SILENCE_SECONDS)
            blocker.execute("COMMIT; BEGIN")
            await_notes(direct_postgres_url, 1)
    assert calls == [1]


def test_an_engine_of_the_applications_own_works_behind_pgbouncer(pgbouncer, direct_postgres_url):
    engine = create_engine(pgbouncer.route(direct_postgres_url), connect_args={"prepare_threshold": None})
    app = equip(SyncApp(engine))
    app.post(*map(Note, range(40)))
    with app.worker(poll_interval=POLL):
        await_notes(direct_postgres_url, 40)
    engine.dispose()


@pytest.mark.parametrize("relayer", ["Relayer", "AsyncRelayer"])
def test_sigterm_ends_a_worker_whose_every_connection_is_silent(relayer, proxy, processes, tmp_path):
    (tmp_path / "shop.py").write_text(
        f"from relayer_sagas import {relayer}\n"
        "from tests.worker.test_network_faults import Note\n"
        f"{'async ' * (relayer == 'AsyncRelayer')}def ignore(note: Note, ctx): ...\n"
        f"app = {relayer}({proxy.url!r})\n"
        "app.consumer('notebook').handler(ignore).build()\n"
    )
    sender = equip(SyncApp(proxy.url))
    sender.post(*map(Note, range(2000)))
    sender.close()
    worker = processes.worker("shop:app", "--stop-timeout", "1")
    worker.wait_for_output("is serving")
    trips = proxy.round_trips
    wait_until(lambda: proxy.round_trips > trips + 50)
    proxy.silence(new_connections=True)
    worker.signal(signal.SIGTERM)
    assert worker.wait(timeout=9) == 0, worker.output


@pytest.mark.parametrize("patrol", [600.0, 6.5], ids=["at rest", "in use"])
def test_silence_during_a_delivery_is_waited_for_once_not_twice(proxy, direct_postgres_url, monkeypatch, patrol):
    """The connection on which the worker would ask about it has gone silent too."""
    monkeypatch.setattr(supervisor, "SILENCE_SECONDS", bound := 7.0)
    monkeypatch.setattr(upkeep, "_PATROL_SECONDS", patrol)
    is_ready = Event()
    app = equip(SyncApp(proxy.url), before=once(lambda: (is_ready.wait(), proxy.silence())))
    app.post(Note(0))
    with app.worker(concurrency=1), connect(direct_postgres_url) as connection:
        # One is for upkeep and one for listening. Being idle would not do: a session rests while it is set up.
        resting = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND query = 'COMMIT'"
        wait_until(lambda: connection.execute(resting).rowcount >= 2)
        is_ready.set()
        await_notes(direct_postgres_url, 1, timeout=bound + SLACK + 1)
        proxy.cut()
    app.close()
