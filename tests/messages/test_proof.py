"""A value of plain types is not read back, and is held to the same rule as one that is."""

import dataclasses
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any
from uuid import UUID

import pytest
from pydantic import BaseModel, Field

from relayer_sagas.messages.codec import Codec
from relayer_sagas.messages.codec.reader import Reader
from tests.messages.test_codec import Colour, carried, model_of, refusal


class Line(BaseModel):
    quantity: Annotated[int, Field(gt=0)]
    price: Decimal
    note: str | None = None


class Gift(Line):
    pass


@dataclasses.dataclass
class Order:
    id: UUID
    colour: Colour
    at: datetime
    lines: list[Line]
    details: dict[str, Any]


def order():
    lines = [Line(quantity=1, price=Decimal("0.10")), Line.model_construct(quantity=2, price=Decimal(1), note="é")]
    return Order(UUID(int=7), Colour.RED, datetime(2030, 1, 1, tzinfo=UTC), lines, {"a": [1, None]})


def test_an_ordinary_message_is_not_read_back(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Reader, "read", lambda *_: pytest.fail("It was read back."))
        body = Codec(Order).encode(order())
    assert Codec(Order).decode(body) == order()


@pytest.mark.parametrize(
    ("spoil", "where"),
    [
        (lambda sent: setattr(sent.lines[1], "quantity", 0), "Order.lines[1].quantity"),
        (lambda sent: setattr(sent.lines[1], "quantity", True), "Order.lines[1].quantity"),
        (lambda sent: setattr(sent.lines[0], "price", 0.1), "Order.lines[0].price"),
        (lambda sent: delattr(sent.lines[0], "price"), "Order.lines[0].price"),
        (lambda sent: sent.lines.append(Gift(quantity=1, price=1)), "Order.lines[2]"),
        (lambda sent: setattr(sent, "colour", "red"), "Order.colour"),
        (lambda sent: sent.details.update(a=10**5000), "Order"),
        (lambda sent: sent.details.update(a=sent.details, b=sent.details), "Order.details"),
    ],
)
def test_an_ordinary_message_that_was_spoiled_is_refused(spoil, where):
    spoil(sent := order())
    assert where in refusal(sent)


def test_a_models_settings_count_as_much_as_its_fields():
    box = model_of(list[str], str_strip_whitespace=True)
    assert carried(box(item=[" a"])).item == ["a"]
    assert "Box.item[0]" in refusal(box.model_construct(item=[" a"]))
