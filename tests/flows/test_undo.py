"""Which runs are undone after a rejection, and when."""

import pytest
from sqlalchemy.orm.exc import StaleDataError

from relayer_sagas import Action, step
from relayer_sagas.storage.queue import outbox
from tests.flows.travel import (
    DAY,
    HOUR,
    Booking,
    Cancelled,
    Cancelling,
    Mail,
    Requested,
    SoldOut,
    Trip,
    TripFlow,
    lines,
    queued,
    run,
    serve,
    standing,
    story,
)
from tests.support.apps import Barrier, Event, blocking, sleep


def reject(trip, ctx):
    ctx.reject("no")


def giving_up(consumer):
    return consumer.retry([]).when_exhausted(Action.REJECT)


def test_runs_are_undone_newest_first_with_their_keys_and_the_saga_compensates_until_the_last(app):
    class Checked(Booking):
        @step(when=lambda trip: False)
        def skipped(self, trip, ctx):
            pass

        @skipped.undo
        def unskip(self, trip, ctx):
            self.do("undo skipped", trip, ctx)

        @step
        def check(self, trip, ctx):
            ctx.reject("fraud")

    seen = []
    flow = serve(
        app, Checked(**{"undo flight": lambda trip, ctx: seen.append((trip.ticket, trip.saga_status, ctx.reason))})
    )
    trip = run(app, Requested())
    assert flow.calls[3:] == ["undo invoice", "undo hotel", "undo flight", "on_rejected"]
    assert (seen, trip.ticket, standing(app)) == ([("T1", "compensating", "fraud")], None, ("rejected", "check"))
    done, undone = flow.keys[:3], flow.keys[3:6][::-1]
    assert [key for _, key, _ in done] == [step_key for _, _, step_key in undone]
    assert len({key for _, key, _ in flow.keys}) == 7
    assert story(app)[4:6] == ["step check rejected", "compensation invoice applied"]


def test_each_run_of_a_loop_is_undone(app):
    def again(trip, ctx):
        trip.count += 1
        ctx.goto("flight") if trip.count < 2 else ctx.reject("enough")

    flow = serve(app, Booking(hotel=again))
    run(app, Requested())
    assert flow.calls[4:] == ["undo flight", "undo hotel", "undo flight", "on_rejected"]


@pytest.mark.parametrize(
    ("acts", "undone"),
    [
        pytest.param({"hotel": reject}, [], id="it called ctx.reject"),
        pytest.param({"hotel": SoldOut()}, [], id="it raised an error that a rule names"),
        pytest.param({"invoice": OSError()}, ["undo hotel"], id="it failed in a transaction"),
        pytest.param({"hotel": OSError()}, ["undo hotel?"], id="an outside step spent its retries"),
        pytest.param({"hotel": lambda trip, ctx: ctx.discard("x")}, ["undo hotel?"], id="it was discarded"),
    ],
)
def test_whether_the_step_that_rejects_is_undone(app, acts, undone):
    flow = serve(app, Booking(**acts), giving_up)
    run(app, Requested())
    assert [call for call in flow.calls if call.startswith("undo")] == [*undone, "undo flight"]
    assert (standing(app), lines(app), queued(app)) == (("rejected", *acts), [], [])


def test_a_named_error_says_nothing_was_done_only_if_the_step_itself_raised_it(app):
    def afterwards(message, ctx, call_next):
        call_next()
        if ctx.envelope.type == "step:hotel":
            raise SoldOut

    flow = serve(app, Booking(), lambda it: it.use(afterwards))
    run(app, Requested())
    assert flow.calls[2:] == ["undo hotel?", "undo flight", "on_rejected"]


def test_an_outside_step_past_its_time_limit_has_no_known_result(app):
    flow = serve(app, Booking(hotel=lambda *_: sleep(1.2)), lambda it: giving_up(it).time_limit(HOUR / 3600))
    run(app, Requested())
    assert (flow.calls[2:4], "TimeLimitError" in flow.reason) == (["undo hotel?", "undo flight"], True)


@pytest.mark.parametrize("is_dead", [False, True], ids=["retrying", "a dead letter"])
def test_a_rejection_between_attempts_starts_no_more_and_undoes_the_unknown(app, clock, is_dead):
    flow = serve(app, Booking(hotel=OSError()), lambda it: it.retry([] if is_dead else [DAY]))
    run(app, Requested())
    assert app.sagas.reject(Trip, 1, "cancelled")
    run(app)
    assert flow.calls == ["flight", "hotel", "undo hotel?", "undo flight", "on_rejected"]
    assert ("step hotel unknown" in story(app), queued(app), app.dead_letters.find()) == (True, [], [])


