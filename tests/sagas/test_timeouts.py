import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from sqlalchemy import create_engine, event, make_url
from sqlalchemy.orm.exc import StaleDataError

from relayer_sagas import Action, MessageError, Outcome, Saga
from relayer_sagas.storage.slot import ConnectionSlot
from tests.sagas.trips import (
    MINUTE,
    SECOND,
    Alarm,
    Clock,
    Logging,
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
from tests.support.apps import Event, SyncApp
from tests.support.internals import claim, database_of, runner_of


def alarms(app):
    return [entry for entry in log_of(app) if " after " in entry]


def test_a_scheduled_send_arrives_when_it_is_due_and_not_before(app, clock):
    notes = collect_notes(app)
    app.create_tables()
    app.post(Note(text="after"), after=MINUTE)
    app.post(Note(text="at"), at=(clock.now + 2 * MINUTE).astimezone(ZoneInfo("Asia/Tokyo")))
    app.post(Note(text="past"), at=clock.now - MINUTE)

    clock.advance(app, MINUTE - timedelta(microseconds=1))
    assert notes == ["past"]
    clock.advance(app, timedelta(microseconds=1))
    assert notes == ["past", "after"]
    clock.advance(app, MINUTE)
    assert notes == ["past", "after", "at"]


def test_a_timeout_fires_once_and_for_its_own_saga_alone(app, clock):
    overheard = []

    def overhear(alarm: Alarm, ctx):
        overheard.append(alarm)

    app.consumer("bystander").handler(overhear).build()
    deliver = serve(app, Trips(), lambda consumer: consumer.handler(overhear))
    deliver(Start(), Start(id=2), "set pay 60")

    assert clock.advance(app, 59 * SECOND) == 0
    assert clock.advance(app, SECOND) == 1
    assert (alarms(app), log_of(app, 2), overheard) == (["pay after 60"], ["start"], [])
    assert rows_in(app, "outbox") == rows_in(app, "timeouts") == 0


def test_setting_a_name_again_replaces_it_and_cancelling_leaves_the_others(app, clock):
    deliver = serve(app, Trips())
    deliver(Start(), "set pay 10", "set ship 20", "set pack 30", "set pay 40", "cancel pack", "cancel unknown")
    assert rows_in(app, "outbox") == 2

    clock.advance(app, MINUTE)
    assert alarms(app) == ["ship after 20", "pay after 40"]


def test_within_one_transition_the_last_word_on_a_name_counts(app, clock):
    class Fickle(Trips):
        def transition(self, trip, message, ctx):
            super().transition(trip, message, ctx)
            if ctx.is_new:
                ctx.set_timeout("a", Alarm(name="a after all"), after=SECOND)
                ctx.cancel_timeout("a")
                ctx.cancel_timeout("b")
                ctx.set_timeout("b", Alarm(name="b after one"), after=SECOND)
                ctx.set_timeout("b", Alarm(name="b after two"), at=ctx.now + 2 * SECOND)

    serve(app, Fickle())(Start())
    assert clock.advance(app, MINUTE) == 1
    assert alarms(app) == ["b after two"]


def test_a_timeout_may_set_its_own_name_again(app, clock):
    class Reminding(Trips):
        def transition(self, trip, message, ctx):
            trip.log.append(message.name)
            ctx.set_timeout("remind", Alarm(name="reminder"), after=MINUTE)

    serve(app, Reminding())(Start())
    assert [clock.advance(app, MINUTE) for _ in range(3)] == [1, 1, 1]
    assert log_of(app) == ["start", "reminder", "reminder", "reminder"]


def test_create_may_set_a_timeout_that_later_messages_can_cancel(app, clock):
    class Eager(Trips):
        def create(self, message, ctx):
            ctx.set_timeout("pay", Alarm(name="pay after create"), after=SECOND)
            return super().create(message, ctx)

    serve(app, Eager())(Start(), Start(id=2), Step(id=2, name="cancel pay"))
    assert clock.advance(app, MINUTE) == 1
    assert alarms(app) == ["pay after create"]


@pytest.mark.parametrize("end", ["complete", "reject", None])
def test_the_end_of_a_saga_cancels_its_timeouts(app, clock, end):
    deliver = serve(app, UndoableTrips())
    deliver(Start(), "set pay 10", "set ship 20")
    deliver(end) if end else app.sagas.reject(Trip, 1, "by hand")
    app.run_until_idle()

    assert rows_in(app, "outbox") == rows_in(app, "timeouts") == 0
    assert clock.advance(app, MINUTE) == 0


def test_only_the_attempt_that_commits_leaves_sends_and_timers(app, clock):
    attempts = []

    class Wavering(Trips):
        def transition(self, trip, message, ctx):
            super().transition(trip, message, ctx)
            if message.name == "waver":
                attempts.append(ctx.attempt)
                if len(attempts) == 1:
                    ctx.send(Note(text="A"))
                    ctx.set_timeout("a", Alarm(name="a after conflict"), after=SECOND)
                    ctx.cancel_timeout("pay")
                    raise StaleDataError
                ctx.send(Note(text="B"))

    notes = collect_notes(app)
    assert serve(app, Wavering())(Start(), "set pay 10", "waver") is Outcome.APPLIED
    clock.advance(app, MINUTE)
    assert (attempts, notes, alarms(app)) == ([1, 1], ["B"], ["pay after 10"])


def test_a_savepoint_takes_back_timers_cancellations_and_the_ending(app, clock):
    class Regretting(Trips):
        def transition(self, trip, message, ctx):
            super().transition(trip, message, ctx)
            if message.name == "regret":
                savepoint = ctx.session.begin_nested()
                ctx.set_timeout("a", Alarm(name="a after regret"), after=SECOND)
                ctx.cancel_timeout("pay")
                ctx.reject("never mind")
                savepoint.rollback()

    serve(app, Regretting())(Start(), "set pay 10", "regret")
    clock.advance(app, MINUTE)
    assert log_of(app) == ["start", "set pay 10", "regret", "pay after 10"]


@pytest.mark.parametrize(("order", "fired"), [("cancel pay", []), ("set pay 30", ["pay after 30"]), ("complete", [])])
def test_a_claimed_timer_that_is_overtaken_does_nothing(url, order, fired):
    clock = Clock()
    app = clock.drive(SyncApp(url))
    deliver = serve(app, Trips())
    deliver(Start(), "set pay 10")
    clock.now += 10 * SECOND
    with ConnectionSlot(database_of(app)) as slot:
        [timer] = claim(slot, "trips", 1, lease=10)
        deliver(order)
        assert runner_of(app, "trips").process(slot, [timer], 10) in ([None], [Outcome.DISCARDED])

    clock.advance(app, MINUTE)
    assert alarms(app) == fired
    app.close()


@pytest.mark.parametrize("paused_in", ["middleware", "transition"])
@pytest.mark.parametrize(("order", "fired"), [("cancel pay", []), ("set pay 30", ["pay after 30"]), ("complete", [])])
def test_a_running_timer_that_is_overtaken_does_nothing_and_nobody_waits(server_apps, paused_in, order, fired):
    running, overtaken, outcomes, calls = Event(), Event(), [], []

    def pause(place, message):
        if place == paused_in and message.name == "pay after 10":
            running.set()
            overtaken.wait()

    class Slow(Trips):
        def transition(self, trip, message, ctx):
            calls.append(overtaken.is_set())
            pause("transition", message)
            super().transition(trip, message, ctx)

        def on_late(self, trip, message, ctx):
            calls.append(True)

    def middleware(message, ctx, call_next):
        pause("middleware", message)
        call_next()

    clock = Clock()
    worker, other = clock.drive(server_apps()), clock.drive(server_apps())
    serve(worker, Slow(), lambda consumer: consumer.use(middleware).settle(lambda _, outcome: outcomes.append(outcome)))
    deliver = serve(other, Trips())
    deliver(Start(), "set pay 10")
    with ThreadPoolExecutor() as pool:
        work = pool.submit(clock.advance, worker, 10 * SECOND)
        running.wait()
        assert deliver(order) is Outcome.APPLIED
        overtaken.set()
        work.result()

    assert outcomes == [Outcome.DISCARDED]
    assert True not in calls
    clock.advance(other, MINUTE)
    assert alarms(other) == fired
    assert rows_in(other, "outbox") == rows_in(other, "dead_letters") == 0


@pytest.mark.parametrize(("order", "fired"), [("wait", ["pay after 10"]), ("cancel pay", [])])
def test_a_dead_lettered_timer_replays_only_while_it_is_current(app, clock, order, fired):
    broken = [True]

    class Fragile(Trips):
        def transition(self, trip, message, ctx):
            assert not (isinstance(message, Alarm) and broken)
            super().transition(trip, message, ctx)

    deliver = serve(app, Fragile(), no_retry)
    deliver(Start(), "set pay 10")
    clock.advance(app, MINUTE)
    deliver(order)
    broken.clear()
    app.dead_letters.replay(app.dead_letters.find()[0].id)
    app.run_until_idle()
    assert (alarms(app), app.dead_letters.find()) == (fired, [])


def test_a_failing_timer_can_reject_its_saga(app, clock):
    class Fragile(UndoableTrips):
        def transition(self, trip, message, ctx):
            if isinstance(message, Alarm):
                raise LookupError("gone")
            super().transition(trip, message, ctx)

    serve(app, Fragile(), lambda consumer: consumer.on_error(LookupError, Action.REJECT))(Start(), "set pay 10")
    clock.advance(app, MINUTE)
    assert log_of(app)[2:] == [
        "undo failed pay after 10",
        "undo set pay 10",
        "undo start",
        "rejected: LookupError: gone",
    ]


def test_a_timeout_never_starts_a_saga(app, clock):
    class Promiscuous(Trips):
        def create(self, message, ctx):
            return Trip(id=1)

    serve(app, Promiscuous())(Start(), "set pay 10")
    app.execute("DELETE FROM trips")
    clock.advance(app, MINUTE)
    assert app.sagas.get(Trip, 1) is None
    assert rows_in(app, "outbox") == rows_in(app, "dead_letters") == 0


def test_a_timeout_reaches_the_class_that_handles_its_type_in_another_consumer(app, clock):
    class Starting(Logging, Saga[Trip, Start]):
        def create(self, message, ctx):
            return Trip(id=message.id)

    class Alarmed(Logging, Saga[Trip, Alarm]):
        def load(self, message, ctx):
            raise AssertionError("A timer knows its saga.")

    app.consumer("alarms").saga(Alarmed()).build()
    serve(app, Starting())(Start(name="set pay 10"))
    clock.advance(app, MINUTE)
    assert alarms(app) == ["pay after 10"]


NAIVE = datetime(2031, 1, 1)  # noqa: DTZ001
MISUSES = {
    "naive datetime": lambda ctx: ctx.set_timeout("pay", Alarm(name=""), at=NAIVE),
    "needs after= or at=": lambda ctx: ctx.set_timeout("pay", Alarm(name="")),
    "not both": lambda ctx: ctx.set_timeout("pay", Alarm(name=""), after=SECOND, at=ctx.now),
    "must be a timedelta": lambda ctx: ctx.set_timeout("pay", Alarm(name=""), after=60),
    "1 to 100 printable": lambda ctx: ctx.set_timeout("", Alarm(name=""), after=SECOND),
    "No saga of Trip handles Note": lambda ctx: ctx.set_timeout("pay", Note(text=""), after=SECOND),
}


def test_a_timeout_that_cannot_be_set_names_the_cause_and_keeps_the_message(app):
    class Careless(Trips):
        def transition(self, trip, message, ctx):
            MISUSES[message.name](ctx)

    deliver = serve(app, Careless(), no_retry)
    for cause in MISUSES:
        assert deliver(Start(name=cause)) is Outcome.DEAD_LETTERED
    for cause, letter in zip(MISUSES, app.dead_letters.find(), strict=True):
        assert cause in letter.error.splitlines()[0]
    with pytest.raises(MessageError, match="naive datetime"):
        app.post(Start(), at=NAIVE)


def test_a_saga_that_has_ended_cannot_set_a_timeout(app):
    class Lingering(Trips):
        def on_late(self, trip, message, ctx):
            ctx.set_timeout("pay", Alarm(name=""), after=SECOND)

    serve(app, Lingering(), no_retry)(Start(), "complete", "late")
    assert "only in create and transition" in error_of(app)


@pytest.fixture
def in_new_york(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "America/New_York")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.direct_connection
@pytest.mark.parametrize("zone", ["Asia/Tokyo", "America/New_York"])
@pytest.mark.parametrize("change", [datetime(2030, 3, 10, 7, tzinfo=UTC), datetime(2030, 11, 3, 6, tzinfo=UTC), None])
def test_time_zones_and_daylight_saving_do_not_move_a_timer(postgres_url, in_new_york, zone, change):
    engine = create_engine(make_url(postgres_url).set(drivername="postgresql+psycopg"))

    @event.listens_for(engine, "connect")
    def set_zone(connection, record):
        connection.execute(f"SET TIME ZONE '{zone}'")
        connection.commit()

    app, clock = SyncApp(engine), Clock()
    if change:
        clock.now = change - 30 * SECOND
        clock.drive(app)
    serve(app, Trips())(Start(), "set pay 60", "set ship 86400")

    if change:
        assert [clock.advance(app, seconds * SECOND) for seconds in (59, 1, 86_339, 1)] == [0, 1, 0, 1]
    else:  # the server's own clock
        left = app.scalars("SELECT extract(epoch FROM due_at - now()) FROM relayer_outbox WHERE timeout = 'pay'")
        assert 0 < left[0] <= 60
        assert app.run_until_idle() == 0
    engine.dispose()
