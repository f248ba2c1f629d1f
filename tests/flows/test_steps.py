"""A flow going forward."""

from datetime import timedelta
from decimal import Decimal

import pytest
from pydantic import Field
from sqlalchemy import String, update
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from relayer_sagas import (
    Envelope,
    EnvelopeHook,
    Flow,
    FlowState,
    FlowStep,
    SagaDocument,
    TenantSagaState,
    XminSagaState,
    step,
)
from tests.flows.travel import (
    DAY,
    HOUR,
    Approved,
    Approving,
    Booking,
    Cancelled,
    Cancelling,
    Line,
    Mail,
    Refused,
    Requested,
    Trip,
    TripFlow,
    lines,
    queued,
    run,
    serve,
    standing,
    story,
)
from tests.sagas.trips import Clock
from tests.support.apps import Barrier, Event, blocking


def test_steps_run_in_order_each_as_a_delivery_and_a_repeated_start_changes_nothing(app):
    seen = []

    class Hook(EnvelopeHook):
        def after_dispatch(self, envelope, ctx):
            seen.append(envelope.type)

    def middleware(message, ctx, call_next):
        seen.append(message)
        call_next()

    flow = serve(
        app, Booking(hotel=lambda trip, ctx: ctx.send(Mail("booked"))), lambda it: it.hook(Hook()).use(middleware)
    )
    trip = run(app, Requested())
    assert (trip.saga_status, trip.saga_step, trip.ticket, trip.room) == ("completed", None, "T1", "R1")
    assert (flow.calls, sorted(lines(app))) == (["flight", "hotel", "invoice"], ["booked", "invoice"])
    assert seen[2:6] == [FlowStep("flight"), "step:flight", FlowStep("hotel"), "step:hotel"]
    assert story(app)[1:] == ["step flight applied", "step hotel applied", "step invoice applied"]
    assert app.sagas.history(Trip, 1)[1].message == FlowStep("flight")
    assert run(app, Requested()).saga_version == trip.saga_version
    assert (len(flow.calls), len(story(app)), queued(app)) == (3, 4, [])


def test_a_run_keeps_its_key_through_retries_and_a_replay_and_has_its_own_delays(app, clock):
    class Retrying(TripFlow):
        @step(transaction=False, retry=[DAY, DAY], name="charge card")
        def charge(self, trip, ctx):
            self.do("charge", trip, ctx)
            trip.count += 1
            if trip.count < 2:
                ctx.goto(self.charge)

    flow = serve(app, Retrying(charge=[OSError()] * 3))
    run(app, Requested())
    assert (clock.advance(app, HOUR), clock.advance(app, DAY), clock.advance(app, DAY)) == (0, 1, 1)
    [letter] = app.dead_letters.find()
    assert (letter.envelope.type, standing(app)) == ("step:charge card", ("active", "charge card"))
    app.dead_letters.replay(letter.id)
    assert (run(app).count, standing(app)) == (2, ("completed", None))
    keys = [key for _, key, _ in flow.keys]
    assert len(set(keys[:4])) == 1 and keys[4] != keys[0]


def test_complete_ends_early_and_goto_skips_ahead(app):
    def jump(trip, ctx):
        ctx.complete() if trip.id == 1 else ctx.goto("invoice")

    flow = serve(app, Booking(flight=jump))
    run(app, Requested(1))
    run(app, Requested(2))
    assert (flow.calls, standing(app, 1), standing(app, 2)) == (
        ["flight", "flight", "invoice"],
        *[("completed", None)] * 2,
    )


@pytest.mark.parametrize(
    ("act", "text"),
    [
        (lambda trip, ctx: ctx.goto("nowhere"), "takes a step of Booking"),
        (lambda trip, ctx: (ctx.goto("hotel"), ctx.complete()), "cannot both complete"),
        (lambda trip, ctx: setattr(trip, "saga_step", "hotel"), "ctx.goto()"),
    ],
)
@pytest.mark.parametrize("name", ["flight", "invoice"])
@pytest.mark.parametrize(("url", "api"), [("sqlite", "sync")], indirect=True)
def test_a_step_that_breaks_a_rule_fails_and_is_told_the_fix(app, name, act, text):
    serve(app, Booking(**{name: act}), lambda it: it.retry([]))
    run(app, Requested())
    assert text in app.dead_letters.find()[0].error
    assert standing(app) == ("active", name)


