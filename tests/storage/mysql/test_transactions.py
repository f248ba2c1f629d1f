"""InnoDB's locks, and the ways in which MySQL ends a transaction or does not."""

from contextlib import closing, suppress
from datetime import timedelta

import pytest
from sqlalchemy import create_engine, insert, select, text, update
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session
from sqlalchemy.schema import CreateTable

from relayer_sagas import ConfigurationError, Outcome
from relayer_sagas.app.wiring import wiring_of
from relayer_sagas.operations import DeadLetterFilter, Operations
from relayer_sagas.storage.slot import transaction_on
from tests.delivery.shop import Note, Ping, dead_letter, deliver, note, notes, once, open_shop, outbox
from tests.flows import travel
from tests.flows.test_children import Parent, family, statuses
from tests.operations.shop import Event as OrderEvent
from tests.operations.shop import Shop
from tests.support import mysql
from tests.support.apps import Barrier, Event, SyncApp, blocking, together
from tests.support.processes import wait_until

POLL = timedelta(milliseconds=50)


def serve(app, handler, seconds=300):
    return open_shop(app, app.consumer("pings").handler(handler).retry([]).time_limit(timedelta(seconds=seconds)))


def test_after_a_deadlock_that_the_handler_hides_nothing_commits_without_the_rest(app):
    both = Barrier(2)
    meetings = {"12": once(both.wait), "21": once(both.wait)}

    def transfer(ping: Ping, ctx):
        with suppress(DBAPIError):
            for number in ping.text:
                ctx.session.execute(update(Note).where(Note.id == int(number)).values(text=Note.text + "x"))
                meetings[ping.text]()
        ctx.session.connection().begin_nested().rollback()  # which would make any other failure good

    pipeline = serve(app, transfer)
    app.execute(insert(Note).values([{"text": ""}] * 2))
    assert together(*(lambda each=each: deliver(pipeline, Ping(each)) for each in meetings)) == [Outcome.APPLIED] * 2
    assert (notes(app), len(app.scalars("SELECT 1 FROM relayer_inbox"))) == (["xx", "xx"], 2)


def test_a_lock_wait_that_times_out_fails_the_whole_attempt_even_if_it_is_caught(app, mysql_url):
    def impatient(ping: Ping, ctx):
        note(ping, ctx)
        with suppress(DBAPIError):
            ctx.session.execute(select(Note.text).where(Note.id == 1).with_for_update(nowait=True))

    pipeline = serve(app, impatient)
    app.execute(insert(Note).values(text="held"))
    with mysql.connect(mysql_url) as holder:
        holder.begin()
        holder.query("SELECT * FROM notes WHERE id = 1 FOR UPDATE")
        assert deliver(pipeline, Ping()) is Outcome.DEAD_LETTERED
    assert notes(app) == ["held"]


@pytest.mark.parametrize(
    "statement",
    [
        text("TRUNCATE notes"),
        text("/* tidy */ -- up\n  drop table if exists other"),
        text("START TRANSACTION"),
        text("SET SESSION autocommit = 1"),
        text("LOCK TABLES notes WRITE"),
        CreateTable(Note.__table__, if_not_exists=True),
    ],
    ids=["truncate", "drop", "start", "autocommit", "lock", "create"],
)
@pytest.mark.parametrize("api", ["sync"])
def test_a_statement_that_would_commit_is_refused(app, statement):
    def migrating(ping: Ping, ctx):
        note(ping, ctx)
        ctx.session.flush()
        with suppress(Exception):
            ctx.session.execute(statement)

    assert deliver(serve(app, migrating), Ping()) is Outcome.DEAD_LETTERED
    assert (notes(app), "that statement commits" in dead_letter(app).error) == ([], True)


def test_a_temporary_table_commits_nothing_and_is_allowed(app):
    def working(ping: Ping, ctx):
        for sql in ("CREATE TEMPORARY TABLE scratch (n int)", "DROP TEMPORARY TABLE scratch", "SELECT 'create table'"):
            ctx.session.execute(text(sql))

    assert deliver(serve(app, working), Ping()) is Outcome.APPLIED


def test_the_server_ends_a_slow_query_and_a_silent_transaction_at_the_time_limit(app, mysql_url):
    def slow(ping: Ping, ctx):
        if ping.text == "query":
            ctx.session.execute(text("SELECT SLEEP(600)"))
        id = ctx.session.scalar(text("SELECT connection_id()"))
        asking = f"SELECT 1 FROM information_schema.processlist WHERE id = {id}"
        blocking(wait_until, lambda: not mysql.execute(mysql_url, asking))
        note(ping, ctx)

    serve(app, slow, 0.3)
    app.post(Ping("query"), Ping("idle"))
    app.run_until_idle()
    assert [each.error_type for each in app.dead_letters.find()] == ["TimeLimitError"] * 2


