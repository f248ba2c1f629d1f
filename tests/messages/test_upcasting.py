import copy
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel, SecretStr

from relayer_sagas import ConfigurationError, DecodeError, UnknownMessageError
from relayer_sagas.messages.codec import Codec
from relayer_sagas.messages.upcasting import Upcasters


class Charge(BaseModel):
    amount: Decimal
    currency: str = "?"
    count: int = 0
    ratio: float = 0.0
    due: date | None = None
    token: SecretStr | None = None
    receipt: bytes = b""


def lifted(body, *steps, stored=1, current=None):
    upcasters = Upcasters()
    for version, step in enumerate(steps, 1):
        if step:
            upcasters.add("charges", version, step)
    return upcasters.decode(Codec(Charge), "charges", body, stored=stored, current=current or len(steps) + 1)


def rename(body):
    return {"amount": body.pop("total"), **body}


def add_currency(body):
    return body | {"currency": "EUR"}


def test_an_old_body_is_lifted_through_each_later_version_in_order():
    assert lifted(b'{"total": 5}', rename, add_currency) == Charge(amount=5, currency="EUR")
    assert lifted(b'{"amount": 5}', rename, add_currency, stored=2) == Charge(amount=5, currency="EUR")
    assert lifted(b'{"amount": 5}', rename, add_currency, stored=3) == Charge(amount=5)


@pytest.mark.parametrize("amount", ['"0.10"', "0.10", "12345678901234567890.123456789"])
def test_lifting_keeps_every_digit_and_byte(amount):
    body = (
        f'{{"total": {amount}, "count": {2**63 + 1}, "ratio": 0.30000000000000004, "receipt": {{"$base64": "/w=="}}}}'
    )
    charge = lifted(body.encode(), rename, copy.deepcopy)
    assert str(charge.amount) == amount.strip('"')
    assert (charge.count, charge.ratio, charge.receipt) == (2**63 + 1, 0.1 + 0.2, b"\xff")


def test_an_upcaster_can_calculate_with_a_fraction_as_a_float_or_exactly():
    def double(body):
        return {"ratio": body["ratio"] * 2.0, "amount": Decimal(str(body["amount"])) * 2}

    charge = lifted(b'{"ratio": 0.25, "amount": 12345678901234567.10}', double)
    assert (charge.ratio, str(charge.amount)) == (0.5, "24691357802469134.20")


def test_an_upcaster_may_return_typed_values_and_the_next_sees_them_as_stored():
    fields = {"amount": Decimal("1.10"), "due": date(2030, 1, 2), "token": SecretStr("x"), "receipt": b"\xff"}
    charge = lifted(b"{}", lambda body: fields, lambda body: body | {"currency": body["due"][:4]})
    assert charge == Charge(currency="2030", **fields)


@pytest.mark.parametrize("current", [3, 2**31 - 1])
def test_a_gap_in_the_chain_names_the_decorator_to_add(current):
    with pytest.raises(DecodeError, match=r'@app\.upcast\("charges", from_version=2\)'):
        lifted(b'{"total": 5}', rename, None, current=current)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (rename, "raised KeyError: 'total'"),
        (lambda body: None, "returned NoneType"),
        (lambda body: {"amount": object()}, "JSON cannot hold"),
        (lambda body: body.update(loop=body) or body, "JSON cannot hold"),
        (lambda body: {"amount": "much"}, "Charge.amount"),
    ],
)
def test_a_failing_upcaster_is_named_with_the_cause(step, cause):
    with pytest.raises(DecodeError, match=r'@app\.upcast\("charges", from_version=1\)') as caught:
        lifted(b"{}", step)
    assert cause in str(caught.value)


@pytest.mark.parametrize("body", [b"", b"\xff", b"[]", b"[" * 100_000, "{}".encode("utf-16")], ids=len)
def test_an_old_body_that_is_no_json_object_never_reaches_the_upcaster(body):
    with pytest.raises(DecodeError, match="JSON"):
        lifted(body, lambda body: pytest.fail("called"))


def test_a_newer_version_is_unknown_rather_than_broken():
    with pytest.raises(UnknownMessageError, match=r"version 2.*up to version 1"):
        lifted(b'{"amount": 5}', stored=2)


@pytest.mark.parametrize(
    "arguments", [("charges", 1, rename), ("charges", 0, rename), ("charges", 2, None), (Charge, 2, rename)]
)
def test_a_duplicate_or_malformed_upcaster_is_refused(arguments):
    upcasters = Upcasters()
    upcasters.add("charges", 1, rename)
    upcasters.add("refunds", 1, rename)
    with pytest.raises(ConfigurationError):
        upcasters.add(*arguments)