def test_a_step_sleeps_first_and_its_condition_is_asked_before_and_after(app, clock):
    class Reminding(TripFlow):
        @step(when=lambda trip: trip.id != 3, after=DAY)
        def wait(self, trip, ctx):
            self.do(f"wait {trip.id}", trip, ctx)

        @step(when=lambda trip: trip.count == 0, after=DAY)
        def remind(self, trip, ctx):
            self.do(f"remind {trip.id}", trip, ctx)

    flow = serve(app, Reminding())
    run(app, Requested(1), Requested(2), Requested(3))
    assert ([standing(app, key)[1] for key in (1, 3)], flow.calls) == (["wait", "remind"], [])
    clock.advance(app, DAY)
    app.execute(update(Trip).where(Trip.id == 2).values(count=1))
    clock.advance(app, DAY)
    assert sorted(flow.calls) == ["remind 1", "remind 3", "wait 1", "wait 2"]
    assert {standing(app, key) for key in (1, 2, 3)} == {("completed", None)}


def test_a_condition_that_raises_does_not_take_back_the_step_before_it(app):
    class Conditional(Booking):
        @step(when=lambda trip: 1 / trip.count)
        def hotel(self, trip, ctx):
            self.do("hotel", trip, ctx)

    flow = serve(app, Conditional(), lambda it: it.retry([]))
    assert (run(app, Requested()).ticket, flow.calls) == ("T1", ["flight"])
    [letter] = app.dead_letters.find(type="when:hotel", error_type="ZeroDivisionError")
    app.execute(update(Trip).values(count=1))
    app.dead_letters.replay(letter.id)
    assert (run(app).saga_status, flow.calls) == ("completed", ["flight", "hotel", "invoice"])


def test_a_step_waits_for_its_message_and_one_after_it_is_late(app, clock):
    class Noting(Approving):
        @step(after=DAY)
        def confirm(self, trip, ctx):
            pass

        def on_late(self, trip, message, ctx):
            self.do(f"late {message.by} {trip.saga_status}", trip, ctx)

    flow = serve(app, Noting())
    run(app, Requested())
    assert (standing(app), queued(app)) == (("active", "approval"), ["within:approval"])
    assert run(app, Approved(by="bo"), Approved(by="cy")).ticket == "bo"
    assert queued(app) == ["sleep:confirm"]
    clock.advance(app, DAY)
    run(app, Approved(by="di"))
    assert flow.calls == ["quote", "approval", "late cy active", "late di completed"]


def test_an_early_message_is_held_for_as_long_as_the_flow_is_active(app, clock):
    class Slow(Approving):
        @step(after=30 * DAY)
        def quote(self, trip, ctx):
            pass

    serve(app, Slow())
    run(app, Approved(), Requested())
    for _ in range(2):
        clock.advance(app, 10 * DAY)
    assert (standing(app), app.dead_letters.find()) == (("active", "quote"), [])
    clock.advance(app, 10 * DAY)
    assert (run(app).ticket, standing(app), queued(app)) == ("ann", ("completed", None), [])


def test_a_wait_that_runs_out_rejects_the_flow(app, clock):
    flow = serve(app, Approving())
    run(app, Requested())
    assert clock.advance(app, 3 * DAY - timedelta(seconds=1)) == 0
    clock.advance(app, HOUR)
    assert (standing(app), flow.calls) == (("rejected", "approval"), ["quote", "undo quote", "on_rejected"])
    assert flow.reason == "The step 'approval' timed out waiting for Approved or Refused."


@pytest.mark.parametrize("transaction", [True, False])
def test_a_timeout_method_runs_in_the_steps_place_and_may_wait_again(app, clock, transaction):
    class Escalating(TripFlow):
        @step(on=Approved, within=DAY, transaction=transaction)
        def approval(self, trip, message, ctx):
            trip.ticket = message.by

        @approval.timeout
        def remind(self, trip, ctx):
            trip.count += 1
            if trip.count < 2:
                ctx.goto(self.approval)

    serve(app, Escalating())
    run(app, Requested(1), Requested(2))
    clock.advance(app, DAY)
    trip = run(app, Approved(1, "bo"))
    assert (trip.count, trip.ticket, trip.saga_status, standing(app, 2)) == (
        1,
        "bo",
        "completed",
        ("active", "approval"),
    )
    clock.advance(app, DAY)
    assert (app.sagas.get(Trip, 2).count, standing(app, 2), queued(app)) == (2, ("completed", None), [])


