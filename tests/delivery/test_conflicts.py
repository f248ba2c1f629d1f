"""Races between deliveries. Each application stands for a process, so they share no key locks."""

from contextlib import suppress

import pytest
from sqlalchemy import insert, select, text, update
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm.exc import StaleDataError

from relayer_sagas import Action, Outcome, Saga
from tests.delivery.shop import (
    HOUR,
    Counting,
    CountingByQuery,
    Note,
    Order,
    Parcel,
    Ping,
    Pong,
    Shipment,
    Step,
    dead_letter,
    deliver,
    notes,
    once,
    open_shop,
    outbox,
)
from tests.support import servers
from tests.support.apps import Barrier, Event, blocking, together
from tests.support.processes import wait_until


def serve(app, saga, locking="optimistic"):
    """A consumer for which any failure but a conflict is final."""
    builder = app.consumer("orders").saga(saga).locking(locking).retry([])
    return open_shop(app, builder.on_error(Exception, Action.DEAD_LETTER))


def await_lock_waiter(app):
    blocking(servers.await_lock_waiter, app)


@pytest.mark.parametrize("saga", [Counting, CountingByQuery])
def test_two_that_both_find_no_saga_make_one_and_both_apply(server_apps, saga):
    both = Barrier(2)

    def meet(order, step, ctx):
        ctx.send(Pong(f"{order.count} on attempt {ctx.attempt}"))

    class Meeting(saga):
        def create(self, message, ctx):
            # With a query of its own, the second waits for the first instead.
            await_lock_waiter(app) if saga is CountingByQuery else both.wait()
            return super().create(message, ctx)

    app = server_apps()
    first, second = serve(app, Meeting(meet)), serve(server_apps(), Meeting(meet))
    assert together(lambda: deliver(first, Step(7)), lambda: deliver(second, Step(7))) == [Outcome.APPLIED] * 2
    app.run_until_idle()
    assert (app.sagas.get(Order, 7).count, sorted(notes(app))) == (2, ["1 on attempt 1", "2 on attempt 1"])


def test_a_unique_violation_that_is_no_race_to_create_is_an_ordinary_failure(app):
    runs = []

    def collide(order, step, ctx):
        runs.append(step.name)
        if step.name == "note":
            ctx.session.add(Note(id=1, text="once"))
        else:
            order.payment = "the same"

    pipeline = serve(app, Counting(collide))
    outcomes = [deliver(pipeline, Step(key, name)) for key, name in enumerate(["note", "note", "payment", "payment"])]
    assert outcomes == [Outcome.APPLIED, Outcome.DEAD_LETTERED] * 2
    assert [each.error_type for each in app.dead_letters.find()] == ["IntegrityError"] * 2
    assert runs.count("note") == 2


class Packing(Saga[Shipment, Step]):
    """Touches only a child row, and ships when it sees every parcel packed."""

    def __init__(self, pause):
        self.pause = pause

    def transition(self, state, message, ctx):
        state.parcels[int(message.name)].is_packed = True
        self.pause()
        if all(parcel.is_packed for parcel in state.parcels):
            ctx.send(Pong("ship"))


class PackingByQuery(Packing):
    def load(self, message, ctx):
        return ctx.session.get(Shipment, message.order_id)


def add_shipment_of_two_parcels(app):
    app.execute(insert(Shipment).values(id=1))
    app.execute(insert(Parcel).values([{"shipment_id": 1}] * 2))


def test_two_replies_that_touch_only_child_rows_ship_exactly_once(server_apps):
    app, both = server_apps(), Barrier(2)
    first, second = serve(app, Packing(once(both.wait))), serve(server_apps(), Packing(once(both.wait)))
    add_shipment_of_two_parcels(app)
    together(lambda: deliver(first, Step(1, "0")), lambda: deliver(second, Step(1, "1")))
    app.run_until_idle()
    assert notes(app) == ["ship"]


@pytest.mark.parametrize("saga", [Packing, PackingByQuery])
def test_one_that_waited_for_the_lock_sees_the_joined_children_as_they_are_now(server_apps, saga):
    app, locked, runs = server_apps(), Event(), []
    holder = serve(app, saga(lambda: (locked.set(), await_lock_waiter(app))), "pessimistic")
    waiter = serve(server_apps(), saga(lambda: runs.append(1)), "pessimistic")
    add_shipment_of_two_parcels(app)
    together(lambda: deliver(holder, Step(1, "0")), lambda: locked.wait() and deliver(waiter, Step(1, "1")))
    app.run_until_idle()
    assert (notes(app), len(runs)) == (["ship"], 1)


def undo_a_savepoint(session, order):
    with suppress(ValueError), session.begin_nested():
        order.payment = "undone"
        raise ValueError


def hide_a_conflict_in_a_savepoint(session, order):
    with suppress(StaleDataError), session.begin_nested():
        order.payment = "undone"


