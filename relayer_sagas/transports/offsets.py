"""How far a Kafka partition may be committed while its messages finish out of order."""

from collections import deque


class Offsets:
    """The offsets read from one partition during one assignment. They may have gaps."""

    def __init__(self) -> None:
        self.read = 0
        self.finished: int | None = None
        """The offset to commit: every message before it is acknowledged."""
        self._running: deque[int] = deque()
        self._acknowledged: set[int] = set()
        self._uncommitted: deque[int] = deque()

    @property
    def uncommitted(self) -> int:
        """How many messages would be read again if this process died now."""
        return len(self._uncommitted)

    @property
    def committable(self) -> int:
        return len(self._uncommitted) - len(self._running)

    def start(self, offset: int) -> None:
        self.read += 1
        self._running.append(offset)
        self._uncommitted.append(offset)

    def acknowledge(self, offset: int) -> None:
        self._acknowledged.add(offset)
        while self._running and self._running[0] in self._acknowledged:
            self._acknowledged.remove(self._running[0])
            self.finished = self._running.popleft() + 1

    def committed(self, offset: int) -> None:
        while self.committable and self._uncommitted[0] < offset:
            self._uncommitted.popleft()
