"""Sagas and flows that start others, and rejection in both directions."""

from dataclasses import dataclass

import pytest
from sqlalchemy import select
from sqlalchemy.orm import Mapped, mapped_column

from relayer_sagas import Action, ChildEnded, EnvelopeHook, Flow, FlowState, Saga, SagaState, SagaStatus, message, step
from tests.flows.travel import (
    DAY,
    Base,
    Cancelled,
    Mail,
    Requested,
    SoldOut,
    Trip,
    TripFlow,
    queued,
    run,
    serve,
    standing,
    story,
)
from tests.support.apps import Event, blocking, together
from tests.support.servers import await_lock_waiter


class Leg(FlowState, Base):
    __tablename__ = "legs"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)


class Tour(SagaState, Base):
    __tablename__ = "tours"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)


@message("legs.ordered", key="leg_id")
@dataclass
class LegOrdered:
    leg_id: int


@message("legs.confirmed", key="leg_id")
@dataclass
class LegConfirmed:
    leg_id: int


class Legs(Flow[Leg, LegOrdered]):
    """Books, then waits to be confirmed. `acts` maps a key to what booking also does."""

    def __init__(self, acts=None, creating=lambda message, ctx: None):
        self.acts, self.creating, self.calls = acts or {}, creating, []

    def create(self, message, ctx):
        self.creating(message, ctx)
        return Leg(id=message.leg_id)

    @step(transaction=False)
    def book(self, leg, ctx):
        self.calls.append(f"book {leg.id}")
        self.acts.get(leg.id, lambda ctx: None)(ctx)

    @book.undo
    def unbook(self, leg, ctx):
        self.calls.append(f"unbook {leg.id}")

    @step(on=LegConfirmed)
    def confirmation(self, leg, message, ctx):
        pass


class Parent(TripFlow):
    required = True

    @step
    def legs(self, trip, ctx):
        for key in (1, 2, 3):
            ctx.start(LegOrdered(key), required=self.required)

    @legs.undo
    def unplan(self, trip, ctx):
        self.seen = set(ctx.session.scalars(select(Leg.saga_status)))
        self.do("undo legs", trip, ctx)

    @step
    def summary(self, trip, ctx):
        self.do("summary", trip, ctx)


class Touring(Saga[Tour, Requested | Cancelled | ChildEnded]):
    def __init__(self):
        self.heard, self.undone = [], []

    def create(self, message, ctx):
        ctx.start(LegOrdered(1))
        return Tour(id=message.trip_id)

    def transition(self, tour, message, ctx):
        if isinstance(message, Requested):
            ctx.start(LegOrdered(2), required=False)
        elif isinstance(message, Cancelled):
            ctx.reject("cancelled")
        else:
            self.heard.append(message)
            if message.remaining == 0:
                ctx.complete()

    def compensate(self, tour, message, ctx):
        self.undone.append((message, ctx.was_applied))


def family(app, parent, legs=None, configure=lambda consumer: consumer):
    legs = legs or Legs()
    configure(app.consumer("legs").saga(legs).retry([]).on_error(SoldOut, Action.REJECT)).build()
    serve(app, parent)
    return parent, legs


def statuses(app):
    return app.scalars(select(Leg.saga_status).order_by(Leg.id))


def refuse(ctx):
    ctx.reject("full")


def test_a_step_that_starts_children_ends_when_all_of_them_have(app):
    parent, _ = family(app, Parent())
    run(app, Requested())
    run(app, LegConfirmed(1), LegConfirmed(3))
    assert (standing(app), parent.calls) == (("active", "legs"), [])
    run(app, LegConfirmed(2))
    assert (standing(app), parent.calls, queued(app)) == (("completed", None), ["summary"], [])
    assert [each.message.remaining for each in app.sagas.history(Trip, 1) if each.role == "child"] == [2, 1, 0]


