"""The tables, messages and sagas that the delivery and worker tests share, and ways to look at what they did."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from sqlalchemy import JSON, ForeignKey, select, update
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from relayer_sagas import Envelope, Saga, SagaState, message
from relayer_sagas.storage.tables import tables_in

OUTBOX = tables_in(None).outbox
INBOX = tables_in(None).inbox
LONG_AGO = datetime(2001, 1, 1, tzinfo=UTC)
AT_ONCE = timedelta(0)
HOUR = timedelta(hours=1)


class Base(DeclarativeBase):
    pass


class Order(SagaState, Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    count: Mapped[int] = mapped_column(default=0)
    payment: Mapped[str | None] = mapped_column(unique=True)
    data: Mapped[dict] = mapped_column(JSON, default=lambda: {"lines": [{"tags": []}]})


class Shipment(SagaState, Base):
    __tablename__ = "shipments"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    parcels: Mapped[list["Parcel"]] = relationship(lazy="joined", order_by="Parcel.id")


class Parcel(Base):
    __tablename__ = "parcels"
    id: Mapped[int] = mapped_column(primary_key=True)
    shipment_id: Mapped[int] = mapped_column(ForeignKey("shipments.id", deferrable=True, initially="DEFERRED"))
    is_packed: Mapped[bool] = mapped_column(default=False)


class Note(Base):
    """A handler's effect. Nothing stops it from being written twice."""

    __tablename__ = "notes"
    id: Mapped[int] = mapped_column(primary_key=True)
    text: Mapped[str]


@message("shop.step", key="order_id")
@dataclass
class Step:
    order_id: int
    name: str = "step"


@message("shop.ping")
@dataclass
class Ping:
    text: str = "ping"


@message("shop.pong")
@dataclass
class Pong:
    text: str = "pong"


class Counting(Saga[Order, Step]):
    """Counts its messages, then calls `then(order, step, ctx)`. Any step but a "reply" starts it."""

    def __init__(self, then=None):
        self.then = then

    def create(self, message, ctx):
        return None if message.name == "reply" else Order(id=message.order_id)

    def transition(self, state, message, ctx):
        state.count += 1
        if self.then:
            self.then(state, message, ctx)


class CountingByQuery(Counting):
    def load(self, message, ctx):
        return ctx.session.scalars(select(Order).where(Order.id == message.order_id)).one_or_none()


def note(ping: Ping, ctx):
    ctx.session.add(Note(text=ping.text))


def note_pong(pong: Pong, ctx):
    ctx.session.add(Note(text=pong.text))


def fail(ping: Ping, ctx):
    raise ValueError(f"no {ping.text}")


def open_shop(app, builder=None):
    """Build the consumer, and another that notes each `Pong`, and create the tables. Returns the first's pipeline."""
    pipeline = builder and builder.build()
    app.consumer("pongs").handler(note_pong).build()
    app.create(Base.metadata)
    return pipeline


def deliver(pipeline, message, **fields):
    return pipeline.deliver(Envelope.of(message, **fields))


def notes(app):
    return app.scalars(select(Note.text).order_by(Note.id))


def outbox(app):
    with app.session() as session:
        return session.execute(select(OUTBOX).order_by(OUTBOX.c.seq)).all()


def make_due(app):
    app.execute(update(OUTBOX).values(due_at=LONG_AGO))


def expire_claims(app):
    app.execute(update(OUTBOX).where(OUTBOX.c.claim.is_not(None)).values(claimed_until=LONG_AGO))


def dead_letter(app):
    [found] = app.dead_letters.find()
    return found


def once(function):
    """A function that calls this one the first time, and does nothing after."""
    pending = [function]

    def call(*args):
        if pending:
            pending.pop()(*args)

    return call
