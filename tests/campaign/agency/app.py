"""The application under test. Only the airline remembers keys: all else shows whatever is repeated or lost."""

import asyncio
import json
import os
import time
from dataclasses import dataclass
from datetime import timedelta
from functools import wraps
from pathlib import Path

from sqlalchemy import Double, String
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from relayer_sagas import Action, AsyncFlow, AsyncRelayer, AsyncSaga, Flow, FlowState, Relayer, Saga, message, step
from tests.campaign.agency.trips import TEXTS_A_SECOND, TICK_SECONDS, VOUCHERS_AT_ONCE, Order

KEYS = ("YSBrZXkgZm9yIGNhbXBhaWducywgYW5kIG5vIG1vcmU=", "YW5vdGhlciBvbmUsIHRvIHJvdGF0ZSB0by4uLi4uLi4=")
SOON = timedelta(milliseconds=100)


class Base(DeclarativeBase):
    pass


class Effect(Base):
    """One committed delivery. No unique constraint guards it: a repeat must be stored for the checker to find."""

    __tablename__ = "effects"
    sequence: Mapped[int] = mapped_column(primary_key=True)
    trip_id: Mapped[int]
    action: Mapped[str] = mapped_column(String(40))
    part: Mapped[int | None]
    attempt: Mapped[int]
    admitted: Mapped[float] = mapped_column(Double)  # This and the next two are seconds since 1970.
    began: Mapped[float | None] = mapped_column(Double)
    ended: Mapped[float | None] = mapped_column(Double)


class Tick(Base):
    __tablename__ = "ticks"
    sequence: Mapped[int] = mapped_column(primary_key=True)
    due: Mapped[float] = mapped_column(Double)
    handled: Mapped[float] = mapped_column(Double)


class Trip(FlowState, Base):
    __tablename__ = "trips"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    fate: Mapped[str] = mapped_column(String(20))
    rooms: Mapped[int]
    texts: Mapped[int]
    remark: Mapped[str] = mapped_column(String(200), default="")


class Stay(FlowState, Base):
    __tablename__ = "stays"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    trip_id: Mapped[int]
    room: Mapped[int]
    is_refused: Mapped[bool]


@message("agency.requested", key="id")
@dataclass
class Requested:
    id: int
    order: Order


@dataclass
class AboutTrip:
    id: int
    part: int | None = None


Cancelled, Approved, Approve, Voucher, Text = (
    message(f"agency.{name.lower()}", key="id")(type(name, (AboutTrip,), {"__module__": __name__}))
    for name in ("Cancelled", "Approved", "Approve", "Voucher", "Text")
)


@message("agency.room", key="id")
@dataclass
class Room:
    id: int
    trip_id: int
    room: int
    is_refused: bool


@message("agency.ticked")
@dataclass
class Ticked:
    due: float


class SoldOut(Exception):
    pass


def request(app, session, order):
    """Its ids are fixed, so it is safe to send again when the commit is in doubt."""
    for _ in range(1 + order.duplicated):
        app.send(session, Requested(order.id, order), id=f"request-{order.id}")
    if order.fate == "cancelled":
        app.send(session, Cancelled(order.id), id=f"cancel-{order.id}", after=timedelta(seconds=order.cancels_after))


def record(ctx, trip_id, action, part=None, **times):
    facts = {"attempt": ctx.attempt, "admitted": ctx.now.timestamp(), **times}
    ctx.session.add(Effect(trip_id=trip_id, action=action, part=part, **facts))


def blocking(function):
    return function


def awaited(function):
    @wraps(function)
    async def coroutine(*arguments):
        return function(*arguments)

    return coroutine


def in_a_thread(function):
    @wraps(function)
    async def coroutine(*arguments):
        return await asyncio.to_thread(function, *arguments)

    return coroutine