def test_a_late_message_for_a_step_with_an_undo_is_kept_as_a_dead_letter(app):
    class Paying(Approving):
        @Approving.approval.undo
        def refund(self, trip, ctx):
            self.do("refund", trip, ctx)

    flow = serve(app, Paying())
    run(app, Requested(), Refused())
    run(app, Approved())
    assert "Paying.on_late" in app.dead_letters.find()[0].error
    assert "refund" not in flow.calls


class Together(TripFlow):
    @step(parallel=True, transaction=False)
    def flight(self, trip, ctx):
        trip.ticket = "T1"
        self.do("flight", trip, ctx)

    @step(parallel=True, transaction=False)
    def hotel(self, trip, ctx):
        trip.room = "R1"
        self.do("hotel", trip, ctx)

    @step(parallel=True, on=Approved)
    def approval(self, trip, message, ctx):
        self.do("approval", trip, ctx)

    @step
    def confirm(self, trip, ctx):
        self.do(f"confirm {trip.ticket} {trip.room}", trip, ctx)


def test_parallel_steps_run_at_the_same_time_and_the_next_waits_for_all(app):
    both = Barrier(2)
    flow = serve(app, Together(flight=lambda *_: both.wait(), hotel=lambda *_: both.wait()))
    with app.worker():
        app.post(Requested())
        app.sagas.wait(Trip, 1, until=lambda trip: trip.saga_step == "approval")
        assert sorted(flow.calls) == ["flight", "hotel"]
        app.post(Approved())
        app.sagas.wait(Trip, 1)
    assert flow.calls[2:] == ["approval", "confirm T1 R1"]


def test_parallel_steps_that_change_one_column_conflict_and_the_loser_runs_again(app):
    both = Barrier(2)

    def count(trip, ctx):
        trip.count += 1
        if trip.count == 1:
            both.wait()

    flow = serve(app, Together(flight=count, hotel=count), lambda it: it.retry([]))
    with app.worker():
        app.post(Requested(), Approved())
        assert app.sagas.wait(Trip, 1).count == 2
    assert len({key for name, key, _ in flow.keys if name in ("flight", "hotel")}) == 2
    assert flow.calls.count("flight") + flow.calls.count("hotel") == 3


def test_an_outside_step_has_no_transaction_and_commits_only_what_it_changed(app):
    def flight(trip, ctx):
        with pytest.raises(Exception, match="No transaction is open"):
            ctx.session.get(Line, 1)
        trip.extras["seats"].append(trip.terms)
        trip.code, trip.price = "x", Decimal("19.90")
        trip.lines.append(Line(text="leg"))
        blocking(app.execute, update(Trip).values(count=7, saga_version=Trip.saga_version + 1))

    flow = serve(app, Booking(flight=flight))
    trip = run(app, Requested())
    assert (trip.extras, trip.code, trip.price, trip.count) == ({"seats": ["long"]}, "signed(x)", Decimal("19.90"), 7)
    assert ([line.text for line in trip.lines], flow.calls) == (["leg"], ["flight", "hotel", "invoice"])


def test_middleware_that_passes_over_a_step_is_an_error_and_not_the_end_of_the_flow(app):
    def skip(message, ctx, call_next):
        if message != FlowStep("hotel"):
            call_next()

    serve(app, Booking(), lambda it: it.use(skip).retry([]).on_dead_letter(lambda it, _, ctx: ctx.send(Mail(it.name))))
    run(app, Requested())
    assert ("passed over 'step:hotel'" in app.dead_letters.find()[0].error, lines(app)) == (True, ["hotel"])


def test_a_row_that_the_application_stored_itself_begins_with_the_starting_message(app):
    serve(app, Booking())
    with app.session() as session, session.begin():
        session.add(Trip(id=1, count=5))
    assert (run(app, Requested()).count, standing(app)) == (5, ("completed", None))


def test_a_batch_runs_flows_and_rejections_as_single_deliveries_would(app):
    class Sideways(Approving):
        @step(parallel=True)
        def left(self, trip, ctx):
            if trip.id % 3 == 0:
                ctx.reject("third")

        @step(parallel=True)
        def right(self, trip, ctx):
            trip.count += 1

    flow = serve(app, Sideways(), lambda it: it.saga(Cancelling()).batch(50))
    run(app, *map(Requested, range(1, 13)))
    run(app, *map(Approved, range(1, 13)), Cancelled(1), Cancelled(2))
    rejected = [key for key in range(1, 13) if standing(app, key)[0] == "rejected"]
    assert (rejected, queued(app), app.dead_letters.find()) == ([1, 2, 3, 6, 9, 12], [], [])
    assert (flow.calls.count("undo quote"), flow.calls.count("on_rejected")) == (6, 6)
    assert [app.sagas.get(Trip, key).count for key in (3, 4)] == [0, 1]


