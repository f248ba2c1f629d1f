"""A user's code, which must pass strict type checking. It is never run."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, assert_never, assert_type

from pydantic import BaseModel
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from relayer_sagas import (
    Action,
    AsyncContext,
    AsyncRelayer,
    AsyncSaga,
    Context,
    DeadLetter,
    Envelope,
    Flow,
    FlowState,
    Outcome,
    Relayer,
    Saga,
    SagaDocument,
    SagaHook,
    SagaState,
    SagaStatus,
    current_saga,
    message,
    step,
)
from relayer_sagas.testing import Harness


class Base(DeclarativeBase):
    pass


class Order(SagaState, Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)


class Cart(SagaDocument, name="cart"):
    total: int = 0


@message("placed", key="order_id")
class Placed(BaseModel):
    order_id: int


@message("paid", key="order_id")
@dataclass
class Paid:
    order_id: int
    cents: int


class Checkout(Saga[Order, Placed | Paid]):
    def create(self, message: Placed | Paid, ctx: Context) -> Order | None:
        return Order(id=message.order_id)

    def transition(self, state: Order, message: Placed | Paid, ctx: Context) -> None:
        assert_type(ctx.session, Session)
        assert_type(state.saga_status, SagaStatus)
        match message:
            case Placed():
                ctx.set_timeout("payment", Paid(state.id, 0), after=timedelta(minutes=1))
            case Paid():
                assert_type(message.cents, int)
                ctx.complete()
            case _:
                assert_never(message)


class AsyncCheckout(AsyncSaga[Cart, Paid]):
    async def transition(self, state: Cart, message: Paid, ctx: AsyncContext) -> None:
        assert_type(ctx.session, AsyncSession)
        state.total += message.cents


def add_up(event: Paid, ctx: Context) -> None:
    scope = current_saga(Cart)
    if scope is None:
        ctx.discard("no cart")
    assert_type(scope.state, Cart)


def use(app: Relayer, session: Session) -> None:
    pipeline = app.consumer("checkout").saga(Checkout()).on_error(KeyError, Action.REJECT).build()
    app.consumer("carts").hook(SagaHook(Cart, Placed | Paid)).handler(add_up).build()
    assert_type(pipeline.deliver(Envelope.of(Placed(order_id=1), tenant="acme")), Outcome)
    assert_type(app.send(session, Paid(1, 2)), str)
    assert_type(app.sagas.get(Order, 1), Order | None)
    with Harness(app) as h:
        assert_type(h.sent(Paid), list[Paid])
        assert_type(h.state(Order, 1), Order | Any)
        assert h.state(Order, 1).saga_status == "rejected"
        assert h.state(Order, 2) is None


async def use_async(app: AsyncRelayer, session: AsyncSession) -> None:
    pipeline = app.consumer("checkout").saga(AsyncCheckout()).build()
    assert_type(await pipeline.deliver(Envelope.of(Paid(1, 2))), Outcome)
    assert_type(app.send(session, Paid(1, 2)), str)
    assert_type(await app.sagas.get(Cart, 1), Cart | None)
    assert_type(await app.dead_letters.find(limit=1), list[DeadLetter])


class Trip(FlowState, Base):
    __tablename__ = "trips"
    id: Mapped[int] = mapped_column(primary_key=True)


class Shipping(Flow[Trip, Placed]):
    def create(self, message: Placed, ctx: Context) -> Trip:
        return Trip()

    @step(transaction=False, retry=[timedelta(seconds=1)], when=lambda trip: trip.id > 0)
    def book(self, trip: Trip, ctx: Context) -> None: ...

    @book.undo
    def cancel(self, trip: Trip, ctx: Context) -> None: ...

    @step(on=Paid | Placed, within=timedelta(days=1))
    def payment(self, trip: Trip, message: Paid | Placed, ctx: Context) -> None:
        ctx.goto(self.book)

    @payment.timeout
    def remind(self, trip: Trip, ctx: Context) -> None:
        self.book(trip, ctx)


def await_trip(app: Relayer) -> Trip:
    app.consumer("shipping").saga(Shipping()).build()
    return app.sagas.wait(Trip, 1, timedelta(seconds=5), until=lambda trip: trip.saga_step == "payment")
