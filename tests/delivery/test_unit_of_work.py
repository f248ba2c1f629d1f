"""One delivery is one transaction, which only the pipeline ends."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import select, text
from sqlalchemy.exc import DBAPIError, IntegrityError

from relayer_sagas import DeliveryError, Envelope, MessageError, Outcome, SagaStatus
from tests.delivery.shop import (
    AT_ONCE,
    Counting,
    Note,
    Order,
    Parcel,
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
from tests.support.apps import Barrier, together


def write_then(act):
    def handler(ping: Ping, ctx):
        ctx.session.add(Note(text="before"))
        ctx.session.flush()
        ctx.send(Pong())
        act(ping, ctx)

    return handler


def test_a_redelivery_is_a_duplicate(app):
    pipeline = open_shop(app, app.consumer("pings").handler(note))
    assert [deliver(pipeline, Ping(), id="1") for _ in range(2)] == [Outcome.APPLIED, Outcome.DUPLICATE]
    assert notes(app) == ["ping"]
    with pytest.raises(MessageError, match=r"Envelope\.of"):
        pipeline.deliver(Ping())


def test_copies_that_arrive_at_once_apply_once(app):
    pipeline = open_shop(app, app.consumer("pings").handler(note))
    start = Barrier(6)

    def copy():
        start.wait()
        return deliver(pipeline, Ping(), id="1")

    assert sorted(together(*[copy] * 6)) == [Outcome.APPLIED] + [Outcome.DUPLICATE] * 5
    assert notes(app) == ["ping"]


def test_two_consumers_each_apply_an_event_once_though_one_fails_once(app):
    def flaky(ping: Ping, ctx):
        ctx.session.add(Note(text="flaky"))
        if ctx.attempt == 1:
            raise ValueError

    steady = app.consumer("steady").handler(note).build()
    shaky = open_shop(app, app.consumer("shaky").handler(flaky).retry([AT_ONCE]))
    outcomes = [deliver(pipeline, Ping(), id="42") for pipeline in (steady, shaky, steady, shaky)]
    assert outcomes == [Outcome.APPLIED, Outcome.RETRYING, Outcome.DUPLICATE, Outcome.DUPLICATE]
    assert app.run_until_idle() == 1
    assert notes(app) == ["ping", "flaky"]


def test_a_failure_in_a_later_handler_rolls_back_state_writes_and_sends(app):
    def refuse(step: Step, ctx):
        ctx.session.add(Note(text="before"))
        ctx.session.flush()
        raise ValueError

    saga = Counting(lambda order, step, ctx: ctx.send(Pong()))
    pipeline = open_shop(app, app.consumer("orders").saga(saga).handler(refuse).retry([]))
    assert deliver(pipeline, Step(1)) is Outcome.DEAD_LETTERED
    assert (app.sagas.get(Order, 1), app.sagas.history(Order, 1), notes(app), outbox(app)) == (None, [], [], [])


def test_each_attempt_has_its_own_session_message_and_sends(app):
    seen = []

    def spoil(ping: Ping, ctx):
        seen.append((ping.text, ctx.attempt, dict(ctx.session.info), ctx.idempotency_key))
        assert abs(ctx.now - datetime.now(UTC)) < timedelta(minutes=1) and ctx.now.utcoffset() == AT_ONCE
        ping.text = ctx.session.info["mark"] = "spoiled"
        ctx.send(Pong(f"attempt {ctx.attempt}"))
        if ctx.attempt == 1:
            raise ValueError

    open_shop(app, app.consumer("spoils").handler(spoil).retry([AT_ONCE]))
    app.post(Ping())
    assert app.run_until_idle() == 3
    key = seen[0][3]
    assert seen == [("ping", 1, {}, key), ("ping", 2, {}, key)]
    assert notes(app) == ["attempt 2"]


def test_middleware_wraps_handlers_and_sagas_in_the_order_given(app):
    calls = []

    def wrapper(name):
        def middleware(message, ctx, call_next):
            calls.append(f"{name} in")
            call_next()
            calls.append(f"{name} out")

        return middleware

    def first(step: Step, ctx):
        calls.append("first")

    def last(step: Step, ctx):
        calls.append("last")

    builder = (
        app.consumer("orders").use(wrapper("outer")).handler(first).saga(Counting(lambda *_: calls.append("saga")))
    )
    deliver(open_shop(app, builder.use(wrapper("inner")).handler(last)), Step(1))
    assert calls == ["outer in", "inner in", "first", "saga", "last", "inner out", "outer out"]


def test_middleware_cannot_commit_half_a_transition_but_can_undo_it_with_a_savepoint(app):
    def swallow(step, ctx, call_next):
        with suppress(ValueError):
            if step.name == "bare":
                call_next()
            with ctx.session.begin_nested():
                call_next()

    def halfway(order, step, ctx):
        ctx.send(Pong())
        raise ValueError

    pipeline = open_shop(app, app.consumer("orders").use(swallow).saga(Counting(halfway)).retry([]))
    assert deliver(pipeline, Step(1, "bare")) is Outcome.DEAD_LETTERED
    assert deliver(pipeline, Step(1, "undone")) is Outcome.APPLIED
    assert (app.sagas.get(Order, 1), outbox(app)) == (None, [])


def test_settle_comes_after_the_commit_and_its_error_changes_nothing(app, caplog):
    seen = []

    def settle(envelope, outcome):
        seen.append((envelope.id, outcome, notes(app), len(app.dead_letters.find())))
        raise ConnectionError("the broker is gone")

    def handler(ping: Ping, ctx):
        note(ping, ctx)
        if ping.text == "bad":
            raise ValueError

    pipeline = open_shop(app, app.consumer("pings").handler(handler).retry([]).settle(settle))
    outcomes = [deliver(pipeline, Ping(text), id=text) for text in ("good", "good", "bad")]
    assert outcomes == [Outcome.APPLIED, Outcome.DUPLICATE, Outcome.DEAD_LETTERED]
    assert seen == [
        ("good", outcomes[0], ["good"], 0),
        ("good", outcomes[1], ["good"], 0),
        ("bad", outcomes[2], ["good"], 1),
    ]
    assert "the broker is gone" in caplog.text


ENDINGS = {
    "commit": lambda session: session.commit(),
    "rollback": lambda session: session.rollback(),
    "close": lambda session: session.close(),
    "begin": lambda session: session.begin(),
    "transaction's commit": lambda session: session.get_transaction().commit(),
    "transaction's rollback": lambda session: session.get_transaction().rollback(),
    "connection's commit": lambda session: session.connection().commit(),
    "connection's rollback": lambda session: session.connection().rollback(),
    "connection's close": lambda session: session.connection().close(),
}
SQL_ENDINGS = {
    "COMMIT": lambda session: session.execute(text("COMMIT")),
    "ROLLBACK": lambda session: session.execute(text(" rollback;")),
    "END": lambda session: session.connection().exec_driver_sql("END"),
}


@pytest.mark.filterwarnings("ignore:transaction already deassociated")
@pytest.mark.parametrize("endings", [ENDINGS, SQL_ENDINGS], ids=["methods", "sql"])
def test_a_handler_that_ends_the_transaction_commits_nothing_even_if_it_hides_the_error(app, endings):
    def end(ping, ctx):
        with suppress(Exception):
            endings[ping.text](ctx.session)
        with suppress(Exception):
            ctx.session.add(Note(text="after"))
            ctx.session.flush()

    open_shop(app, app.consumer("ends").handler(write_then(end)).retry([]))
    for name in endings:
        app.post(Ping(name), id=name)
        app.run_until_idle()
        assert (name, notes(app), outbox(app)) == (name, [], [])
    found = {each.envelope.id: each.error_type for each in app.dead_letters.find()}
    assert found == dict.fromkeys(endings, "DeliveryError")


def test_a_failed_statement_that_was_caught_fails_the_attempt(app):
    def hide(ping, ctx):
        with suppress(DBAPIError):
            if ping.text == "flush":
                ctx.session.add(Note(text=None))
                ctx.session.flush()
            ctx.session.execute(text("SELECT * FROM missing"))

    pipeline = open_shop(app, app.consumer("hides").handler(write_then(hide)).retry([]))
    assert {deliver(pipeline, Ping(how)) for how in ("statement", "flush")} == {Outcome.DEAD_LETTERED}
    assert (notes(app), outbox(app)) == ([], [])
    assert all("begin_nested()" in each.error for each in app.dead_letters.find())


@pytest.mark.not_on_mysql("no deferred constraints")
def test_a_constraint_that_fails_at_the_commit_is_an_ordinary_failure(app):
    handler = write_then(lambda ping, ctx: ctx.session.add(Parcel(shipment_id=404)))
    open_shop(app, app.consumer("orphans").handler(handler).retry([AT_ONCE]))
    app.post(Ping())
    assert app.run_until_idle() == 2
    assert (dead_letter(app).error_type, notes(app)) == ("IntegrityError", [])


def test_a_savepoint_contains_a_failed_statement_and_takes_its_sends(app):
    def try_it(ping, ctx):
        with suppress(IntegrityError), ctx.session.begin_nested():
            ctx.send(Pong("undone"))
            ctx.session.add(Note(text=None))
        with ctx.session.begin_nested():
            ctx.send(Pong("released"))
        ctx.session.begin_nested()
        ctx.send(Pong("left open"))

    assert deliver(open_shop(app, app.consumer("tries").handler(write_then(try_it))), Ping()) is Outcome.APPLIED
    app.run_until_idle()
    assert notes(app) == ["before", "pong", "released", "left open"]


def test_a_savepoint_before_any_write_does_not_outlive_a_failure(app):
    def handler(ping: Ping, ctx):
        with ctx.session.begin_nested():
            note(ping, ctx)
        raise ValueError

    assert deliver(open_shop(app, app.consumer("pings").handler(handler)), Ping()) is Outcome.RETRYING
    assert notes(app) == []


def test_a_savepoint_that_rolls_back_takes_the_sagas_ending_and_edits(app):
    def waver(order, step, ctx):
        for end in (ctx.complete, lambda: ctx.reject("no")):
            with suppress(ValueError), ctx.session.begin_nested():
                order.count += 100
                order.data["lines"].append("undone")
                end()
                raise ValueError

    pipeline = open_shop(app, app.consumer("orders").saga(Counting(waver)))
    assert [deliver(pipeline, Step(1)) for _ in range(2)] == [Outcome.APPLIED] * 2
    order = app.sagas.get(Order, 1)
    assert (order.count, order.data, order.saga_status) == (2, {"lines": [{"tags": []}]}, SagaStatus.ACTIVE)


def test_a_context_that_is_kept_can_do_nothing_after_its_delivery(app):
    kept = []

    def keep(ping: Ping, ctx):
        for earlier, session in kept:
            uses = (lambda: earlier.send(Pong()), lambda: app.send(session, Pong()), lambda: earlier.discard("no"))  # noqa: B023
            for use in (*uses, lambda: session.execute(select(1))):  # noqa: B023
                with pytest.raises(DeliveryError, match="has ended"):
                    use()
        kept.append((ctx, ctx.session))
        if ping.text == "fails":
            ctx.discard("on purpose")

    open_shop(app, app.consumer("keeps").handler(keep).retry([]))
    app.post(Ping(), Ping("fails"), Ping())
    assert app.run_until_idle() == 3
    with pytest.raises(DeliveryError, match=r"app\.send"):
        together(lambda: kept[-1][0].send(Pong()))
    assert (len(kept), outbox(app), notes(app), app.dead_letters.find()) == (3, [], [], [])


def test_a_sagas_verbs_are_refused_in_a_plain_handler(app):
    def handler(ping: Ping, ctx):
        ctx.complete()

    pipeline = open_shop(app, app.consumer("pings").handler(handler).retry([]))
    assert pipeline.deliver(Envelope.of(Ping())) is Outcome.DEAD_LETTERED
    assert "ctx.complete() can be used only while a method of a Saga runs" in dead_letter(app).error
