"""The first workload: a row of two integers. The others are subclasses that say what differs."""

from pydantic import BaseModel
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from tests.benchmarks.workload import STEPS


class Integers:
    TENANT = hook = None  # for this library alone
    ENDED = "true"  # what holds of each row of `orders` after its last step
    # A whole step in one statement, for the peers that use no ORM.
    SAVE = "INSERT INTO orders VALUES (%s, 1) ON CONFLICT (id) DO UPDATE SET steps = orders.steps + 1 RETURNING steps"

    class Columns:
        __tablename__ = "orders"
        id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
        steps: Mapped[int]

    class Step(BaseModel):
        order_id: int

    def __init__(self):
        self.Base = type("Base", (DeclarativeBase,), {})

    def map_order(self, *mixins):
        """Declare the tables, and return the order's class with a contender's own columns mixed in."""
        return type("Order", (*mixins, self.Columns, self.Base), {})

    def first_fields(self, n):
        return {"order_id": n}

    def first_bodies(self, sagas):
        return [self.Step(**self.first_fields(n)).model_dump_json() for n in range(sagas)]

    def new_order_fields(self, step):
        return {"id": step.order_id, "steps": 0}

    def take_step(self, order, step, session):
        """Apply one step, and say whether another follows. `session()` is called only by a step that needs it."""
        order.steps += 1
        return order.steps < STEPS

    def save_parameters(self, step):
        return (step.order_id,)
