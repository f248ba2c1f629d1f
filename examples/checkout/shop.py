"""Puts the shop's consumers together."""

from datetime import timedelta

from examples.checkout.payments import Payments, record_payment
from examples.checkout.provider import Provider
from examples.checkout.saga import Checkout
from examples.checkout.warehouse import release_stock, reserve_stock
from relayer_sagas import Relayer


def create_app(url: str) -> Relayer:
    app = Relayer(url)
    payments = Payments(Provider(lambda: app.engine))

    app.consumer("checkout").saga(Checkout()).build()
    app.consumer("warehouse").handler(reserve_stock).handler(release_stock).build()
    app.consumer("books").handler(record_payment).build()
    (
        app.consumer("payments")
        .handler(payments.charge_card, transaction=False)
        .handler(payments.refund_card, transaction=False)
        # Far shorter than a shop would choose, so that a broken provider gives dead letters while you watch.
        .retry(delays=[timedelta(seconds=seconds) for seconds in (0.1, 0.2, 0.5, 1)], jitter=0.2)
        # Also how long a call waits to be made again when its worker is killed.
        .time_limit(timedelta(seconds=10))
        .build()
    )
    return app
