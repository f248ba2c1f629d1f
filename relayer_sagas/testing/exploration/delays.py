"""Finding how late a delivery must come for it to do something else."""

import re
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from itertools import pairwise

# Odd in every unit, so that whatever is read off the clock comes out different.
LONGEST = timedelta(days=4_000, hours=11, minutes=31, seconds=17, microseconds=1)

_MINUTE, _HOUR, _DAY = 60, 3_600, 86_400
_PROBES = (
    *(0, 1, 10),
    *(count * _MINUTE for count in (1, 5, 15)),
    *(count * _HOUR for count in (1, 4, 8, 16)),
    *(count * _DAY for count in (1, 2, 4, 6, 31)),
    int(LONGEST.total_seconds()),
)
_MOST_RESULTS = 6


def delays_that_matter(result_after: Callable[[timedelta], str]) -> list[timedelta] | None:
    """The first second at which each other result comes. None if it differs with any delay, or in numbers alone.

    A delivery that stores a date or an age has a new result for every delay, so past a few, digits do not count.
    """
    exact = cache(lambda seconds: result_after(timedelta(seconds=seconds)))
    if (found := _first_seconds(exact)) is None:
        found = _first_seconds(lambda seconds: re.sub(r"\d+", "0", exact(seconds))) or None
    return None if found is None else [timedelta(seconds=each) for each in found]


def _first_seconds(result: Callable[[int], str]) -> list[int] | None:
    first = {result(0): 0}
    spans = list(pairwise(_PROBES))[::-1]
    while spans and len(first) <= _MOST_RESULTS:
        early, late = spans.pop()
        if result(late) in first:
            continue
        if late - early == 1:
            first[result(late)] = late
        else:
            spans += [((early + late) // 2, late), (early, (early + late) // 2)]
    return list(first.values())[1:] if len(first) <= _MOST_RESULTS else None