def hide_a_conflict(session, order):
    with suppress(StaleDataError):
        order.payment = "undone"
        session.flush()


def test_a_decision_is_judged_by_the_version_first_loaded_whatever_reloads_the_state(server_apps):
    reloads = [
        lambda session, order: session.refresh(order),
        lambda session, order: session.expire_all(),
        lambda session, order: session.get(Order, order.id, populate_existing=True, with_for_update=True),
        undo_a_savepoint,
        hide_a_conflict_in_a_savepoint,
        hide_a_conflict,
    ]
    app, rival = server_apps(), serve(server_apps(), Counting())

    class Deciding(Saga[Order, Step]):
        def transition(self, state, message, ctx):
            decided = state.count + 1
            if decided == 2:
                blocking(deliver, rival, message)
                reloads[message.order_id](ctx.session, state)
            state.count = decided

    pipeline = serve(app, Deciding())
    for key in range(len(reloads)):
        deliver(rival, Step(key))
        assert (key, deliver(pipeline, Step(key)), app.sagas.get(Order, key).count) == (key, Outcome.APPLIED, 3)


@pytest.mark.parametrize("saga", [Counting, CountingByQuery])
def test_the_rerun_after_a_conflict_holds_the_states_lock(server_apps, saga):
    app, rival, was_locked = server_apps(), serve(server_apps(), Counting()), []
    overtake = once(lambda: blocking(deliver, rival, Step(1)))

    def probe(order, step, ctx):
        was_locked.append(not app.scalars(select(Order.id).with_for_update(skip_locked=True)))
        overtake()

    deliver(rival, Step(1))
    assert deliver(serve(app, saga(probe)), Step(1)) is Outcome.APPLIED
    assert was_locked == [False, True]


def test_on_late_runs_with_the_row_locked(server_app):
    app, free = server_app, []

    class Probing(Counting):
        def on_late(self, state, message, ctx):
            free.append(app.scalars(select(Order.id).with_for_update(skip_locked=True)))

    pipeline = serve(app, Probing(lambda order, step, ctx: ctx.complete()))
    assert [deliver(pipeline, Step(1)) for _ in range(2)] == [Outcome.APPLIED, Outcome.LATE]
    assert free == [[]]


def test_after_ten_reruns_a_conflict_is_an_ordinary_failure(app):
    attempts = []

    def always_stale(ping: Ping, ctx):
        attempts.append(ctx.attempt)
        raise StaleDataError("again")

    pipeline = open_shop(app, app.consumer("pings").handler(always_stale).retry([HOUR]))
    assert deliver(pipeline, Ping()) is Outcome.RETRYING
    assert (attempts, outbox(app)[0].attempts) == ([1] * 11, 1)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_deadlock_is_rerun_even_if_the_handler_makes_another_error_of_it(server_app, is_wrapped):
    app, both = server_app, Barrier(2)
    meetings = {"12": once(both.wait), "21": once(both.wait)}

    def transfer(ping: Ping, ctx):
        if app.engine.dialect.name == "postgresql":
            ctx.session.execute(text("SET LOCAL deadlock_timeout = '50ms'"))
        try:
            for number in ping.text:
                ctx.session.execute(update(Note).where(Note.id == int(number)).values(text=Note.text + "x"))
                meetings[ping.text]()
        except DBAPIError as error:
            raise ValueError if is_wrapped else error from None

    pipeline = open_shop(app, app.consumer("transfers").handler(transfer).on_error(Exception, Action.DEAD_LETTER))
    app.execute(insert(Note).values([{"text": ""}] * 2))
    assert (
        together(lambda: deliver(pipeline, Ping("12")), lambda: deliver(pipeline, Ping("21"))) == [Outcome.APPLIED] * 2
    )
    assert notes(app) == ["xx", "xx"]


def test_within_one_application_a_key_runs_one_at_a_time_and_other_keys_go_on(server_app):
    app, runs, start, other_ran = server_app, [], Barrier(6), Event()

    def record(order, step, ctx):
        if order.id == 2:
            return other_ran.set()
        runs.append(order.count)
        other_ran.wait()

    def arrive(key):
        def run():
            start.wait()
            if key == 2:
                wait_until(lambda: runs)
            return deliver(pipeline, Step(key))

        return run

    pipeline = serve(app, Counting(record))
    assert together(*map(arrive, [1] * 5 + [2])) == [Outcome.APPLIED] * 6
    assert runs == [1, 2, 3, 4, 5]


def test_a_failed_delivery_leaves_the_key_lock_open(app):
    pipeline = serve(app, Counting())
    assert [deliver(pipeline, Step(1, name)) for name in ("reply", "start")] == [Outcome.DEAD_LETTERED, Outcome.APPLIED]
    assert dead_letter(app).error_type == "SagaNotFoundError"
