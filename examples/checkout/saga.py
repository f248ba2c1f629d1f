"""The checkout: reserve the stock, then charge the card, and undo whatever was done if either fails."""

from examples.checkout.messages import (
    CardDeclined,
    ChargeCard,
    OrderPlaced,
    PaymentCaptured,
    PaymentOverdue,
    RefundCard,
    ReleaseStock,
    ReserveStock,
    StockRanOut,
    StockReserved,
)
from examples.checkout.models import CheckoutState, Order
from relayer_sagas import Context, Diagram, Saga

CheckoutEvent = OrderPlaced | StockReserved | StockRanOut | PaymentCaptured | CardDeclined | PaymentOverdue


class Checkout(Saga[CheckoutState, CheckoutEvent]):
    diagram = (
        Diagram()
        .start(OrderPlaced, to="reserving", sends=ReserveStock)
        .step("reserving", on=StockReserved, to="paying", sends=ChargeCard | PaymentOverdue)
        .step("reserving", on=StockRanOut, to="rejected")
        .step("paying", on=PaymentCaptured, to="completed")
        .step("paying", on=CardDeclined | PaymentOverdue, to="rejected")
        .undo(StockReserved, sends=ReleaseStock)
    )

    def create(self, message: CheckoutEvent, ctx: Context) -> CheckoutState | None:
        if isinstance(message, OrderPlaced):
            return CheckoutState(order_id=message.order_id, pay_within=message.pay_within)
        return None

    def transition(self, state: CheckoutState, message: CheckoutEvent, ctx: Context) -> None:
        order = ctx.session.get_one(Order, state.order_id)
        match message:
            case OrderPlaced() if ctx.is_new:
                ctx.send(ReserveStock(order_id=order.id, sku=order.sku, quantity=order.quantity))
            case StockReserved() if state.step == "reserving":
                state.step = "paying"
                ctx.send(ChargeCard(order_id=order.id, card=order.card, cents=order.cents))
                ctx.set_timeout("payment", PaymentOverdue(order_id=order.id), after=state.pay_within)
            case PaymentCaptured():
                state.step = order.status = "paid"
                ctx.complete()
            case StockRanOut():
                ctx.reject("out of stock")
            case CardDeclined():
                ctx.reject("card declined")
            case PaymentOverdue():
                ctx.reject("payment overdue")

    def compensate(self, state: CheckoutState, message: CheckoutEvent, ctx: Context) -> None:
        match message:
            case StockReserved():
                order = ctx.session.get_one(Order, state.order_id)
                ctx.send(ReleaseStock(order_id=order.id, sku=order.sku, quantity=order.quantity))
            case PaymentCaptured():
                ctx.send(RefundCard(order_id=state.order_id, cents=message.cents))

    def on_rejected(self, state: CheckoutState, ctx: Context) -> None:
        order = ctx.session.get_one(Order, state.order_id)
        order.status, order.cancel_reason = "cancelled", ctx.reason

    def on_late(self, state: CheckoutState, message: CheckoutEvent, ctx: Context) -> None:
        # Work that was under way when the order was rejected has to be undone too.
        if not state.is_completed:
            self.compensate(state, message, ctx)
