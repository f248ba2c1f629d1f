"""The base class of awaited flows."""

from abc import abstractmethod
from typing import Any, cast

from relayer_sagas.asyncio.runtime import bridge
from relayer_sagas.asyncio.saga import AsyncContext
from relayer_sagas.flows.flow import BaseFlow, State
from relayer_sagas.sagas.saga import Messages, load_by_key, not_found


class AsyncFlow(BaseFlow[State, Messages]):
    """`Flow` for `AsyncRelayer`. Its steps and undos are `async def`; a `when=` is not."""

    async def load(self, message: Any, ctx: AsyncContext) -> State | None:
        """Find the flow for a starting or an awaited message, by default by the message's key."""
        return cast("State | None", await bridge(load_by_key, message, ctx))

    @abstractmethod
    async def create(self, message: Messages, ctx: AsyncContext) -> State | None:
        """Return a new state with its key set. The first step follows, in a delivery of its own."""

    async def on_missing(self, message: Any, ctx: AsyncContext) -> None:
        """Called when there is no such flow. By default it raises `SagaNotFoundError`, and the message is held."""
        raise not_found(ctx)

    async def on_late(self, state: State, message: Any, ctx: AsyncContext) -> None:
        """Called for an awaited message that comes after its step, or after the flow's end."""

    async def on_rejected(self, state: State, ctx: AsyncContext) -> None:
        """Called once, after the last undo has returned."""
