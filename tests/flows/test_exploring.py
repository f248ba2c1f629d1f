"""The explorer on what only flows have: calls with no known result, calls under way, and withdrawn commands."""

import pytest
from sqlalchemy import delete, select
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from relayer_sagas import Action, AsyncFlow, AsyncRelayer, AsyncSaga, Relayer, Saga, step
from relayer_sagas.testing import explore, replay
from tests.flows.travel import (
    HOUR,
    Approved,
    Cancelled,
    Cancelling,
    Line,
    Mail,
    Refused,
    Requested,
    Trip,
    TripFlow,
    mail,
)
from tests.testing.twins import found_and_mended

NOWHERE = "postgresql://nowhere/none"


def application(flow, configure=lambda consumer: consumer):
    app = flow.app = Relayer(NOWHERE)
    configure(app.consumer("trips").saga(flow).saga(Cancelling())).build()
    app.consumer("mail").handler(mail).build()
    return app


def book(session, key):
    if not session.scalar(select(Line).filter_by(text=key)):
        session.add(Line(text=key))


def bookings(h):
    with h.session() as session:
        return session.scalars(select(Line.text)).all()


def booked_only_if_completed(h):
    assert len(bookings(h)) == h.state(Trip, 1).is_completed, "a booking was kept"


class NeverUndone(TripFlow):
    @step(transaction=False)
    def flight(self, trip, ctx):
        with Session(self.app.engine) as session, session.begin():
            book(session, ctx.idempotency_key)
        self.do("flight", trip, ctx)
        trip.ticket = ctx.idempotency_key

    def cancel(self, key):
        with Session(self.app.engine) as session, session.begin():
            session.execute(delete(Line).filter_by(text=key))


class UndoneByTicket(NeverUndone):
    @NeverUndone.flight.undo
    def cancel_flight(self, trip, ctx):
        self.cancel(trip.ticket)


class UndoneByKey(NeverUndone):
    @NeverUndone.flight.undo
    def cancel_flight(self, trip, ctx):
        self.cancel(ctx.step_key)


CANCELLED = {"start": [Requested(), Cancelled()], "check": booked_only_if_completed}


def test_a_cancellation_may_come_while_the_last_step_makes_its_call():
    report = found_and_mended(application(NeverUndone()), application(UndoneByTicket()), {}, **CANCELLED)
    assert report.steps[:2] == ["Requested", "step flight meanwhile Cancelled"]
    assert "During its outside call, trips gets Cancelled(trip_id=1): rejects the saga" in report.trace[1]
    replay(application(UndoneByTicket()), report.steps[:2], **CANCELLED)


@pytest.mark.direct_connection
@pytest.mark.not_on_mysql("no explorer")
def test_after_a_crash_the_undo_lacks_what_the_step_would_have_stored(url):
    twins = application(UndoneByTicket()), application(UndoneByKey())
    report = found_and_mended(*twins, {"crashes": 1}, **CANCELLED, url=url)
    assert report.steps == [
        "Requested",
        "step flight crashes",
        "Cancelled",
        "step flight",
        "undo flight",
        "on_rejected",
    ]


def test_a_call_that_keeps_failing_has_no_known_result_either():
    def give_up(consumer):
        return consumer.retry([HOUR]).when_exhausted(Action.REJECT)

    twins = (application(each(flight=TimeoutError()), give_up) for each in (UndoneByTicket, UndoneByKey))
    report = found_and_mended(*twins, {}, start=[Requested()], check=booked_only_if_completed)
    assert report.steps[1:4] == ["step flight", "step flight", "undo flight"]


@pytest.mark.direct_connection
@pytest.mark.not_on_mysql("no explorer")
def test_an_async_step_is_cancelled_during_its_call_and_after_a_crash(url):
    class Booking(AsyncFlow[Trip, Requested]):
        async def create(self, message, ctx):
            return Trip(id=1)

        @step(transaction=False)
        async def flight(self, trip, ctx):
            async with AsyncSession(app.engine) as session, session.begin():
                await session.run_sync(book, ctx.idempotency_key)

        @flight.undo
        async def cancel_flight(self, trip, ctx):
            trip.room = f"undone, {ctx.was_applied}"

    class AsyncCancelling(AsyncSaga[Trip, Cancelled]):
        async def transition(self, trip, message, ctx):
            ctx.reject("cancelled")

    app, seen = AsyncRelayer(NOWHERE), set()
    app.consumer("trips").saga(Booking()).saga(AsyncCancelling()).build()
    note = lambda h: seen.add((h.state(Trip, 1).room, len(bookings(h))))  # noqa: E731
    assert explore(app, CANCELLED["start"], note, crashes=1, url=url).exhaustive
    assert seen == {(None, 0), (None, 1), ("undone, True", 1), ("undone, False", 1)}


def test_parallel_calls_that_change_one_column_make_one_of_them_call_again():
    class Both(TripFlow):
        @step(transaction=False, parallel=True)
        def left(self, trip, ctx):
            self.call(trip)

        @step(transaction=False, parallel=True)
        def right(self, trip, ctx):
            self.call(trip)

        def call(self, trip):
            with Session(self.app.engine) as session, session.begin():
                session.add(Line(text="called"))
            trip.count += 1

    seen = set()
    report = explore(application(Both()), [Requested()], lambda h: seen.add((h.state(Trip, 1).count, len(bookings(h)))))
    assert report.exhaustive and seen == {(2, 2), (2, 3)}


@pytest.mark.parametrize(("withdraws", "expected"), [(False, {2}), (True, {0, 1, 2})])
def test_a_rejection_withdraws_whichever_commands_have_not_run(withdraws, expected):
    class Mailing(TripFlow):
        @step
        def write(self, trip, ctx):
            for text in "ab":
                ctx.send(Mail(text), cancel_on_reject=withdraws)

        @step(after=HOUR)
        def give_up(self, trip, ctx):
            ctx.reject("no answer")

    seen = set()
    assert explore(application(Mailing()), [Requested()], lambda h: seen.add(len(bookings(h)))).exhaustive
    assert seen == expected


def test_a_flow_that_holds_a_message_for_a_step_it_never_reaches_is_judged():
    class Waiting(TripFlow):
        @step(on=Approved)
        def approval(self, trip, message, ctx):
            pass

        @step(on=Refused)
        def review(self, trip, message, ctx):
            pass

    app, start, seen = application(Waiting()), [Requested(), Refused()], set()
    report = explore(app, start)
    assert "Trip 1 is still active" in report.problem
    with pytest.raises(AssertionError, match="Trip 1 is still active"):
        replay(app, report.steps, start=start)
    assert explore(app, start, lambda h: seen.add(h.state(Trip, 1).saga_step), allow_active=True).exhaustive
    assert seen == {"approval"}


def test_a_message_may_come_after_a_step_has_loaded_the_state_and_before_its_call():
    class Moving(Saga[Trip, Approved]):
        def transition(self, trip, message, ctx):
            if not ctx.session.scalar(select(Line)):
                trip.room = "new"

    class Shipping(TripFlow):
        @step(transaction=False)
        def ship(self, trip, ctx):
            with Session(self.app.engine) as session, session.begin():
                session.add(Line(text=str(trip.room)))

    app = application(Shipping(), lambda consumer: consumer.saga(Moving()))
    report = explore(app, [Requested(), Approved()], lambda h: bookings(h) == [str(h.state(Trip, 1).room)])
    assert report.steps == ["Requested", "step ship is overtaken by Approved"]
