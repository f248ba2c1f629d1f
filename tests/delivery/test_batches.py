import os
from collections import Counter
from datetime import timedelta

import pytest
import sqlalchemy
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from sqlalchemy import create_engine, delete, event, select, text
from sqlalchemy.orm import Session, sessionmaker

from relayer_sagas import ConfigurationError, Context, EnvelopeHook, Outcome, Relayer
from tests.delivery.accounts import Account, Act, Base, Ledger, Receipt, take_receipt
from tests.support.apps import SyncApp
from tests.support.internals import drain_only

DEEDS = [
    "add",
    "add",
    "send",
    "write",
    "timer",
    "cancel",
    "complete",
    "reject",
    "fail",
    "discard",
    "overflow",
    "follow",
]
STORED = {
    "states": "SELECT id, total, trail, code, saga_version, saga_status FROM accounts ORDER BY id",
    "lines": "SELECT * FROM {lines} ORDER BY number",
    "history": "SELECT subject, body, role, outcome, status FROM relayer_history ORDER BY subject, seq",
    "outbox": "SELECT consumer, body, attempts, timeout FROM relayer_outbox ORDER BY consumer, body, attempts",
    "timeouts": "SELECT subject, name FROM relayer_timeouts ORDER BY subject",
    "inbox": "SELECT message_id, pending IS NULL FROM relayer_inbox WHERE message_id LIKE 'm%' ORDER BY message_id",
    "dead": "SELECT message_id, attempts, error_type FROM relayer_dead_letters ORDER BY message_id",
}


def stored_after(url, acts, size, interfere):
    """`interfere` has another writer move every state's version on, once, between a load and its save."""
    app, other = SyncApp(url), create_engine(url)
    pending = [interfere] if interfere and not url.startswith("sqlite") else []

    class Contended(Ledger):
        def transition(self, account, act, ctx):
            if pending and act.account == 0:
                with other.begin() as connection:
                    connection.execute(text("SET LOCAL lock_timeout = '5s'"))
                    connection.execute(text("UPDATE accounts SET saga_version = saga_version + 100 WHERE id = 0"))
                pending.clear()
            super().transition(account, act, ctx)

    app.consumer("ledger").saga(Contended()).retry([timedelta(days=1)]).batch(size).build()
    app.consumer("receipts").handler(take_receipt).build()
    app.create_tables()
    for table in ("accounts", "lines", "outbox", "inbox", "history", "timeouts", "dead_letters"):
        app.execute(delete(sqlalchemy.table(table if table in Base.metadata.tables else f"relayer_{table}")))
    app.execute("INSERT INTO accounts (id, total, trail) VALUES (0, 0, '')")
    with app.session() as session, session.begin():
        app.send(session, Act(account=0), id="m")
        for number, (account, do, identity) in enumerate(acts):
            app.send(session, Act(account=account, do=do, number=number), id=f"m{identity}")
    drain_only(app, "ledger")
    with app.session() as session:
        lines = app.engine.dialect.identifier_preparer.quote("lines")
        stored = {name: session.execute(text(query.format(lines=lines))).all() for name, query in STORED.items()}
    app.close()
    other.dispose()
    return stored


@settings(max_examples=20, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), database=None)
@given(
    acts=st.lists(st.tuples(st.integers(0, 4), st.sampled_from(DEEDS), st.integers(0, 40)), min_size=8, max_size=25),
    size=st.sampled_from([3, 32]),
    interfere=st.booleans(),
)
@example(acts=[(n % 3, do, n) for n, do in enumerate(DEEDS * 2)] + [(4, "add", 0)], size=32, interfere=True)
def test_a_batch_stores_what_single_deliveries_would(url, acts, size, interfere):
    assert stored_after(url, acts, size, interfere) == stored_after(url, acts, 1, interfere)


def test_a_batch_shares_one_commit(app):
    transactions = []

    def note(receipt: Receipt, ctx: Context):
        transactions.append(ctx.session.connection().get_transaction())

    app.consumer("receipts").handler(note).batch(4).build()
    app.create_tables()
    app.post(*(Receipt(number=number) for number in range(10)))
    assert app.run_until_idle() == 10
    assert list(Counter(transactions).values()) == [4, 4, 2]


