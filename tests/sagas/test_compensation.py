import functools
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime

import pytest

from relayer_sagas import Action, ConfigurationError, Envelope, Outcome, Relayer, Saga, SagaNotFoundError
from tests.delivery import accounts
from tests.sagas.trips import (
    MINUTE,
    Clock,
    Logging,
    Note,
    Start,
    Step,
    Trip,
    Trips,
    UndoableTrips,
    Undoing,
    collect_notes,
    error_of,
    log_of,
    no_retry,
    rows_in,
    serve,
)
from tests.support.apps import Event, SyncApp

DONE = ["start", "hotel", "car", "reject"]
UNDONE = ["undo reject", "undo car", "undo hotel", "undo start", "rejected: no seats"]


def status_of(app):
    return app.sagas.get(Trip, 1).saga_status


class Stubborn(UndoableTrips):
    """Fails to undo the car, after writing and sending, while `is_broken`."""

    is_broken = True

    def compensate(self, trip, message, ctx):
        super().compensate(trip, message, ctx)
        ctx.send(Note(text=message.name))
        if message.name == "car" and self.is_broken:
            raise ConnectionError("the desk is closed")


class Declining(UndoableTrips):
    def transition(self, trip, message, ctx):
        super().transition(trip, message, ctx)
        if message.name == "card":
            ctx.send(Note(text="charged"))
            raise PermissionError("declined")


def test_rejection_undoes_newest_first_though_every_entry_has_the_same_time(app, clock):
    assert serve(app, UndoableTrips())(Start(), "hotel", "car", "reject") is Outcome.APPLIED
    assert (status_of(app), log_of(app)) == ("compensating", DONE)

    assert app.run_until_idle() == 5
    assert (status_of(app), log_of(app)) == ("rejected", DONE + UNDONE)
    assert {entry.time for entry in app.sagas.history(Trip, 1, compensations=True)} == {clock.now}
    assert not app.sagas.get(Trip, 1).is_completed


def test_the_starting_message_may_reject(app):
    serve(app, UndoableTrips())(Start(name="reject"))
    app.run_until_idle()
    assert log_of(app) == ["reject", "undo reject", "rejected: no seats"]


@pytest.mark.parametrize("keeps_history", [True, False])
def test_a_saga_with_nothing_to_undo_still_ends_rejected(app, keeps_history):
    serve(app, Trips(), lambda consumer: consumer.history(keeps_history))(Start(), "reject")
    app.run_until_idle()
    assert status_of(app) == "rejected"
    assert bool(rows_in(app, "history")) == keeps_history


def test_a_saga_that_compensates_must_keep_its_history(app):
    with pytest.raises(ConfigurationError, match=r"Remove \.history\(False\)"):
        app.consumer("trips").saga(UndoableTrips()).history(False).build()


@pytest.mark.parametrize(
    "configure",
    [
        lambda consumer: consumer.on_error(PermissionError, Action.REJECT),
        lambda consumer: no_retry(consumer).when_exhausted(Action.REJECT),
    ],
    ids=["rule", "exhausted"],
)
def test_the_reject_action_rolls_back_and_undoes_the_failing_message_too(app, configure):
    notes, card = collect_notes(app), Envelope.of(Step(name="card"))
    deliver = serve(app, Declining(), configure)
    assert deliver(Start(), "hotel", card) is Outcome.REJECTED
    assert deliver(card) is Outcome.DUPLICATE
    app.run_until_idle()

    undone = ["undo failed card", "undo hotel", "undo start", "rejected: PermissionError: declined"]
    assert (log_of(app), notes) == (["start", "hotel", *undone], [])


def test_the_reject_action_dead_letters_where_there_is_no_saga(app):
    collect_notes(app)
    deliver = serve(app, Declining(), lambda consumer: consumer.on_error(PermissionError, Action.REJECT))
    assert deliver(Start(name="card")) is Outcome.DEAD_LETTERED
    assert (app.sagas.get(Trip, 1), error_of(app)) == (None, "PermissionError: declined")


