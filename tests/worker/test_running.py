"""A worker in the application's own process."""

import asyncio
import threading
from datetime import timedelta

import pytest
from sqlalchemy import create_engine, text, update

from relayer_sagas import ConfigurationError, Outcome
from tests.delivery.shop import (
    AT_ONCE,
    HOUR,
    INBOX,
    LONG_AGO,
    Counting,
    Order,
    Ping,
    Pong,
    Step,
    dead_letter,
    deliver,
    expire_claims,
    fail,
    make_due,
    note,
    notes,
    open_shop,
    outbox,
)
from tests.support.apps import Apps, Barrier, Event, SyncApp, together
from tests.support.postgres import connect, table_activity
from tests.support.processes import wait_until

QUICK = timedelta(milliseconds=50)


def test_run_serves_until_it_is_stopped_and_a_worker_runs_once(app):
    open_shop(app, app.consumer("orders").saga(Counting(lambda order, step, ctx: ctx.send(Pong()))))
    app.post(*(Step(number % 3) for number in range(9)))
    worker = app.worker()

    def stop_when_done():
        try:
            wait_until(lambda: not outbox(app))
        finally:
            worker.stop()

    together(worker.run, stop_when_done)
    assert ([app.sagas.get(Order, key).count for key in range(3)], len(notes(app))) == ([3] * 3, 9)
    assert app.engine.pool.checkedout() == 0
    with pytest.raises(ConfigurationError, match="runs once"):
        worker.run()


def test_a_worker_takes_only_the_consumers_it_knows_and_was_given(apps):
    app, newer = apps(), apps()
    open_shop(app, app.consumer("pings").handler(note))
    newer.consumer("orders").saga(Counting()).build()
    newer.post(Step(1))
    app.post(Ping(), Pong())
    with app.worker(consumers=["pongs"]):
        wait_until(lambda: notes(app))
    assert [(row.consumer, row.claim) for row in outbox(app)] == [("orders", None), ("pings", None)]
    assert (app.run_until_idle(), [row.consumer for row in outbox(app)]) == (1, ["orders"])


def test_a_new_type_that_an_old_worker_met_first_reaches_the_new_worker(apps):
    old, new = apps(), apps()
    old.consumer("shop").handler(note).retry([HOUR]).build()
    open_shop(new, new.consumer("shop").handler(note).saga(Counting()))
    new.post(Step(1))
    assert old.run_until_idle() == 1
    make_due(new)
    assert (new.run_until_idle(), new.sagas.get(Order, 1).count) == (1, 1)


def test_wrong_settings_are_refused_with_the_fix(api):
    with Apps("sqlite://", api, "") as apps:
        app = apps()
        with pytest.raises(ConfigurationError, match="no consumer or route"):
            app.worker().run()
        open_shop(app)
        refusals = [
            ({"concurrency": 0}, "from 1"),
            ({"lease": 10}, "timedelta"),
            ({"consumers": ["pong"]}, "has: pongs"),
        ]
        for settings, fix in refusals:
            with pytest.raises(ConfigurationError, match=fix):
                app.worker(**settings).run()


def test_a_concurrency_equal_to_the_pools_size_works_and_a_greater_one_is_refused(server_url):
    engine = create_engine(server_url, pool_size=3, max_overflow=0, pool_timeout=2)
    app, watcher, all_three = SyncApp(engine), SyncApp(server_url), Barrier(3)

    def crowd(order, step, ctx):
        all_three.wait()
        raise ValueError

    open_shop(
        app,
        app.consumer("orders")
        .saga(Counting(crowd))
        .retry([AT_ONCE])
        .on_dead_letter(lambda m, e, ctx: ctx.send(Pong())),
    )
    with pytest.raises(ConfigurationError, match="pool_size"):
        app.worker(concurrency=4).run()
    app.post(Step(1), Step(2), Step(3))
    with app.worker(concurrency=3):
        wait_until(lambda: len(notes(watcher)) == 3)
    assert [(each.attempts, each.error_type) for each in app.dead_letters.find()] == [(2, "ValueError")] * 3
    engine.dispose()
    watcher.close()


def test_exits_and_stray_cancellations_leave_the_worker_its_full_concurrency(server_app):
    app, all_three = server_app, Barrier(3)

    def handler(ping: Ping, ctx):
        if ping.text != "meet":
            raise {"exit": SystemExit, "cancel": asyncio.CancelledError}[ping.text]
        all_three.wait()
        note(ping, ctx)

    open_shop(app, app.consumer("pings").handler(handler).retry([]))
    with app.worker(concurrency=3):
        app.post(*[Ping("exit"), Ping("cancel")] * 3)
        wait_until(lambda: len(app.dead_letters.find()) == 6)
        app.post(*[Ping("meet")] * 3)
        wait_until(lambda: len(notes(app)) == 3)


