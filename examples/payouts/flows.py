"""The run and its transfers. A transfer cannot be taken back, so a cancel must stop those that have not started."""

from datetime import timedelta
from decimal import Decimal

from pydantic import BaseModel
from sqlalchemy import ForeignKey, Numeric, String, func, select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from examples.payouts.bank import AccountClosed, Bank
from relayer_sagas import Action, Context, Flow, FlowState, Relayer, message, step


class Base(DeclarativeBase):
    pass


class Run(FlowState, Base):
    __tablename__ = "payout_runs"
    id: Mapped[int] = mapped_column(primary_key=True)
    approved_by: Mapped[str | None] = mapped_column(String(255))
    paid: Mapped[Decimal | None] = mapped_column(Numeric(12, 2))
    lines: Mapped[list["Line"]] = relationship(order_by="Line.account")


class Line(Base):
    __tablename__ = "payout_lines"
    run_id: Mapped[int] = mapped_column(ForeignKey("payout_runs.id"), primary_key=True)
    account: Mapped[str] = mapped_column(String(255), primary_key=True)
    amount: Mapped[Decimal] = mapped_column(Numeric(12, 2))


class Transfer(FlowState, Base):
    __tablename__ = "transfers"
    run_id: Mapped[int] = mapped_column(primary_key=True)
    account: Mapped[str] = mapped_column(String(255), primary_key=True)
    amount: Mapped[Decimal] = mapped_column(Numeric(12, 2))
    is_paid: Mapped[bool] = mapped_column(default=False)


@message("payouts.requested", key="run_id")
class RunRequested(BaseModel):
    run_id: int
    amounts: dict[str, Decimal]


@message("payouts.approved", key="run_id")
class Approved(BaseModel):
    run_id: int
    by: str


@message("transfers.ordered", key=("run_id", "account"))
class TransferOrdered(BaseModel):
    run_id: int
    account: str
    amount: Decimal


class Payout(Flow[Run, RunRequested]):
    def create(self, message: RunRequested, ctx: Context) -> Run:
        lines = [Line(account=account, amount=amount) for account, amount in message.amounts.items()]
        return Run(id=message.run_id, lines=lines)

    @step(on=Approved, within=timedelta(days=3))
    def approval(self, run: Run, message: Approved, ctx: Context) -> None:
        run.approved_by = message.by

    @step
    def transfers(self, run: Run, ctx: Context) -> None:
        for line in run.lines:  # one closed account must not stop the others
            ctx.start(TransferOrdered(run_id=run.id, account=line.account, amount=line.amount), required=False)

    @step
    def total(self, run: Run, ctx: Context) -> None:
        paid = select(func.coalesce(func.sum(Transfer.amount), 0)).where(Transfer.run_id == run.id, Transfer.is_paid)
        run.paid = ctx.session.scalar(paid)

    def on_rejected(self, run: Run, ctx: Context) -> None:
        self.total(run, ctx)  # every transfer has ended by now


class Paying(Flow[Transfer, TransferOrdered]):
    def __init__(self, bank: Bank) -> None:
        self.bank = bank

    def create(self, message: TransferOrdered, ctx: Context) -> Transfer:
        return Transfer(run_id=message.run_id, account=message.account, amount=message.amount)

    @step(transaction=False)
    def pay(self, transfer: Transfer, ctx: Context) -> None:
        self.bank.pay(transfer.account, transfer.amount, key=ctx.idempotency_key)
        transfer.is_paid = True


def create_app(url: str, bank: Bank) -> Relayer:
    app = Relayer(url)
    app.consumer("payouts").saga(Payout()).build()
    app.consumer("transfers").saga(Paying(bank)).on_error(AccountClosed, Action.REJECT).build()
    return app
