"""Stubs that give whichever of the listed replies the explorer has chosen."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from relayer_sagas.messages.declare import message_type, message_types
from relayer_sagas.testing.errors import HarnessError
from relayer_sagas.testing.exploration.wording import shown
from relayer_sagas.testing.harness import ExploringHarness
from relayer_sagas.testing.routing import messages_in

Listed = Mapping[Any, Callable[[Any], Iterable[object]] | Sequence[object]]


class Replies:
    def __init__(self, harness: ExploringHarness, listed: Listed) -> None:
        self.unasked = {kind for annotation in listed for kind in message_types(annotation)}
        self.count = 1  # how many were listed for the last delivery
        self._runtime, self._chosen = harness.sandbox.runtime, 0
        self.misuse: BaseException | None = None
        for annotation, replies in listed.items():
            harness.stub(annotation, partial(self._reply, replies))

    def choose(self, place: int) -> None:
        self._chosen, self.count = place, 1

    def _reply(self, replies: Any, command: object) -> object:
        try:
            self.unasked.discard(message_type(type(command)))
            listed = self._runtime.call(replies, command) if callable(replies) else replies
            listed = list(listed) if isinstance(listed, Iterator) else listed
            if not isinstance(listed, list | tuple) or not listed:
                raise HarnessError(
                    f"The replies to {type(command).__name__} must be a list of what could happen, such as "
                    f"[Accepted(...), Refused(...), None], not {shown(repr(listed))}."
                )
            self.count = len(listed)
            for each in messages_in(listed[self._chosen]):
                message_type(type(each))
            return listed[self._chosen]
        except Exception as error:
            self.misuse = error  # the test's own mistake, which no failure policy should see
            raise
