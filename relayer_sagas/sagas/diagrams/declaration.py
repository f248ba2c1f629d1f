"""Declaring a saga's process. A declaration is documentation: no delivery ever reads it."""

from collections.abc import Iterable
from dataclasses import replace
from enum import Enum

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.messages.declare import message_types
from relayer_sagas.sagas.diagrams.graph import SagaGraph
from relayer_sagas.sagas.diagrams.process import FIXED_STEPS, START, Cause, Move, Send, Step, steps_of
from relayer_sagas.sagas.state import SagaStatus

_LONGEST_STEP = 100
_COMPENSATING, _REJECTED = SagaStatus.COMPENSATING.value, SagaStatus.REJECTED.value


class Diagram:
    """A process as its authors mean it. Assign it to the `diagram` attribute of a `Saga` class.

    Each method returns a new diagram. Messages are given as a class, a union or a list; timeouts count as sends.
    A step is any name. `to="completed"` stands for `ctx.complete()`, and `to="rejected"` for `ctx.reject()`.
    """

    def __init__(self) -> None:
        self._moves: tuple[Move, ...] = ()

    def start(self, on: object, *, to: str | Enum, sends: object = ()) -> "Diagram":
        """These messages start a saga."""
        return self._with(Move(START, name, _target(to), sends=_sends(sends)) for name in _causes(on))

    def step(self, name: str | Enum, *, on: object, to: str | Enum | None = None, sends: object = ()) -> "Diagram":
        """In this step, these messages lead to another; without `to`, the saga stays in it."""
        source = _step(name)
        if source in FIXED_STEPS:
            raise ConfigurationError(
                f"No step can be named {source!r}: the diagram keeps that name. Use .start() for the first message, "
                ".undo() for a compensation, and another name for a step of your own."
            )
        target = source if to is None else _target(to)
        return self._with(Move(source, each, target, sends=_sends(sends)) for each in _causes(on))

    def undo(self, on: object, *, sends: object = ()) -> "Diagram":
        """After a rejection, `compensate` undoes these messages."""
        moves = (Move(_COMPENSATING, name, _COMPENSATING, Cause.COMPENSATE, _sends(sends)) for name in _causes(on))
        return self._with(moves)

    def graph(self, name: str = "saga") -> SagaGraph:
        """The declaration alone, for `.mermaid()`, `.dot()` or `.svg()`. It needs no application or database."""
        moves = self._moves
        if any(move.target == _COMPENSATING for move in moves):
            moves += (Move(_COMPENSATING, "", _REJECTED, Cause.ON_REJECTED),)
        return SagaGraph(name, tuple(map(Step, steps_of(moves))), moves, is_declared=bool(moves))

    def _with(self, moves: Iterable[Move]) -> "Diagram":
        return _merged((*self._moves, *moves))


def declared_by(parts: Iterable[object]) -> Diagram:
    """Sagas that share a state may each declare their part of the process. What is no `Diagram` is passed over."""
    moves = (move for part in parts if isinstance(part, Diagram) for move in part.graph().moves)
    return _merged(move for move in moves if move.cause is not Cause.ON_REJECTED)


def _merged(moves: Iterable[Move]) -> Diagram:
    merged: dict[Move, tuple[Send, ...]] = {}
    for move in moves:
        bare = replace(move, sends=())
        merged[bare] = tuple(dict.fromkeys((*merged.get(bare, ()), *move.sends)))
    diagram: Diagram = Diagram()
    diagram._moves = tuple(replace(move, sends=sends) for move, sends in merged.items())  # noqa: SLF001
    return diagram


def _names(messages: object) -> list[str]:
    members = messages if isinstance(messages, list | tuple) else [messages]
    return [kind.name for member in members for kind in message_types(member)]


def _causes(messages: object) -> list[str]:
    if not (names := _names(messages)):
        raise ConfigurationError("A move in a diagram needs at least one message that causes it.")
    return names


def _sends(messages: object) -> tuple[Send, ...]:
    return tuple(map(Send, _names(messages)))


def _step(name: object) -> str:
    if isinstance(name, Enum):
        name = name.value if isinstance(name.value, str) else name.name
    if not (isinstance(name, str) and name.strip() and len(name) <= _LONGEST_STEP and name.isprintable()):
        raise ConfigurationError(f"A step's name must be 1 to {_LONGEST_STEP} printable characters, not {name!a:.120}.")
    return name


def _target(name: object) -> str:
    step = _step(name)
    if step == START:
        raise ConfigurationError("No message leads back to 'start': a saga starts once. Name a step of your own.")
    return _COMPENSATING if step == _REJECTED else step