def test_a_step_that_never_started_is_not_undone_and_a_sleep_holds_nothing_up(app, clock):
    class Sleepy(Booking):
        @step(transaction=False, after=DAY)
        def hotel(self, trip, ctx):
            self.do("hotel", trip, ctx)

    flow = serve(app, Sleepy(), lambda it: it.saga(Cancelling()))
    run(app, Requested(1))
    run(app, Requested(2), Cancelled(2), Cancelled(1))
    assert sorted(flow.calls) == ["flight", "on_rejected", "on_rejected", "undo flight"]
    assert (standing(app, 1), standing(app, 2), queued(app)) == (("rejected", "hotel"), ("rejected", "flight"), [])


@pytest.mark.parametrize(
    ("ending", "undone"), [(None, ["undo hotel"]), (OSError(), ["undo hotel?"]), (SoldOut(), [])], ids=repr
)
def test_a_running_step_ends_before_any_undo_starts(app, ending, undone):
    running, may_end, rooms = Event(), Event(), []

    def hotel(trip, ctx):
        running.set()
        may_end.wait()
        ctx.send(Mail("stands"))
        ctx.send(Mail("withdrawn"), cancel_on_reject=True)
        if ending:
            raise ending

    flow = Booking(hotel=hotel, **{"undo hotel": lambda trip, ctx: rooms.append(trip.room)})
    serve(app, flow, lambda it: it.saga(Cancelling()))
    with app.worker():
        app.post(Requested())
        running.wait()
        app.post(Cancelled())
        app.sagas.wait(Trip, 1, until=lambda trip: trip.saga_status == "compensating")
        assert queued(app) == ["step:hotel"]
        may_end.set()
        app.sagas.wait(Trip, 1)
    run(app)
    assert flow.calls[2:] == [*undone, "undo flight", "on_rejected"]
    assert (rooms, lines(app)) == ([None][: len(undone)], []) if ending else (rooms, lines(app)) == (["R1"], ["stands"])


def test_a_transactional_step_that_races_the_rejection_is_rolled_back_and_not_undone(server_app):
    app = server_app
    flow = serve(app, Booking(invoice=[lambda *_: blocking(app.sagas.reject, Trip, 1, "now")]))
    run(app, Requested())
    assert (flow.calls[2:], lines(app)) == (["invoice", "undo hotel", "undo flight", "on_rejected"], [])


def test_the_last_of_several_running_steps_begins_the_undoing_once(app):
    class Three(TripFlow):
        def call(self, trip, ctx):
            self.do("call", trip, ctx)

        first = step(parallel=True, transaction=False)(call)
        second = step(parallel=True, transaction=False)(call)
        third = step(parallel=True, transaction=False)(call)

    started, rejected = Barrier(4), Barrier(4)
    flow = serve(app, Three(call=lambda *_: (started.wait(), rejected.wait())))
    with app.worker():
        app.post(Requested())
        started.wait()
        app.sagas.reject(Trip, 1, "now")
        rejected.wait()
        app.sagas.wait(Trip, 1)
    run(app)
    assert (flow.calls.count("on_rejected"), sum(each.startswith("step") for each in story(app))) == (1, 3)


def test_a_failing_undo_is_retried_then_dead_lettered_and_never_rejects_or_is_skipped_by_itself(app, clock):
    flow = serve(app, Booking(invoice=reject, **{"undo hotel": [OSError(), SoldOut(), OSError()]}))
    run(app, Requested())
    clock.advance(app, HOUR)
    [letter] = app.dead_letters.find(type="undo:hotel")
    assert (standing(app)[0], flow.calls[3:]) == ("compensating", ["undo hotel"] * 2)
    app.dead_letters.discard(letter.id)
    run(app)
    assert (flow.calls[5:], story(app)[4]) == (["undo flight", "on_rejected"], "compensation hotel discarded")


def test_discarding_a_steps_dead_letter_rejects_the_flow(app):
    flow = serve(app, Booking(hotel=OSError()), lambda it: it.retry([]))
    run(app, Requested())
    app.dead_letters.discard(app.dead_letters.find()[0].id)
    run(app)
    assert (flow.calls[2:], "discarded" in flow.reason) == (["undo hotel?", "undo flight", "on_rejected"], True)


def test_an_attempt_is_on_record_even_if_the_first_try_to_record_it_was_rolled_back(app, clock, monkeypatch):
    mark_step, failures = outbox.mark_step, [StaleDataError()]

    def failing_once(*arguments):
        mark_step(*arguments)
        if failures:
            raise failures.pop()

    monkeypatch.setattr(outbox, "mark_step", failing_once)
    flow = serve(app, Booking(flight=OSError()))
    run(app, Requested())
    app.sagas.reject(Trip, 1, "cancelled")
    run(app)
    assert flow.calls == ["flight", "undo flight?", "on_rejected"]
