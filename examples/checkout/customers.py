"""Seeded orders."""

import random
from datetime import timedelta

from sqlalchemy import update
from sqlalchemy.orm import Session

from examples.checkout.messages import OrderPlaced
from examples.checkout.models import Order, Product
from examples.checkout.provider import Card
from relayer_sagas import Relayer

PRICES = {"kettle": 3499, "lamp": 5900, "mug": 850, "teapot": 2725}
SCARCE = "teapot"
CARD_SHARES = {Card.GOOD: 60, Card.FLAKY: 12, Card.ECHOING: 10, Card.DECLINED: 8, Card.ABANDONED: 5, Card.SLOW: 5}


def place_orders(app: Relayer, count: int, seed: int = 0) -> None:
    """Stock the shelves and place `count` more orders, a tenth of which are announced twice."""
    chance = random.Random(seed)
    with Session(app.engine) as session, session.begin():
        for sku in PRICES:
            _receive(session, sku, count // 3 if sku == SCARCE else count * 3)
    for _ in range(count):
        sku, quantity = chance.choice(list(PRICES)), chance.randint(1, 3)
        (card,) = chance.choices(list(CARD_SHARES), list(CARD_SHARES.values()))
        # Nobody wants to watch an example for a quarter of an hour.
        pay_within = timedelta(seconds=1) if card in (Card.ABANDONED, Card.SLOW) else timedelta(minutes=15)
        with Session(app.engine) as session, session.begin():
            order = Order(sku=sku, quantity=quantity, cents=quantity * PRICES[sku], card=card)
            session.add(order)
            session.flush()
            for _ in range(2 if chance.random() < 0.1 else 1):
                app.send(session, OrderPlaced(order_id=order.id, pay_within=pay_within), id=f"order-{order.id}")


def _receive(session: Session, sku: str, quantity: int) -> None:
    if session.get(Product, sku) is None:
        session.add(Product(sku=sku, cents=PRICES[sku], received=0, available=0))
    more = {"received": Product.received + quantity, "available": Product.available + quantity}
    session.execute(update(Product).where(Product.sku == sku).values(more))