def test_a_write_that_outlasts_its_limit_is_ended_on_the_server_too(app, mysql_url, monkeypatch):
    monkeypatch.setattr("relayer_sagas.worker.upkeep._PATROL_SECONDS", 0.1)

    def slow(ping: Ping, ctx):
        ctx.session.execute(text("UPDATE notes SET text = BENCHMARK(1e12, md5(text))"))

    serve(app, slow, 0.2)
    app.execute(insert(Note).values(text="a"))
    app.post(Ping())
    with app.worker(poll_interval=POLL, lease=timedelta(seconds=1)):
        wait_until(app.dead_letters.find)
    running = "SELECT 1 FROM information_schema.processlist WHERE db = DATABASE() AND info LIKE 'UPDATE notes%'"
    wait_until(lambda: not mysql.execute(mysql_url, running))
    assert notes(app) == ["a"]


def test_nothing_waits_for_the_rows_of_a_neighbours_open_transaction(mysql_url):
    """On tables this small, MySQL would rather read every row than use an index."""
    shop = Shop(mysql_url)
    operations = Operations(shop.app)
    with closing(shop.app), mysql.connect(mysql_url) as holder, holder.cursor() as cursor:
        shop.app.create_tables()
        shop.broken.add("provider")
        shop.run(*(OrderEvent(key, do) for key in (1, 2, 3, 4) for do in ("wait", "charge", "postpone")))
        holder.begin()
        for table in ("outbox", "dead_letters", "history"):
            for (seq,) in shop.sql(f"SELECT seq FROM relayer_{table} WHERE 'orders\t\t2' IN (subject, sender)"):
                assert cursor.execute(f"SELECT * FROM relayer_{table} WHERE seq = {seq} FOR UPDATE")
        assert cursor.execute(
            "SELECT * FROM relayer_timeouts WHERE subject = 'orders\t\t2' AND name = 'payment' FOR UPDATE"
        )
        assert cursor.execute("SELECT * FROM orders WHERE id = 2 FOR UPDATE")

        shop.broken.clear()
        for key in "13":
            assert operations.replay(DeadLetterFilter(key=key)).count == 1
        shop.run(OrderEvent(1, "wait"), OrderEvent(1, "complete"), OrderEvent(3, "reject"))
        operations.erase("orders", 4, force=True)
        assert operations.purge(ended_sagas=timedelta(0), inbox=timedelta(0)).sagas == 2
        assert shop.sql("SELECT id FROM orders") == [(2,)]


def test_a_batch_does_not_wait_for_a_slow_delivery_in_a_small_outbox(app):
    started, may_finish = Event(), Event()

    def slow(ping: Ping, ctx):
        started.set()
        may_finish.wait()

    open_shop(app, app.consumer("slow").handler(slow))
    app.consumer("quick").handler(note).batch(8).build()
    app.post(Ping("0"))
    with app.worker(1, consumers=["slow"], poll_interval=POLL):
        started.wait()
        app.post(*(Ping(str(number)) for number in range(1, 8)))
        for seq in app.scalars("SELECT seq FROM relayer_outbox WHERE consumer = 'slow' AND claim IS NULL"):
            app.execute(f"DELETE FROM relayer_outbox WHERE seq = {seq}")
        with app.worker(1, consumers=["quick"], poll_interval=POLL):
            wait_until(lambda: len(notes(app)) == 8, timeout=10)
        may_finish.set()
        wait_until(lambda: not outbox(app))


def test_a_session_in_repeatable_read_can_send_but_cannot_reject_a_parent(mysql_url):
    engine = create_engine(mysql_url, isolation_level="REPEATABLE READ")
    app = SyncApp(engine)
    family(app, Parent())
    travel.run(app, travel.Requested())
    with Session(engine) as session, pytest.raises(ConfigurationError, match="READ COMMITTED"):
        app.sagas.reject(travel.Trip, 1, "no", session=session)
    app.sagas.reject(travel.Trip, 1, "no")
    app.run_until_idle()
    assert statuses(app) == ["rejected"] * 3
    engine.dispose()


def test_a_cancel_in_repeatable_read_wakes_a_follower_that_its_snapshot_lacks(mysql_url):
    def picky(ping: Ping, ctx):
        if ping.text == "first":
            raise ConnectionError
        note(ping, ctx)

    engine = create_engine(mysql_url, isolation_level="REPEATABLE READ")
    app = SyncApp(engine)
    open_shop(app, app.consumer("pings").handler(picky).ordered().retry([timedelta(hours=1)]))
    [first] = app.post(Ping("first"), correlation_id="key")
    app.run_until_idle()
    with Session(engine) as session, session.begin():
        session.execute(select(Note))
        app.post(Ping("second"), correlation_id="key")
        app.run_until_idle()
        assert app.scalars("SELECT count(*) FROM relayer_outbox WHERE due_at IS NULL") == [1]
        assert app.cancel(session, first)
    app.run_until_idle()
    assert notes(app) == ["second"]
    engine.dispose()


def test_a_name_is_locked_alone_and_its_row_is_removed_once_it_is_free(mysql_url):
    with closing(SyncApp(mysql_url)) as app:
        app.create_tables()
        database = wiring_of(app).database
        with transaction_on(database) as holder:
            database.dialect.lock_names(holder, ["held"])
            with transaction_on(database) as other:
                database.dialect.lock_names(other, [str(number) for number in range(2000)])
            with transaction_on(database) as other:
                assert database.dialect.forget_names(other, 5000) == 2000
