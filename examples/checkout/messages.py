"""Commands are imperatives, and events are in the past tense."""

from datetime import timedelta

from pydantic import BaseModel

from relayer_sagas import message


@message("orders.placed", key="order_id")
class OrderPlaced(BaseModel):
    order_id: int
    pay_within: timedelta = timedelta(minutes=15)


@message("stock.reserve", key="order_id")
class ReserveStock(BaseModel):
    order_id: int
    sku: str
    quantity: int


@message("stock.release", key="order_id")
class ReleaseStock(BaseModel):
    order_id: int
    sku: str
    quantity: int


@message("stock.reserved", key="order_id")
class StockReserved(BaseModel):
    order_id: int


@message("stock.ran_out", key="order_id")
class StockRanOut(BaseModel):
    order_id: int


@message("payments.charge", key="order_id")
class ChargeCard(BaseModel):
    order_id: int
    card: str
    cents: int


@message("payments.refund", key="order_id")
class RefundCard(BaseModel):
    order_id: int
    cents: int


@message("payments.captured", key="order_id")
class PaymentCaptured(BaseModel):
    order_id: int
    cents: int


@message("payments.refunded", key="order_id")
class PaymentRefunded(BaseModel):
    order_id: int
    cents: int


@message("payments.declined", key="order_id")
class CardDeclined(BaseModel):
    order_id: int


@message("payments.overdue", key="order_id")
class PaymentOverdue(BaseModel):
    order_id: int
