from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from sqlalchemy import select

from relayer_sagas import Action, Envelope, Outcome
from relayer_sagas.base.interruptions import Postpone
from relayer_sagas.delivery.failure.policy import FailurePolicy
from relayer_sagas.storage.records import QueuedMessage
from tests.sagas.trips import (
    MINUTE,
    SECOND,
    Alarm,
    Clock,
    Note,
    Start,
    Step,
    Trip,
    Trips,
    UndoableTrips,
    collect_notes,
    error_of,
    log_of,
    no_retry,
    rows_in,
    serve,
)
from tests.support.apps import Event

DAY = timedelta(days=1)


def holding(consumer):
    return no_retry(consumer).hold_early(60 * MINUTE)


class Patient(UndoableTrips):
    def transition(self, trip, message, ctx):
        super().transition(trip, message, ctx)
        if message.name == "ship" and "pay" not in trip.log:
            ctx.postpone()


def test_an_early_message_is_applied_as_soon_as_its_saga_starts(app, clock):
    deliver, early = serve(app, Trips(), holding), Envelope.of(Step(name="hotel"))
    assert deliver(early) is Outcome.POSTPONED
    assert deliver(early) is Outcome.DUPLICATE
    deliver("car", Step(id=2, name="other"), Start())

    assert app.run_until_idle() == 2
    assert log_of(app) == ["start", "hotel", "car"]


def test_without_hold_early_it_is_retried_and_then_dead_lettered(app, clock):
    assert serve(app, Trips(), lambda consumer: consumer.retry(delays=[SECOND]))("hotel") is Outcome.RETRYING
    clock.advance(app, SECOND)
    assert error_of(app).startswith("SagaNotFoundError: trips.step found no Trip saga")


def test_a_message_that_comes_while_the_starter_is_uncommitted_is_applied_after_it(server_apps):
    written, held, clock = Event(), Event(), Clock()

    class Slow(Trips):
        def transition(self, trip, message, ctx):
            super().transition(trip, message, ctx)
            ctx.session.flush()
            written.set()
            held.wait()

    app = clock.drive(server_apps())
    start, deliver = serve(clock.drive(server_apps()), Slow()), serve(app, Trips(), holding)
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(start, Start())
        written.wait()
        assert deliver("hotel") is Outcome.POSTPONED
        held.set()
        starting.result()
    app.run_until_idle()
    assert log_of(app) == ["start", "hotel"]


def test_a_message_that_finds_its_saga_by_a_second_key_is_rechecked(app, clock):
    class ByNumber(Trips):
        def load(self, message, ctx):
            return ctx.session.scalar(select(Trip).where(Trip.id == message.id % 100))

    serve(app, ByNumber(), holding)(Step(id=101, name="hotel"), Start())
    assert app.run_until_idle() == 0
    clock.advance(app, SECOND)
    assert log_of(app) == ["start", "hotel"]


@pytest.mark.parametrize(("then", "dead"), [(Action.DEAD_LETTER, 1), (Action.DISCARD, 0)])
def test_holding_ends_at_its_limit(app, clock, then, dead):
    serve(app, Trips(), lambda consumer: consumer.hold_early(5 * MINUTE, then=then))("hotel")
    clock.advance(app, 5 * MINUTE - SECOND)
    assert rows_in(app, "outbox") == 1
    clock.advance(app, SECOND)
    assert (rows_in(app, "outbox"), rows_in(app, "dead_letters")) == (0, dead)


def test_a_postponed_message_is_rolled_back_and_tried_again_at_each_change(app, clock):
    deliver = serve(app, Patient(), no_retry)
    assert deliver(Start(), "ship") is Outcome.POSTPONED
    assert app.run_until_idle() == 0
    deliver("pack")
    assert app.run_until_idle() == 1
    deliver("pay")
    assert app.run_until_idle() == 1
    assert log_of(app) == ["start", "pack", "pay", "ship"]


def test_postponing_is_limited_to_a_day_by_default(app, clock):
    serve(app, Patient())(Start(), "ship")
    clock.advance(app, DAY - SECOND)
    assert app.dead_letters.find() == []
    clock.advance(app, SECOND)
    assert "postponed for longer than its limit, 1 day" in error_of(app)