def test_a_saga_is_rejected_from_outside_once(app):
    serve(app, UndoableTrips())(Start(), "hotel", Start(id=2), Step(id=2, name="complete"))
    assert app.sagas.reject(Trip, "1", "fraud\0") is True
    assert app.sagas.reject(Trip, 1, "again") is False
    assert app.sagas.reject(Trip, 2, "too late") is False
    with pytest.raises(SagaNotFoundError, match="key 3"):
        app.sagas.reject(Trip, 3, "nobody")

    app.run_until_idle()
    assert log_of(app) == ["start", "hotel", "undo hotel", "undo start", "rejected: fraud\\x00"]


def test_a_rejection_from_outside_follows_the_session_that_it_is_given(app):
    serve(app, UndoableTrips())(Start())
    with app.session() as session:
        app.sagas.reject(Trip, 1, "second thoughts", session=session)
        session.rollback()
        assert (status_of(app), rows_in(app, "outbox")) == ("active", 0)
        app.sagas.reject(Trip, 1, "cancelled", session=session)
        session.commit()
    app.run_until_idle()
    assert log_of(app) == ["start", "undo start", "rejected: cancelled"]


def test_a_rejection_through_a_deliverys_session_undoes_that_delivery_too_and_cancels_its_timeout(app):
    def screen(step: Step, ctx):
        session = ctx.real.session if app.is_async else ctx.session
        app.sagas.reject(Trip, step.id, "fraud", session=session)

    serve(app, UndoableTrips(), lambda consumer: consumer.handler(screen))(Start(), "set pay 60")
    app.run_until_idle()
    assert log_of(app) == ["start", "set pay 60", "undo set pay 60", "undo start", "rejected: fraud"]
    assert (rows_in(app, "outbox"), rows_in(app, "timeouts")) == (0, 0)


@pytest.mark.parametrize("reloads", [False, True])
def test_a_transition_that_a_rejection_overtakes_is_late_and_not_applied(server_app, reloads):
    app, running, rejected = server_app, Event(), Event()

    class Slow(UndoableTrips):
        def transition(self, trip, message, ctx):
            if message.name == "car":
                running.set()
                rejected.wait()
                if reloads:
                    ctx.session.refresh(trip)
            super().transition(trip, message, ctx)

        def on_late(self, trip, message, ctx):
            trip.log.append(f"late {message.name}")

    deliver = serve(app, Slow(), no_retry)
    deliver(Start())
    with ThreadPoolExecutor() as pool:
        car = pool.submit(deliver, "car")
        running.wait()
        app.sagas.reject(Trip, 1, "fraud")
        rejected.set()
        assert car.result() is Outcome.LATE
    app.run_until_idle()
    assert log_of(app) == ["start", "late car", "undo start", "rejected: fraud"]


def test_a_failing_compensation_is_retried_and_earlier_steps_wait(app, clock):
    notes, saga = collect_notes(app), Stubborn()
    serve(app, saga, lambda consumer: consumer.retry(delays=[MINUTE]))(Start(), "hotel", "car", "reject")
    app.run_until_idle()
    assert (status_of(app), log_of(app)) == ("compensating", [*DONE, "undo reject"])

    saga.is_broken = False
    clock.advance(app, MINUTE)
    assert (log_of(app), notes) == (DONE + UNDONE, DONE[::-1])


@pytest.mark.parametrize("action", [Action.DEAD_LETTER, Action.REJECT])
def test_replaying_a_dead_compensation_resumes_there(app, action):
    notes, saga = collect_notes(app), Stubborn()
    serve(app, saga, lambda consumer: consumer.on_error(ConnectionError, action))(Start(), "hotel", "car", "reject")
    app.run_until_idle()
    assert (status_of(app), notes) == ("compensating", ["reject"])

    saga.is_broken = False
    app.dead_letters.replay(app.dead_letters.find()[0].id)
    app.run_until_idle()
    assert (log_of(app), notes) == (DONE + UNDONE, DONE[::-1])


