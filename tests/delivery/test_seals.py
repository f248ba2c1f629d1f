"""A seal says that validators passed at the send. It is believed only of what this application sent."""

from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel

from relayer_sagas import Context, Envelope, Outcome, message

LIMITS = {"most": 100, "clamps": False}


def within_limit(amount):
    if amount > LIMITS["most"] and not LIMITS["clamps"]:
        raise ValueError("is over the limit")
    return min(amount, LIMITS["most"])


@message("refunds.asked")
class Refund(BaseModel):
    amount: Annotated[int, AfterValidator(within_limit)]


@message("refunds.asked", version=2)
class LaterRefund(BaseModel):
    amount: Annotated[int, AfterValidator(within_limit)]
    note: str


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refunds(app, paid):
    def pay(refund: Refund, ctx: Context):
        paid.append(refund.amount)

    pipeline = app.consumer("refunds").handler(pay).build()
    app.create_tables()
    return pipeline


def test_what_a_send_accepted_arrives_though_the_validator_would_now_refuse_it(app, refunds, paid, monkeypatch):
    app.post(Refund(amount=90))
    monkeypatch.setitem(LIMITS, "most", 10)
    app.run_until_idle()
    assert paid == [90]


def test_it_arrives_through_an_upcaster_too(apps, app, refunds, paid, monkeypatch):
    def pay(refund: LaterRefund, ctx: Context):
        paid.append((refund.amount, refund.note))

    later = apps()
    later.consumer("refunds").handler(pay).build()
    later.real.upcast("refunds.asked")(lambda body: body | {"note": "lifted"})
    app.post(Refund(amount=90))
    monkeypatch.setitem(LIMITS, "most", 10)
    later.run_until_idle()
    assert paid == [(90, "lifted")]


@pytest.mark.parametrize(
    ("clamps", "outcome", "amounts"), [(False, Outcome.DEAD_LETTERED, []), (True, Outcome.APPLIED, [10])]
)
def test_an_arrival_is_validated_whatever_its_seal_says(refunds, paid, monkeypatch, clamps, outcome, amounts):
    sealed = Envelope.of(Refund(amount=90))
    monkeypatch.setitem(LIMITS, "most", 10)
    monkeypatch.setitem(LIMITS, "clamps", clamps)
    assert (refunds.deliver(sealed), paid) == (outcome, amounts)
