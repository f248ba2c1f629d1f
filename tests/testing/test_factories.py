from datetime import timedelta

import factory
import pytest

from relayer_sagas import Envelope, SagaStatus
from relayer_sagas.testing import Harness, HarnessError
from relayer_sagas.testing.factories import EnvelopeFactory, SagaStateFactory
from tests.testing.shop import (
    Note,
    Order,
    OrderPlaced,
    PaymentCaptured,
    PaymentOverdue,
    Pong,
    ReleaseStock,
    Ship,
    StockReserved,
    async_shop,
    shop,
)
from tests.testing.test_explorer import Cart, carts

MINUTE = timedelta(minutes=1)


class PayingOrder(SagaStateFactory):
    class Meta:
        model = Order

    id = factory.Sequence(int)
    step = "paying"
    history = factory.LazyAttribute(lambda order: [OrderPlaced(order.id), StockReserved(order.id)])
    timeouts = factory.LazyAttribute(lambda order: {"payment": (PaymentOverdue(order.id), MINUTE)})


class Webhook(EnvelopeFactory):
    id = factory.Sequence("event-{}".format)
    source = "provider"
    message = factory.SubFactory(factory.make_factory(PaymentCaptured))


class HalfFullCart(SagaStateFactory):
    class Meta:
        model = Cart

    items = "Ping"


@pytest.mark.parametrize("make", [shop, async_shop])
def test_a_saga_in_mid_flight_goes_on_or_compensates_what_its_history_says(make):
    with Harness(make()) as h:
        paid, unpaid = PayingOrder.create_batch(2, harness=h)
        assert h.send(Webhook(id="event-x", message__id=paid.id)) == "event-x"
        h.advance(MINUTE)
        assert h.state(Order, paid.id).is_completed
        assert h.sent() == [PaymentCaptured(paid.id), ReleaseStock(unpaid.id)]


def test_a_document_is_given_under_its_key_and_tenant():
    with Harness(carts()) as h:
        HalfFullCart(harness=h, key=7, tenant="acme")
        h.send(Pong(7), tenant="acme")
        assert h.state(Cart, 7, tenant="acme").is_completed


def test_building_needs_no_harness_and_creating_does():
    assert PayingOrder.build().step == "paying"
    assert Webhook.build(id="1") == Envelope.of(PaymentCaptured(), id="1", source="provider")
    with pytest.raises(HarnessError, match="Pass harness="):
        PayingOrder()


@pytest.mark.parametrize(
    ("state", "options", "complaint"),
    [
        (lambda: Note(text=""), {}, "not the state of any saga"),
        (lambda: Order(id=1), {"history": [Ship()]}, "No saga of Order handles Ship"),
        (lambda: Order(id=1), {"timeouts": {"payment": PaymentOverdue()}}, "must be a pair"),
        (lambda: Order(id=1, saga_status=SagaStatus.COMPENSATING), {}, "Give it active"),
    ],
)
def test_a_saga_that_cannot_be_given_is_refused_whole(state, options, complaint):
    with Harness(shop()) as h:
        with pytest.raises(HarnessError, match=complaint):
            h.given(state(), **options)
        assert h.state(Order, 1) is None