def sagas(is_async, call_outside):
    """The same code for both APIs."""
    flow, saga = (AsyncFlow, AsyncSaga) if is_async else (Flow, Saga)
    quick, slow = (awaited, in_a_thread) if is_async else (blocking, blocking)

    class Booking(flow[Trip, Requested]):
        @quick
        def create(self, message, ctx):
            record(ctx, message.id, "request")
            order = message.order
            return Trip(id=order.id, fate=order.fate, rooms=order.rooms, texts=order.texts)

        @step(transaction=False, retry=[SOON])
        @slow
        def flight(self, trip, ctx):
            if trip.fate == "sold out":
                raise SoldOut
            call_outside("book", trip.id, ctx.idempotency_key)
            if trip.fate == "timed out":
                raise TimeoutError
            time.sleep(0.25 if trip.fate == "edited" else 0)
            trip.remark += " flown"
            record(ctx, trip.id, "flight")

        @flight.undo
        @slow
        def cancel_flight(self, trip, ctx):
            call_outside("cancel", trip.id, ctx.step_key)
            record(ctx, trip.id, "undid flight")

        @step
        @quick
        def rooms(self, trip, ctx):
            record(ctx, trip.id, "rooms")
            for room in range(trip.rooms):
                ctx.start(Room(trip.id * 10 + room, trip.id, room, trip.fate == "no room" and room == 0))

        @rooms.undo
        @quick
        def give_rooms_back(self, trip, ctx):
            record(ctx, trip.id, "undid rooms")

        @step
        @quick
        def post(self, trip, ctx):
            record(ctx, trip.id, "post")
            for part, seconds in enumerate((0, 2)):
                ctx.send(Voucher(trip.id, part), cancel_on_reject=True, after=timedelta(seconds=seconds))
            for part in range(trip.texts):
                ctx.send(Text(trip.id, part), priority=part % 2)
            if trip.fate in ("approved", "cancelled", "edited"):
                ctx.send(Approve(trip.id))

        @post.undo
        @quick
        def apologise(self, trip, ctx):
            record(ctx, trip.id, "undid post")

        @step(on=Approved, within=3 * SOON, when=lambda trip: trip.fate == "ignored")
        @quick
        def hurried_approval(self, trip, message, ctx):
            raise AssertionError

        @step(on=Approved, within=timedelta(days=1))
        @quick
        def approval(self, trip, message, ctx):
            record(ctx, trip.id, "heard approval")

        @quick
        def on_late(self, trip, message, ctx):
            record(ctx, trip.id, "late approval")

        @quick
        def on_rejected(self, trip, ctx):
            record(ctx, trip.id, "closed")

    class Cancelling(saga[Trip, Cancelled]):
        @quick
        def transition(self, trip, message, ctx):
            record(ctx, trip.id, "heard cancellation")
            ctx.reject("cancelled")

        @quick
        def on_late(self, trip, message, ctx):
            record(ctx, trip.id, "late cancellation")

    class Staying(flow[Stay, Room]):
        @quick
        def create(self, message, ctx):
            record(ctx, message.trip_id, "room asked", message.room)
            return Stay(**vars(message))

        @step
        @quick
        def hold(self, stay, ctx):
            record(ctx, stay.trip_id, "room held", stay.room)

        @hold.undo
        @quick
        def release(self, stay, ctx):
            record(ctx, stay.trip_id, "room released", stay.room)

        @step
        @quick
        def confirm(self, stay, ctx):
            record(ctx, stay.trip_id, "room refused" if stay.is_refused else "room confirmed", stay.room)
            if stay.is_refused:
                ctx.reject("no room")

        @quick
        def on_rejected(self, stay, ctx):
            record(ctx, stay.trip_id, "room closed", stay.room)

    return Booking(), Cancelling(), Staying()


def build(settings):
    is_async = settings.path == "async"
    quick, slow = (awaited, in_a_thread) if is_async else (blocking, blocking)

    def call_outside(*facts):
        """The providers keep a log that no fault of the database touches."""
        with Path(settings.folder, "outside.log").open("a") as log:
            log.write(json.dumps(facts) + "\n")

    def approve(command: Approve, ctx):
        record(ctx, command.id, "approve")
        ctx.reply(Approved(command.id))

    def print_voucher(command: Voucher, ctx):
        began = time.time()
        time.sleep(0.015)
        record(ctx, command.id, "voucher", command.part, began=began, ended=time.time())

    def text(command: Text, ctx):
        call_outside("text", command.id, time.time())
        record(ctx, command.id, "text", command.part)

    def tick(event: Ticked, ctx):
        ctx.session.add(Tick(due=event.due, handled=time.time()))

    # As in the middle of a rotation: each process can read both keys, and they write with either.
    keys = KEYS if os.getpid() % 2 else KEYS[::-1]
    app = (AsyncRelayer if is_async else Relayer)(settings.url, encryption_keys=keys)
    booking, cancelling, staying = sagas(is_async, call_outside)
    trips = app.consumer("trips").saga(booking).saga(cancelling)
    texts = app.consumer("texts").handler(quick(text), transaction=False)
    for consumer in (
        trips.on_error(SoldOut, Action.REJECT).when_exhausted(Action.REJECT),
        app.consumer("stays").saga(staying),
        app.consumer("office").handler(quick(approve)).handler(quick(tick)),
        app.consumer("vouchers").handler(slow(print_voucher)).concurrency_limit(VOUCHERS_AT_ONCE),
        texts.rate_limit(TEXTS_A_SECOND, per=timedelta(seconds=1)),
    ):
        consumer = consumer.time_limit(timedelta(seconds=settings.time_limit)).retry(delays=[SOON] * 8)
        (consumer.batch(16) if settings.path == "batched" else consumer).build()
    app.schedule("clock", lambda due: Ticked(due.timestamp()), every=timedelta(seconds=TICK_SECONDS), missed="all")
    return app


def create_tables(app):
    app.create_tables()
    Base.metadata.create_all(app.engine)
