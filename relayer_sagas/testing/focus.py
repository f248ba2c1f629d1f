"""What the application and a test's check have looked at, which is what the explorer must tell states apart by."""

from typing import Literal

from relayer_sagas.messages.declare import MessageType
from relayer_sagas.testing.sandbox import Send

# Each of these grows for ever in a saga that loops, or differs between orders that are otherwise the same.
Ignored = Literal["history", "version", "time", "envelopes"]
# Each of these rules out a shortcut of the search.
Found = Literal[
    "duplicates",  # two messages have one id
    "cancelling",  # the application takes sends back
    "ids in sends",  # a send holds something generated
    "dependence",  # a delivery depends on the sends so far, on other waiting messages, or on chance
]
Detail = Ignored | Found
View = frozenset[MessageType] | None  # the types that one call of `sent` lists; None for all


class Focus:
    """The details that count as state. It only grows, and a search that began before it grew starts again."""

    def __init__(self) -> None:
        self.details: set[Detail] = set()
        self.views: list[View] = []  # sends whose number and order count
        self._mixed: set[View] = set()  # those that have held more than stubs' replies
        self.is_touched = False  # whether the running step has read or written anything but its own message

    @property
    def size(self) -> int:
        return len(self.details) + len(self.views) + len(self._mixed)

    def on(self, detail: Detail) -> None:
        self.details.add(detail)
        self.is_touched = True

    def on_sends(self, view: View, sends: list[Send]) -> None:
        self.is_touched = True
        if len(sends) < 2:  # states are always told apart by whether a type was sent never, once, or more often
            return
        if view not in self.views:
            self.views.append(view)
        if not all(send.is_reply for send in sends):
            self._mixed.add(view)

    def orders(self, send: Send) -> bool:
        """Whether the check could tell when this was sent. Among themselves, replies follow their commands' order."""
        return any(view is None or send.kind in view for view in (self._mixed if send.is_reply else self.views))
