"""How far a Kafka partition may be committed while its messages finish out of order."""

from collections import deque


class Offsets:
    """The offsets read from one partition during one assignment. They may have gaps."""

    def __init__(self) -> None:
        self.committed: int | None = None
        self.finished: int | None = None
        """The offset to commit: every message before it is acknowledged."""
        self._running: deque[int] = deque()
        self._acknowledged: set[int] = set()

    def start(self, offset: int) -> None:
        self._running.append(offset)

    def acknowledge(self, offset: int) -> None:
        self._acknowledged.add(offset)
        while self._running and self._running[0] in self._acknowledged:
            self._acknowledged.remove(self._running[0])
            self.finished = self._running.popleft() + 1
