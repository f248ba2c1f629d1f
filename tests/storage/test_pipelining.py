"""COMMIT travels behind the last write, so whatever is wrong must stop it in the database."""

from collections import Counter

import pytest
from sqlalchemy import ForeignKey, func, select, text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from relayer_sagas import Context, Envelope, Outcome, Saga, SagaState
from tests.delivery.accounts import Act, Receipt, take_receipt
from tests.support.proxy import Proxy

pytestmark = pytest.mark.parametrize(("api", "driver"), [("sync", "psycopg"), ("async", "psycopg_async")])
each_size = pytest.mark.parametrize("batch", [1, 4])


class Base(DeclarativeBase):
    pass


class Entry(Base):
    __tablename__ = "entries"
    id: Mapped[int] = mapped_column(primary_key=True)
    till_id: Mapped[int] = mapped_column(ForeignKey("tills.id"))
    number: Mapped[int]


class Till(SagaState, Base):
    __tablename__ = "tills"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    total: Mapped[int] = mapped_column(default=0)
    touched = mapped_column(type_=func.now().type, server_default=func.now(), onupdate=func.now())
    entries: Mapped[list[Entry]] = relationship()


@pytest.fixture
def proxy(postgres_url):
    with Proxy(postgres_url) as proxy:
        yield proxy


@pytest.fixture
def app(proxy, postgres_apps, driver):
    return postgres_apps(proxy.url.replace("psycopg", driver))


def serve(app, also=lambda till, act, ctx: None, batch=1):
    class Ringing(Saga[Till, Act]):
        def create(self, act, ctx):
            return Till(id=act.account)

        def transition(self, till, act, ctx):
            till.total += 1
            if act.do == "enter":
                ctx.session.add(Entry(till_id=till.id, number=act.number))
            ctx.send(Receipt(number=till.total))
            also(till, act, ctx)

    pipeline = app.consumer("tills").saga(Ringing()).retry([]).batch(batch).build()
    app.consumer("receipts").handler(take_receipt).build()
    app.create_tables()
    return pipeline


def run(app, do, accounts=(1, 2, 3, 4)):
    app.post(*(Act(account=account, do=do, number=account) for account in accounts))
    app.run_until_idle()


def stored(app):
    counts = ["entries", "relayer_history", "relayer_inbox", "relayer_outbox", "relayer_dead_letters"]
    totals = app.scalars(select(Till.total).order_by(Till.id))
    return totals, [app.scalars(f"SELECT count(*) FROM {table}")[0] for table in counts]


@each_size
@pytest.mark.parametrize("do", ["add", "enter"])
def test_a_state_that_changed_meanwhile_commits_nothing_of_that_attempt(app, postgres_apps, batch, do):
    other, runs = postgres_apps(), Counter()

    def race(till, act, ctx):
        runs[act.do, till.id] += 1
        if (act.do, till.id, runs[act.do, till.id]) == (do, 3, 1):
            other.execute("UPDATE tills SET total = total + 10, saga_version = saga_version + 1 WHERE id = 3")

    serve(app, race, batch)
    run(app, "start")
    run(app, do)
    assert runs[do, 3] == 2
    assert stored(app) == ([2, 2, 12, 2], [4 if do == "enter" else 0, 8, 16, 0, 0])


@each_size
@pytest.mark.parametrize("do", ["add", "enter"])
def test_a_lost_reply_to_a_pipelined_commit_applies_everything_once(app, proxy, batch, do):
    serve(app, batch=batch)
    run(app, "start")
    app.post(*(Act(account=account, do=do) for account in (1, 2, 3, 4)))
    lost = proxy.lose_commit_reply(after="UPDATE tills")
    for _ in range(2):  # a batch leaves an outage to its caller
        try:
            app.run_until_idle()
        except Exception as error:
            assert type(error).__name__ == "DatabaseUnavailableError"
    assert lost.is_set()
    assert stored(app) == ([2, 2, 2, 2], [4 if do == "enter" else 0, 8, 16, 0, 0])


@each_size
def test_a_constraint_that_is_checked_at_the_commit_fails_only_its_own_delivery(app, batch):
    serve(app, batch=batch)
    app.execute("ALTER TABLE entries ADD UNIQUE (number) DEFERRABLE INITIALLY DEFERRED")
    run(app, "enter", accounts=[3])
    run(app, "enter")
    assert [letter.error_type for letter in app.dead_letters.find()] == ["IntegrityError"]
    assert stored(app)[0] == [1, 1, 1, 1]


@pytest.mark.direct_connection
@pytest.mark.parametrize("account", [1, 2], ids=["existing", "new"])
def test_a_state_and_a_new_row_are_two_round_trips(app, proxy, account):
    entries = []
    tills = serve(app, lambda till, act, ctx: entries.extend(each for each in ctx.session.new if each is not till))
    trips = []
    for number in range(1, 9):  # the fewest, since the tables' triggers are looked up now and then
        before = proxy.round_trips
        tills.deliver(Envelope.of(Act(account=1 if account == 1 else number, do="enter")))
        trips.append(proxy.round_trips - before)
    assert min(trips) == 2 + 4  # and a notification, in a transaction of its own, since no worker runs here
    assert [each.id for each in entries] == app.scalars(select(Entry.id).order_by(Entry.id))


def test_a_rollback_to_a_savepoint_leaves_no_stale_prepared_statement(app):
    def undo_something(till, act, ctx: Context):
        if act.do == "undo":
            savepoint = ctx.session.begin_nested()
            ctx.session.execute(text("SELECT 1"))
            savepoint.rollback()

    tills = serve(app, undo_something)
    outcomes = [tills.deliver(Envelope.of(Act(account=1, do=do))) for do in (["add"] * 8 + ["undo"]) * 2]
    assert (outcomes, stored(app)[0]) == ([Outcome.APPLIED] * 18, [18])


def test_a_rule_that_is_created_under_a_running_application_costs_no_attempt(app):
    serve(app)
    run(app, "start")
    run(app, "add")
    app.execute("CREATE RULE noting AS ON UPDATE TO tills DO ALSO INSERT INTO entries (till_id, number) VALUES (1, 0)")
    run(app, "add")
    assert stored(app) == ([3, 3, 3, 3], [4, 12, 24, 0, 0])
