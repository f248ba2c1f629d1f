"""The row of two integers with one declaration more, to show what each costs. A column that is added is written."""

import uuid
from datetime import datetime
from decimal import Decimal

from pydantic import BaseModel
from sqlalchemy import DateTime, Enum, ForeignKey, Numeric, String, TypeDecorator, event, func, select
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.orm import Mapped, Session, declared_attr, mapped_column, relationship, validates

from relayer_sagas import EnvelopeHook
from tests.benchmarks.integers import Integers
from tests.benchmarks.shop import Stage


class UuidKey(Integers):
    class Columns(Integers.Columns):
        id: Mapped[uuid.UUID] = mapped_column(primary_key=True)

    class Step(BaseModel):
        order_id: uuid.UUID

    def first_fields(self, n):
        return {"order_id": uuid.uuid4()}


def with_column(column_type, value_at, ended):
    """A column that takes `value_at(steps so far)` at each step."""

    class Column(Integers):
        ENDED = ended

        class Columns(Integers.Columns):
            extra = mapped_column(column_type)

        def take_step(self, order, step, session):
            order.extra = value_at(order.steps)
            return super().take_step(order, step, session)

    return Column


class Tags(TypeDecorator):
    impl, cache_ok = String, True

    def process_bind_param(self, value, dialect):
        return value and ",".join(value)

    def process_result_value(self, value, dialect):
        return value and tuple(value.split(","))


class ServerDefault(Integers):
    ENDED = "created_at IS NOT NULL"

    class Columns(Integers.Columns):
        created_at: Mapped[datetime] = mapped_column(DateTime(timezone=True), server_default=func.now())


class OnUpdate(Integers):
    ENDED = "updated_at IS NOT NULL"

    class Columns(Integers.Columns):
        updated_at: Mapped[datetime | None] = mapped_column(DateTime(timezone=True), onupdate=func.now())


class WithLedger(Integers):
    """A second table, which the order's class does not know."""

    REFERENCES = ()

    def map_order(self, *mixins):
        class Entry(self.Base):
            __tablename__ = "ledger"
            id: Mapped[int] = mapped_column(primary_key=True)
            order_id: Mapped[int] = mapped_column(*map(ForeignKey, self.REFERENCES), index=True)

        self.Entry = Entry
        return super().map_order(*mixins)


class Relationship(WithLedger):
    """Declared, and never read."""

    REFERENCES = ("orders.id",)

    class Columns(Integers.Columns):
        ledger = declared_attr(lambda _: relationship("Entry"))


class LedgerRow(WithLedger):
    ENDED = "steps = (SELECT count(*) FROM ledger WHERE order_id = orders.id)"

    def take_step(self, order, step, session):
        session().add(self.Entry(order_id=order.id))
        return super().take_step(order, step, session)


class Query(WithLedger):
    """Reads the other table, and then changes the order."""

    def take_step(self, order, step, session):
        session().scalar(select(func.count()).where(self.Entry.order_id == order.id))
        return super().take_step(order, step, session)


class Listening(Integers):
    """The audit fails unless `hear` was called."""

    ENDED = "false"

    def hear(self, *_):
        self.ENDED = "true"


class Validator(Listening):
    def map_order(self, *mixins):
        class Validated:
            @validates("steps")
            def check(_, name, steps):
                self.hear()
                return steps

        return super().map_order(Validated, *mixins)


class MapperEvent(Listening):
    def map_order(self, *mixins):
        Order = super().map_order(*mixins)
        event.listen(Order, "before_update", self.hear)
        return Order


class FlushEvent(Listening):
    def map_order(self, *mixins):
        event.listen(Session, "before_flush", self.hear)
        return super().map_order(*mixins)


class Hook(Listening):
    def __init__(self):
        class Around(EnvelopeHook):
            before_dispatch = after_dispatch = self.hear

        super().__init__()
        self.hook = Around()


class Inheritance(Integers):
    """In a single table."""

    ENDED = "kind = 'rush'"

    def map_order(self, *mixins):
        class Order(*mixins, self.Columns, self.Base):
            kind: Mapped[str]
            __mapper_args__ = {"polymorphic_on": "kind", "polymorphic_identity": "plain"}  # noqa: RUF012

        class RushOrder(Order):
            __mapper_args__ = {"polymorphic_identity": "rush"}  # noqa: RUF012

        return RushOrder


class Tenant(Integers):
    TENANT, ENDED = "north", "tenant_id = 'north'"


DECLARATIONS = {
    "uuid-key": UuidKey,
    "enum": with_column(Enum(Stage), list(Stage).__getitem__, "extra = 'SHIPPED'"),
    "numeric": with_column(Numeric(12, 2), lambda steps: steps * Decimal("19.90"), "extra = (steps - 1) * 19.90"),
    "jsonb": with_column(JSONB, lambda steps: {"after": steps}, "(extra -> 'after')::int = steps - 1"),
    "type-decorator": with_column(Tags, lambda steps: ("after", str(steps)), "extra = 'after,' || steps - 1"),
    "server-default": ServerDefault,
    "onupdate": OnUpdate,
    "relationship": Relationship,
    "validator": Validator,
    "mapper-event": MapperEvent,
    "flush-event": FlushEvent,
    "hook": Hook,
    "inheritance": Inheritance,
    "tenant": Tenant,
    "ledger-row": LedgerRow,
    "query": Query,
}
