"""Stands in for a payment provider, with its bad habits.

It keeps its records in the shop's database, so that every worker process meets the same provider, but commits them in
transactions of its own: like a real one, it does not take back a charge when a delivery rolls back.
"""

from collections.abc import Callable
from datetime import timedelta
from enum import StrEnum

from sqlalchemy import Engine, delete
from sqlalchemy.orm import Mapped, Session, mapped_column

from examples.checkout.models import Base

SLOW_BANK_DELAY = timedelta(seconds=3)


class Card(StrEnum):
    """Test cards, each of which brings out one habit."""

    GOOD = "good"
    FLAKY = "flaky"  # the first call fails; the second takes the money, but its reply is lost
    ECHOING = "echoing"  # the payment is reported twice
    DECLINED = "declined"
    ABANDONED = "abandoned"  # the customer never confirms the payment
    SLOW = "slow"  # the money is taken, but the bank is late to say so


class ProviderError(Exception):
    pass


class ProviderRequest(Base):
    __tablename__ = "provider_requests"

    idempotency_key: Mapped[str] = mapped_column(primary_key=True)
    order_id: Mapped[int] = mapped_column(index=True)
    calls: Mapped[int]
    cents: Mapped[int | None]  # what was moved, negative for a refund; null until that is decided


class ProviderOutage(Base):
    """The provider is down while this table has a row."""

    __tablename__ = "provider_outages"

    id: Mapped[int] = mapped_column(primary_key=True)


class Provider:
    def __init__(self, engine: Callable[[], Engine]) -> None:
        self._engine = engine

    def charge(self, idempotency_key: str, order_id: int, card: str, cents: int) -> str:
        """Returns "captured", "declined" or "unconfirmed"."""
        answer = {Card.DECLINED: "declined", Card.ABANDONED: "unconfirmed"}.get(Card(card), "captured")
        self._move(idempotency_key, order_id, cents if answer == "captured" else 0, is_flaky=card == Card.FLAKY)
        return answer

    def refund(self, idempotency_key: str, order_id: int, cents: int) -> None:
        self._move(idempotency_key, order_id, -cents, is_flaky=False)

    def set_broken(self, is_broken: bool) -> None:
        with Session(self._engine()) as session, session.begin():
            session.execute(delete(ProviderOutage))
            if is_broken:
                session.add(ProviderOutage(id=1))

    def _move(self, idempotency_key: str, order_id: int, cents: int, *, is_flaky: bool) -> None:
        with Session(self._engine()) as session, session.begin():
            if session.get(ProviderOutage, 1):
                raise ProviderError("503: the payment provider is down")
            request = session.get(ProviderRequest, idempotency_key, with_for_update=True)
            if request is None:
                request = ProviderRequest(idempotency_key=idempotency_key, order_id=order_id, calls=0)
                session.add(request)
            calls = request.calls = request.calls + 1
            if not (is_flaky and calls == 1):
                request.cents = cents
        if is_flaky and calls <= 2:
            raise ProviderError("504: the payment provider did not answer in time")
