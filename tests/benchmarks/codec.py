"""What the codec costs, as multiples of pydantic's own time in the same run: python -m tests.benchmarks.codec"""

import timeit
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from functools import partial
from uuid import UUID, uuid4

from pydantic import BaseModel, field_validator

from relayer_sagas.messages.codec import Codec


class Stage(Enum):
    PLACED = "placed"


class Step(BaseModel):
    order_id: int


class Line(BaseModel):
    sku: str
    quantity: int
    price: Decimal


class Order(BaseModel):
    order_id: UUID
    customer: str
    stage: Stage
    placed_at: datetime
    lines: list[Line]


class NotedOrder(Order):
    note: str | None = None


class CheckedOrder(Order):
    @field_validator("customer")
    @classmethod
    def lowered(cls, customer):
        return customer.lower()


def order(cls, size):
    lines = [Line(sku=f"sku-{n}", quantity=n + 1, price=Decimal("19.90")) for n in range(size)]
    return cls(order_id=uuid4(), customer="a@example.com", stage=Stage.PLACED, placed_at=datetime.now(UTC), lines=lines)


def microseconds(*calls):
    """The best of many short turns each, so that a busy machine slows all alike."""
    turns = [[timeit.timeit(call, number=50) for call in calls] for _ in range(60)]
    return [min(times) / 50 * 1e6 for times in zip(*turns, strict=True)]


def main():
    messages = {"one int": Step(order_id=7)}
    for label, cls in (("", Order), (", a field unset", NotedOrder), (", a validator", CheckedOrder)):
        messages |= {f"{size} lines{label}": order(cls, size) for size in (3, 50)}
    print(f"{'':26}{'encode / model_dump_json':>28}{'decode / model_validate_json':>32}")
    for label, message in messages.items():
        codec = Codec(type(message))
        body = codec.encode(message)
        encode, dump, decode, validate = microseconds(
            partial(codec.encode, message),
            message.model_dump_json,
            partial(codec.decode, body),
            partial(message.model_validate_json, body),
        )
        print(f"{label:26}{encode:17.1f} µs {encode / dump:6.1f}x{decode:21.1f} µs {decode / validate:6.1f}x")


if __name__ == "__main__":
    main()
