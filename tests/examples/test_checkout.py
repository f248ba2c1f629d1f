"""The checkout example, tested with the kit. Its audit is the check."""

from datetime import timedelta

import pytest

from examples.checkout.audit import audit
from examples.checkout.messages import ChargeCard, OrderPlaced, PaymentCaptured, RefundCard, ReleaseStock, ReserveStock
from examples.checkout.models import CheckoutState, Order, Product
from examples.checkout.provider import Card, Provider
from examples.checkout.saga import Checkout
from examples.checkout.shop import create_app
from relayer_sagas import Outcome
from relayer_sagas.testing import explore

MINUTE = timedelta(minutes=1)


@pytest.fixture
def relayer_app():
    return create_app("sqlite://")


def stock_up(h, *cards, mugs=1):
    with h.session() as session:
        session.add(Product(sku="mug", cents=850, received=mugs, available=mugs))
        session.flush()
        session.add_all(Order(id=id, sku="mug", quantity=1, cents=850, card=card) for id, card in enumerate(cards, 1))


def books_add_up(h):
    result = audit(h.app.engine)
    assert result.is_clean, str(result)
    return result.orders


@pytest.mark.harness(raise_errors=False)
@pytest.mark.parametrize(
    ("card", "outcome"),
    [
        (Card.GOOD, "paid"),
        (Card.FLAKY, "paid"),
        (Card.ECHOING, "paid"),
        (Card.DECLINED, "card declined"),
        (Card.ABANDONED, "payment overdue"),
    ],
)
def test_each_card_comes_to_its_end(harness, card, outcome):
    stock_up(harness, card)
    harness.send(OrderPlaced(order_id=1))
    harness.advance(15 * MINUTE)
    assert (books_add_up(harness), harness.dead_letters()) == ({outcome: 1}, [])


def test_a_payment_that_is_reported_after_the_timeout_is_refunded(harness):
    stock_up(harness, Card.SLOW)
    harness.send(OrderPlaced(order_id=1, pay_within=timedelta(seconds=1)))
    harness.advance(MINUTE)
    assert [type(each) for each in harness.sent(ReleaseStock | RefundCard)] == [ReleaseStock, RefundCard]
    assert books_add_up(harness) == {"payment overdue": 1}


def test_crashes_conflicts_and_repeats_charge_once(harness):
    stock_up(harness, Card.GOOD)
    harness.fail_before_commit(ChargeCard)
    harness.conflict(PaymentCaptured, consumer="checkout")
    harness.send(OrderPlaced(order_id=1))
    harness.advance(MINUTE)
    assert harness.redeliver(ReserveStock) == [Outcome.DUPLICATE]
    assert books_add_up(harness) == {"paid": 1}


@pytest.mark.harness(raise_errors=False)
def test_a_dead_letter_is_replayed_once_the_provider_is_back(harness):
    provider = Provider(lambda: harness.app.engine)
    stock_up(harness, Card.GOOD)
    provider.set_broken(True)
    harness.send(OrderPlaced(order_id=1))
    harness.advance(MINUTE)
    [letter] = harness.dead_letters()
    provider.set_broken(False)
    harness.app.dead_letters.replay(letter.id)
    harness.run()
    assert harness.state(CheckoutState, 1).is_completed


def explore_one(app, card, seen):
    check = lambda h: seen.update(books_add_up(h))  # noqa: E731
    return explore(app, start=[OrderPlaced(order_id=1)], setup=lambda h: stock_up(h, card), check=check)


@pytest.mark.parametrize(("card", "outcome"), [(Card.GOOD, "paid"), (Card.DECLINED, "card declined")])
def test_stock_and_money_add_up_in_every_order(relayer_app, card, outcome):
    seen = set()
    report = explore_one(relayer_app, card, seen)
    assert report.ok and report.exhaustive, report
    assert seen == {outcome, "payment overdue"}


def test_without_on_late_the_shop_would_keep_a_late_payment(monkeypatch):
    monkeypatch.setattr(Checkout, "on_late", lambda self, state, message, ctx: None)
    report = explore_one(create_app("sqlite://"), Card.GOOD, set())
    assert "FAILED  the provider holds the price" in report.problem, report
