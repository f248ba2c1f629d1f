"""What customers ask of the bank, drawn from a seed."""

import itertools
import random
from dataclasses import dataclass

ACCOUNTS = 5_000
OPENING_BALANCE = 1_000_000

FATES = {
    "approved": 50,
    "declined": 10,  # The review says no.
    "ignored": 10,  # The review never answers, so the timeout fires.
    "raced": 10,  # The approval and the timeout fall due together, and either may win.
    "broken": 5,  # The review is dead-lettered, and `on_dead_letter` tells the saga.
    "refused": 15,  # One account refuses its credit while the other credits are under way.
}


@dataclass(frozen=True)
class Leg:
    account: int
    amount: int
    refused: bool = False


@dataclass(frozen=True)
class Transfer:
    """One debit of `payer`, a credit for each leg, then a review."""

    id: int
    payer: int
    legs: tuple[Leg, ...]
    fate: str
    stumbles: bool = False  # The first leg's credit, and its compensation, each fail once.
    duplicated: bool = False  # Its request, instructions and their reports are each sent twice.

    @property
    def amount(self):
        return sum(leg.amount for leg in self.legs)


def transfers(seed, *, duplicates):
    """An endless series, the same for the same seed."""
    rng = random.Random(seed)
    for number in itertools.count(1):
        (fate,) = rng.choices(list(FATES), list(FATES.values()))
        count = rng.randint(2, 4)
        refused = rng.randrange(count) if fate == "refused" else None
        yield Transfer(
            id=number,
            payer=rng.randrange(ACCOUNTS),
            legs=tuple(Leg(rng.randrange(ACCOUNTS), rng.randint(1, 999), leg == refused) for leg in range(count)),
            fate=fate,
            stumbles=rng.random() < 0.1,
            duplicated=rng.random() < 0.15 and duplicates,
        )
