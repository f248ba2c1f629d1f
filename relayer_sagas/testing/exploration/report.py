"""What an exploration found."""

from collections.abc import Sequence
from typing import Self


class Report(str):
    """It is its own text, so that `assert report.ok, report` prints all of it; pytest cuts any other object short."""

    ok: bool
    exhaustive: bool  # whether every order was tried, and passed
    states: int  # distinct states that the search met
    trace: list[str]  # the steps that lead to the failure, in words
    steps: list[str]  # the same, as `replay` takes them
    problem: str | None
    error: BaseException | None  # what the check raised, or what made the dead letter

    def __new__(
        cls,
        text: str,
        *,
        exhaustive: bool = False,
        states: int = 0,
        trace: Sequence[str] = (),
        steps: Sequence[str] = (),
        problem: str | None = None,
        error: BaseException | None = None,
    ) -> Self:
        report = super().__new__(cls, text)
        report.ok, report.exhaustive, report.states = problem is None, exhaustive, states
        report.trace, report.steps, report.problem, report.error = list(trace), list(steps), problem, error
        return report

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return f"<Report ok={self.ok} exhaustive={self.exhaustive} states={self.states}>"
