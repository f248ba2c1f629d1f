"""A saga whose row has the columns, validators and listeners that real ones have."""

import enum
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

from pydantic import BaseModel, Field, model_validator
from sqlalchemy import JSON, CheckConstraint, Computed, DateTime, Numeric, String, event
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, validates

from relayer_sagas import Saga, SagaDocument, SagaState, message


class Base(DeclarativeBase):
    pass


class Stage(enum.Enum):
    DRAFT = "d"
    PAID = "p"


class Invoice(SagaState, Base):
    __tablename__ = "invoices"
    __table_args__ = (CheckConstraint("reminders >= 0", name="reminders_not_negative"),)
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    total: Mapped[Decimal] = mapped_column(Numeric(8, 2), default=Decimal("1.00"))
    stage: Mapped[Stage] = mapped_column(default=Stage.DRAFT)
    due: Mapped[date | None]
    paid_at: Mapped[datetime | None] = mapped_column(DateTime(timezone=True))
    tags: Mapped[list[str]] = mapped_column(JSON, default=list)
    note: Mapped[str | None] = mapped_column("remark", String(20), default="none yet")
    email: Mapped[str] = mapped_column(String(100), default="a@example.org")
    is_open: Mapped[bool] = mapped_column(default=True)
    payer: Mapped[UUID | None]
    grace: Mapped[timedelta | None]
    calls_at: Mapped[time | None]
    reminders: Mapped[int] = mapped_column(default=0)
    letters: Mapped[int] = mapped_column(Computed("reminders + 1", persisted=True))
    updates: Mapped[int] = mapped_column(default=0)

    @validates("email")
    def check_email(self, name, value):
        if "@" not in value:
            raise ValueError("an address has an @")
        return value.lower()


@event.listens_for(Invoice, "before_update")
def count_updates(mapper, connection, invoice):
    invoice.updates += 1


@message("invoice.event", key="id")
@dataclass
class Happened:
    id: int = 1
    do: str = "open"


class Invoicing(Saga[Invoice, Happened]):
    def __init__(self, during=lambda: None):
        self.during, self.undone = during, []

    def create(self, message, ctx):
        ctx.set_timeout("reminder", Happened(message.id, "remind"), after=timedelta(days=7))
        return Invoice(id=message.id)

    def transition(self, invoice, message, ctx):
        if message.do == "remind":
            self.during()
            invoice.reminders += 1
        elif message.do == "close" and invoice.stage is Stage.PAID:
            ctx.complete()
        elif message.do == "close":
            ctx.postpone()

    def compensate(self, invoice, message, ctx):
        self.undone.append(message)


class Address(BaseModel):
    city: str


class Stay(SagaDocument, name="stay"):
    guest: str = Field("", alias="guestName")
    arrives: date = date(2030, 1, 1)
    leaves: date = date(2030, 1, 2)
    address: Address | None = None

    @model_validator(mode="after")
    def in_order(self):
        if self.leaves <= self.arrives:
            raise ValueError("it ends before it begins")
        return self


@message("stay.booked", key="id")
class StayBooked(BaseModel):
    id: str
    guest: str = Field("", max_length=30)
    addresses: list[Address] = []


class Staying(Saga[Stay, StayBooked]):
    def create(self, message, ctx):
        return Stay()

    def transition(self, stay, message, ctx):
        stay.guest = message.guest

    def compensate(self, stay, message, ctx):
        stay.guest = f"not {message.guest}"


def serve(app, saga=None):
    """With invoice 1 open."""
    saga = saga or Invoicing()
    app.consumer("invoices").saga(saga).retry(delays=[]).build()
    app.consumer("stays").saga(Staying()).build()
    app.create(Base.metadata)
    app.post(Happened())
    app.run_until_idle()
    return saga