@pytest.mark.parametrize("action", [Action.DEAD_LETTER, Action.DISCARD])
def test_discarding_a_compensation_goes_on_to_the_next_and_history_says_so(app, action):
    collect_notes(app)
    deliver = serve(app, Stubborn(), lambda consumer: consumer.on_error(ConnectionError, action))
    deliver(Start(), "hotel", "car", "reject")
    app.run_until_idle()
    for letter in app.dead_letters.find():
        app.dead_letters.discard(letter.id)
    app.run_until_idle()

    assert log_of(app) == DONE + [entry for entry in UNDONE if entry != "undo car"]
    history = app.sagas.history(Trip, 1, compensations=True)
    assert [entry.message.name for entry in history if entry.outcome is Outcome.DISCARDED] == ["car"]


def test_discarding_a_failed_on_rejected_still_ends_the_saga(app):
    class Unfinished(Trips):
        def on_rejected(self, trip, ctx):
            raise ConnectionError

    serve(app, Unfinished(), no_retry)(Start(), "reject")
    app.run_until_idle()
    assert status_of(app) == "compensating"
    app.dead_letters.discard(app.dead_letters.find()[0].id)
    assert status_of(app) == "rejected"


def die_while_compensating(url):
    class Dying(UndoableTrips):
        def compensate(self, trip, message, ctx):
            super().compensate(trip, message, ctx)
            if message.name == "hotel":
                ctx.session.flush()
                os._exit(9)

    app = SyncApp(url)
    serve(app, Dying())
    app.run_until_idle()


def test_compensation_resumes_after_its_worker_dies(url, processes):
    app = SyncApp(url)
    serve(app, UndoableTrips())(Start(), "hotel", "car", "reject")
    processes.python("-c", f"import {__name__} as tests; tests.die_while_compensating({url!r})").wait()
    assert log_of(app) == DONE + UNDONE[:2]

    clock = Clock()
    clock.now = datetime.now(UTC)
    clock.advance(app, MINUTE)
    assert log_of(app) == DONE + UNDONE
    app.close()


def test_undoing_has_an_idempotency_key_of_its_own_and_is_hidden_from_handlers(app):
    keys, handled = [], []

    class Keyed(Trips):
        def transition(self, trip, message, ctx):
            keys.append(ctx.idempotency_key)
            ctx.reject("no seats")

        def compensate(self, trip, message, ctx):
            keys.append(ctx.idempotency_key)
            trip.log.append(f"{ctx.envelope.causation_id} {ctx.envelope.headers['user']} {ctx.reason}")

    def audit(start: Start, ctx):
        handled.append(start)

    serve(app, Keyed(), lambda consumer: consumer.handler(audit))(Start(), id="first", headers={"user": "ada"})
    app.run_until_idle()
    assert (len(set(keys)), len(handled), log_of(app)) == (2, 1, ["first ada no seats"])


def test_each_message_is_undone_by_the_class_that_applied_it_and_on_rejected_runs_once(app):
    class Starting(Undoing, Logging, Saga[Trip, Start]):
        def create(self, message, ctx):
            return Trip(id=message.id)

    class Stepping(Logging, Saga[Trip, Step]):
        def compensate(self, trip, message, ctx):
            trip.log.append(f"step back from {message.name}")

    app.consumer("steps").saga(Stepping()).build()
    serve(app, Starting())(Start())
    app.post(Step(name="reject"))
    app.run_until_idle()
    assert log_of(app) == ["start", "reject", "step back from reject", "undo start", "rejected: no seats"]


def test_sagas_compensate_in_batches_as_they_do_alone(app):
    serve(app, UndoableTrips(), lambda consumer: consumer.batch(16))
    for name in DONE:
        app.post(*((Start if name == "start" else Step)(id=key, name=name) for key in range(5)))
    app.run_until_idle()
    assert [log_of(app, key) for key in range(5)] == [DONE + UNDONE] * 5


def test_compensate_is_called_even_if_it_passes_for_the_librarys_own(sqlite_url):
    undone = []

    class Wrapped(accounts.Ledger):
        @functools.wraps(Saga.compensate)
        def compensate(self, account, act, ctx):
            undone.append(act.do)

    with closing(Relayer(sqlite_url)) as app:
        ledger = app.consumer("ledger").saga(Wrapped()).build()
        app.create_tables()
        ledger.deliver(Envelope.of(accounts.Act(account=1, do="reject")))
        app.run_until_idle()
    assert undone == ["reject"]
