"""The webhooks example's saga, tested with the kit."""

import pytest

from examples.webhooks.billing import Invoice, InvoiceIssued, PaymentReceived, create_app
from relayer_sagas import Envelope
from relayer_sagas.testing import explore

ISSUED = InvoiceIssued(number="A-1", cents=100)


@pytest.fixture
def relayer_app():
    return create_app("sqlite://")


def webhook(id, cents):
    return Envelope.of(PaymentReceived(number="A-1", cents=cents), id=id, source="provider")


def test_a_payment_waits_for_its_invoice(harness):
    harness.send(webhook("evt_1", 100))
    assert harness.state(Invoice, "A-1") is None
    harness.send(ISSUED)
    assert harness.state(Invoice, "A-1").is_completed


def test_each_payment_counts_once_in_every_order(relayer_app):
    def settled_and_overpaid(h):
        invoice = h.state(Invoice, "A-1")
        assert (invoice.is_completed, invoice.cents_paid) == (True, 140)

    start = [ISSUED, webhook("evt_1", 40), webhook("evt_1", 40), webhook("evt_2", 100)]
    report = explore(relayer_app, start=start, check=settled_and_overpaid)
    assert report.ok and report.exhaustive, report
