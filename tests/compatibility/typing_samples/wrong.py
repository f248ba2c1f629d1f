"""Mistakes that a type checker must find: one on each marked line, and none elsewhere. It is never run."""

from relayer_sagas import AsyncContext, AsyncRelayer, Context, Flow, Relayer, Saga, step
from relayer_sagas.testing import Harness
from tests.compatibility.typing_samples.correct import (
    AsyncCheckout,
    Cart,
    Checkout,
    Order,
    Paid,
    Placed,
    Shipping,
    Trip,
    add_up,
)


class WrongMessage(Saga[Order, Placed]):
    def transition(self, state: Order, message: Paid, ctx: Context) -> None: ...  # wrong


class ForgetsAMessage(Saga[Order, Placed | Paid]):
    def transition(self, state: Order, message: Paid, ctx: Context) -> None: ...  # wrong


class WrongState(Saga[Order, Placed]):
    def transition(self, state: Cart, message: Placed, ctx: Context) -> None: ...  # wrong


class CreatesAnotherState(Saga[Order, Placed]):
    def create(self, message: Placed, ctx: Context) -> Cart:  # wrong
        return Cart()


class NotAState(Saga[int, Placed]): ...  # wrong


class NoStep(Flow[Order, Placed]): ...  # wrong


class WrongSteps(Flow[Trip, Placed]):
    def create(self, message: Placed, ctx: Context) -> Trip:
        return Trip()

    @step(on=Paid | Placed)  # wrong
    def payment(self, trip: Trip, message: Paid, ctx: Context) -> None: ...

    @step(transaction=False)  # wrong
    def unasked(self, trip: Trip, message: Paid, ctx: Context) -> None: ...

    @step
    def book(self, trip: Trip, ctx: Context) -> None: ...

    @book.undo  # wrong
    def cancel(self, trip: Order, ctx: Context) -> None: ...


async def async_handler(event: Paid, ctx: AsyncContext) -> None: ...


def use(app: Relayer, async_app: AsyncRelayer, ctx: Context) -> None:
    Placed(order_id="seven")  # wrong
    Paid(7)  # wrong
    CreatesAnotherState()  # wrong
    app.consumer("a").saga(Checkout)  # wrong
    app.consumer("a").saga(AsyncCheckout())  # wrong
    app.consumer("a").handler(async_handler)  # wrong
    async_app.consumer("a").saga(Shipping())  # wrong
    app.consumer("a").locking("hopeful")  # wrong
    async_app.consumer("a").saga(Checkout())  # wrong
    async_app.consumer("a").handler(add_up)  # wrong
    ctx.set_timeout("payment", Paid(7, 0), after=60)  # wrong
    assert Harness(app).state(Order, 1).saga_sttaus  # wrong
