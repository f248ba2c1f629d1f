"""The base classes of sagas."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast, get_args, get_origin

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.delivery.context import Context

if TYPE_CHECKING:
    from relayer_sagas.delivery.context import BaseContext
    from relayer_sagas.sagas.call import Visit
    from relayer_sagas.sagas.documents import SagaDocument
    from relayer_sagas.sagas.state import SagaState

State = TypeVar("State", bound="SagaState | SagaDocument")
Messages = TypeVar("Messages")


class BaseSaga(ABC, Generic[State, Messages]):
    """What `Saga` and `AsyncSaga` share."""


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

    @abstractmethod
    def transition(self, state: State, message: Messages, ctx: Context) -> None:
        """Apply a message to an active saga. It may run more than once, but commits once."""

    def compensate(self, state: State, message: Messages, ctx: Context) -> None:
        """After rejection, undo one applied message. They come newest first, each in a delivery of its own."""

    def on_rejected(self, state: State, ctx: Context) -> None:
        """Called once, after the last compensation."""

    def on_late(self, state: State, message: Messages, ctx: Context) -> None:
        """Called instead of `transition` once the saga is not active, with its row locked. It may write and send."""


def load_by_key(message: object, ctx: "BaseContext") -> object:
    return cast("Visit", ctx._saga("load()")).load_by_key(message)


def overrides(saga: object, method: str) -> bool:
    """Whether the application wrote this method, rather than leaving the library's default."""
    function = getattr(saga, method)
    return not getattr(function, "__module__", "").startswith("relayer_sagas.")


def parameters_of(saga: object) -> tuple[Any, Any]:
    """The state and the messages that its class names, through any generic classes in between."""
    found = _resolve(type(saga), get_args(getattr(saga, "__orig_class__", None)))
    if found is None or any(isinstance(each, TypeVar) for each in found):
        name = type(saga).__name__
        raise ConfigurationError(f"{name} must name its state and messages, as in 'class {name}(Saga[Order, Placed])'.")
    return found


def _resolve(cls: type, arguments: tuple[Any, ...]) -> tuple[Any, Any] | None:
    if cls is BaseSaga:
        return (arguments[0], arguments[1]) if arguments else None
    given = dict(zip(getattr(cls, "__parameters__", ()), arguments, strict=False))
    for base in cls.__dict__.get("__orig_bases__", cls.__bases__):
        origin = get_origin(base) or base
        if isinstance(origin, type) and issubclass(origin, BaseSaga):
            if variables := getattr(base, "__parameters__", ()) if get_origin(base) else ():
                base = base[tuple(given.get(variable, variable) for variable in variables)]
            if found := _resolve(origin, get_args(base)):
                return found
    return None
