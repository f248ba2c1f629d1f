"""What customers ask of the agency, drawn from a seed, and what the agency promises."""

import itertools
import random
from dataclasses import dataclass

SECRET = "passport-"  # in every request, and to be found in no table of the library's
VOUCHERS_AT_ONCE = 2
TEXTS_A_SECOND = 8
TICK_SECONDS = 0.25

FATES = {
    "approved": 30,
    "cancelled": 20,  # The customer cancels, at any moment.
    "sold out": 4,  # The airline refuses, and has booked nothing.
    "timed out": 6,  # The airline books, and its answer never comes.
    "no room": 8,  # One child rejects, while the others are under way.
    "ignored": 8,  # The approval never comes, so the step's time limit passes.
    "edited": 6,  # An operator edits it, if possible during its outside call.
    "stopped": 6,  # These three wait for the approval until an operator rejects them,
    "fired": 6,  # fires their timeout,
    "waived": 6,  # or completes them.
}


@dataclass(frozen=True)
class Order:
    id: int
    fate: str
    rooms: int  # Each is a child.
    texts: int
    cancels_after: float
    passport: str
    duplicated: bool


def orders(seed, *, duplicates):
    """An endless series, the same for the same seed."""
    rng = random.Random(seed)
    for number in itertools.count(1):
        (fate,) = rng.choices(list(FATES), list(FATES.values()))
        yield Order(
            id=number,
            fate=fate,
            rooms=rng.randint(1 if fate == "no room" else 0, 3),
            texts=12 if rng.random() < 0.04 else 0,
            cancels_after=rng.uniform(0, 3),
            passport=f"{SECRET}{number}",
            duplicated=rng.random() < 0.15 and duplicates,
        )
