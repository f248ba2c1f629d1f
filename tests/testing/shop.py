"""A small checkout for the kit's own tests, in a blocking and an async form."""

from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from relayer_sagas import AsyncRelayer, AsyncSaga, Relayer, Saga, SagaState, message

# Nothing listens there: a kit that touched the application's own database would fail.
NOWHERE = "postgresql://nobody@/nowhere?host=/nonexistent"
PATIENCE = timedelta(minutes=15)


class Base(DeclarativeBase):
    pass


class Order(SagaState, Base):
    __tablename__ = "order_sagas"
    id: Mapped[int] = mapped_column(primary_key=True)
    step: Mapped[str] = mapped_column(default="reserving")


class Note(Base):
    __tablename__ = "notes"
    id: Mapped[int] = mapped_column(primary_key=True)
    text: Mapped[str]


@dataclass
class _About:
    id: int = 7


def _message(name):
    return message(f"shop.{name}", key="id")(type(name, (_About,), {"__module__": __name__}))


OrderPlaced, ReserveStock, StockReserved = map(_message, ("OrderPlaced", "ReserveStock", "StockReserved"))
ChargeCard, PaymentCaptured, CardDeclined = map(_message, ("ChargeCard", "PaymentCaptured", "CardDeclined"))
PaymentOverdue, ReleaseStock, RefundCard = map(_message, ("PaymentOverdue", "ReleaseStock", "RefundCard"))
Ship, Ping, Pong = map(_message, ("Ship", "Ping", "Pong"))

Event = OrderPlaced | StockReserved | PaymentCaptured | CardDeclined | PaymentOverdue | Ping | Pong


class Checkout(Saga[Order, Event]):
    def create(self, message, ctx):
        return Order(id=message.id) if isinstance(message, OrderPlaced) else None

    def transition(self, order, message, ctx):
        match message:
            case OrderPlaced() if ctx.is_new:
                ctx.send(ReserveStock(order.id))
            case StockReserved():
                order.step = "paying"
                ctx.send(ChargeCard(order.id))
                self.wait(order, ctx)
            case PaymentCaptured():
                order.step = "paid"
                ctx.complete()
            case PaymentOverdue() | CardDeclined():
                ctx.reject("unpaid")

    def wait(self, order, ctx):
        ctx.set_timeout("payment", PaymentOverdue(order.id), after=PATIENCE)

    def compensate(self, order, message, ctx):
        if isinstance(message, StockReserved):
            ctx.send(ReleaseStock(order.id))

    def on_late(self, order, message, ctx):
        if isinstance(message, PaymentCaptured) and not order.is_completed:
            ctx.send(RefundCard(order.id))


class AsyncCheckout(AsyncSaga[Order, Event]):
    def __init__(self, rules):
        self.rules = rules

    async def create(self, message, ctx):
        return self.rules.create(message, ctx)

    async def transition(self, order, message, ctx):
        await ctx.session.get(Note, 0)
        self.rules.transition(order, message, ctx)

    async def compensate(self, order, message, ctx):
        self.rules.compensate(order, message, ctx)

    async def on_late(self, order, message, ctx):
        self.rules.on_late(order, message, ctx)


def reserve(command: ReserveStock, ctx):
    ctx.session.add(Note(text=f"reserved {command.id}"))
    ctx.send(StockReserved(command.id))


async def reserve_async(command: ReserveStock, ctx):
    reserve(command, ctx)


def shop(saga=None, configure=lambda consumer: consumer, bind=NOWHERE):
    app = Relayer(bind)
    configure(app.consumer("checkout").saga(saga or Checkout())).build()
    app.consumer("warehouse").handler(reserve).build()
    return app


def async_shop(saga=None):
    app = AsyncRelayer(NOWHERE)
    app.consumer("checkout").saga(AsyncCheckout(saga or Checkout())).build()
    app.consumer("warehouse").handler(reserve_async).build()
    return app


def saga_of(transition, state=Order, **methods):
    """A saga that OrderPlaced starts, with no compensation unless it is given."""
    methods = {"create": Checkout.create, "transition": transition} | methods
    base = Saga[state, Event]

    class Made(base):
        locals().update(methods)

    return Made()


def app_of(transition, configure=lambda consumer: consumer, **methods):
    app = Relayer(NOWHERE)
    configure(app.consumer("checkout").saga(saga_of(transition, **methods))).build()
    return app


def notes(h):
    with h.session() as session:
        return [note.text for note in session.query(Note).order_by(Note.id)]


def paid_or_undone(h):
    if h.state(Order, 7).is_completed:
        assert (len(h.sent(PaymentCaptured)), h.sent(RefundCard), h.sent(ReleaseStock)) == (1, [], [])
    else:
        assert len(h.sent(RefundCard)) == len(h.sent(PaymentCaptured)), "the money was not given back once"
        assert len(h.sent(ReleaseStock)) == len(h.sent(StockReserved)), "the stock was not released once"


CARD = {ChargeCard: lambda command: [PaymentCaptured(command.id), CardDeclined(command.id), None]}
