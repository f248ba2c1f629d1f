"""Sagas with a known flaw: the explorer finds each, its replay fails too, and the mended saga passes exhaustively."""

from dataclasses import dataclass, field
from datetime import timedelta

import pytest

from relayer_sagas.testing import explore, replay
from tests.testing.shop import (
    CARD,
    CardDeclined,
    ChargeCard,
    Checkout,
    Note,
    Order,
    OrderPlaced,
    PaymentCaptured,
    PaymentOverdue,
    Ping,
    RefundCard,
    ReleaseStock,
    ReserveStock,
    Ship,
    StockReserved,
    app_of,
    notes,
    paid_or_undone,
    shop,
)


class NoTimeout(Checkout):
    def wait(self, order, ctx):
        pass


class KeepsLateMoney(Checkout):
    def on_late(self, order, message, ctx):
        pass


class RefundsTwice(Checkout):
    def compensate(self, order, message, ctx):
        super().compensate(order, message, ctx)
        if isinstance(message, PaymentOverdue):
            ctx.send(RefundCard(order.id))  # just in case


class KeepsTheStock(Checkout):
    def transition(self, order, message, ctx):
        if isinstance(message, CardDeclined):
            return ctx.reject("declined")
        super().transition(order, message, ctx)

    def compensate(self, order, message, ctx):
        if ctx.reason != "declined":
            super().compensate(order, message, ctx)


class ReservesForEachStart(Checkout):
    def transition(self, order, message, ctx):
        if isinstance(message, OrderPlaced):
            return ctx.send(ReserveStock(order.id))
        super().transition(order, message, ctx)


def both_at_once(*, waits_for_both=True, assumes_an_order=False):
    def transition(self, order, message, ctx):
        if ctx.is_new:
            ctx.send(ReserveStock())
            ctx.send(ChargeCard())
            order.step = ""
            return
        if assumes_an_order and isinstance(message, PaymentCaptured) and not order.step:
            return
        order.step += "x"
        if isinstance(message, CardDeclined):
            ctx.reject("declined")
        elif order.step == "xx" or not waits_for_both:
            ctx.send(Ship())
            ctx.complete()

    return app_of(transition)


def shipped_only_if_paid(h):
    assert len(h.sent(Ship)) == len(h.sent(PaymentCaptured)) or h.state(Order, 7).saga_status == "active"


def undoing_both(*, on_late):
    def transition(self, order, message, ctx):
        if ctx.is_new:
            ctx.send(ReserveStock())
            ctx.send(ChargeCard())
        elif isinstance(message, CardDeclined):
            ctx.reject("declined")

    methods = {"on_late": Checkout.compensate} if on_late else {}
    return app_of(transition, compensate=Checkout.compensate, **methods)


def reminding(*, cancels):
    def transition(self, order, message, ctx):
        if ctx.is_new:
            ctx.send(ChargeCard())
            ctx.set_timeout("reminder", Ping(), after=timedelta(hours=1))
        elif isinstance(message, Ping):
            ctx.session.add(Note(text=f"reminded while {order.step}"))
        elif isinstance(message, PaymentCaptured):
            order.step = "paid"
            ctx.send(ReserveStock())
            if cancels:
                ctx.cancel_timeout("reminder")
        else:
            ctx.complete()

    return app_of(transition)


def never_reminded_once_paid(h):
    assert "reminded while paid" not in notes(h)


def asking_again(*, gives_up):
    def transition(self, order, message, ctx):
        order.step += "x" * gives_up
        if order.step.endswith("xxx"):
            return ctx.reject("declined")
        ctx.send(ChargeCard())

    return app_of(transition)


STOCK = {ReserveStock: [StockReserved()]}
BOTH = STOCK | {ChargeCard: [PaymentCaptured(), CardDeclined()]}


@dataclass
class Flaw:
    flawed: object
    mended: object
    problem: str
    length: int  # of the shortest trace
    replies: dict = field(default_factory=lambda: CARD)
    check: object = paid_or_undone
    start: tuple = (OrderPlaced(),)


FLAWS = {
    "no timeout": Flaw(shop(NoTimeout()), shop(), "Order 7 is still active", 4, check=None),
    "late success not undone": Flaw(shop(KeepsLateMoney()), shop(), "money was not given back", 10),
    "double refund": Flaw(
        shop(RefundsTwice()), shop(), "money was not given back once", 10, {ChargeCard: [PaymentCaptured()]}
    ),
    "compensation skipped": Flaw(shop(KeepsTheStock()), shop(), "stock was not released", 9),
    "repeated start": Flaw(
        shop(ReservesForEachStart()),
        shop(),
        "it returned False",
        8,  # two starts, two reservations and their replies, one charge and its reply
        STOCK | {ChargeCard: [PaymentCaptured()]},
        lambda h: len(h.sent(ReserveStock)) == 1,
        (OrderPlaced(), OrderPlaced()),
    ),
    "reply before start": Flaw(
        shop(configure=lambda consumer: consumer.retry(delays=[timedelta(seconds=1)])),
        shop(configure=lambda consumer: consumer.hold_early(timedelta(hours=1))),
        "dead letter: SagaNotFoundError",
        2,
        {ReserveStock: [None]},
        start=(OrderPlaced(), PaymentCaptured()),
    ),
    "completing after the first of two replies": Flaw(
        both_at_once(waits_for_both=False), both_at_once(), "check failed", 5, BOTH, shipped_only_if_paid
    ),
    "replies assumed to keep their order": Flaw(
        both_at_once(assumes_an_order=True), both_at_once(), "still active", 5, BOTH, shipped_only_if_paid
    ),
    "no on_late": Flaw(
        undoing_both(on_late=False),
        undoing_both(on_late=True),
        "dead letter: It arrived late",
        5,
        STOCK | {ChargeCard: [CardDeclined()]},
        lambda h: h.sent(ReleaseStock) == [ReleaseStock()],
    ),
    "timeout not cancelled": Flaw(
        reminding(cancels=False),
        reminding(cancels=True),
        "reminded while paid",
        6,
        STOCK | {ChargeCard: [PaymentCaptured()]},
        never_reminded_once_paid,
    ),
}


@pytest.mark.parametrize("name", FLAWS)
def test_a_flaw_is_found_by_its_shortest_trace_which_replays(name):
    flaw = FLAWS[name]
    arguments = {"start": flaw.start, "check": flaw.check, "replies": flaw.replies}
    report = explore(flaw.flawed, **arguments)
    assert (report.ok, report.exhaustive) == (False, False)
    assert flaw.problem in report.problem and len(report.trace) == flaw.length, report
    with pytest.raises(AssertionError, match=flaw.problem):
        replay(flaw.flawed, report.steps, **arguments)


@pytest.mark.parametrize("name", FLAWS)
def test_the_mended_saga_passes_in_every_order(name):
    flaw = FLAWS[name]
    report = explore(flaw.mended, start=flaw.start, check=flaw.check, replies=flaw.replies)
    assert report.ok and report.exhaustive, report


def test_asking_again_forever_is_found_and_giving_up_mends_it():
    arguments = {"start": [OrderPlaced()], "replies": {ChargeCard: [CardDeclined()]}}
    report = explore(asking_again(gives_up=False), **arguments)
    assert "repeats forever" in report.problem and "check is never reached" in report.problem, report
    assert explore(asking_again(gives_up=True), **arguments).exhaustive
