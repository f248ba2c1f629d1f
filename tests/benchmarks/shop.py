"""The second workload: a state row as applications really declare it, and a business row written at each step."""

import enum
import uuid
from datetime import datetime
from decimal import Decimal
from typing import Any

from pydantic import BaseModel
from sqlalchemy import JSON, BigInteger, DateTime, ForeignKey, Numeric, func
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.orm import Mapped, declared_attr, mapped_column, relationship

from tests.benchmarks.integers import Integers


class Stage(enum.Enum):
    PLACED = "placed"
    RESERVED = "reserved"
    PAID = "paid"
    SHIPPED = "shipped"


class Line(BaseModel):
    sku: str
    quantity: int
    price: Decimal


def amount_of(step):
    return sum(line.price * line.quantity for line in step.lines)


class Shop(Integers):
    ENDED = """stage = 'SHIPPED' AND total = steps * 119.40 AND jsonb_array_length(details -> 'lines') = 3
        AND updated_at >= created_at
        AND (SELECT count(*) = steps AND sum(amount) = total FROM ledger WHERE order_id = orders.id)"""
    SAVE = """
        WITH saved AS (
            INSERT INTO orders (id, steps, stage, total, details) VALUES (%s, 1, 'PLACED', %s, %s)
            ON CONFLICT (id) DO UPDATE SET steps = orders.steps + 1, total = orders.total + excluded.total,
                stage = ('{PLACED,RESERVED,PAID,SHIPPED}'::stage[])[orders.steps + 1], updated_at = now()
            RETURNING id, steps
        ), entered AS (INSERT INTO ledger (order_id, amount) SELECT id, %s FROM saved)
        SELECT steps FROM saved"""

    class Columns:
        __tablename__ = "orders"
        id: Mapped[uuid.UUID] = mapped_column(primary_key=True)
        steps: Mapped[int]
        stage: Mapped[Stage]
        total: Mapped[Decimal] = mapped_column(Numeric(12, 2))
        details: Mapped[dict[str, Any]] = mapped_column(JSONB().with_variant(JSON(), "mysql"))
        created_at: Mapped[datetime] = mapped_column(DateTime(timezone=True), server_default=func.now())
        updated_at: Mapped[datetime] = mapped_column(
            DateTime(timezone=True), server_default=func.now(), onupdate=func.now()
        )
        ledger = declared_attr(lambda _: relationship("Entry"))

    class Step(BaseModel):
        order_id: uuid.UUID
        customer: str
        lines: list[Line]

    def map_order(self, *mixins):
        class Entry(self.Base):
            __tablename__ = "ledger"
            id: Mapped[int] = mapped_column(BigInteger, primary_key=True)
            order_id: Mapped[uuid.UUID] = mapped_column(ForeignKey("orders.id"), index=True)
            amount: Mapped[Decimal] = mapped_column(Numeric(12, 2))
            at: Mapped[datetime] = mapped_column(DateTime(timezone=True), server_default=func.now())

        self.Entry = Entry
        return super().map_order(*mixins)

    def first_fields(self, n):
        lines = [Line(sku=f"sku-{n % 97}-{i}", quantity=i + 1, price=Decimal("19.90")) for i in range(3)]
        return {"order_id": uuid.uuid4(), "customer": f"customer-{n}@example.com", "lines": lines}

    def new_order_fields(self, step):
        details = step.model_dump(mode="json", exclude={"order_id"})
        return {"id": step.order_id, "steps": 0, "stage": Stage.PLACED, "total": Decimal(0), "details": details}

    def take_step(self, order, step, session):
        amount = amount_of(step)
        order.stage = list(Stage)[order.steps]
        order.total += amount
        session().add(self.Entry(order_id=order.id, amount=amount))
        return super().take_step(order, step, session)

    def save_parameters(self, step):
        amount = amount_of(step)
        return step.order_id, amount, step.model_dump_json(exclude={"order_id"}), amount
