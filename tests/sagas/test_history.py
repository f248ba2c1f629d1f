import re

from sqlalchemy import event

from relayer_sagas import Envelope, Outcome, SagaRejected
from tests.sagas.trips import MINUTE, Note, Start, Step, Trip, Trips, UndoableTrips, collect_notes, no_retry, serve


def test_history_has_each_message_typed_with_its_outcome_time_and_sends(app, clock):
    sent = []

    class Chatty(Trips):
        def transition(self, trip, message, ctx):
            super().transition(trip, message, ctx)
            sent.append(ctx.send(Note(text=message.name)))

    collect_notes(app)
    deliver, began = serve(app, Chatty()), clock.now
    deliver(Start(), Start(id=2))
    clock.now += MINUTE
    deliver("set pay 10", "complete", "afterthought")

    history = app.sagas.history(Trip, 1)
    assert [(entry.message, entry.outcome, entry.status, entry.time) for entry in history] == [
        (Start(), Outcome.APPLIED, "active", began),
        (Step(name="set pay 10"), Outcome.APPLIED, "active", clock.now),
        (Step(name="complete"), Outcome.APPLIED, "completed", clock.now),
        (Step(name="afterthought"), Outcome.LATE, "completed", clock.now),
    ]
    assert {entry.consumer for entry in history} == {"trips"}
    assert history[0].sent == ((sent[0], "trips.note"),)
    assert [each.type for each in history[1].sent] == ["trips.alarm", "trips.note"]
    assert app.sagas.history(Trip, 3) == []


def test_duplicates_and_failed_attempts_leave_no_entry(app):
    class Fragile(Trips):
        def transition(self, trip, message, ctx):
            assert message.name != "break"

    start = Envelope.of(Start())
    serve(app, Fragile(), no_retry)(start, start, "break")
    assert [entry.envelope for entry in app.sagas.history(Trip, 1)] == [start]


def test_the_order_of_history_does_not_depend_on_the_clock(app, clock):
    deliver = serve(app, UndoableTrips())
    for message in (Start(), "hotel", "reject"):
        deliver(message)
        clock.now -= MINUTE
    clock.advance(app, 10 * MINUTE)

    assert [entry.message.name for entry in app.sagas.history(Trip, 1)] == ["start", "hotel", "reject"]
    *steps, last = app.sagas.history(Trip, 1, compensations=True)[3:]
    assert [(entry.role, entry.message.name) for entry in steps] == [
        ("compensation", name) for name in ("reject", "hotel", "start")
    ]
    assert (last.message, last.status, last.reason) == (SagaRejected("no seats"), "rejected", "no seats")


def test_a_transition_reads_no_history(app):
    deliver, statements = serve(app, UndoableTrips()), []
    engine = getattr(app.engine, "sync_engine", app.engine)
    deliver(Start())
    event.listen(engine, "before_cursor_execute", lambda *arguments: statements.append(arguments[2]))
    deliver("hotel")

    assert re.findall(r"(INTO|FROM) \S*relayer_history", " ".join(statements)) == ["INTO"]
