"""An attempt's time limit."""

from math import inf
from time import monotonic

from relayer_sagas.storage.slot import ConnectionSlot


class Deadline:
    """It is shown on the slot and its connection, where a worker's supervisor watches it."""

    __slots__ = ("_made_at", "_slot", "at", "time_limit")

    def __init__(self, slot: ConnectionSlot, time_limit: float) -> None:
        self.time_limit = time_limit
        self.at = inf  # by `monotonic`, once it has started
        self._slot = slot
        self._made_at = monotonic()

    @property
    def age(self) -> float:
        return monotonic() - self._made_at

    @property
    def has_passed(self) -> bool:
        return monotonic() > self.at

    def start(self) -> None:
        """Call it again when the slot has a new connection; the time goes on running."""
        if self.at == inf:
            self._slot.overdue_at = self.at = monotonic() + self.time_limit
        if connection := self._slot.connection:
            connection.deadline, connection.time_limit = self.at, self.time_limit

    def stop(self) -> None:
        self._slot.overdue_at = None
        if connection := self._slot.connection:
            connection.deadline = None

    def is_waiting_on_database(self) -> bool:
        connection = self._slot.connection
        return connection is not None and connection.waiting_since is not None