def test_a_message_postponed_for_too_long_can_reject_its_saga(app, clock):
    serve(app, Patient(), lambda consumer: consumer.hold_early(MINUTE, then=Action.REJECT))(Start(), "ship")
    clock.advance(app, MINUTE)
    assert log_of(app)[:3] == ["start", "undo failed ship", "undo start"]


def test_a_hundred_thousand_rechecks_stay_within_their_bounds():
    policy, now = FailurePolicy(hold_limit=100 * DAY.total_seconds()), Clock().now
    row, waits = QueuedMessage(Envelope.of(Start()), "trips", held_since=now), []
    for _ in range(100_000):
        verdict = policy.judge(Postpone(), row, now)
        waits.append((verdict.at - now).total_seconds())
        now = verdict.at
    assert waits[:8] == [1, 1, 2, 4, 8, 16, 32, 60]
    assert set(waits[8:]) == {60}


def test_a_message_held_for_centuries_spends_nothing_and_holds_up_nothing(app, clock):
    deliver = serve(app, Trips(), lambda consumer: no_retry(consumer).hold_early(300_000 * DAY))
    deliver("hotel")
    for key in range(2, 10):
        app.post(Start(id=key))
        assert clock.advance(app, 36_500 * DAY) == 2
    assert app.scalars("SELECT attempts FROM relayer_outbox") == [0]
    deliver(Start())
    app.run_until_idle()
    assert log_of(app) == ["start", "hotel"]


def test_a_success_that_comes_after_its_timeout_is_undone_by_on_late(app, clock):
    class Refunding(UndoableTrips):
        def transition(self, trip, message, ctx):
            super().transition(trip, message, ctx)
            if isinstance(message, Alarm):
                ctx.reject("overdue")

        def on_late(self, trip, message, ctx):
            ctx.send(Note(text=f"refund {message.name} of {trip.saga_status} trip"))

    notes, paid = collect_notes(app), Envelope.of(Step(name="payment"))
    deliver = serve(app, Refunding())
    deliver(Start(), "set pay 10")
    clock.advance(app, MINUTE)
    version = app.sagas.get(Trip, 1).saga_version

    assert [deliver(paid), deliver(paid)] == [Outcome.LATE, Outcome.DUPLICATE]
    app.run_until_idle()
    assert (notes, app.sagas.get(Trip, 1).saga_version) == (["refund payment of rejected trip"], version)


def test_a_late_message_during_compensation_is_saved_and_not_compensated(app):
    class Noting(UndoableTrips):
        def on_late(self, trip, message, ctx):
            trip.log.append(f"late {message.name}")

    serve(app, Noting())(Start(), "reject", "car")
    app.run_until_idle()
    assert log_of(app) == ["start", "reject", "late car", "undo reject", "undo start", "rejected: no seats"]


def test_without_on_late_a_compensating_saga_dead_letters_what_nobody_will_undo(app):
    deliver = serve(app, UndoableTrips())
    assert deliver(Start(id=2), Step(id=2, name="complete"), Step(id=2, name="car")) is Outcome.LATE
    assert deliver(Start(), "reject", "car") is Outcome.DEAD_LETTERED
    assert "Define UndoableTrips.on_late" in error_of(app)


def test_a_second_start_restarts_nothing(app):
    assert serve(app, Trips())(Start(), "complete", Start()) is Outcome.LATE
    trip = app.sagas.get(Trip, 1)
    assert (trip.log, trip.saga_version, trip.is_completed) == (["start", "complete"], 2, True)


def test_on_late_runs_with_the_row_locked(server_apps):
    app, onlooker, running, looked = server_apps(), server_apps(), Event(), Event()

    class Slow(Trips):
        def on_late(self, trip, message, ctx):
            running.set()
            looked.wait()

    deliver = serve(app, Slow())
    deliver(Start(), "complete")
    with ThreadPoolExecutor() as pool:
        late = pool.submit(deliver, "car")
        running.wait()
        unlocked = onlooker.scalars(select(Trip.id).with_for_update(skip_locked=True))
        looked.set()
        assert (late.result(), unlocked) == (Outcome.LATE, [])
