"""Which rows a worker takes, and what its claim on them is worth."""

from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import func, select, update

from relayer_sagas import Action, EnvelopeHook
from tests.delivery.shop import (
    HOUR,
    LONG_AGO,
    OUTBOX,
    Counting,
    Ping,
    Pong,
    Step,
    dead_letter,
    note,
    notes,
    open_shop,
    outbox,
)
from tests.support.apps import Event, SyncApp, blocking
from tests.support.postgres import connect, table_activity
from tests.support.processes import wait_until


def await_expiry(app):
    wait_until(lambda: app.scalars(select(OUTBOX.c.seq).where(OUTBOX.c.claimed_until < func.now())), interval=0.1)


def test_a_backlog_of_one_consumer_does_not_starve_another(app):
    open_shop(app, app.consumer("pings").handler(note))
    app.post(*[Ping()] * 40)
    app.post(Pong())
    assert app.run_until_idle() == 41
    assert notes(app).index("pong") < 20


def test_a_slow_handler_keeps_its_message_past_the_lease(server_apps):
    app, other, started, may_finish = server_apps(), server_apps(), Event(), Event()

    def slow(ping: Ping, ctx):
        started.set()
        may_finish.wait()

    other.consumer("pings").handler(note).build()
    open_shop(app, app.consumer("pings").handler(slow))
    app.post(Ping())
    with app.worker(lease=timedelta(milliseconds=200)):
        started.wait()
        await_expiry(app)
        assert other.run_until_idle() == 0
        may_finish.set()
    assert (outbox(app), notes(app)) == ([], [])


def test_a_slow_handlers_failure_counts_though_another_worker_looks_just_then(server_apps):
    app, other, attempts = server_apps(), server_apps(), []

    def slow(ping: Ping, ctx):
        attempts.append(ctx.attempt)
        blocking(await_expiry, app)
        raise PermissionError

    class BetweenRollbackAndVerdict(EnvelopeHook):
        def abandon_scope(self, envelope, ctx):
            blocking(other.run_until_idle)

    other.consumer("pings").handler(note).build()
    builder = app.consumer("pings").handler(slow).hook(BetweenRollbackAndVerdict())
    open_shop(app, builder.on_error(PermissionError, Action.DEAD_LETTER))
    app.post(Ping())
    with app.worker(lease=timedelta(seconds=2)):
        wait_until(lambda: not outbox(app), interval=0.1)
    assert (attempts, notes(app), dead_letter(app).error_type) == ([1], [], "PermissionError")


def test_a_claim_that_was_lost_before_it_started_is_skipped(server_app):
    app, started, may_finish, handled = server_app, Event(), Event(), []

    def slow(order, step, ctx):
        handled.append(step.name)
        started.set()
        may_finish.wait()

    open_shop(app, app.consumer("orders").saga(Counting(slow)))
    app.post(Step(1, "running"), Step(1, "lost"), Step(1, "last"))
    with app.worker():
        started.wait()
        app.execute(update(OUTBOX).where(OUTBOX.c.seq == 2).values(claim=1, claimed_until=datetime.now(UTC) + HOUR))
        may_finish.set()
        wait_until(lambda: len(outbox(app)) < 2)
    assert (handled, [row.claim for row in outbox(app)]) == (["running", "last"], [1])


def test_a_message_that_was_only_ever_claimed_is_never_blamed(app):
    attempts = []

    def handler(ping: Ping, ctx):
        attempts.append(ctx.attempt)

    open_shop(app, app.consumer("pings").handler(handler).retry([]))
    app.post(Ping())
    app.execute(update(OUTBOX).values(claim=1, claimed_until=LONG_AGO + 1_000_000 * HOUR))
    assert app.run_until_idle() == 0
    app.execute(update(OUTBOX).values(claimed_until=LONG_AGO))
    assert (app.run_until_idle(), attempts, app.dead_letters.find()) == (1, [1], [])


@pytest.mark.direct_connection
@pytest.mark.parametrize("analyzed", ["before the backlog", "while it is being sent"])
def test_a_claim_keeps_to_its_limit_and_the_index_when_statistics_say_one_row(postgres_url, analyzed):
    """One row in one page invites a scan. One row in many pages invites a join that reruns the limited query."""
    app = SyncApp(postgres_url)

    def stop(ping: Ping, ctx):
        worker.stop()

    open_shop(app, app.consumer("pings").handler(stop))
    app.post(Ping())
    app.execute("ALTER TABLE relayer_outbox SET (autovacuum_enabled = false); ANALYZE relayer_outbox")
    with connect(postgres_url) as sender, sender.transaction():
        # Keep it small: with a few thousand rows, the planner shuns a scan by itself.
        sender.execute("""
            INSERT INTO relayer_outbox (consumer, message_id, type, body, version, source, created_at, due_at)
            SELECT consumer, n, type, body, version, source, created_at, due_at
            FROM relayer_outbox, generate_series(1, 1000) AS n""")
        if analyzed == "while it is being sent":
            app.execute("ANALYZE relayer_outbox")
    worker = app.worker(concurrency=1)
    worker.run()
    app.close()
    activity = table_activity(postgres_url, "relayer_outbox")
    assert activity.updated == 1  # the claim, of one row for one thread
    assert activity.read < 100
