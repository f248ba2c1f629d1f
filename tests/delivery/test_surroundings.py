"""A delivery among context variables, savepoints, search paths and forks that the application has set up."""

import contextlib
import contextvars

import pytest
from sqlalchemy import event, text
from sqlalchemy.orm import sessionmaker

from relayer_sagas import Saga, SagaDocument
from tests.delivery.shop import (
    HOUR,
    Counting,
    Order,
    Ping,
    Pong,
    Step,
    dead_letter,
    deliver,
    note,
    notes,
    open_shop,
    outbox,
)
from tests.support.apps import SyncApp
from tests.support.processes import wait_until

user = contextvars.ContextVar("user", default=None)


@pytest.mark.parametrize("size", [1, 8])
def test_each_attempt_has_context_variables_of_its_own(app, size):
    seen = []

    def sign_in(ping, ctx, call_next):
        if ping.text != "anonymous":
            user.set(ping.text)
        call_next()

    def handle(ping: Ping, ctx):
        seen.append(user.get())

    def settle(envelope, outcome):
        user.set("settled")

    open_shop(app, app.consumer("pings").use(sign_in).handler(handle).settle(settle).batch(size))
    app.post(Ping("ada"), Ping("anonymous"), Ping("bob"), Ping("anonymous"))
    app.run_until_idle()
    assert (seen, user.get()) == (["ada", None, "bob", None], None)


@pytest.mark.parametrize("size", [1, 8])
def test_a_sessions_listeners_see_the_context_variables_of_their_own_delivery(url, size):
    def sign_in(ping: Ping, ctx):
        user.set(ping.text)

    plain, seen = SyncApp(url), {"before_commit": [], "after_commit": []}
    app = SyncApp(maker := sessionmaker(plain.engine))
    open_shop(app, app.consumer("pings").handler(sign_in).batch(size))
    app.post(Ping("ada"), Ping("bob"))
    for name, users in seen.items():
        event.listen(maker, name, lambda session, users=users: users.append(user.get()))
    app.run_until_idle()
    assert list(seen.values()) == [["ada", "bob"]] * 2
    plain.close()


@contextlib.contextmanager
def on_the_connection(session, *, keeps):
    savepoint = session.connection().begin_nested()
    yield
    savepoint.commit() if keeps else savepoint.rollback()


@contextlib.contextmanager
def in_sql(session, *, keeps):
    session.execute(text("SAVEPOINT Mine"))
    yield
    session.execute(text("RELEASE SAVEPOINT mine" if keeps else "rollback to savepoint mine"))


@contextlib.contextmanager
def under_a_name_that_is_used_again(session, *, keeps):
    session.execute(text("-- it's mine\nSAVEPOINT s"))
    yield
    for sql in (
        "SAVEPOINT s",
        "SELECT '; rollback to s'",
        "RELEASE SAVEPOINT s",
        "RELEASE SAVEPOINT s" if keeps else "ROLLBACK TO s",
    ):
        session.execute(text(sql))


REUSED = pytest.param(under_a_name_that_is_used_again, marks=pytest.mark.not_on_mysql("it replaces the older one"))


def send_around(savepoint, session, send):
    send(Pong("before"))
    with savepoint(session, keeps=False):
        send(Pong("taken back"))
    with savepoint(session, keeps=True):
        send(Pong("kept"))


@pytest.mark.parametrize("savepoint", [on_the_connection, in_sql, REUSED])
def test_a_deliverys_sends_follow_any_savepoint(app, savepoint):
    def handle(ping: Ping, ctx):
        send_around(savepoint, ctx.session, ctx.send)

    deliver(open_shop(app, app.consumer("pings").handler(handle)), Ping())
    app.run_until_idle()
    assert notes(app) == ["before", "kept"]


@pytest.mark.parametrize("savepoint", [on_the_connection, in_sql, REUSED])
def test_the_applications_own_sends_follow_any_savepoint(app, savepoint):
    open_shop(app)
    with app.session() as session, session.begin():
        app.run_sync(session, lambda sync: send_around(savepoint, sync, lambda pong: app.real.send(sync, pong)))
    app.run_until_idle()
    assert notes(app) == ["before", "kept"]


