"""The shop's tables."""

from datetime import timedelta

from sqlalchemy import ForeignKey, String
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from relayer_sagas import SagaState


class Base(DeclarativeBase):
    type_annotation_map = {str: String(255)}  # MySQL needs a length  # noqa: RUF012


class Product(Base):
    __tablename__ = "products"

    sku: Mapped[str] = mapped_column(primary_key=True)
    cents: Mapped[int]
    received: Mapped[int]  # all that suppliers ever delivered
    available: Mapped[int]


class Order(Base):
    __tablename__ = "orders"

    id: Mapped[int] = mapped_column(primary_key=True)
    sku: Mapped[str] = mapped_column(ForeignKey("products.sku"))
    quantity: Mapped[int]
    cents: Mapped[int]
    card: Mapped[str]
    status: Mapped[str] = mapped_column(default="open")  # then "paid" or "cancelled"
    cancel_reason: Mapped[str | None]


class Payment(Base):
    """A line in the shop's books. A refund is negative."""

    __tablename__ = "payments"

    id: Mapped[int] = mapped_column(primary_key=True)
    order_id: Mapped[int] = mapped_column(ForeignKey("orders.id"), index=True)
    cents: Mapped[int]


class CheckoutState(SagaState, Base):
    __tablename__ = "checkouts"

    order_id: Mapped[int] = mapped_column(ForeignKey("orders.id"), primary_key=True)
    step: Mapped[str] = mapped_column(default="reserving")  # then "paying" and "paid"
    pay_within: Mapped[timedelta]
