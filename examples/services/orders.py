"""The orders service, which is sync. It owns the saga: reserve stock, then ship, or else release the stock."""

import os

from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from examples.services.broker import COMMANDS, ORDERS_QUEUE, REPLIES, broker
from examples.services.messages import (
    AboutAnOrder,
    Command,
    ParcelRefused,
    ParcelShipped,
    ReleaseStock,
    Reply,
    ReserveStock,
    ShipParcel,
    StockReserved,
)
from relayer_sagas import Context, Relayer, Saga, SagaState, message


class Base(DeclarativeBase):
    pass


class Order(SagaState, Base):
    __tablename__ = "fulfilments"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    country: Mapped[str]


@message("orders.placed", key="order_id")
class OrderPlaced(AboutAnOrder):
    country: str


Event = OrderPlaced | Reply


class Fulfilment(Saga[Order, Event]):
    def create(self, message: Event, ctx: Context) -> Order | None:
        return Order(id=message.order_id, country=message.country) if isinstance(message, OrderPlaced) else None

    def transition(self, order: Order, message: Event, ctx: Context) -> None:
        match message:
            case OrderPlaced() if ctx.is_new:
                ctx.send(ReserveStock(order_id=order.id))
            case StockReserved():
                ctx.send(ShipParcel(order_id=order.id, country=order.country))
            case ParcelShipped():
                ctx.complete()
            case ParcelRefused():
                ctx.reject(message.reason)

    def compensate(self, order: Order, message: Event, ctx: Context) -> None:
        if isinstance(message, StockReserved):
            ctx.send(ReleaseStock(order_id=order.id))


app = Relayer(os.environ.get("ORDERS_DATABASE_URL", "sqlite:///orders.db"))
app.route(Command, broker.topic(COMMANDS))
# A consumer with a source hears only the broker, so the message that starts the saga goes through it too.
app.route(OrderPlaced, broker.topic(REPLIES))
app.consumer("fulfilment").saga(Fulfilment()).source(broker.queue(ORDERS_QUEUE, topics=[REPLIES])).build()
