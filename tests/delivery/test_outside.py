"""Handlers with `transaction=False`."""

from datetime import UTC, datetime, timedelta

from sqlalchemy import insert, select

from relayer_sagas import Outcome
from tests.delivery.shop import (
    AT_ONCE,
    HOUR,
    Counting,
    Note,
    Order,
    Ping,
    Pong,
    Step,
    dead_letter,
    deliver,
    expire_claims,
    note,
    notes,
    open_shop,
    outbox,
)
from tests.support.apps import blocking, sleep


def test_it_holds_no_connection_and_its_claim_lasts_a_lease(app):
    seen = []

    def call(ping: Ping, ctx):
        seen.append((app.engine.pool.checkedout(), outbox(app)[0].claimed_until - datetime.now(UTC)))
        app.execute(insert(Note).values(text="meanwhile"))
        ctx.send(Pong())
        note(ping, ctx)

    open_shop(app, app.consumer("calls").handler(call, transaction=False).time_limit(HOUR))
    app.post(Ping(), Ping(), id="1")
    app.run_until_idle()
    [(connections, claim)] = seen
    assert connections == 0 and timedelta(0) < claim <= timedelta(seconds=10)
    assert notes(app) == ["meanwhile", "ping", "pong"]


def test_a_copy_that_arrives_during_or_after_the_call_does_not_call_again(app):
    during = []

    def call(ping: Ping, ctx):
        during.append(blocking(lambda: deliver(pipeline, ping, id="1")))

    pipeline = open_shop(app, app.consumer("calls").handler(call, transaction=False))
    assert [deliver(pipeline, Ping(), id="1") for _ in range(2)] == [Outcome.APPLIED, Outcome.DUPLICATE]
    assert (during, outbox(app)) == ([Outcome.DUPLICATE], [])


def test_a_failed_call_sends_nothing_and_is_retried_with_the_same_idempotency_key(app):
    keys = []

    def call(ping: Ping, ctx):
        keys.append(ctx.idempotency_key)
        ctx.send(Pong(f"attempt {ctx.attempt}"))
        if ctx.attempt == 1:
            raise ConnectionError

    pipeline = open_shop(app, app.consumer("calls").handler(call, transaction=False).retry([AT_ONCE]))
    assert deliver(pipeline, Ping()) is Outcome.RETRYING
    app.run_until_idle()
    assert (notes(app), keys) == (["attempt 2"], [keys[0]] * 2)


def test_a_query_is_refused_with_the_fix(app):
    def call(ping: Ping, ctx):
        ctx.session.execute(select(1))

    deliver(open_shop(app, app.consumer("calls").handler(call, transaction=False).retry([])), Ping())
    assert "open a Session of your own" in dead_letter(app).error


def test_a_saga_after_it_commits_with_its_sends(app):
    def call(step: Step, ctx):
        ctx.send(Pong(step.name))

    pipeline = open_shop(app, app.consumer("orders").handler(call, transaction=False).saga(Counting()).retry([]))
    assert [deliver(pipeline, Step(1, name)) for name in ("reply", "start")] == [Outcome.DEAD_LETTERED, Outcome.APPLIED]
    app.run_until_idle()
    assert (notes(app), app.sagas.get(Order, 1).count) == (["start"], 1)


def test_a_call_that_outlasts_the_time_limit_spends_an_attempt(app):
    def call(ping: Ping, ctx):
        ctx.send(Pong())
        sleep(0.2)

    builder = app.consumer("calls").handler(call, transaction=False).time_limit(timedelta(seconds=0.1)).retry([])
    assert deliver(open_shop(app, builder), Ping()) is Outcome.DEAD_LETTERED
    assert (dead_letter(app).error_type, outbox(app)) == ("TimeLimitError", [])


def test_a_worker_that_stalled_past_its_claim_can_neither_commit_nor_retry_nor_dead_letter(apps):
    app, other, settled = apps(), apps(), []
    endings = {"commits": lambda ctx: None, "retries": lambda ctx: 1 / 0, "gives up": lambda ctx: ctx.dead_letter("no")}

    def stall(ping: Ping, ctx):
        ctx.send(Pong("from the stalled one"))
        expire_claims(app)
        assert blocking(other.run_until_idle) == 1
        endings[ping.text](ctx)

    other.consumer("calls").handler(note).build()
    open_shop(app, app.consumer("calls").handler(stall, transaction=False).settle(lambda *args: settled.append(args)))
    for ending in endings:
        app.post(Ping(ending))
        assert app.run_until_idle() == 0
    assert (notes(app), outbox(app), app.dead_letters.find(), settled) == (list(endings), [], [], [])
