"""Calls to the payment provider, and the shop's books."""

from examples.checkout.messages import CardDeclined, ChargeCard, PaymentCaptured, PaymentRefunded, RefundCard
from examples.checkout.models import Payment
from examples.checkout.provider import SLOW_BANK_DELAY, Card, Provider
from relayer_sagas import Context


class Payments:
    """A call to the provider may be repeated, so each carries the delivery's idempotency key."""

    def __init__(self, provider: Provider) -> None:
        self._provider = provider

    def charge_card(self, command: ChargeCard, ctx: Context) -> None:
        match self._provider.charge(ctx.idempotency_key, command.order_id, command.card, command.cents):
            case "declined":
                ctx.send(CardDeclined(order_id=command.order_id))
            case "captured":
                # In place of the provider's webhook, which can come late, or twice under one event id.
                captured = PaymentCaptured(order_id=command.order_id, cents=command.cents)
                delay = SLOW_BANK_DELAY if command.card == Card.SLOW else None
                for _ in range(2 if command.card == Card.ECHOING else 1):
                    ctx.send(captured, id=f"captured-{ctx.idempotency_key}", source="provider", after=delay)

    def refund_card(self, command: RefundCard, ctx: Context) -> None:
        self._provider.refund(ctx.idempotency_key, command.order_id, command.cents)
        ctx.send(PaymentRefunded(order_id=command.order_id, cents=command.cents))


def record_payment(event: PaymentCaptured | PaymentRefunded, ctx: Context) -> None:
    cents = event.cents if isinstance(event, PaymentCaptured) else -event.cents
    ctx.session.add(Payment(order_id=event.order_id, cents=cents))
