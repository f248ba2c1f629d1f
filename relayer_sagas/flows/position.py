"""Where a flow stands.

While one step is under way and has a row in the outbox, that row says all. Only a flow that waits, or runs steps
side by side, has its `Position` stored as well.
"""

import json
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from relayer_sagas.storage.records import QueuedMessage


class Mark(StrEnum):
    QUEUED = "queued"
    WAITING = "waiting"  # for a message
    CHILDREN = "children"  # it has run, and ends when they have
    DONE = "done"


@dataclass
class Position:
    steps: dict[str, Mark]  # those that were begun together
    next: str | None = None  # from `ctx.goto`
    completes: bool = False  # from `ctx.complete`
    is_stored: bool = False

    @classmethod
    def of(cls, text: str | None, step: str) -> "Position":
        """`step` is where the flow stands if no position is stored."""
        if text is None:
            return cls({step: Mark.QUEUED})
        values = json.loads(text)
        return cls({name: Mark(mark) for name, mark in values["steps"]}, values["next"], values["completes"], True)

    @property
    def current(self) -> str | None:
        return next((name for name, mark in self.steps.items() if mark is not Mark.DONE), None)

    def text(self) -> str | None:
        """None if it need not be stored."""
        if list(self.steps.values()) in ([], [Mark.QUEUED]):
            return None
        return json.dumps({"steps": list(self.steps.items()), "next": self.next, "completes": self.completes})


class StepCursor(NamedTuple):
    """The `step` column of a step's row."""

    has_position: bool = False
    message: str | None = None  # the type of the awaited message that its body holds
    is_attempted: bool = False  # its outside call may have been made

    @classmethod
    def of(cls, row: QueuedMessage) -> "StepCursor":
        return _read(row.step or "{}")

    def text(self) -> str:
        return _write(self)


@lru_cache(maxsize=256)
def _read(text: str) -> StepCursor:
    return StepCursor(**json.loads(text))


@lru_cache(maxsize=256)
def _write(cursor: StepCursor) -> str:
    return json.dumps({name: value for name, value in cursor._asdict().items() if value})
