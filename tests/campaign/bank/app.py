"""The application under test. Nothing in it is idempotent, so whatever the library repeats or loses will show."""

from datetime import timedelta

from pydantic import BaseModel
from sqlalchemy import JSON, String, insert, update
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

import relayer_sagas
from relayer_sagas import Action, Context, Relayer, Saga, SagaState, message
from tests.campaign.bank.transfers import ACCOUNTS, OPENING_BALANCE, Transfer

REVIEW_TIMEOUTS = {"ignored": timedelta(milliseconds=300), "raced": timedelta(milliseconds=30)}


class Base(DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    balance: Mapped[int]


class Effect(Base):
    """One committed act. No unique constraint guards it: a repeat must be stored for the checker to find."""

    __tablename__ = "effects"
    sequence: Mapped[int] = mapped_column(primary_key=True)
    transfer_id: Mapped[int]
    action: Mapped[str] = mapped_column(String(40))
    leg: Mapped[int | None]
    attempt: Mapped[int | None]
    turn: Mapped[int | None]


class Progress(SagaState, Base):
    __tablename__ = "transfer_sagas"
    id: Mapped[int] = mapped_column(primary_key=True)
    turns: Mapped[int] = mapped_column(default=0)
    credited: Mapped[list[int]] = mapped_column(JSON, default=list)


class Step(BaseModel):
    transfer_id: int
    transfer: Transfer
    action: str
    leg: int | None = None

    def then(self, kind, action, leg=None):
        return kind(transfer_id=self.transfer_id, transfer=self.transfer, action=action, leg=leg)


@message("bank.instruction", key="transfer_id")
class Instruction(Step):
    """To the ledger: debit, credit, refund or reverse."""


@message("bank.review", key="transfer_id")
class Review(Step):
    """To compliance."""


@message("bank.report", key="transfer_id")
class Report(Step):
    """To the saga: request, debit, credit, refuse, approve, decline or overdue."""


class Stumble(Exception):
    """A failure that the next attempt will not have."""


class Broken(Exception):
    """A failure that is not worth a retry."""


def request(app, session, transfer):
    """Send a customer's request. Its id is fixed, so it is safe to send again when the commit is in doubt."""
    report = Report(transfer_id=transfer.id, transfer=transfer, action="request")
    for _ in range(1 + transfer.duplicated):
        app.send(session, report, id=f"request-{transfer.id}")


def send(ctx, step):
    message_id = ctx.send(step)
    if step.transfer.duplicated:
        ctx.send(step, id=message_id)


def record(ctx, step, action, turn=None):
    ctx.session.add(Effect(transfer_id=step.transfer_id, action=action, leg=step.leg, attempt=ctx.attempt, turn=turn))


def stumble(step, ctx):
    if step.transfer.stumbles and (step.action, step.leg) == ("credit", 0) and ctx.attempt == 1:
        raise Stumble


def undo(report, ctx):
    if report.action == "credit":
        send(ctx, report.then(Instruction, "reverse", report.leg))
    elif report.action == "debit":
        send(ctx, report.then(Instruction, "refund"))


class Transferring(Saga[Progress, Report]):
    def create(self, report, ctx):
        return Progress(id=report.transfer_id) if report.action == "request" else None

    def transition(self, progress, report, ctx):
        transfer = report.transfer
        progress.turns += 1
        record(ctx, report, f"saw {report.action}", progress.turns)
        match report.action:
            case "request":
                send(ctx, report.then(Instruction, "debit"))
            case "debit":
                for leg in range(len(transfer.legs)):
                    send(ctx, report.then(Instruction, "credit", leg))
            case "credit":
                progress.credited.append(report.leg)
                if len(progress.credited) == len(transfer.legs):
                    ctx.send(report.then(Review, "review"))
                    after = REVIEW_TIMEOUTS.get(transfer.fate, timedelta(days=1))
                    ctx.set_timeout("review", report.then(Report, "overdue"), after=after)
            case "approve":
                ctx.session.add(Effect(transfer_id=progress.id, action="completed"))
                ctx.complete()
            case _:
                ctx.reject(report.action)

    def compensate(self, progress, report, ctx):
        record(ctx, report, f"undid {report.action}")
        undo(report, ctx)
        stumble(report, ctx)

    def on_rejected(self, progress, ctx):
        ctx.session.add(Effect(transfer_id=progress.id, action="rejected"))

    def on_late(self, progress, report, ctx):
        record(ctx, report, f"late {report.action}")
        undo(report, ctx)


def booking(instruction):
    """The statement that moves an instruction's money."""
    transfer = instruction.transfer
    if instruction.leg is None:
        account, amount = transfer.payer, -transfer.amount
    else:
        leg = transfer.legs[instruction.leg]
        account, amount = leg.account, 0 if leg.refused else leg.amount
    if instruction.action in ("refund", "reverse"):
        amount = -amount
    accounts = Account.__table__
    return update(accounts).where(accounts.c.id == account).values(balance=accounts.c.balance + amount)


def acknowledge(instruction, ctx):
    refused = instruction.action == "credit" and instruction.transfer.legs[instruction.leg].refused
    action = "refuse" if refused else instruction.action
    record(ctx, instruction, action)
    if action in ("debit", "credit", "refuse"):
        send(ctx, instruction.then(Report, action, instruction.leg))
    if not refused:
        stumble(instruction, ctx)


def book(instruction: Instruction, ctx: Context):
    ctx.session.execute(booking(instruction))
    acknowledge(instruction, ctx)


def review(asked: Review, ctx: Context):
    record(ctx, asked, "review")
    if asked.transfer.fate == "broken":
        raise Broken
    if asked.transfer.fate != "ignored":
        ctx.send(asked.then(Report, "decline" if asked.transfer.fate == "declined" else "approve"))


def give_up(asked, error, ctx):
    record(ctx, asked, "give up")
    ctx.send(asked.then(Report, "decline"))


def async_parts():
    """The same saga and handlers as coroutines."""
    saga = Transferring()

    class AsyncTransferring(relayer_sagas.AsyncSaga[Progress, Report]):
        async def create(self, report, ctx):
            return saga.create(report, ctx)

        async def transition(self, progress, report, ctx):
            saga.transition(progress, report, ctx)

        async def compensate(self, progress, report, ctx):
            saga.compensate(progress, report, ctx)

        async def on_rejected(self, progress, ctx):
            saga.on_rejected(progress, ctx)

        async def on_late(self, progress, report, ctx):
            saga.on_late(progress, report, ctx)

    async def async_book(instruction: Instruction, ctx):
        await ctx.session.execute(booking(instruction))
        acknowledge(instruction, ctx)

    async def async_review(asked: Review, ctx):
        review(asked, ctx)

    async def async_give_up(asked, error, ctx):
        give_up(asked, error, ctx)

    return AsyncTransferring(), async_book, async_review, async_give_up


def broker_at(url):
    if url.startswith("amqp"):
        from relayer_sagas.transports.rabbitmq import RabbitMQ as Broker
    else:
        from relayer_sagas.transports.nats import Nats as Broker
    return Broker(url, timeout=timedelta(seconds=3))


def build(settings):
    """With a broker, the instructions reach the ledger through it."""
    url, path = settings.url, settings.path
    if path == "async":
        app = relayer_sagas.AsyncRelayer(url.replace("sqlite:", "sqlite+aiosqlite:"))
        saga, ledger, compliance, on_dead_letter = async_parts()
    else:
        app = Relayer(url)
        saga, ledger, compliance, on_dead_letter = Transferring(), book, review, give_up

    booking_consumer = app.consumer("ledger").handler(ledger)
    if settings.broker_url:
        broker = broker_at(settings.broker_url)
        app.route(Instruction, broker.topic("instructions"))
        booking_consumer.source(broker.queue("ledger", topics=["instructions"]))

    for consumer in (
        app.consumer("transfers").saga(saga),
        booking_consumer,
        app.consumer("compliance")
        .handler(compliance)
        .on_error(Broken, Action.DEAD_LETTER)
        .on_dead_letter(on_dead_letter),
    ):
        consumer = consumer.time_limit(timedelta(seconds=settings.time_limit)).retry(
            delays=[timedelta(milliseconds=100)] * 8
        )
        if path == "ordered":
            consumer = consumer.ordered()
        elif path == "batched":
            consumer = consumer.batch(16)
        consumer.build()
    return app


def create_tables(app):
    app.create_tables()
    Base.metadata.create_all(app.engine)
    with app.engine.begin() as connection:
        connection.execute(insert(Account), [{"id": n, "balance": OPENING_BALANCE} for n in range(ACCOUNTS)])
