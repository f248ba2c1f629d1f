"""A small application whose parts a test can break."""

from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import ForeignKey, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship

from relayer_sagas import Action, Relayer, Saga, SagaDocument, SagaState, TenantSagaState, message


class Base(DeclarativeBase):
    pass


class Order(SagaState, Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    step: Mapped[str] = mapped_column(default="new")


class Seat(TenantSagaState, Base):
    __tablename__ = "seats"
    row: Mapped[str] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)


class Parcel(SagaState, Base):
    __tablename__ = "parcels"
    id: Mapped[int] = mapped_column(primary_key=True)
    labels: Mapped[list["Label"]] = relationship(cascade="all, delete-orphan", lazy="joined")


class Label(Base):
    __tablename__ = "labels"
    id: Mapped[int] = mapped_column(primary_key=True)
    parcel_id: Mapped[int] = mapped_column(ForeignKey("parcels.id"))


class Cart(SagaDocument, name="cart"):
    items: int = 0


@message("order.event", key="id")
@dataclass
class Event:
    id: int
    do: str = "start"


@message("order.charge")
@dataclass
class Charge:
    id: int


@message("seat.booked", key=("row", "number"))
@dataclass
class Booked:
    row: str
    number: int


@message("parcel.shipped", key="id")
@dataclass
class Shipped:
    id: int


@message("cart.added", key="cart")
@dataclass
class Added:
    cart: str
    last: bool = False


@message("note", key="key")
@dataclass
class Note:
    key: str
    fail: str = ""


class Checkout(Saga[Order, Event]):
    def __init__(self, shop):
        self.shop = shop

    def create(self, message, ctx):
        return Order(id=message.id)

    def transition(self, order, message, ctx):
        order.step = message.do
        match message.do:
            case "charge":
                ctx.send(Charge(order.id))
            case "charge elsewhere":
                ctx.send(Charge(order.id), correlation_id="another")
            case "wait":
                ctx.set_timeout("payment", Event(order.id, "reject"), after=timedelta(hours=2))
            case "postpone":
                ctx.postpone()
            case "fail":
                raise ValueError("no such product")
            case "complete":
                ctx.complete()
            case "reject":
                ctx.reject("overdue")

    def compensate(self, order, message, ctx):
        self.shop.refuse_if("undo")

    def on_late(self, order, message, ctx):
        pass


class Booking(Saga[Seat, Booked]):
    def create(self, message, ctx):
        return Seat(row=message.row, number=message.number)

    def transition(self, seat, message, ctx):
        ctx.complete()


class Shipping(Saga[Parcel, Shipped]):
    def create(self, message, ctx):
        return Parcel(id=message.id, labels=[Label(), Label()])

    def transition(self, parcel, message, ctx):
        ctx.complete()


class Shopping(Saga[Cart, Added]):
    def create(self, message, ctx):
        return Cart()

    def transition(self, cart, message, ctx):
        cart.items += 1
        if message.last:
            ctx.complete()


class Shop:
    def __init__(self, url, **options):
        self.url, self.broken, self.charged, self.notes = url, set(), [], []
        self.app = app = Relayer(url, **options)
        self.checkout = app.consumer("checkout").saga(Checkout(self)).retry(delays=[]).build()
        app.consumer("seats").saga(Booking()).build()
        app.consumer("parcels").saga(Shipping()).build()
        app.consumer("carts").saga(Shopping()).build()
        app.consumer("notes").handler(self.note).ordered().retry(delays=[]).build()
        payments = app.consumer("payments").handler(self.charge).retry(delays=[timedelta(hours=1)])
        self.payments = payments.on_error(ConnectionError, Action.DEAD_LETTER).build()

    def refuse_if(self, part):
        if part in self.broken:
            raise ConnectionError(f"{part} is down")

    def charge(self, command: Charge, ctx):
        self.refuse_if("provider")
        if "slow" in self.broken:
            raise TimeoutError("no answer")
        self.charged.append(command.id)

    def note(self, note: Note, ctx):
        if note.fail:
            raise ValueError(note.fail)
        self.notes.append(note.key)

    def send(self, *messages, **options):
        with Session(self.app.engine) as session, session.begin():
            for each in messages:
                self.app.send(session, each, **options)

    def run(self, *messages, **options):
        self.send(*messages, **options)
        self.app.run_until_idle()

    def sql(self, statement, **values):
        with self.app.engine.begin() as connection:
            result = connection.execute(text(statement), values)
            return result.all() if result.returns_rows else None

    def count(self, table):
        return self.sql(f"SELECT count(*) FROM {table}")[0][0]
