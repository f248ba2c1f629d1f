"""Which deliveries are worth trying late."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cache

from relayer_sagas.testing.exploration.choice import Choice
from relayer_sagas.testing.exploration.delays import LONGEST, delays_that_matter
from relayer_sagas.testing.exploration.description import Describer
from relayer_sagas.testing.exploration.move import Move
from relayer_sagas.testing.exploration.situation import Situation
from relayer_sagas.testing.exploration.tokens import holds_time_after, skeleton
from relayer_sagas.testing.focus import Focus

_THOROUGH_LOOKS = 3  # at each kind of delivery that reads the clock, before one long delay stands for all


class Lateness:
    def __init__(self, move: Callable[[Situation, Choice], Move], focus: Focus, start: datetime) -> None:
        self._move, self._focus, self._start = move, focus, start
        self._clock_looks = Counter[object]()
        self._deciders: set[object] = set()

    @property
    def was_clock_read(self) -> bool:
        return bool(self._clock_looks)

    def delays_of(self, move: Move, describer: Describer) -> list[timedelta]:
        """For a move that read the clock. `describer` leaves the time out."""
        row = move.choice.taken.row
        kind = (row.consumer, row.envelope.type, move.run.outcome, tuple(send.kind for send in move.run.sends))

        @cache
        def lines_after(delay: timedelta) -> list[str]:
            late = replace(move.choice, way=move.choice.way._replace(delay=delay))
            run = self._move(move.source, late).run if delay else move.run
            return [run.outcome, *describer.lines(run.after), *map(describer.send, run.sends)]

        def result_after(delay: timedelta) -> str:
            return repr(skeleton(lines_after(delay)))

        self._clock_looks[kind] += 1
        delays: list[timedelta] | None = []
        is_thorough = kind in self._deciders or self._clock_looks[kind] <= _THOROUGH_LOOKS
        if is_thorough or result_after(LONGEST) != result_after(timedelta(0)):
            delays = delays_that_matter(result_after)
        if delays != []:
            self._deciders.add(kind)
            self._focus.on("time")
        elif "time" not in self._focus.details and self._differs_earlier(move, result_after, is_thorough=is_thorough):
            self._focus.on("time")
        if delays or move.source.spent.long_delays:
            return delays or []
        # One that only keeps the time may be late too, which a later delivery could tell.
        is_kept = delays is None or holds_time_after(lines_after(LONGEST), move.source.now + LONGEST / 2)
        return [LONGEST] if is_kept else []

    def _differs_earlier(self, move: Move, result_after: Callable[[timedelta], str], *, is_thorough: bool) -> bool:
        """Another order may reach the same tables with no timer, and so at an earlier time."""
        if not (back := self._start - move.source.now):
            return False
        if result_after(back) != result_after(timedelta(0)):
            return True
        return is_thorough and delays_that_matter(lambda delay: result_after(back + delay)) != []
