"""Ways to end an attempt early. They are not `Exception`s, so a handler's `except Exception` lets them pass."""

from dataclasses import dataclass
from datetime import datetime


class Interruption(BaseException):
    pass


@dataclass(eq=False)
class Retry(Interruption):
    after: float | None

    def __str__(self) -> str:
        return "The handler asked for a retry."


class DeadLetterRequested(Interruption):
    """Its `__cause__`, if it has one, is the error to report."""


class Discard(Interruption):
    pass


class Obsolete(Discard):
    """A timer that was cancelled or replaced, or a step of a saga that is gone. Nobody needs warning."""


class Withdrawn(Obsolete):
    """The saga that sent it has been rejected. Its text is that rejection's reason."""


class Postpone(Interruption):
    pass


@dataclass(eq=False)
class Early(Postpone):
    """A later step of its flow waits for it. It is held for as long as that takes."""

    version: object  # of the flow, as it was found
    changed_at: datetime


@dataclass(eq=False)
class Defer(Interruption):
    after: float

    def __str__(self) -> str:
        return "The handler deferred it."


@dataclass(eq=False)
class Tardy(Interruption):
    """A rate limit let it start by a moment that passed so many seconds ago."""

    seconds: float


class Duplicate(Interruption):
    """Found to be a repeat after admission."""


class ClaimLost(Interruption):
    """Another worker has the message now."""


class Stopping(Interruption):
    """The worker was told to stop in the middle of a batch."""