def test_a_document_serves_as_the_state(app):
    class Basket(SagaDocument, name="basket"):
        items: list[str] = Field(default_factory=list)
        paid: Decimal = Decimal(0)

    both = Barrier(2)

    class Buying(Flow[Basket, Requested]):
        def create(self, message, ctx):
            return Basket()

        @step(transaction=False, parallel=True)
        def pick(self, basket, ctx):
            both.wait()
            basket.items.append(basket.saga_step)

        @step(transaction=False, parallel=True)
        def pay(self, basket, ctx):
            both.wait()
            basket.paid = Decimal("1.50")

        @step(on=Approved)
        def approval(self, basket, message, ctx):
            pass

    serve(app, Buying())
    with app.worker():
        app.post(Requested(), tenant="acme")
        basket = app.sagas.wait(Basket, 1, until=lambda it: it.saga_step == "approval", tenant="acme")
        assert (basket.items, basket.paid) == (["pick"], Decimal("1.50"))
        app.post(Approved(), tenant="acme")
        assert app.sagas.wait(Basket, 1, tenant="acme").saga_step is None


def test_the_state_combines_with_the_tenant_and_xmin_mixins(postgres_app):
    class Base(DeclarativeBase):
        pass

    class Job(FlowState, TenantSagaState, XminSagaState, Base):
        __tablename__ = "jobs"
        id: Mapped[int] = mapped_column(primary_key=True)
        done: Mapped[str] = mapped_column(String, default="")

    class Working(Flow[Job, Requested]):
        def create(self, message, ctx):
            return Job(id=message.trip_id)

        @step(transaction=False)
        def outside(self, job, ctx):
            job.done += ctx.envelope.tenant

        @outside.undo
        def back(self, job, ctx):
            job.done += f" undone for {ctx.envelope.tenant}"

        @step(when=lambda job: job.tenant_id == "b")
        def refuse(self, job, ctx):
            ctx.reject("b")

    app = postgres_app
    serve(app, Working())
    for tenant in "ab":
        run(app, Requested(), tenant=tenant)
    assert [app.sagas.get(Job, 1, tenant=tenant).done for tenant in "ab"] == ["a", "b undone for b"]


def test_a_message_that_came_in_time_is_not_timed_out_while_it_is_retried(app, clock):
    flow = serve(app, Approving(approval=[OSError()]), lambda it: it.retry([4 * DAY]))
    run(app, Requested(), Approved())
    for days in (3, 1):
        clock.advance(app, days * DAY)
    assert (standing(app), flow.calls) == (("completed", None), ["quote", "approval", "approval", "confirm"])


def test_an_early_message_is_not_left_asleep_by_a_step_that_ends_as_it_is_held(server_apps):
    app, other, is_early = server_apps(), server_apps(), Event()

    class Holding(EnvelopeHook):
        def abandon_scope(self, envelope, ctx):
            if not is_early.is_set():
                is_early.set()
                blocking(other.run_until_idle)

    clock = Clock()
    pipeline = clock.drive(app).consumer("trips").saga(Approving()).hook(Holding()).build()
    serve(clock.drive(other), Approving())
    assert [pipeline.deliver(Envelope.of(each)) for each in (Requested(), Approved())] == ["applied", "postponed"]
    assert (standing(app), run(app).is_completed) == (("active", "approval"), True)


def test_a_message_whose_outside_step_never_starts_is_late(app):
    class Paying(TripFlow):
        @step(on=Approved, transaction=False)
        def payment(self, trip, message, ctx):
            self.do("payment", trip, ctx)

        def on_late(self, trip, message, ctx):
            self.do(f"refund {message.by}", trip, ctx)

    flow = serve(app, Paying(), lambda it: it.saga(Cancelling()))
    run(app, Requested(), Approved(by="bo"), Cancelled())
    assert sorted(flow.calls) == ["on_rejected", "refund bo"]


def test_a_key_that_starts_again_does_not_inherit_the_old_runs_rejection(app):
    serve(app, Booking(hotel=[OSError(), OSError()]))
    run(app, Requested(1), Requested(2))
    for key in (1, 2):
        app.sagas.reject(Trip, key, f"cancelled {key}")
    app.execute("DELETE FROM trips WHERE id = 1")
    assert run(app, Requested(1)).saga_status == "completed"
    assert app.scalars("SELECT rejection FROM relayer_progress WHERE rejection IS NOT NULL") == ["cancelled 2"]
