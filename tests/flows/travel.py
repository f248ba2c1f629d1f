"""The states, messages and flows that the tests of flows share."""

from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal

from sqlalchemy import JSON, ForeignKey, Numeric, select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship, validates

from relayer_sagas import Action, Flow, FlowState, Saga, message, step
from relayer_sagas.storage.tables import tables_in

TABLES = tables_in(None)
DAY = timedelta(days=1)
HOUR = timedelta(hours=1)


class Base(DeclarativeBase):
    pass


class Trip(FlowState, Base):
    __tablename__ = "trips"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    ticket: Mapped[str | None]
    room: Mapped[str | None]
    code: Mapped[str | None]
    count: Mapped[int] = mapped_column(default=0)
    price: Mapped[Decimal] = mapped_column(Numeric(10, 2), default=Decimal("0.00"))
    extras: Mapped[dict] = mapped_column(JSON, default=lambda: {"seats": []})
    terms: Mapped[str] = mapped_column(default="long", deferred=True)
    lines: Mapped[list["Line"]] = relationship(lazy="selectin", order_by="Line.id")

    @validates("code")
    def sign(self, name, value):
        return f"signed({value})"


class Line(Base):
    """A step's effect. Nothing stops it from being written twice."""

    __tablename__ = "lines"
    id: Mapped[int] = mapped_column(primary_key=True)
    trip_id: Mapped[int | None] = mapped_column(ForeignKey("trips.id", deferrable=True, initially="DEFERRED"))
    text: Mapped[str]


@message("trips.requested", key="trip_id")
@dataclass
class Requested:
    trip_id: int = 1


@message("trips.approved", key="trip_id")
@dataclass
class Approved:
    trip_id: int = 1
    by: str = "ann"


@message("trips.refused", key="trip_id")
@dataclass
class Refused:
    trip_id: int = 1


@message("trips.cancelled", key="trip_id")
@dataclass
class Cancelled:
    trip_id: int = 1


@message("trips.mail")
@dataclass
class Mail:
    text: str


class SoldOut(Exception):
    pass


class TripFlow(Flow[Trip, Requested]):
    """Has no steps. `acts` says what `do` does for a name: raise an error, call a function, or each in turn."""

    def __init__(self, **acts):
        self.acts = acts
        self.calls = []
        self.keys = []

    def create(self, message, ctx):
        return Trip(id=message.trip_id)

    def on_rejected(self, trip, ctx):
        self.do("on_rejected", trip, ctx)
        self.reason = ctx.reason

    def do(self, name, trip, ctx):
        self.calls.append(name if ctx.was_applied else f"{name}?")
        self.keys.append((name, ctx.idempotency_key, ctx.step_key))
        act = self.acts.get(name)
        if isinstance(act, list):
            act = act.pop(0) if act else None
        if isinstance(act, BaseException):
            raise act
        if act:
            act(trip, ctx)


class Booking(TripFlow):
    """Two outside steps, then one in a transaction. Each has an undo."""

    @step(transaction=False)
    def flight(self, trip, ctx):
        trip.ticket = "T1"
        self.do("flight", trip, ctx)

    @flight.undo
    def cancel_flight(self, trip, ctx):
        self.do("undo flight", trip, ctx)
        trip.ticket = None

    @step(transaction=False)
    def hotel(self, trip, ctx):
        trip.room = "R1"
        self.do("hotel", trip, ctx)

    @hotel.undo
    def cancel_hotel(self, trip, ctx):
        self.do("undo hotel", trip, ctx)

    @step
    def invoice(self, trip, ctx):
        ctx.session.add(Line(text="invoice"))
        self.do("invoice", trip, ctx)

    @invoice.undo
    def credit(self, trip, ctx):
        ctx.session.add(Line(text="credit"))
        self.do("undo invoice", trip, ctx)


class Approving(TripFlow):
    @step
    def quote(self, trip, ctx):
        self.do("quote", trip, ctx)

    @quote.undo
    def unquote(self, trip, ctx):
        self.do("undo quote", trip, ctx)

    @step(on=Approved | Refused, within=3 * DAY)
    def approval(self, trip, message, ctx):
        self.do("approval", trip, ctx)
        if isinstance(message, Refused):
            ctx.reject("refused")
        else:
            trip.ticket = message.by

    @step
    def confirm(self, trip, ctx):
        self.do("confirm", trip, ctx)


class Cancelling(Saga[Trip, Cancelled]):
    def transition(self, trip, message, ctx):
        ctx.reject("cancelled")


def mail(mail: Mail, ctx):
    ctx.session.add(Line(text=mail.text))


def serve(app, flow, configure=lambda consumer: consumer, *, has_mail=True):
    """Build the consumer `trips`, for which `SoldOut` rejects and any other error is retried in an hour, once."""
    configure(app.consumer("trips").saga(flow).retry([HOUR]).on_error(SoldOut, Action.REJECT)).build()
    if has_mail:
        app.consumer("mail").handler(mail).build()
    app.create(Base.metadata)
    return flow


def run(app, *messages, **options):
    """Send them, do all that is due, and return the first trip."""
    app.post(*messages, **options)
    app.run_until_idle()
    return app.sagas.get(Trip, 1)


def standing(app, key=1):
    trip = app.sagas.get(Trip, key)
    return trip.saga_status, trip.saga_step


def story(app, key=1, state=Trip):
    """The history, each entry as its role, its step or type, and its outcome."""
    entries = app.sagas.history(state, key, compensations=True)
    return [f"{each.role} {each.step or each.envelope.type} {each.outcome}" for each in entries]


def lines(app):
    return app.scalars(select(Line.text).order_by(Line.id))


def queued(app):
    return app.scalars(select(TABLES.outbox.c.type).order_by(TABLES.outbox.c.seq))