def test_a_saga_hears_of_each_child_and_an_optional_ones_rejection_is_only_news(app):
    saga, _ = family(app, Touring(), Legs({2: refuse}))
    run(app, Requested())
    run(app, LegConfirmed(1))
    assert saga.heard == [
        ChildEnded("legs", "2", SagaStatus.REJECTED, "full", 1),
        ChildEnded("legs", "1", SagaStatus.COMPLETED, None, 0),
    ]
    assert app.sagas.get(Tour, 1).is_completed


def test_a_required_childs_rejection_rejects_a_saga_that_would_complete(app):
    family(app, Touring())
    run(app, Requested(), LegConfirmed(2))
    app.sagas.reject(Leg, 1, "no driver")
    run(app)
    assert app.sagas.get(Tour, 1).saga_status == "rejected"
    assert app.sagas.history(Tour, 1)[-1].reason == "Its child legs 1 was rejected: no driver"


@pytest.mark.parametrize("batch", [1, 20])
def test_a_required_childs_rejection_rejects_the_parent_and_its_active_siblings_first(app, batch):
    parent, legs = family(app, Parent(), configure=lambda it: it.batch(batch))
    run(app, Requested(), LegConfirmed(1))
    app.sagas.reject(Leg, 2, "full")
    run(app)
    assert (statuses(app), legs.calls[3:]) == (["completed", "rejected", "rejected"], ["unbook 2", "unbook 3"])
    assert (parent.calls, parent.seen) == (["undo legs", "on_rejected"], {"completed", "rejected"})
    assert (standing(app), queued(app), "legs 2 was rejected: full" in parent.reason) == (
        ("rejected", "legs"),
        [],
        True,
    )


def test_a_rejection_reaches_grandchildren_in_its_own_commit(app):
    _, legs = family(app, Parent(), Legs({1: lambda ctx: ctx.start(LegOrdered(11))}))
    run(app, Requested())
    app.sagas.reject(Trip, 1, "cancelled")
    assert statuses(app) == ["compensating"] * 4
    run(app)
    assert (statuses(app), standing(app)[0]) == (["rejected"] * 4, "rejected")
    assert legs.calls.index("unbook 11") < legs.calls.index("unbook 1")


def test_children_that_have_not_started_never_do(app):
    class Rash(Parent):
        @step(parallel=True)
        def legs(self, trip, ctx):
            super().legs(trip, ctx)
            ctx.reject("second thoughts")

    parent, legs = family(app, Rash())
    run(app, Requested())
    assert (statuses(app), legs.calls, parent.calls, queued(app)) == ([], [], ["on_rejected"], [])
    assert story(app).count("withdrawal legs.ordered discarded") == 3


def test_a_child_whose_start_races_the_rejection_never_starts(server_app):
    app = server_app

    def creating(message, ctx):
        if message.leg_id == 2:
            blocking(app.sagas.reject, Trip, 1, "now")

    parent, legs = family(app, Parent(), Legs(creating=creating))
    run(app, Requested())
    assert (statuses(app), legs.calls, standing(app)[0]) == (["rejected"], [], "rejected")
    assert (parent.calls, queued(app)) == (["undo legs", "on_rejected"], [])


def test_a_rejection_waits_for_a_child_that_is_committing_its_start_and_then_finds_it(server_app):
    app, joined, may_commit = server_app, Event(), Event()

    class Pausing(EnvelopeHook):
        def after_dispatch(self, envelope, ctx):
            if envelope.type == "legs.ordered" and not joined.is_set():
                joined.set()
                may_commit.wait()

    def reject():
        joined.wait()
        app.sagas.reject(Trip, 1, "now")

    def release():
        await_lock_waiter(app)
        may_commit.set()

    family(app, Parent(), configure=lambda it: it.hook(Pausing()))
    app.post(Requested())
    together(app.run_until_idle, reject, release)
    run(app)
    assert (set(statuses(app)), standing(app)[0], queued(app)) == ({"rejected"}, "rejected", [])


