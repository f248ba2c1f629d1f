"""`@step`, and what it notes about a method. Nothing is checked here: `build()` does that, for the flow as a whole."""

from abc import ABCMeta
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import update_wrapper
from types import MethodType, UnionType
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, Self, TypedDict, TypeVar, Unpack, overload

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.delivery.context import BaseContext

if TYPE_CHECKING:
    from typing_extensions import TypeForm

StateT = TypeVar("StateT")
MessageT = TypeVar("MessageT")
MessageT_co = TypeVar("MessageT_co", covariant=True)
ContextT = TypeVar("ContextT", bound=BaseContext)
ResultT = TypeVar("ResultT")
MethodT = TypeVar("MethodT")

_ATTACHED = "__relayer_attached__"


class _Options(TypedDict, total=False):
    transaction: bool
    after: timedelta | None
    when: Callable[[Any], object] | None
    parallel: bool
    retry: Iterable[timedelta] | None
    rate_limit: tuple[int, timedelta] | None
    concurrency_limit: int | None
    name: str | None


@dataclass(frozen=True)
class Options:
    transaction: bool = True
    on: object = None
    within: timedelta | None = None
    after: timedelta | None = None
    when: Callable[[Any], object] | None = None
    parallel: bool = False
    retry: Iterable[timedelta] | None = None
    rate_limit: tuple[int, timedelta] | None = None
    concurrency_limit: int | None = None
    name: str | None = None


class DeclaredStep(Generic[StateT, ContextT, MethodT]):
    """What `@step` makes of a method. On an instance it is that method."""

    attribute = ""  # its name in the class

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        update_wrapper(self, function, updated=())
        self.function = function
        self.options = options

    def __set_name__(self, owner: type, name: str) -> None:
        self.attribute = self.attribute or name

    @overload
    def __get__(self, flow: None, owner: type) -> Self: ...
    @overload
    def __get__(self, flow: object, owner: type) -> MethodT: ...
    def __get__(self, flow: object, owner: type | None = None) -> Any:
        return self if flow is None else MethodType(self.function, flow)

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)

    def undo(self, method: Callable[[Any, StateT, ContextT], ResultT]) -> Callable[[Any, StateT, ContextT], ResultT]:
        """Mark the method `(state, ctx)` that undoes a run of this step, after a rejection."""
        self._attach("undo", method)
        return method

    def timeout(self, method: Callable[[Any, StateT, ContextT], ResultT]) -> Callable[[Any, StateT, ContextT], ResultT]:
        """Mark the method `(state, ctx)` that runs in this step's place when `within` has run out."""
        self._attach("timeout", method)
        return method

    def _attach(self, role: Literal["undo", "timeout"], method: Any) -> None:
        # On the method, not on this step, which a base class shares with all its subclasses.
        setattr(method, _ATTACHED, (*attachments_of(method), (role, self)))


def attachments_of(member: object) -> tuple[tuple[str, DeclaredStep[Any, Any, Any]], ...]:
    found = getattr(member, _ATTACHED, ())
    return found if isinstance(found, tuple) else ()


class _PlainDecorator(Protocol):
    def __call__(
        self, method: Callable[[Any, StateT, ContextT], ResultT], /
    ) -> DeclaredStep[StateT, ContextT, Callable[[StateT, ContextT], ResultT]]: ...


class _WaitingDecorator(Protocol[MessageT_co]):
    def __call__(
        self, method: Callable[[Any, StateT, MessageT_co, ContextT], ResultT], /
    ) -> DeclaredStep[StateT, ContextT, Callable[[StateT, Any, ContextT], ResultT]]: ...


@overload
def step(
    method: Callable[[Any, StateT, ContextT], ResultT], /
) -> DeclaredStep[StateT, ContextT, Callable[[StateT, ContextT], ResultT]]: ...
@overload
def step(**options: Unpack[_Options]) -> _PlainDecorator: ...
@overload
def step(
    *, on: "TypeForm[MessageT]", within: timedelta | None = None, **options: Unpack[_Options]
) -> _WaitingDecorator[MessageT]: ...
@overload
def step(
    *, on: type | UnionType, within: timedelta | None = None, **options: Unpack[_Options]
) -> _WaitingDecorator[Any]: ...
def step(method: Any = None, /, **options: Any) -> Any:
    """Make a method of a `Flow` its next step. It takes `(state, ctx)`, or `(state, message, ctx)` with `on=`.

    `transaction=False` runs it on a copy of the state, outside any transaction. `on=` waits for a message of these
    types, for at most `within=`. `after=` sleeps first. `when=` skips it unless that is true of the state.
    `parallel=True` runs it beside its neighbours that are so marked. `retry=` replaces the consumer's delays.
    `rate_limit=(n, per)` and `concurrency_limit=n` limit it, with its undo, across all workers.
    `name=` is what is stored, by default the method's name.
    """
    if unknown := sorted(options.keys() - (known := Options.__dataclass_fields__).keys()):
        raise ConfigurationError(f"@step has no option {unknown[0]}=. It has: {', '.join(known)}.")
    if isinstance(options.get("retry"), Iterable):
        options["retry"] = tuple(options["retry"])
    if method is None:
        return lambda method: DeclaredStep(method, Options(**options))
    if isinstance(method, type) or not callable(method):
        raise ConfigurationError(f"@step takes its options by name, as in name= or on=, not as {method!r}.")
    return DeclaredStep(method, Options(**options))


class _Body(dict[str, Any]):
    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(self.get(name), DeclaredStep) or attachments_of(self.get(name)):
            self.setdefault("__relayer_redefined__", name)
        super().__setitem__(name, value)


class FlowType(ABCMeta):
    """Notes a step or an undo that a later method of the same name replaces, which Python passes over in silence."""

    @classmethod
    def __prepare__(cls, name: str, bases: tuple[type, ...], /, **kwargs: Any) -> dict[str, Any]:
        return _Body()


def redefined_in(members: Mapping[str, Any]) -> str | None:
    return members.get("__relayer_redefined__")
