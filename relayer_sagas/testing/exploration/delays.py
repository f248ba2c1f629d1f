"""Finding how late a delivery must come for it to do something else."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import cache
from itertools import accumulate, pairwise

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
_MOST_VALUES = 4  # of one number over the probes, before it is taken for a measure
_NUMBER = re.compile(r"(\d[\d.:-]*)")


def delays_that_matter(result_after: Callable[[timedelta], str]) -> list[timedelta] | None:
    """The first second at which each other result comes. None if the only difference is in a measure of the time.

    A delivery that stores a date or an age has a new result for every delay. So past a few results, the numbers that
    keep changing do not count. If there are still too many, the probes themselves must do.
    """
    exact = cache(lambda seconds: result_after(timedelta(seconds=seconds)))
    if (found := _first_seconds(exact)) is None:
        found = _first_seconds(_without_measures(exact))
        if found is None:
            found = sorted({exact(each): each for each in reversed(_PROBES)}.values())[1:]
        elif not found:
            return None
    return [timedelta(seconds=each) for each in found]


def _without_measures(exact: Callable[[int], str]) -> Callable[[int], str]:
    """A number is known by the text that leads up to it."""

    def numbers(seconds: int) -> Iterator[tuple[str, str]]:
        parts = _NUMBER.split(f"{exact(seconds)} 0")
        return zip(accumulate(parts[::2]), parts[1::2], strict=False)

    values = Counter(place for place, _ in {each for seconds in _PROBES for each in numbers(seconds)})

    def result(seconds: int) -> str:
        kept = [number for place, number in numbers(seconds) if 0 < values[place] <= _MOST_VALUES]
        return repr((_NUMBER.sub("0", exact(seconds)), kept))

    return result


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
