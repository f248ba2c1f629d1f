"""The warehouse service, which is async. It has no saga: it records each movement of goods, and replies."""

import os

from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from examples.services.broker import COMMANDS, REPLIES, WAREHOUSE_QUEUE, broker
from examples.services.messages import (
    ParcelRefused,
    ParcelShipped,
    ReleaseStock,
    Reply,
    ReserveStock,
    ShipParcel,
    StockReserved,
)
from relayer_sagas import AsyncContext, AsyncRelayer

SERVED_COUNTRIES = {"DE", "FR", "NL"}


class Base(DeclarativeBase):
    pass


class Movement(Base):
    """Nothing here is unique for an order: that each is recorded once is the library's doing."""

    __tablename__ = "movements"
    id: Mapped[int] = mapped_column(primary_key=True)
    order_id: Mapped[int]
    kind: Mapped[str]


async def reserve(command: ReserveStock, ctx: AsyncContext) -> None:
    ctx.session.add(Movement(order_id=command.order_id, kind="reserved"))
    ctx.send(StockReserved(order_id=command.order_id))


async def ship(command: ShipParcel, ctx: AsyncContext) -> None:
    if command.country in SERVED_COUNTRIES:
        ctx.session.add(Movement(order_id=command.order_id, kind="shipped"))
        ctx.send(ParcelShipped(order_id=command.order_id))
    else:
        ctx.send(ParcelRefused(order_id=command.order_id, reason=f"No carrier goes to {command.country}"))


async def release(command: ReleaseStock, ctx: AsyncContext) -> None:
    ctx.session.add(Movement(order_id=command.order_id, kind="released"))


app = AsyncRelayer(os.environ.get("WAREHOUSE_DATABASE_URL", "sqlite:///warehouse.db"))
app.route(Reply, broker.topic(REPLIES))
(
    app.consumer("warehouse")
    .handler(reserve)
    .handler(ship)
    .handler(release)
    .source(broker.queue(WAREHOUSE_QUEUE, topics=[COMMANDS]))
    .build()
)
