"""A small saga that does what its messages say, and writes what it saw in its state."""

from datetime import UTC, datetime, timedelta

import pytest
from pydantic import BaseModel
from sqlalchemy import JSON
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from relayer_sagas import Envelope, Saga, SagaState, message
from tests.support.internals import database_of

SECOND = timedelta(seconds=1)
MINUTE = timedelta(minutes=1)


class Base(DeclarativeBase):
    pass


class Trip(SagaState, Base):
    __tablename__ = "trips"
    id: Mapped[int] = mapped_column(primary_key=True)
    log: Mapped[list[str]] = mapped_column(JSON, default=list)


@message("trips.start", key="id")
class Start(BaseModel):
    id: int = 1
    name: str = "start"


@message("trips.step", key="id")
class Step(BaseModel):
    """Its name may be an order: `complete`, `reject`, `set NAME SECONDS` or `cancel NAME`."""

    id: int = 1
    name: str


@message("trips.alarm")
class Alarm(BaseModel):
    name: str


@message("trips.note")
class Note(BaseModel):
    text: str


TripEvent = Start | Step | Alarm


class Logging:
    """For any state with a `log`."""

    def transition(self, trip, message, ctx):
        trip.log.append(message.name)
        match message.name.split():
            case ["complete"]:
                ctx.complete()
            case ["reject"]:
                ctx.reject("no seats")
            case ["set", name, seconds]:
                ctx.set_timeout(name, Alarm(name=f"{name} after {seconds}"), after=int(seconds) * SECOND)
            case ["cancel", name]:
                ctx.cancel_timeout(name)


class Undoing:
    def compensate(self, trip, message, ctx):
        trip.log.append(f"undo {message.name}" if ctx.was_applied else f"undo failed {message.name}")

    def on_rejected(self, trip, ctx):
        trip.log.append(f"rejected: {ctx.reason}")


class Trips(Logging, Saga[Trip, TripEvent]):
    def create(self, message, ctx):
        return Trip(id=message.id) if isinstance(message, Start) else None


class UndoableTrips(Undoing, Trips):
    pass


class Clock:
    """Stands in for the database's clock."""

    def __init__(self):
        self.now = datetime(2030, 1, 1, tzinfo=UTC)

    def drive(self, app):
        database_of(app).dialect.clock = lambda: self.now
        return app

    def advance(self, app, duration):
        """Move on, and return the number of attempts at what fell due."""
        self.now += duration
        return self.drive(app).run_until_idle()


@pytest.fixture
def clock(app):
    clock = Clock()
    clock.drive(app)
    return clock


def serve(app, saga, configure=lambda consumer: consumer):
    """Build the consumer `trips`, and return a function that delivers messages and gives the last one's outcome."""
    pipeline = configure(app.consumer("trips").saga(saga)).build()
    app.create_tables()

    def deliver(*messages, **fields):
        envelopes = (each if isinstance(each, Envelope) else Envelope.of(_step(each), **fields) for each in messages)
        return [pipeline.deliver(envelope) for envelope in envelopes][-1]

    return deliver


def _step(given):
    return Step(name=given) if isinstance(given, str) else given


def collect_notes(app):
    notes = []

    def take(note: Note, ctx):
        notes.append(note.text)

    app.consumer("notes").handler(take).build()
    return notes


def log_of(app, key=1):
    return app.sagas.get(Trip, key).log


def rows_in(app, table):
    return app.scalars(f"SELECT count(*) FROM relayer_{table}")[0]


def error_of(app):
    """The summary of the only dead letter."""
    [letter] = app.dead_letters.find()
    return letter.error.splitlines()[0]


def no_retry(consumer):
    return consumer.retry(delays=[])
