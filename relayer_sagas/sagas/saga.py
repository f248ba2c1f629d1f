"""The base classes of sagas."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Generic, TypeVar, cast

from relayer_sagas.delivery.context import BaseContext, Context, delivery_of

if TYPE_CHECKING:
    from relayer_sagas.sagas.documents import SagaDocument
    from relayer_sagas.sagas.state import SagaState

State = TypeVar("State", bound="SagaState | SagaDocument")
Messages = TypeVar("Messages")


class BaseSaga(ABC, Generic[State, Messages]):
    """What sagas and flows, blocking or awaited, share."""


class Saga(BaseSaga[State, Messages]):
    """Handles one message type, or a union, for one state type.

    One instance serves every delivery, on several threads: it may hold dependencies, but nothing about a message.
    """

    def load(self, message: Messages, ctx: Context) -> State | None:
        """Find the saga, by default by the message's key. Override it with any query on `ctx.session`."""
        return cast("State | None", load_by_key(message, ctx))

    def create(self, message: Messages, ctx: Context) -> State | None:
        """Called when `load` found nothing. Return a new state with its key set, or None if this cannot start one."""
        return None

    def on_missing(self, message: Messages, ctx: Context) -> None:
        """Called when there is no saga and `create` returned None. By default it raises `SagaNotFoundError`."""
        raise not_found(ctx)

    @abstractmethod
    def transition(self, state: State, message: Messages, ctx: Context) -> None:
        """Apply a message to an active saga. It may run more than once, but commits once."""

    def compensate(self, state: State, message: Messages, ctx: Context) -> None:
        """After rejection, undo one applied message. They come newest first, each in a delivery of its own."""

    def on_rejected(self, state: State, ctx: Context) -> None:
        """Called once, after the last compensation."""

    def on_late(self, state: State, message: Messages, ctx: Context) -> None:
        """Called instead of `transition` once the saga is not active, with its row locked. It may write and send."""


def load_by_key(message: object, ctx: BaseContext) -> object:
    return delivery_of(ctx).require_saga("load()").load_by_key(message)


def not_found(ctx: BaseContext) -> Exception:
    return delivery_of(ctx).require_saga("on_missing()").not_found()
