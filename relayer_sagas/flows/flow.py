"""The base classes of flows."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, TypeVar, cast

from relayer_sagas.delivery.context import Context
from relayer_sagas.flows.declaration import FlowType
from relayer_sagas.sagas.saga import BaseSaga, Messages, load_by_key, not_found

if TYPE_CHECKING:
    from relayer_sagas.sagas.documents import SagaDocument
    from relayer_sagas.sagas.state import FlowState

State = TypeVar("State", bound="FlowState | SagaDocument")


class BaseFlow(BaseSaga[State, Messages], metaclass=FlowType):
    """What `Flow` and `AsyncFlow` share."""


class Flow(BaseFlow[State, Messages]):
    """A saga whose steps are its `@step` methods, in order. It names its state, and the messages that start it.

    One instance serves every delivery, on several threads: it may hold dependencies, but nothing about a message.
    """

    def load(self, message: Any, ctx: Context) -> State | None:
        """Find the flow for a starting or an awaited message, by default by the message's key."""
        return cast("State | None", load_by_key(message, ctx))

    @abstractmethod
    def create(self, message: Messages, ctx: Context) -> State | None:
        """Return a new state with its key set. The first step follows, in a delivery of its own."""

    def on_missing(self, message: Any, ctx: Context) -> None:
        """Called when there is no such flow. By default it raises `SagaNotFoundError`, and the message is held."""
        raise not_found(ctx)

    def on_late(self, state: State, message: Any, ctx: Context) -> None:
        """Called for an awaited message that comes after its step, or after the flow's end."""

    def on_rejected(self, state: State, ctx: Context) -> None:
        """Called once, after the last undo has returned."""