def test_the_one_that_fails_runs_once_and_costs_the_others_nothing(app):
    runs, outcomes, abandoned = Counter(), {}, []

    class Watch(EnvelopeHook):
        def abandon_scope(self, envelope, ctx):
            abandoned.append(envelope.id)

    def handle(receipt: Receipt, ctx: Context):
        runs[receipt.number, ctx.attempt] += 1
        if receipt.number == 2:
            raise ValueError("no")

    builder = app.consumer("receipts").handler(handle).hook(Watch()).retry([]).batch(8)
    builder.settle(lambda envelope, outcome: outcomes.update({envelope.id: outcome})).build()
    app.create_tables()
    ids = app.post(*(Receipt(number=number) for number in range(5)))
    app.run_until_idle()
    assert runs == {(0, 1): 2, (1, 1): 2, (2, 1): 1, (3, 1): 1, (4, 1): 1}
    assert outcomes == dict.fromkeys(ids, Outcome.APPLIED) | {ids[2]: Outcome.DEAD_LETTERED}
    assert abandoned == ids[:3]


def test_a_bulk_update_refuses_a_value_that_is_too_long_instead_of_cutting_it(server_app):
    app = server_app
    app.consumer("ledger").saga(Ledger()).retry([]).batch(8).build()
    app.create_tables()
    for do in ("add", "overflow"):
        app.post(*(Act(account=account, do=do) for account in range(3)))
        app.run_until_idle()
    assert app.scalars(select(Account.code)) == [None] * 3
    assert len(app.dead_letters.find()) == 3


@pytest.mark.parametrize("size", [1, 8])
def test_a_state_with_mapper_events_is_saved_by_the_orm(server_url, size):
    app, updated = SyncApp(server_url), []
    app.consumer("ledger").saga(Ledger()).batch(size).build()
    app.create_tables()

    def note(mapper, connection, account):
        updated.append(account.id)

    event.listen(Account, "before_update", note)
    try:
        app.post(*(Act(account=account) for account in (1, 2, 1, 2)))
        app.run_until_idle()
    finally:
        event.remove(Account, "before_update", note)
        app.close()
    assert updated == [1, 2]


def test_the_statements_of_a_batch_do_not_grow_with_its_size(postgres_url):
    app = SyncApp(postgres_url)
    app.consumer("ledger").saga(Ledger()).batch(64).build()
    app.create_tables()
    app.post(*(Act(account=account) for account in range(60)))
    app.run_until_idle()
    statements, counts = [], []
    event.listen(app.engine, "before_cursor_execute", lambda *details: statements.append(details[2]))
    for size in (5, 60):
        app.post(*(Act(account=account, number=account + 1) for account in range(size)))
        statements.clear()
        app.run_until_idle()
        counts.append(sum(statement != "DISCARD PLANS" for statement in statements))  # that one goes by the clock
    # Left to itself, the ORM checks each state's version with an UPDATE of its own, and nothing else grows.
    assert counts[1] - counts[0] == (55 if os.environ.get("RELAYER_FAST_PATHS") == "0" else 0)
    assert app.sagas.get(Account, 59).total == 60
    app.close()


@pytest.mark.parametrize("size", [0, -1, 1.5, True, 10_001])
def test_a_batch_size_out_of_range_is_refused(size):
    with pytest.raises(ConfigurationError, match="size must be from 1 to 10,000"):
        Relayer("sqlite://").consumer("ledger").saga(Ledger()).batch(size).build()


@pytest.mark.parametrize("size", [1, 4])
def test_commit_listeners_see_each_deliverys_unflushed_session_and_then_its_commit(url, size):
    engine, seen = create_engine(url), []
    sessions = sessionmaker(engine)
    app = Relayer(sessions)
    app.consumer("ledger").saga(Ledger()).batch(size).build()
    app.create_tables()
    with Session(engine) as session, session.begin():
        for number in (1, 2, 3, 1):
            app.send(session, Act(account=number))

    @event.listens_for(sessions, "before_commit")
    def collect(session):
        session.info["changes"] = [each.id for each in session.new], [each.id for each in session.dirty]

    @event.listens_for(sessions, "after_commit")
    def publish(session):
        with engine.connect() as other:
            seen.append((*session.info["changes"], other.scalar(text("SELECT count(*) FROM accounts")) > 0))

    app.run_until_idle()
    engine.dispose()
    assert seen == [([1], [], True), ([2], [], True), ([3], [], True), ([], [1], True)]
