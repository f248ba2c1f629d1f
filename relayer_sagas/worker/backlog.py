"""The rows that a worker has claimed and not yet started, and whose turn it is to claim more."""

import threading
from collections.abc import Mapping
from time import monotonic

from relayer_sagas.base.runtime import Event, Runtime
from relayer_sagas.delivery.registry import Processor
from relayer_sagas.storage.records import ClaimRequest, QueuedMessage
from relayer_sagas.storage.slot import ConnectionSlot

# A claim is for about this much work, so that quick handlers share its cost and slow ones leave the rest to others.
_CLAIM_SECONDS = 0.25
_NOTICE_SECONDS = 0.2  # before running what was taken over, so that a live worker can still record its failure
_LARGEST_CLAIM = 128
_MOST_WAITING = 256  # rows that wait for a busy saga do not stop the claiming of others until there are this many


class Backlog:
    def __init__(
        self,
        processors: Mapping[str, Processor],
        concurrency: int,
        lease: float,
        *,
        is_told: bool,
        runtime: Runtime | None,
    ) -> None:
        """`is_told`: `want` is called for whatever a delivery makes due. With no `runtime`, it never waits."""
        self._runtime = runtime
        self._is_told = is_told
        self.processors = processors
        self.is_deep = False  # whether the last claim left more behind
        self._concurrency = concurrency
        self._lease = lease
        self._lock = threading.Lock()
        self._waiting: dict[QueuedMessage, float] = {}  # in order, each with when it was claimed
        self._returned: list[QueuedMessage] = []
        self._busy: set[str] = set()
        self._has_suspect = False
        self._is_wanted = True
        self._is_claiming = False
        self._idle: list[Event] = []
        self._turn = 0
        self._seconds_each = _CLAIM_SECONDS

    def want(self) -> None:
        """There may be something to claim."""
        with self._lock:
            self._is_wanted = True
            if not self._is_claiming:
                self._wake_one()

    def next(self, wake_up: Event | None) -> list[QueuedMessage] | bool:
        """Rows to process, or True if the caller must now `claim`, or False if it should wait for `wake_up`."""
        with self._lock:
            if wake_up in self._idle:
                self._idle.remove(wake_up)
            rows = self._take()
            may_claim = self._is_wanted and not self._is_claiming and len(self._waiting) < _MOST_WAITING
            if rows:
                if may_claim or any(self._is_free(row) for row in self._waiting):
                    self._wake_one()
                return rows
            if may_claim:
                self._is_wanted, self._is_claiming = False, True
                return True
            if wake_up is not None:
                wake_up.clear()
                self._idle.append(wake_up)
            return False

    def claim(self, slot: ConnectionSlot) -> None:
        size = int(self._concurrency * _CLAIM_SECONDS / self._seconds_each)
        size = max(self._concurrency, min(size, _LARGEST_CLAIM))
        # Rotated, because the first in turn are served first when there are more consumers than rows to claim.
        self._turn += 1
        names = [name for name, each in self.processors.items() if not each.is_paused]
        first = self._turn % len(names) if names else 0
        quotas = {name: max(size, self.processors[name].batch_size) for name in names[first:] + names[:first]}
        rows: list[QueuedMessage] = []
        found = size if quotas else 0
        try:
            if quotas:
                rows, found = slot.database.dialect.claim(slot, ClaimRequest(quotas, max(quotas.values()), self._lease))
            if self._runtime and any(row.starts is not None for row in rows):
                self._runtime.sleep(min(_NOTICE_SECONDS, self._lease / 4))
        finally:
            with self._lock:
                self._waiting.update(dict.fromkeys(rows, monotonic()))
                self._is_claiming = False
                self.is_deep = found >= size
                self._is_wanted = self._is_wanted or self.is_deep

    def finish(self, rows: list[QueuedMessage], saga_ids: set[str], seconds: float) -> None:
        with self._lock:
            self._busy -= saga_ids
            if rows[0].starts is not None:
                self._has_suspect = False
            self._seconds_each += (max(seconds / len(rows), 1e-6) - self._seconds_each) * 0.3
            # What it sent or woke is announced, but not the next of an order group.
            self._is_wanted = self._is_wanted or not self._is_told or any(row.order_group for row in rows)

    def lease_for(self, consumer: str) -> float | None:
        """A send is taken over only when nothing else can be due, so it overtakes nothing."""
        is_idle = not (self._waiting or self._is_wanted or self._is_claiming)
        return (
            self._lease if is_idle and consumer in self.processors and not self.processors[consumer].is_paused else None
        )

    def adopt(self, row: QueuedMessage) -> None:
        with self._lock:
            self._waiting[row] = monotonic()

    def give_back(self, rows: list[QueuedMessage]) -> None:
        with self._lock:
            self._returned += rows

    def expire(self, age: float) -> bool:
        """Give back the rows that have waited this long. Returns whether any are to be released."""
        with self._lock:
            before = monotonic() - age
            for row in [row for row, claimed_at in self._waiting.items() if claimed_at <= before]:
                del self._waiting[row]
                self._returned.append(row)
            return bool(self._returned)

    def take_returned(self) -> list[QueuedMessage]:
        with self._lock:
            rows, self._returned = self._returned, []
            return rows

    def wake_all(self) -> None:
        with self._lock:
            while self._idle:
                self._wake_one()

    def _wake_one(self) -> None:
        if self._idle:
            self._idle.pop().set()

    def _is_free(self, row: QueuedMessage) -> bool:
        # Rows that may have killed a worker run one at a time, so that a death is laid to the right one.
        return row.saga_id not in self._busy and not (self._has_suspect and row.starts is not None)

    def _take(self) -> list[QueuedMessage]:
        first = next((row for row in self._waiting if self._is_free(row)), None)
        if first is None:
            return []
        rows, size = [first], self.processors[first.consumer].batch_size
        if first.starts is not None:
            self._has_suspect = True
        elif size > 1:
            fellows = (row for row in self._waiting if row.consumer == first.consumer and row.starts is None)
            rows = [row for row in fellows if self._is_free(row)][:size]
        for row in rows:
            del self._waiting[row]
        self._busy |= saga_ids_of(rows)
        return rows


def saga_ids_of(rows: list[QueuedMessage]) -> set[str]:
    return {row.saga_id for row in rows if row.saga_id is not None}