def test_a_handler_that_hangs_spends_its_attempts_and_the_worker_goes_on(app):
    release = Event()

    def handler(ping: Ping, ctx):
        note(ping, ctx)
        if ping.text == "hang":
            ctx.session.flush()
            release.wait()

    open_shop(app, app.consumer("pings").handler(handler).time_limit(timedelta(seconds=0.3)).retry([AT_ONCE]))
    app.post(Ping("hang"))
    with app.worker(concurrency=1):
        wait_until(app.dead_letters.find)
        release.set()
        app.post(Pong())
        wait_until(lambda: notes(app))
    assert (dead_letter(app).error_type, dead_letter(app).attempts, notes(app)) == ("TimeLimitError", 2, ["pong"])


class Complaints(Exception):
    def __len__(self):  # which makes it false
        return 0


@pytest.mark.parametrize("cause", ["Complaints", "TimeLimitError"])
def test_an_on_dead_letter_that_hangs_gets_three_tries_and_the_worker_goes_on(app, cause):
    release, tries = Event(), []

    def handler(ping: Ping, ctx):
        if cause == "Complaints":
            raise Complaints
        release.wait()

    def tell(ping, error, ctx):
        tries.append(type(error).__name__)
        note(ping, ctx)
        ctx.session.flush()
        release.wait()

    pings = app.consumer("pings").handler(handler).time_limit(timedelta(seconds=1)).retry([])
    open_shop(app, pings.on_dead_letter(tell))
    app.post(Ping())
    with app.worker(concurrency=1):
        wait_until(app.dead_letters.find, timeout=18)
        app.post(Pong())
        wait_until(lambda: notes(app))
        release.set()
    assert (dead_letter(app).error_type, dead_letter(app).attempts, notes(app)) == (cause, 1, ["pong"])
    assert tries == [cause] * 3


def test_a_stop_waits_for_the_running_delivery_and_releases_the_rest(app):
    started, may_finish = Event(), Event()

    def slow(ping: Ping, ctx):
        note(ping, ctx)
        if ping.text == "slow":
            started.set()
            may_finish.wait()

    open_shop(app, app.consumer("pings").handler(slow))
    app.post(*[Ping("quick")] * 20, Ping("slow"), *[Ping("unstarted")] * 20)
    with app.worker(concurrency=1) as worker:
        started.wait()
        worker.stop()
        may_finish.set()
    assert notes(app) == ["quick"] * 20 + ["slow"]
    assert [(row.claim, row.attempts, row.starts) for row in outbox(app)] == [(None, 0, None)] * 20


def test_a_stop_leaves_a_hung_handler_behind_and_releases_unstarted_claims_at_no_cost(server_app):
    app, started, release, threads = server_app, Event(), Event(), []

    def hang(order, step, ctx):
        threads.append(threading.current_thread())
        started.set()
        release.wait()

    open_shop(app, app.consumer("orders").saga(Counting(hang)))
    app.post(*[Step(1)] * 4)
    with app.worker(stop_timeout=QUICK):
        started.wait()
        assert all(row.claim for row in outbox(app))
    release.set()
    if not app.is_async:
        threads[0].join()
    assert len(threads) == 1, "The handler was run again after its worker had stopped."
    hung, *unstarted = outbox(app)
    assert [(row.claim, row.attempts, row.starts) for row in unstarted] == [(None, 0, None)] * 3
    expire_claims(app)
    assert (hung.attempts, app.run_until_idle(), app.sagas.get(Order, 1).count) == (0, 4, 4)


def test_a_retry_and_a_replay_do_not_wait_for_the_poll(app):
    open_shop(app, app.consumer("pings").handler(fail).retry([QUICK]))
    with app.worker(poll_interval=HOUR):
        app.post(Ping())
        [first] = wait_until(app.dead_letters.find, timeout=10)
        app.dead_letters.replay(first.id)
        wait_until(lambda: [each for each in app.dead_letters.find() if each != first], timeout=10)


def test_polling_finds_what_nothing_announced(apps):
    app, sender = apps(), apps()
    open_shop(app)
    open_shop(sender)
    with app.worker(poll_interval=QUICK):
        sender.post(Pong(), after=timedelta(seconds=0.2))
        assert wait_until(lambda: notes(app)) == ["pong"]


