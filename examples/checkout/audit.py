"""Whether stock and money add up, judged from the shop's and the provider's tables alone."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Engine, SQLColumnExpression, case, exists, func, select
from sqlalchemy.orm import Session

from examples.checkout.models import CheckoutState, Order, Payment, Product
from examples.checkout.provider import ProviderRequest


def _total(column: SQLColumnExpression[Any], *where: ColumnElement[bool]) -> ColumnElement[int]:
    return select(func.coalesce(func.sum(column), 0).cast(BigInteger)).where(*where).scalar_subquery()


_IS_PAID = Order.status == "paid"
_SOLD = _total(Order.quantity, _IS_PAID, Order.sku == Product.sku)
_TAKEN = _total(ProviderRequest.cents, ProviderRequest.order_id == Order.id)
_BOOKED = _total(Payment.cents, Payment.order_id == Order.id)
_ANSWERED = exists().where(ProviderRequest.order_id == CheckoutState.order_id, ProviderRequest.cents.is_not(None))

# Each query finds what breaks its rule.
RULES = {
    "every order is paid or cancelled": select(Order.id).where(Order.status == "open"),
    "every charge reached the provider": select(CheckoutState.order_id).where(
        CheckoutState.step != "reserving", ~_ANSWERED
    ),
    "stock received = available + sold": select(Product.sku).where(Product.received != Product.available + _SOLD),
    "the provider holds the price of each paid order, and nothing else": select(Order.id).where(
        case((_IS_PAID, Order.cents), else_=0) != _TAKEN
    ),
    "the books agree with the provider": select(Order.id).where(_BOOKED != _TAKEN),
}


@dataclass(frozen=True)
class Audit:
    orders: dict[str, int]  # by status, or by the reason for cancelling
    figures: dict[str, int]
    breaches: dict[str, list[Any]]  # for each rule, the orders or products that break it

    @property
    def is_clean(self) -> bool:
        return not any(self.breaches.values())

    def __str__(self) -> str:
        lines = [f"{number:>10,}  orders: {outcome}" for outcome, number in self.orders.items()]
        lines += [f"{number:>10,}  {name}" for name, number in self.figures.items()]
        lines.append("")
        for rule, found in self.breaches.items():
            sample = ", ".join(map(str, found[:5]))
            lines.append(f"    FAILED  {rule} ({len(found)}, such as {sample})" if found else f"        ok  {rule}")
        return "\n".join([*lines, "", "The audit is clean." if self.is_clean else "The audit FAILED."])


def audit(engine: Engine) -> Audit:
    """While workers are busy, orders that are under way show as breaches."""
    outcome = func.coalesce(Order.cancel_reason, Order.status)
    figures = {
        "checkouts started": select(func.count()).select_from(CheckoutState).scalar_subquery(),
        "items received": _total(Product.received),
        "items available": _total(Product.available),
        "items sold": _total(Order.quantity, _IS_PAID),
        "cents charged": _total(ProviderRequest.cents, ProviderRequest.cents > 0),
        "cents refunded": -_total(ProviderRequest.cents, ProviderRequest.cents < 0),
        "cents of paid orders": _total(Order.cents, _IS_PAID),
        "repeated calls to the provider": _total(ProviderRequest.calls - 1),
    }
    with Session(engine) as session:
        counts = session.execute(select(outcome, func.count()).group_by(outcome).order_by(func.count().desc()))
        return Audit(
            {row[0]: row[1] for row in counts},
            session.execute(select(*(figure.label(name) for name, figure in figures.items()))).one()._asdict(),
            {rule: list(session.scalars(query)) for rule, query in RULES.items()},
        )