def test_a_taken_key_is_a_dead_letter_and_discarding_it_counts_the_child_as_rejected(app):
    parent, _ = family(app, Parent(), configure=lambda it: it.when_exhausted(Action.REJECT))
    run(app, LegOrdered(2))
    run(app, Requested())
    [letter] = app.dead_letters.find()
    assert "the key '2' is already taken" in letter.error
    app.dead_letters.discard(letter.id)
    run(app)
    assert (statuses(app), standing(app)[0], "discarded" in parent.reason) == (
        ["rejected", "active", "rejected"],
        "rejected",
        True,
    )


def test_a_start_that_a_rule_rejects_counts_as_a_rejected_child(app):
    def creating(message, ctx):
        if message.leg_id == 2:
            raise SoldOut("no seats")

    saga, _ = family(app, Touring(), Legs(creating=creating))
    run(app, Requested())
    assert saga.heard == [ChildEnded("legs", "2", SagaStatus.REJECTED, "SoldOut: no seats", 1)]


def test_a_child_that_completed_as_its_parent_was_rejected_is_offered_to_compensate(app):
    saga, _ = family(app, Touring())
    run(app, Requested())
    app.post(LegConfirmed(1), Cancelled())
    run(app)
    completed = ChildEnded("legs", "1", SagaStatus.COMPLETED, None, 1)
    assert (saga.heard, saga.undone) == ([], [(completed, False), (Cancelled(), True), (Requested(), True)])


def test_a_notice_whose_transition_is_given_up_still_counts_its_child(app):
    class Failing(Touring):
        def transition(self, tour, message, ctx):
            if isinstance(message, ChildEnded) and message.key == "2":
                ctx.dead_letter("unexpected")
            super().transition(tour, message, ctx)

    saga, _ = family(app, Failing())
    run(app, Requested(), LegConfirmed(2))
    app.dead_letters.discard(app.dead_letters.find()[0].id)
    run(app, LegConfirmed(1))
    assert ([each.remaining for each in saga.heard], app.sagas.get(Tour, 1).is_completed) == ([0], True)


def test_children_in_several_workers_are_each_counted_once(server_apps):
    class Many(Touring):
        def transition(self, tour, message, ctx):
            for key in range(3, 31) if isinstance(message, Requested) else ():
                ctx.start(LegOrdered(key))
            super().transition(tour, message, ctx)

    apps, legs = [server_apps(), server_apps()], Legs(dict.fromkeys(range(31), lambda ctx: ctx.complete()))
    for app in apps:
        family(app, Many(), legs)
    with apps[0].worker(), apps[1].worker():
        app.post(Requested())
        assert app.sagas.wait(Tour, 1).is_completed
    assert [each.message.remaining for each in app.sagas.history(Tour, 1)[1:]] == list(range(29, -1, -1))


def test_start_needs_exactly_one_saga(app):
    class Wrong(TripFlow):
        @step
        def first(self, trip, ctx):
            ctx.start(Mail("no saga"))

    serve(app, Wrong(), lambda it: it.retry([]))
    run(app, Requested())
    assert "exactly one saga or flow" in app.dead_letters.find()[0].error


@pytest.mark.parametrize(
    "fail", [lambda ctx: ctx.dead_letter("no"), lambda ctx: ctx.retry(DAY)], ids=["dead", "retrying"]
)
def test_a_notice_that_has_failed_does_not_hold_up_its_parents_compensation(app, fail):
    class Failing(Touring):
        def transition(self, tour, message, ctx):
            fail(ctx) if isinstance(message, ChildEnded) else super().transition(tour, message, ctx)

    family(app, Failing())
    run(app, Requested(), LegConfirmed(2))
    run(app, Cancelled())
    assert (app.sagas.get(Tour, 1).saga_status, app.dead_letters.find()) == ("rejected", [])
