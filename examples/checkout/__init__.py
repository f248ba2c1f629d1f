"""A shop's checkout. Run `python -m examples.checkout --help`, or `relayer-sagas --app examples.checkout:app`."""

import os

from examples.checkout.shop import create_app

URL = os.environ.get("CHECKOUT_URL", "sqlite:///checkout.db")

app = create_app(URL)
