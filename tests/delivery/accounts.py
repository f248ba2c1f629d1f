"""A saga that does what each message tells it to, for comparing ways of delivering."""

from datetime import timedelta

from pydantic import BaseModel
from sqlalchemy import String
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from relayer_sagas import Context, Saga, SagaState, message


class Base(DeclarativeBase):
    pass


class Account(SagaState, Base):
    __tablename__ = "accounts"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    total: Mapped[int] = mapped_column(default=0)
    trail: Mapped[str] = mapped_column(default="")
    code: Mapped[str | None] = mapped_column(String(4))


class Line(Base):
    __tablename__ = "lines"
    number: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    seen: Mapped[int]


@message("act", key="account")
class Act(BaseModel):
    account: int
    do: str = "add"
    number: int = 0


@message("receipt")
class Receipt(BaseModel):
    number: int


def take_receipt(receipt: Receipt, ctx: Context):
    pass


class Ledger(Saga[Account, Act]):
    def create(self, act, ctx):
        return None if act.do == "follow" else Account(id=act.account)

    def transition(self, account, act, ctx):
        account.total += act.number
        account.trail += f"{act.do}{act.number} "
        match act.do:
            case "send":
                ctx.send(Receipt(number=act.number))
            case "write":
                ctx.session.add(Line(number=act.number, seen=ctx.session.query(Line).count()))
            case "timer":
                ctx.set_timeout("t", Act(account=act.account, number=act.number), after=timedelta(days=1))
            case "cancel":
                ctx.cancel_timeout("t")
            case "complete":
                ctx.complete()
            case "reject":
                ctx.reject("told to")
            case "fail":
                ctx.send(Receipt(number=-1))
                raise ValueError("told to")
            case "discard":
                ctx.discard("told to")
            case "overflow":
                account.code = "too long"

    def compensate(self, account, act, ctx):
        account.total -= act.number

    def on_late(self, account, act, ctx):
        ctx.send(Receipt(number=act.number))
