"""Stock. These handlers make no effort to be idempotent: each command commits once."""

from sqlalchemy import update

from examples.checkout.messages import ReleaseStock, ReserveStock, StockRanOut, StockReserved
from examples.checkout.models import Product
from relayer_sagas import Context


def reserve_stock(command: ReserveStock, ctx: Context) -> None:
    taking = ctx.session.connection().execute(
        update(Product)
        .where(Product.sku == command.sku, Product.available >= command.quantity)
        .values(available=Product.available - command.quantity)
    )
    ctx.send(StockReserved(order_id=command.order_id) if taking.rowcount else StockRanOut(order_id=command.order_id))


def release_stock(command: ReleaseStock, ctx: Context) -> None:
    ctx.session.execute(
        update(Product).where(Product.sku == command.sku).values(available=Product.available + command.quantity)
    )
