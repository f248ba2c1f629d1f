"""The harness, the factories and the explorer speak of steps."""

import asyncio

import pytest

from relayer_sagas import AsyncFlow, AsyncRelayer, FlowStep, Relayer, SagaStuckError, step
from relayer_sagas.testing import Harness, HarnessError, explore, replay
from relayer_sagas.testing.factories import SagaStateFactory
from tests.flows.test_children import Leg, LegOrdered, Legs, Parent
from tests.flows.travel import (
    DAY,
    Approved,
    Approving,
    Booking,
    Cancelled,
    Cancelling,
    Mail,
    Refused,
    Requested,
    Trip,
    TripFlow,
)


def application(*sagas, configure=lambda consumer: consumer):
    app = Relayer("postgresql://nowhere/none")
    consumer = app.consumer("trips")
    for saga in sagas:
        consumer.saga(saga)
    configure(consumer).build()
    return app


def test_waiting_does_the_pending_work_and_moves_the_clock_no_further_than_it_must():
    app = application(Approving())
    with Harness(app) as h:
        began = h.now
        h.send(Requested(), run=False)
        assert app.sagas.wait(Trip, 1, DAY, until=lambda trip: True).saga_step == "quote"
        with pytest.raises(TimeoutError, match="at the step 'approval'"):
            app.sagas.wait(Trip, 1, DAY)
        assert (h.now - began, h.pending()) == (DAY, [FlowStep("approval", "within")])
        assert (app.sagas.wait(Trip, 1, 30 * DAY).saga_status, h.now - began) == ("rejected", 3 * DAY)


def test_waiting_knows_a_stuck_flow_under_an_async_harness():
    class Failing(AsyncFlow[Trip, Requested]):
        async def create(self, message, ctx):
            return Trip(id=message.trip_id)

        @step(transaction=False)
        async def call(self, trip, ctx):
            raise OSError

    app = AsyncRelayer("postgresql://nowhere/none")
    app.consumer("trips").saga(Failing()).build()
    with Harness(app, raise_errors=False) as h, pytest.raises(SagaStuckError, match="step:call"):
        h.send(Requested(), run=False)
        asyncio.run(app.sagas.wait(Trip, 1, DAY))


def test_a_month_with_an_early_message_takes_few_deliveries():
    class Slow(Approving):
        @step(after=30 * DAY)
        def quote(self, trip, ctx):
            pass

    with Harness(application(Slow())) as h:
        h.send(Requested())
        h.send(Approved())
        assert h.advance(30 * DAY) < 40
        assert h.state(Trip, 1).is_completed


def test_a_fault_names_a_step_or_an_undo():
    flow = Booking(invoice=lambda trip, ctx: ctx.reject("no"))
    with Harness(application(flow)) as h:
        h.fail_before_commit(Booking.flight)
        h.conflict(flow.cancel_hotel)
        with pytest.raises(HarnessError, match="It has: flight, hotel, invoice"):
            h.conflict(FlowStep("car"))
        h.send(Requested())
        h.advance(DAY)
    assert flow.calls == [
        "flight",
        "flight",
        "hotel",
        "invoice",
        "undo hotel",
        "undo hotel",
        "undo flight",
        "on_rejected",
    ]


def test_a_flow_is_given_at_a_step_with_those_before_it_as_its_history():
    class Trips(SagaStateFactory[Trip]):
        class Meta:
            model = Trip

    flow = Approving()
    with Harness(application(flow)) as h:
        Trips(id=1, step=Approving.approval, harness=h)
        h.given(Trip(id=2, saga_step="confirm"), history=[Approving.approval])
        h.send(Refused(1))
        assert (flow.calls, h.state(Trip, 2).is_completed) == (
            ["approval", "confirm", "undo quote", "on_rejected"],
            True,
        )
        assert [entry.step for entry in h.history(Trip, 2)] == ["approval", "confirm"]


def test_a_stubbed_child_completes_and_a_cancelled_send_was_never_sent():
    app = application(Parent())
    with Harness(app) as h:
        h.stub(LegOrdered)
        h.stub(Mail)
        h.send(Requested())
        with h.session() as session:
            assert app.cancel(session, app.send(session, Mail("x")))
        assert (h.state(Trip, 1).is_completed, len(h.sent(LegOrdered)), h.sent(Mail)) == (True, 3, [])


class Stocking(TripFlow):
    """Takes one from stock in each of two steps. With `forgets`, the second has no undo."""

    @step(parallel=True)
    def left(self, trip, ctx):
        trip.count += 1

    @left.undo
    def give_back(self, trip, ctx):
        trip.count -= 1

    @step(parallel=True, transaction=False)
    def right(self, trip, ctx):
        trip.room = "R1"

    @step(on=Approved, within=DAY)
    def approval(self, trip, message, ctx):
        pass


class Mended(Stocking):
    @Stocking.right.undo
    def leave(self, trip, ctx):
        trip.room = None


def nothing_is_kept(h):
    trip = h.state(Trip, 1)
    assert trip.is_completed or (trip.count, trip.room) == (0, None)


def test_the_explorer_finds_a_missing_undo_and_names_the_steps():
    start = [Requested(), Approved(), Cancelled()]
    app = application(Stocking(), Cancelling())
    report = explore(app, start, nothing_is_kept)
    assert report.steps[:3] == ["Requested", "step right", "Cancelled"]
    assert "trips runs the step 'right' of 1" in report.trace[1]
    with pytest.raises(AssertionError, match="drops the step 'left'"):
        replay(app, report.steps, start=start, check=nothing_is_kept)
    mended = explore(application(Mended(), Cancelling()), start, nothing_is_kept)
    assert (mended.problem, mended.exhaustive) == (None, True)


def test_the_explorer_races_a_cancel_against_children():
    class Two(TripFlow):
        @step
        def legs(self, trip, ctx):
            ctx.start(LegOrdered(1))
            ctx.start(LegOrdered(2))

    app, seen = application(Two(), Cancelling()), set()
    app.consumer("legs").saga(Legs({1: lambda ctx: ctx.complete(), 2: lambda ctx: ctx.complete()})).build()

    def note(h):
        seen.add(tuple(getattr(h.state(*each), "saga_status", None) for each in ((Trip, 1), (Leg, 1), (Leg, 2))))

    report = explore(app, [Requested(), Cancelled()], note)
    assert (report.problem, report.exhaustive) == (None, True)
    ends = (None, "completed", "rejected")
    assert seen == {("completed",) * 3, *(("rejected", one, two) for one in ends for two in ends)}