def test_a_savepoint_in_another_database_takes_no_send_back(postgres_url, sqlite_url):
    app, other = SyncApp(postgres_url), SyncApp(sqlite_url)
    open_shop(app)
    with app.session(binds={Order: other.engine}) as session, session.begin():
        savepoint = session.connection(bind_arguments={"mapper": Order}).begin_nested()
        app.send(session, Pong())
        savepoint.rollback()
    assert len(outbox(app)) == 1
    app.close()
    other.close()


def test_a_savepoint_that_cannot_restore_a_saga_is_refused(app):
    def take_back(step, ctx, call_next):
        with on_the_connection(ctx.session, keeps=False):
            call_next()

    deliver(open_shop(app, app.consumer("orders").use(take_back).saga(Counting()).retry([])), Step(1))
    assert "Use ctx.session.begin_nested()" in dead_letter(app).error
    assert app.sagas.get(Order, 1) is None


def work_through(app):
    def go_on(order, step, ctx):
        ctx.send(Pong())
        ctx.set_timeout("soon", Step(1), after=HOUR)

    open_shop(app, app.consumer("orders").saga(Counting(go_on)).ordered())
    app.post(Step(1), Step(1))
    with app.worker():
        wait_until(lambda: len(notes(app)) == 2)
    assert (app.sagas.get(Order, 1).count, len(outbox(app))) == (2, 1)


def test_an_engine_that_translates_schemas_keeps_the_tables_where_it_says(postgres_url):
    plain = SyncApp(postgres_url)
    work_through(SyncApp(plain.engine.execution_options(schema_translate_map={None: "north"})))
    assert plain.scalars("SELECT DISTINCT schemaname FROM pg_tables WHERE tablename ~ '^(relayer_|orders)'") == [
        "north"
    ]
    plain.close()


class Tally(SagaDocument, name="tally"):
    count: int = 0


class Tallying(Saga[Tally, Step]):
    def create(self, message, ctx):
        return Tally()

    def transition(self, tally, message, ctx):
        tally.count += 1
        ctx.send(Pong())


def by_search_path(session):
    session.execute(text("SET LOCAL search_path = north"))


def by_translation(session):
    session.connection(execution_options={"schema_translate_map": {None: "north"}})


@pytest.mark.parametrize("move", [by_search_path, by_translation])
def test_a_transaction_may_resolve_names_in_a_tenants_schema(postgres_apps, move):
    def enter(message, ctx, call_next):
        move(ctx.session)
        call_next()

    app, sender = postgres_apps(), postgres_apps()
    for each in (app, sender):
        each.consumer("north").use(enter).saga(Tallying()).handler(note).retry([]).build()
    open_shop(app)
    app.execute("CREATE SCHEMA north")
    app.execute("CREATE TABLE north.notes (LIKE notes INCLUDING ALL)")
    with sender.session() as session, session.begin():  # its first use of the database
        sender.run_sync(session, move)
        for sent in (Step(1), Step(1), Ping("north")):
            sender.send(session, sent)
    app.run_until_idle()
    assert (app.scalars("SELECT text FROM north.notes"), notes(app)) == (["north"], ["pong", "pong"])
    assert app.sagas.get(Tally, 1).count == 2


FORKS = """
import gc, os, sys
from sqlalchemy import event
from tests.delivery.shop import Ping, note, notes, open_shop
from tests.support.apps import SyncApp

app = SyncApp(sys.argv[1])

@event.listens_for(app.engine, "checkout")
def check(driver, record, proxy):
    assert record.info.setdefault("pid", os.getpid()) == os.getpid(), "A connection was inherited."

open_shop(app, app.consumer("pings").handler(note))
if os.fork() == 0:
    app.post(Ping("child"))
    gc.collect()
    sys.exit()
assert os.wait()[1] == 0
app.post(Ping("parent"))
app.run_until_idle()
print(notes(app))
"""


@pytest.mark.parametrize("where", ["postgres_url", "sqlite_url", "sqlite://"])
def test_a_forked_process_opens_connections_of_its_own(request, processes, where):
    process = processes.python("-c", FORKS, request.getfixturevalue(where) if where.endswith("_url") else where)
    assert (process.wait(), process.output) == (0, "['child', 'parent']\n")
