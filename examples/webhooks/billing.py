"""An invoice collects payments until it is settled."""

from pydantic import BaseModel
from sqlalchemy import BigInteger, String
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from relayer_sagas import AsyncContext, AsyncRelayer, AsyncSaga, SagaState, message


class Base(DeclarativeBase):
    pass


class Invoice(SagaState, Base):
    __tablename__ = "invoices"

    number: Mapped[str] = mapped_column(String(255), primary_key=True)
    cents_due: Mapped[int] = mapped_column(BigInteger)
    cents_paid: Mapped[int] = mapped_column(BigInteger, default=0)


@message("invoices.issued", key="number")
class InvoiceIssued(BaseModel):
    number: str
    cents: int


@message("payments.received", key="number")
class PaymentReceived(BaseModel):
    number: str
    cents: int


BillingEvent = InvoiceIssued | PaymentReceived


class Billing(AsyncSaga[Invoice, BillingEvent]):
    async def create(self, message: BillingEvent, ctx: AsyncContext) -> Invoice | None:
        return Invoice(number=message.number, cents_due=message.cents) if isinstance(message, InvoiceIssued) else None

    async def transition(self, invoice: Invoice, message: BillingEvent, ctx: AsyncContext) -> None:
        if isinstance(message, PaymentReceived):
            invoice.cents_paid += message.cents
            if invoice.cents_paid >= invoice.cents_due:
                ctx.complete()

    async def on_late(self, invoice: Invoice, message: BillingEvent, ctx: AsyncContext) -> None:
        # An overpayment is still the customer's money.
        if isinstance(message, PaymentReceived):
            invoice.cents_paid += message.cents


def create_app(url: str) -> AsyncRelayer:
    app = AsyncRelayer(url)
    # A webhook can overtake the request that issues its invoice.
    app.consumer("billing").saga(Billing()).hold_early().build()
    return app
