"""Finding, starting, changing and ending a saga."""

from dataclasses import dataclass

import pytest
from sqlalchemy import delete, select

from relayer_sagas import Envelope, Outcome, Saga, SagaStatus, message
from tests.delivery.shop import (
    INBOX,
    Counting,
    CountingByQuery,
    Note,
    Order,
    Ping,
    Pong,
    Step,
    dead_letter,
    deliver,
    notes,
    open_shop,
    outbox,
)


@message("shop.captured")
@dataclass
class Captured:
    payment: str


def end_when_told(order, step, ctx):
    if step.name == "end":
        ctx.complete()


def test_a_new_state_shows_its_defaults_and_each_message_adds_one_version(app):
    seen = []
    saga = Counting(lambda order, step, ctx: seen.append((ctx.is_new, order.saga_status, len(order.data["lines"]))))
    pipeline = open_shop(app, app.consumer("orders").saga(saga))
    for number in (1, 2, 3):
        deliver(pipeline, Step(7))
        order = app.sagas.get(Order, 7)
        assert (order.count, order.saga_version, order.is_completed) == (number, number, False)
    assert seen == [(True, "active", 1), (False, "active", 1), (False, "active", 1)]
    assert app.scalars("SELECT saga_status FROM orders") == ["active"]


def test_edits_in_place_are_saved_at_any_depth_and_across_flushes(app):
    def tag(order, step, ctx):
        tags = order.data["lines"][0]["tags"]
        tags.append(step.name)
        if step.name == "flushed":
            ctx.session.flush()
            tags.append(1)
        if step.name == "retyped":
            tags[tags.index(1)] = True

    pipeline = open_shop(app, app.consumer("orders").saga(Counting(tag)))
    for step in (Step(1, "new"), Step(1, "flushed"), Step(1, "retyped"), Step(2, "flushed")):
        assert deliver(pipeline, step) is Outcome.APPLIED
    assert repr(app.sagas.get(Order, 1).data["lines"]) == "[{'tags': ['new', 'flushed', True, 'retyped']}]"
    assert app.sagas.get(Order, 2).data["lines"] == [{"tags": ["flushed", 1]}]


def test_an_ended_saga_stays_and_a_late_message_changes_only_what_on_late_does(app):
    class Ending(Counting):
        def on_late(self, state, message, ctx):
            ctx.send(Pong(f"late {message.name}"))
            if message.name == "edit":
                state.data["lines"].clear()

    pipeline = open_shop(app, app.consumer("orders").saga(Ending(end_when_told)))
    assert [deliver(pipeline, Step(1, name)) for name in ("end", "start")] == [Outcome.APPLIED, Outcome.LATE]
    order = app.sagas.get(Order, 1)
    assert (order.count, order.saga_version, order.is_completed) == (1, 1, True)
    assert [deliver(pipeline, Step(1, "edit"), id="1") for _ in range(2)] == [Outcome.LATE, Outcome.DUPLICATE]
    order = app.sagas.get(Order, 1)
    assert (order.data, order.saga_version, order.saga_status) == ({"lines": []}, 2, SagaStatus.COMPLETED)
    app.run_until_idle()
    assert notes(app) == ["late start", "late edit"]


def test_a_repeat_of_the_last_message_is_a_duplicate_after_its_inbox_row_is_gone(app):
    def audit(step: Step, ctx):
        ctx.session.add(Note(text="audited"))

    pipeline = open_shop(app, app.consumer("orders").handler(audit).saga(Counting()))
    deliver(pipeline, Step(1), id="last")
    app.execute(delete(INBOX))
    assert deliver(pipeline, Step(1), id="last") is Outcome.DUPLICATE
    assert (app.sagas.get(Order, 1).count, notes(app), outbox(app)) == (1, ["audited"], [])


def test_a_message_without_a_key_finds_its_saga_by_correlation_id_however_spelled(app):
    class Listening(Saga[Order, Ping]):
        def transition(self, state, message, ctx):
            state.count += 10

    pipeline = open_shop(app, app.consumer("orders").saga(Counting()).saga(Listening()).retry([]))
    deliver(pipeline, Step(7))
    assert deliver(pipeline, Ping(), correlation_id="7") is Outcome.APPLIED
    assert pipeline.deliver(Envelope("1", "shop.step", b'{"order_id": "7"}')) is Outcome.APPLIED
    assert (app.sagas.get(Order, "7").count, len(app.sagas.history(Order, 7))) == (12, 3)
    assert {deliver(pipeline, Ping(), correlation_id=key) for key in (None, "seven")} == {Outcome.DEAD_LETTERED}
    keyless, wordy = app.dead_letters.find()
    assert "no key and no correlation_id" in keyless.error and "seven" in wordy.error


