"""Whatever makes a message fail, the failure is recorded, and the message does not run for ever."""

import contextlib
from datetime import timedelta

import pytest
from sqlalchemy import String, TypeDecorator, create_engine, event, literal, select, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session, sessionmaker

from relayer_sagas import Action, DatabaseUnavailableError, Outcome
from tests.delivery.shop import AT_ONCE, Ping, dead_letter, deliver, fail, note, notes, open_shop, outbox
from tests.support.apps import SyncApp, blocking
from tests.support.postgres import connect, with_parts
from tests.support.processes import wait_until


def raising(sqlstate):
    return text(f"DO $$ BEGIN RAISE 'from elsewhere' USING ERRCODE = '{sqlstate}'; END $$")


class Unreachable(TypeDecorator):
    impl, cache_ok = String, True

    def process_bind_param(self, value, dialect):
        raise ConnectionRefusedError("from elsewhere")


def poisoned_by(*statements, runs):
    def handle(ping: Ping, ctx):
        if ping.text == "poison":
            runs.append(ctx.attempt)
            for statement in statements:
                ctx.session.execute(statement)
        note(ping, ctx)

    return handle


LOOKS_LIKE_AN_OUTAGE = {
    "a link to another server": [raising("08001")],
    "another server's connections": [raising("53300")],
    "another tablespace": [raising("53100")],
    "its own read-only transaction": [text("SET TRANSACTION READ ONLY"), text("DELETE FROM notes")],
    "a type that calls a service": [select(literal("x", Unreachable))],
}


@pytest.mark.parametrize("size", [1, 8])
@pytest.mark.parametrize("cause", LOOKS_LIKE_AN_OUTAGE)
def test_an_error_that_only_looks_like_an_outage_spends_attempts(server_app, cause, size):
    app, runs = server_app, []
    handler = poisoned_by(*LOOKS_LIKE_AN_OUTAGE[cause], runs=runs)
    open_shop(app, app.consumer("pings").handler(handler).retry([AT_ONCE]).batch(size))
    app.post(Ping("a"), Ping("poison"), Ping("b"))
    app.run_until_idle()
    assert (sorted(notes(app)), dead_letter(app).attempts, runs[-2:]) == (["a", "b"], 2, [1, 2])


def test_a_handler_may_survive_such_an_error_in_a_savepoint(server_app):
    def handle(ping: Ping, ctx):
        with contextlib.suppress(DBAPIError), ctx.session.begin_nested():
            ctx.session.execute(raising("08001"))
        note(ping, ctx)

    assert deliver(open_shop(server_app, server_app.consumer("pings").handler(handle)), Ping()) == Outcome.APPLIED


def test_a_disk_that_is_full_for_everyone_spends_no_attempt(sqlite_url):
    app = SyncApp(sqlite_url)
    open_shop(app, app.consumer("pings").handler(note).retry([]))
    app.post(Ping("x" * 100_000))
    [pages] = app.scalars("PRAGMA page_count")
    full = SyncApp(engine := create_engine(sqlite_url))
    event.listen(engine, "connect", lambda driver, _: driver.execute(f"PRAGMA max_page_count = {pages}"))

    def fill(ping: Ping, ctx):
        note(Ping(ping.text * 2), ctx)

    full.consumer("pings").handler(fill).retry([]).build()
    with pytest.raises(DatabaseUnavailableError, match="full"):
        full.run_until_idle()
    assert [row.attempts for row in outbox(app)] == [0]
    engine.dispose()


ENDS_ITS_SESSION = text("SELECT pg_terminate_backend(pg_backend_pid()), pg_sleep(10)")


@pytest.mark.parametrize("size", [1, 8])
def test_a_message_that_always_loses_its_connection_is_dead_lettered(server_app, size):
    def cut_off(ping: Ping, ctx):
        if ping.text == "poison":
            id = ctx.session.scalar(text("SELECT connection_id()"))
            blocking(app.execute, f"KILL {id}")
        note(ping, ctx)

    app = server_app
    handler = poisoned_by(ENDS_ITS_SESSION, runs=[]) if app.engine.dialect.name == "postgresql" else cut_off
    open_shop(app, app.consumer("pings").handler(handler).retry([]).batch(size))
    app.post(Ping("a"), Ping("poison"), Ping("b"))
    app.run_until_idle()
    assert sorted(notes(app)) == ["a", "b"]
    assert "connection was lost 3 times" in dead_letter(app).error