@pytest.mark.direct_connection
def test_a_notification_wakes_a_worker_in_another_process(postgres_apps):
    app, sender = postgres_apps(), postgres_apps()
    open_shop(app)
    pipeline = open_shop(sender, sender.consumer("orders").saga(Counting(lambda order, step, ctx: ctx.send(Pong()))))

    def promptly(act):
        """The listener looks by itself every five seconds, so three wake-ups in less were all notifications."""
        count = len(notes(app))
        act()
        wait_until(lambda: len(notes(app)) > count, timeout=4)

    with app.worker(poll_interval=HOUR):
        for _ in range(2):
            promptly(lambda: sender.post(Pong()))
            promptly(lambda: deliver(pipeline, Step(1)))
            with sender.worker(consumers=["orders"]):
                promptly(lambda: sender.post(Step(1)))


def test_a_worker_purges_only_old_inbox_rows_that_are_done_with(apps):
    app = apps(inbox_retention=HOUR)
    failing = app.consumer("failing").handler(fail).retry([]).build()
    pipeline = open_shop(app, app.consumer("pings").handler(note))
    deliver(pipeline, Ping(), id="old")
    deliver(failing, Ping(), id="dead")
    app.execute(update(INBOX).values(received_at=LONG_AGO))
    deliver(pipeline, Ping(), id="recent")
    with app.worker():
        wait_until(lambda: app.scalars(text("SELECT count(*) FROM relayer_inbox")) == [2])
    outcomes = [
        deliver(pipeline, Ping(), id="old"),
        deliver(pipeline, Ping(), id="recent"),
        deliver(failing, Ping(), id="dead"),
    ]
    assert outcomes == [Outcome.APPLIED, Outcome.DUPLICATE, Outcome.DUPLICATE]


@pytest.mark.direct_connection
def test_workers_purge_a_large_inbox_in_small_indexed_batches_and_wait_for_no_lock(postgres_url):
    first, second, old, recent = SyncApp(postgres_url), SyncApp(postgres_url), 3500, 20_000
    open_shop(first)
    open_shop(second)
    with connect(postgres_url) as connection:
        # A table this small is quickest to read whole, so the planner is told to use an index if one will serve.
        connection.execute(f"""
            ALTER DATABASE {connection.info.dbname} SET enable_seqscan = off;
            INSERT INTO relayer_inbox (message_id, scope, consumer, received_at)
                SELECT n, 's', 'pongs', CASE WHEN n <= {old} THEN to_timestamp(n) ELSE now() END
                FROM generate_series(0, {old + recent}) AS n;
            ANALYZE relayer_inbox;
            CREATE TABLE batches (xact bigint DEFAULT txid_current(), size int);
            CREATE FUNCTION note_batch() RETURNS trigger LANGUAGE plpgsql
                AS 'BEGIN INSERT INTO batches (size) SELECT count(*) FROM gone; RETURN NULL; END';
            CREATE TRIGGER note_batch AFTER DELETE ON relayer_inbox REFERENCING OLD TABLE AS gone
                EXECUTE FUNCTION note_batch()""")

        def batches():
            return [size for (size,) in connection.execute("SELECT sum(size) FROM batches GROUP BY xact")]

        with connection.transaction():
            connection.execute("SELECT FROM relayer_inbox WHERE message_id = '0' FOR UPDATE")  # like a stalled purge
            with first.worker(concurrency=1), second.worker(concurrency=1):
                wait_until(lambda: sum(batches()) >= old, what=lambda: f"more batches than {batches()}")
        assert sum(batches()) == old and max(batches()) <= 1000
    first.close()
    second.close()
    assert table_activity(postgres_url, "relayer_inbox").read < 10 * old


def test_every_loop_resumes_after_the_database_restarts_and_no_attempt_is_spent(own_postgres, api):
    with Apps(own_postgres.url, api, "restart") as apps:
        app, in_flight, is_back, seen = apps(), Event(), Event(), []

        def pause(order, step, ctx):
            seen.append(ctx.attempt)
            if len(seen) >= 10:
                in_flight.set()
                is_back.wait()
            ctx.send(Pong())

        open_shop(app, app.consumer("orders").saga(Counting(pause)).retry([]))
        app.post(*(Step(number % 10) for number in range(30)))
        with app.worker(lease=timedelta(seconds=2)):
            in_flight.wait()
            own_postgres.restart("immediate")
            is_back.set()
            watcher = apps()
            wait_until(lambda: not outbox(watcher), interval=0.1)
        assert (set(seen), len(notes(watcher)), watcher.dead_letters.find()) == ({1}, 30, [])
        assert watcher.scalars("SELECT count FROM orders") == [3] * 10
