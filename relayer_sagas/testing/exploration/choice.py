"""What could happen next: which message is delivered, and how that goes."""

from dataclasses import dataclass, field
from datetime import timedelta
from enum import StrEnum
from typing import NamedTuple

from relayer_sagas.testing.database.scratch import Waiting


class Way(NamedTuple):
    reply: int = 0  # its place among the listed replies
    repeated: tuple[int, ...] = ()  # the places in that reply of the messages that arrive twice
    is_expiry: bool = False  # whether a held or deferred message has outlasted its limit
    delay: timedelta = timedelta(0)  # how much later it comes than it could
    dies: bool = False  # whether its worker does, before the commit
    own_commits: int | None = None  # if it dies in the middle of its code: after so many of its own sessions' commits


class Meeting(StrEnum):
    """How two deliveries meet. In both, the other commits first."""

    OVERLAP = "overlaps"  # this one has read what the other then changes
    DURING = "meanwhile"  # the other runs while this one, a flow's step, makes its outside call
    BEFORE_CALL = "is overtaken by"  # the same, but the call has yet to arrive


@dataclass(frozen=True, slots=True)
class Choice:
    taken: Waiting
    way: Way = field(default_factory=Way)
    other: "Choice | None" = None
    meeting: Meeting | None = None
