"""A process as steps and the moves between them: what every format of a diagram is made from."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from relayer_sagas.sagas.state import SagaStatus

START = "start"
NO_HISTORY = "active, with no history"
NOT_ALL_UNDONE = "ended, with an undo discarded"
# The steps that every saga has. The others are all active.
FIXED_STEPS = (START, SagaStatus.COMPLETED.value, SagaStatus.COMPENSATING.value, SagaStatus.REJECTED.value)


class Cause(StrEnum):
    """What makes a move: one of the saga's methods, or a rejection or completion from outside."""

    TRANSITION = "transition"
    COMPENSATE = "compensate"
    ON_REJECTED = "on_rejected"
    ON_LATE = "on_late"
    OUTSIDE = "outside"


_TITLES = {
    Cause.TRANSITION: "{}",
    Cause.COMPENSATE: "undo {}",
    Cause.ON_REJECTED: "all undone",
    Cause.ON_LATE: "late {}",
    Cause.OUTSIDE: "rejected from outside",
}


class Drift(StrEnum):
    """How history differs from the declaration."""

    UNDECLARED = "undeclared"  # seen in history only
    UNSEEN = "unseen"  # in the declaration only


class Send(NamedTuple):
    type: str
    drift: Drift | None = None


@dataclass(frozen=True)
class Move:
    source: str
    message: str  # empty where no message is the cause
    target: str
    cause: Cause = Cause.TRANSITION
    sends: tuple[Send, ...] = ()
    count: int | None = None  # None where history was not read
    drift: Drift | None = None

    @property
    def title(self) -> str:
        if self.cause is Cause.OUTSIDE and self.target == SagaStatus.COMPLETED:
            return "completed by an operator"
        if self.cause is Cause.ON_REJECTED and self.message:
            return self.message
        return _TITLES[self.cause].format(self.message)

    @property
    def tally(self) -> str:
        """The count and the drift in words, so that no format rests on colour."""
        if self.drift is Drift.UNSEEN:
            return "not seen"
        times = "" if self.count is None else f"\N{MULTIPLICATION SIGN}{self.count:,}"
        return f"{times}, not declared" if self.drift else times

    @property
    def send_lines(self) -> list[tuple[str, Drift | None]]:
        notes = {Drift.UNDECLARED: " (not declared)", Drift.UNSEEN: " (not seen)", None: ""}
        return [(f"sends {send.type}{notes[send.drift]}", send.drift) for send in self.sends]


@dataclass(frozen=True)
class Step:
    name: str
    count: int | None = None  # the sagas that stand here

    @property
    def kind(self) -> str:
        return self.name if self.name in FIXED_STEPS else SagaStatus.ACTIVE.value

    @property
    def tally(self) -> str:
        return f"{_sagas(self.count)} here" if self.count else ""


@dataclass(frozen=True)
class Difference:
    drift: Drift
    move: Move
    send: str | None = None  # the sent type that differs; None if the move itself does

    def __str__(self) -> str:
        move = self.move
        what = f"{move.title} from {move.source} to {move.target}"
        if move.source == move.target:
            what = f"{move.title} in {move.source}"
        if self.send:
            what += f" sends {self.send}"
        if self.drift is Drift.UNSEEN:
            return f"Declared but not seen: {what}."
        return f"Seen but not declared: {what}{'' if self.send else f' ({_times(move.count)})'}."


@dataclass(frozen=True)
class Process:
    name: str
    steps: tuple[Step, ...]
    moves: tuple[Move, ...]
    is_declared: bool
    sagas: int | None = None  # how many sagas' history was read; None if none was asked for
    is_sample: bool = False  # whether there is more history than was read
    rests_exactly: bool = False  # whether the steps' counts are of all sagas

    @property
    def differences(self) -> list[Difference]:
        """Where history and the declaration disagree, surprises first. Empty unless there are both."""
        found = [Difference(move.drift, move) for move in self.moves if move.drift]
        found += [Difference(each.drift, move, each.type) for move in self.moves for each in move.sends if each.drift]
        return sorted(found, key=lambda difference: difference.drift is Drift.UNSEEN)

    @property
    def basis(self) -> str:
        """A sentence on what the graph was made from."""
        if not self.sagas:
            declared = "As declared" if self.is_declared else "No diagram is declared"
            return f"{declared}." if self.sagas is None else f"{declared}; there is no history yet."
        read = f"the whole history of {_sagas(self.sagas)}"
        if self.is_sample:
            read = f"a sample of the history: {_sagas(self.sagas)}, the most recently active first"
        basis = f"As declared, with counts from {read}." if self.is_declared else f"As observed in {read}."
        return f"{basis} Those at each step are counted in full." if self.rests_exactly and self.is_sample else basis


def steps_of(moves: tuple[Move, ...]) -> list[str]:
    """The start, the active steps in order of mention, then the ends."""
    named = dict.fromkeys(name for move in moves for name in (move.source, move.target))
    active = [name for name in named if name not in FIXED_STEPS]
    return [START, *active, *(name for name in FIXED_STEPS[1:] if name in named)]


def _sagas(count: int) -> str:
    return "1 saga" if count == 1 else f"{count:,} sagas"


def _times(count: int | None) -> str:
    return "once" if count == 1 else f"{count:,} times"