def test_a_message_that_brings_its_server_down_each_time_is_dead_lettered(own_postgres):
    app = SyncApp(own_postgres.url)
    crash = text("COPY (SELECT) TO PROGRAM 'kill -9 $PPID'")
    open_shop(app, app.consumer("pings").handler(poisoned_by(crash, runs=(runs := []))).retry([]))
    app.post(Ping("poison"))
    with app.worker(concurrency=1, lease=timedelta(seconds=0.4), poll_interval=timedelta(seconds=0.05)):
        wait_until(lambda: len(runs) == 3)

        def is_dead():
            with contextlib.suppress(DatabaseUnavailableError):
                return app.dead_letters.find()

        wait_until(is_dead)
    assert len(runs) == 3
    app.close()


@pytest.mark.parametrize("statement", [raising("08001"), ENDS_ITS_SESSION], ids=["link", "connection"])
def test_a_dead_letter_is_kept_whatever_its_callback_does_to_the_connection(server_app, statement):
    builder = server_app.consumer("pings").handler(fail).retry([])
    builder.on_dead_letter(lambda ping, error, ctx: ctx.session.execute(statement))
    assert deliver(open_shop(server_app, builder), Ping()) == Outcome.DEAD_LETTERED


@pytest.mark.parametrize("target", ["sessionmaker", "every session"])
@pytest.mark.parametrize("name", ["before_commit", "after_begin"])
def test_a_failure_is_recorded_though_a_listener_always_raises(url, target, name):
    def refuse(*arguments):
        raise ValueError("no audit user")

    plain = SyncApp(url)
    app = SyncApp(maker := sessionmaker(plain.engine))
    open_shop(app, app.consumer("pings").handler(note).retry([AT_ONCE]).on_dead_letter(lambda *arguments: None))
    app.post(Ping())
    event.listen(listened := maker if target == "sessionmaker" else Session, name, refuse)
    try:
        assert app.run_until_idle() == 2
    finally:
        event.remove(listened, name, refuse)
    assert dead_letter(app).error.startswith("ValueError: no audit user")
    plain.close()


class Unprintable(Exception):
    def __str__(self):
        raise SystemExit

    def __getattr__(self, name):
        raise KeyError(name)


@pytest.mark.parametrize(
    "kind", [Unprintable, type("".join(map(str, range(3000))), (Exception,), {})], ids=["text", "name"]
)
def test_a_failure_is_recorded_whatever_its_error_is_like(app, kind):
    def handle(ping: Ping, ctx):
        raise kind

    assert deliver(open_shop(app, app.consumer("pings").handler(handle).retry([])), Ping()) == Outcome.DEAD_LETTERED


@pytest.mark.direct_connection
def test_a_failure_is_recorded_in_a_database_that_cannot_spell_it(server_apps, postgres_url):
    name = f"{postgres_url.rpartition('/')[2]}_latin"
    with connect(postgres_url) as connection:
        connection.execute(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING 'LATIN1' LOCALE 'C'")
        try:
            app = server_apps(with_parts(postgres_url, database=name))
            open_shop(app, app.consumer("pings").handler(fail).retry([AT_ONCE]))
            app.post(Ping("5 €"))
            assert app.run_until_idle() == 2
            assert dead_letter(app).error.startswith("ValueError: no 5 \\u20ac")
            app.close()
        finally:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.mark.parametrize(
    ("members", "outcome"),
    [
        ([KeyError()], Outcome.DISCARDED),
        ([KeyError(), ExceptionGroup("inner", [KeyError()])], Outcome.DISCARDED),
        ([KeyError(), IndexError()], Outcome.DISCARDED),
        ([KeyError(), TypeError()], Outcome.RETRYING),
        ([KeyError(), ValueError()], Outcome.RETRYING),
    ],
)
def test_a_rule_matches_a_group_whose_members_all_match(sqlite_url, members, outcome):
    def handle(ping: Ping, ctx):
        raise ExceptionGroup("tasks", members)

    app = SyncApp(sqlite_url)
    builder = app.consumer("pings").handler(handle).on_error(KeyError, Action.DISCARD)
    builder.on_error(IndexError, Action.DISCARD).on_error(ValueError, Action.DEAD_LETTER)
    assert deliver(open_shop(app, builder), Ping()) == outcome
    app.close()
