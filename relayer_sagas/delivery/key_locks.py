"""One delivery at a time for each saga, within a process. It only saves conflicts; the version check is the guard."""

import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from time import monotonic

from relayer_sagas.base.runtime import Event, Runtime


@dataclass(slots=True, eq=False)
class _Turn:
    key: str
    deadline: float
    event: Event | None = None


class KeyLocks:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._lock = threading.Lock()
        self._queues: dict[str, deque[_Turn]] = {}  # the holder, then who waits; an idle key has no entry

    def enter(self, keys: Iterable[str], patience: float) -> list[_Turn]:
        """Wait for each key, in one fixed order. A holder is waited for until it has had the key for `patience` s."""
        turns: list[_Turn] = []
        try:
            for key in sorted(keys):
                turn = _Turn(key, monotonic() + patience)
                with self._lock:
                    turns.append(turn)
                    queue = self._queues.setdefault(key, deque())
                    if queue:
                        turn.event = self._runtime.event()
                    queue.append(turn)
                while turn.event and not turn.event.wait(max(0.0, queue[0].deadline - monotonic())):
                    with self._lock:
                        if queue[0] is not turn and queue[0].deadline <= monotonic():
                            self._remove(queue[0], patience)
        except BaseException:
            self.leave(turns, patience)
            raise
        return turns

    def leave(self, turns: list[_Turn], patience: float) -> None:
        with self._lock:
            for turn in turns:
                self._remove(turn, patience)

    def _remove(self, turn: _Turn, patience: float) -> None:
        queue = self._queues.get(turn.key)
        if not queue or turn not in queue:
            return
        was_holder = queue[0] is turn
        queue.remove(turn)
        if not queue:
            del self._queues[turn.key]
        elif was_holder and queue[0].event:
            queue[0].deadline = monotonic() + patience
            queue[0].event.set()
