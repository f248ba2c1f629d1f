"""Telling a message that breaks its connection from an outage that happens to meet it."""

from relayer_sagas.base.errors import DeliveryError
from relayer_sagas.storage.records import QueuedMessage

LOSSES_ALLOWED = 3
_MOST_MESSAGES = 4096


class LostConnections:
    """Only a loss after the database had let an attempt begin counts, so that one outage counts once.

    The count is in memory, since the database may be down just then: a message can even crash its server.
    """

    def __init__(self) -> None:
        self._losses: dict[tuple[str, str], tuple[int, str]] = {}

    def note(self, row: QueuedMessage, error: BaseException) -> None:
        if len(self._losses) >= _MOST_MESSAGES:
            self._losses.clear()
        identity = row.envelope.id, row.scope
        self._losses[identity] = self._losses.get(identity, (0, ""))[0] + 1, str(error)

    def blame(self, row: QueuedMessage) -> DeliveryError | None:
        """What to fail the row with, instead of starting it again."""
        count, last = self._losses.get((row.envelope.id, row.scope), (0, "")) if self._losses else (0, "")
        if count < LOSSES_ALLOWED:
            return None
        return DeliveryError(
            f"The connection was lost {count} times while this message was handled, although the database answered "
            f"each time before. The last time: {last}"
        )

    def forget(self, row: QueuedMessage) -> None:
        if self._losses:
            self._losses.pop((row.envelope.id, row.scope), None)