def test_a_custom_load_finds_a_saga_by_another_column_and_its_sends_carry_the_sagas_key(app):
    class Paying(Saga[Order, Captured]):
        def load(self, message, ctx):
            return ctx.session.scalars(select(Order).where(Order.payment == message.payment)).first()

        def transition(self, state, message, ctx):
            ctx.send(Pong())
            ctx.complete()

    orders = app.consumer("orders").saga(Counting(lambda order, *_: setattr(order, "payment", "pay_1"))).build()
    payments = open_shop(app, app.consumer("payments").saga(Paying()))
    deliver(orders, Step(7))
    assert deliver(payments, Captured("pay_1")) is Outcome.APPLIED
    assert [row.correlation_id for row in outbox(app)] == ["7"]
    assert [deliver(payments, Captured("pay_1")), deliver(orders, Step(7))] == [Outcome.LATE] * 2
    assert deliver(payments, Captured("pay_2")) is Outcome.RETRYING


def test_two_consumers_of_one_state_each_apply_the_same_message(app):
    app.consumer("first").saga(Counting()).build()
    open_shop(app, app.consumer("second").saga(CountingByQuery()))
    app.post(Step(1))
    app.run_until_idle()
    order = app.sagas.get(Order, 1)
    assert (order.count, order.saga_version) == (2, 2)


@pytest.mark.parametrize("saga", [Counting, CountingByQuery])
def test_locking_a_state_loses_nothing_that_middleware_has_loaded(app, saga):
    def audit(step, ctx, call_next):
        entry = Note(text="started")
        ctx.session.add(entry)
        call_next()
        entry.text = "finished"

    pipeline = open_shop(app, app.consumer("orders").use(audit).saga(saga()).locking("pessimistic"))
    assert [deliver(pipeline, Step(1)) for _ in range(2)] == [Outcome.APPLIED] * 2
    assert (notes(app), app.sagas.get(Order, 1).saga_version) == (["finished"] * 2, 2)


def test_a_saga_that_breaks_a_rule_fails_its_delivery_and_is_told_the_fix(app):
    class Wayward(Counting):
        def load(self, message, ctx):
            wrong = {"loads detached": lambda: detached, "loads new": lambda: Order(id=9), "loads a row": lambda: (1,)}
            return wrong.get(message.name, lambda: super(Wayward, self).load(message, ctx))()

        def create(self, message, ctx):
            wrong = {"creates keyless": Order, "creates detached": lambda: detached, "creates other": Note}
            return wrong.get(message.name, lambda: Order(id=message.order_id))()

        def transition(self, state, message, ctx):
            if message.name == "deletes":
                ctx.session.delete(state)
            if message.name == "ends twice":
                ctx.complete()
                ctx.reject("no")

    pipeline = open_shop(app, app.consumer("orders").saga(Wayward()).retry([]))
    deliver(pipeline, Step(1))
    detached = app.sagas.get(Order, 1)
    fixes = [
        (Step(1, "loads detached"), "Query with ctx.session"),
        (Step(1, "loads new"), "Query with ctx.session"),
        (Step(1, "loads a row"), "load must return"),
        (Step(2, "creates keyless"), "Order.id"),
        (Step(2, "creates detached"), "another session"),
        (Step(2, "creates other"), "create must return"),
        (Step(1, "deletes"), "ctx.complete()"),
        (Step(1, "ends twice"), "both complete and reject"),
    ]
    for step, fix in fixes:
        assert deliver(pipeline, step) is Outcome.DEAD_LETTERED, step
        assert fix in app.dead_letters.find()[-1].error.splitlines()[0]
    assert app.scalars(select(Order.saga_version)) == [1]


def test_a_create_that_ignores_the_messages_key_cannot_loop_or_overwrite(app):
    class Stubborn(Counting):
        def create(self, message, ctx):
            return Order(id=1)

    pipeline = open_shop(app, app.consumer("orders").saga(Stubborn()).retry([]))
    assert [deliver(pipeline, Step(number)) for number in (1, 2)] == [Outcome.APPLIED, Outcome.DEAD_LETTERED]
    assert (dead_letter(app).error_type, app.sagas.get(Order, 1).count) == ("IntegrityError", 1)
