"""How far an exploration may go, and telling how far it is."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from math import inf
from time import monotonic

from relayer_sagas.testing.errors import HarnessError
from relayer_sagas.testing.exploration.wording import shown

# Where messages pile up, each state costs a delivery for every one of them, so states alone would be no budget.
DELIVERIES_PER_STATE = 10

# A search by breadth reaches the endings last, and one that is cut short has checked few. Random orders get the rest.
_SEARCH_SHARE = 0.8
_SECONDS_BETWEEN_NEWS = 1.0


@dataclass(frozen=True)
class Progress:
    """How far an exploration is. It prints as one line."""

    states: int  # met so far. It falls when the search starts again, having found more that counts as state
    unvisited: int  # of those, the ones that are still to be followed
    final: int  # those in which the check was called
    depth: int  # every order has been followed for this many deliveries
    sampled: int  # random orders, tried after the search has met a limit
    seconds: float

    def __str__(self) -> str:
        sampled = f"; {self.sampled:,} random orders" if self.sampled else ""
        return (
            f"{self.seconds:.0f} s: {self.states:,} states, {self.unvisited:,} to visit, {self.final:,} final, "
            f"{self.depth:,} deliveries deep{sampled}"
        )


class Timer:
    def __init__(self, time_budget: object, progress: object) -> None:
        seconds = time_budget.total_seconds() if isinstance(time_budget, timedelta) else time_budget
        if seconds is not None and (
            isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0
        ):
            raise HarnessError(
                f"time_budget= is a timedelta or seconds, more than zero, not {shown(repr(time_budget))}."
            )
        if not (progress is None or isinstance(progress, bool) or callable(progress)):
            raise HarnessError(f"progress= is True, or a function such as print, not {shown(repr(progress))}.")
        self.seconds: float = seconds or inf
        self.sampled = 0
        self._listener: Callable[[Progress], object] | None = progress if callable(progress) else None
        if progress is True:
            self._listener = lambda news: print(news, file=sys.stderr, flush=True)
        self._began = self._told = monotonic()
        self._figures = (0, 0, 0, 0)

    @property
    def ends_search(self) -> bool:
        return monotonic() - self._began >= self.seconds * _SEARCH_SHARE

    @property
    def is_up(self) -> bool:
        return monotonic() - self._began >= self.seconds

    def note(self, states: int, unvisited: int, final: int, depth: int) -> None:
        self._figures = (states, unvisited, final, depth)
        self.tell_if_due()

    def tell_if_due(self) -> None:
        if monotonic() - self._told >= _SECONDS_BETWEEN_NEWS:
            self.tell()

    def tell(self) -> None:
        self._told = monotonic()
        if self._listener:
            self._listener(Progress(*self._figures, self.sampled, self._told - self._began))
