"""What async application code is written against."""

from abc import abstractmethod
from typing import cast

from sqlalchemy.ext.asyncio import AsyncSession

from relayer_sagas.asyncio.runtime import AsyncRuntime, bridge
from relayer_sagas.delivery.context import BaseContext
from relayer_sagas.sagas.saga import BaseSaga, Messages, State, load_by_key, not_found


class AsyncContext(BaseContext):
    """One attempt at one message. Only its session is awaited: sending and the other verbs do no I/O."""

    __slots__ = ("_async_session",)

    @property
    def session(self) -> AsyncSession:
        """What is written here commits with the message. Savepoints work; `commit`, `rollback` and `close` raise."""
        delivery = self._delivery
        delivery.used_session = True
        if not hasattr(self, "_async_session"):
            self._async_session = cast(AsyncRuntime, delivery.runtime).async_session(delivery.unit.session)
        return self._async_session


class AsyncSaga(BaseSaga[State, Messages]):
    """`Saga` for `AsyncRelayer`. As in any `AsyncSession`, relationships must be loaded eagerly or awaited."""

    async def load(self, message: Messages, ctx: AsyncContext) -> State | None:
        """Find the saga, by default by the message's key. Override it with any query on `ctx.session`."""
        return cast("State | None", await bridge(load_by_key, message, ctx))

    async def create(self, message: Messages, ctx: AsyncContext) -> State | None:
        """Called when `load` found nothing. Return a new state with its key set, or None if this cannot start one."""
        return None

    async def on_missing(self, message: Messages, ctx: AsyncContext) -> None:
        """Called when there is no saga and `create` returned None. By default it raises `SagaNotFoundError`."""
        raise not_found(ctx)

    @abstractmethod
    async def transition(self, state: State, message: Messages, ctx: AsyncContext) -> None:
        """Apply a message to an active saga. It may run more than once, but commits once."""

    async def compensate(self, state: State, message: Messages, ctx: AsyncContext) -> None:
        """After rejection, undo one applied message. They come newest first, each in a delivery of its own."""

    async def on_rejected(self, state: State, ctx: AsyncContext) -> None:
        """Called once, after the last compensation."""

    async def on_late(self, state: State, message: Messages, ctx: AsyncContext) -> None:
        """Called instead of `transition` once the saga is not active, with its row locked. It may write and send."""
