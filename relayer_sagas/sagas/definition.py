"""What the rest of this package needs to know of a saga, however it was written."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, Protocol

from relayer_sagas.messages.declare import MessageType

Method = Callable[..., Any]  # takes the arguments of the `Saga` method of that name


class SagaDefinition(Protocol):
    """A method that is None was left out, which changes what the library does around it."""

    name: str  # for errors
    state: object
    types: tuple[MessageType, ...]

    @property
    def load(self) -> Method | None: ...

    @property
    def create(self) -> Method: ...

    @property
    def steps(self) -> Mapping[str, bool]:
        """For a flow, the name of each step in order, and whether it has an undo."""

    @property
    def undoes(self) -> bool:
        """Whether the application wrote `compensate`."""

    @property
    def on_missing(self) -> Method: ...

    @property
    def on_late(self) -> Method: ...

    @property
    def expects_late(self) -> bool:
        """Whether the application wrote `on_late`."""

    @property
    def on_rejected(self) -> tuple[Hashable, Method] | None:
        """Definitions of one state that give the same first value have it called once between them."""

    @property
    def diagram(self) -> object: ...


class MessageSaga(SagaDefinition, Protocol):
    """One that is written as a transition."""

    @property
    def transition(self) -> Method: ...

    @property
    def compensate(self) -> Method: ...
