"""What a free thread or task does next: run which of the claimed rows, claim for whom, or wait.

It serves the consumer that has the fewest threads, and of those the one that has had the least time. That consumer's
oldest row whose saga is not busy starts. If it has none, the thread claims for it, skipping sagas that have a queue.
Sagas that keep coming back in a deep backlog share that consumer's time equally with all its others.
"""

import threading
from collections.abc import Mapping
from time import monotonic

from relayer_sagas.base.runtime import Event, Runtime
from relayer_sagas.delivery.registry import Processor
from relayer_sagas.storage.records import Claimed, ClaimRequest, QueuedMessage
from relayer_sagas.storage.slot import ConnectionSlot
from relayer_sagas.worker.shares import Share

_NOTICE_SECONDS = 0.4  # before running what was taken over, so that a live worker can still renew it, or record it
_BETWEEN_CLAIMS = 0.05  # while there is quick work to do, so that a trickle for one consumer is not claimed row by row
_LARGEST_WAITING_BODY = 2**16  # a larger one is read when its turn comes


class Backlog:
    def __init__(
        self,
        processors: Mapping[str, Processor],
        concurrency: int,
        lease: float,
        *,
        is_told: bool,
        runtime: Runtime | None,
        has_one_writer: bool = False,
    ) -> None:
        """`is_told`: `want` is called for whatever a delivery makes due. With no `runtime`, it never waits.

        `has_one_writer`: all rows take turns, but for those that `runs_beside`.
        """
        self._has_one_writer, self._is_writing = has_one_writer, False
        self._runtime = runtime
        self._is_told = is_told
        self.processors = processors
        self.is_deep = False  # whether the last claim left more behind
        self._lease = lease
        self._lock = threading.Lock()
        self._shares = {
            name: Share(processor, concurrency, rotates=bool(runtime)) for name, processor in processors.items()
        }
        self._active = dict(self._shares)  # all that are not idle
        self._least_spent = 0.0  # a consumer that was idle starts from here, and so saves up no time
        self._returned: list[QueuedMessage] = []
        self._busy: set[str] = set()
        self._has_suspect = False
        self._is_claiming = False
        self._claimed_at = 0.0
        self._idle: list[Event] = []

    def want(self, consumer: str | None = None, *, is_urgent: bool = False) -> None:
        """There may be something to claim for this consumer, or for any."""
        with self._lock:
            self._want(consumer, is_urgent=is_urgent)
            if not self._is_claiming:
                self._wake_one()

    def next(self, wake_up: Event | None) -> list[QueuedMessage] | ClaimRequest | None:
        """Rows to process, or a request that the caller must now `claim`, or None if it should wait for `wake_up`."""
        with self._lock:
            if wake_up in self._idle:
                self._idle.remove(wake_up)
            runnable, wanting = self._survey()
            share = min(runnable, key=self._rank, default=None)
            if wanting and (share is None or self._claims_first(wanting, share)):
                if share:
                    self._wake_one()
                return self._plan(wanting)
            if share:
                rows = self._start(share, runnable[share])
                if self._idle and any(self._survey()):
                    self._wake_one()
                return rows
            if wake_up is not None:
                wake_up.clear()
                self._idle.append(wake_up)
            return None

    def claim(self, slot: ConnectionSlot, request: ClaimRequest) -> None:
        claimed, began = Claimed([], request.quotas), monotonic()  # if it fails, all are still wanted
        try:
            slot.ensure_deliverable()
            claimed = slot.database.dialect.claim(slot, request)
            if self._runtime and any(row.starts is not None for row in claimed.rows):
                self._runtime.sleep(min(_NOTICE_SECONDS, self._lease / 3))
        finally:
            with self._lock:
                self._is_claiming, self._claimed_at, self.is_deep = False, monotonic(), False
                for row in claimed.rows:
                    self._adopt(row)
                is_full = sum(claimed.found.values()) >= request.limit
                for name, quota in request.quotas.items():
                    share = self._shares[name]
                    if has_more := name in claimed.found and (is_full or claimed.found[name] >= quota):
                        self._active[name] = share
                        share.is_wanted = share.is_deep = self.is_deep = True
                    rows = [row for row in claimed.rows if row.consumer == name]
                    share.note_claim(rows, self._claimed_at - began, has_more=has_more)
                if request.skip:
                    self._shares[next(iter(request.quotas))].note_skip(request.skip, claimed)

    def turns_of(self, rows: list[QueuedMessage]) -> set[str]:
        """The sagas that these rows keep busy."""
        return set() if self._runs_beside(rows[0]) else {row.saga_id for row in rows if row.saga_id is not None}

    def finish(self, rows: list[QueuedMessage], saga_ids: set[str], seconds: float) -> None:
        with self._lock:
            self._busy -= saga_ids
            self._is_writing = self._is_writing and self._runs_beside(rows[0])
            if rows[0].starts:
                self._has_suspect = False
            self._shares[rows[0].consumer].finish(len(rows), saga_ids, seconds)
            # What it sent or woke is announced, but not the next of an order group, nor a share that it has left.
            if not self._is_told:
                self._want(None, is_urgent=(rows[0].priority or 0) > 0)
            elif any(row.order_group for row in rows) or self.processors[rows[0].consumer].gate:
                self._want(rows[0].consumer)

    def lease_for(self, consumer: str) -> float | None:
        """A send is taken over only when nothing else can be due, so it overtakes nothing."""
        is_idle = not self._is_claiming and all(share.is_idle for share in tuple(self._active.values()))
        processor = self.processors.get(consumer)
        is_served = processor is not None and not (processor.is_paused or processor.gate)
        return self._lease if is_idle and is_served else None

    def adopt(self, row: QueuedMessage) -> None:
        with self._lock:
            self._adopt(row)

    def give_back(self, rows: list[QueuedMessage]) -> None:
        with self._lock:
            self._returned += rows

    def expire(self, age: float) -> bool:
        """Give back the rows that have waited this long. Returns whether any are to be released."""
        with self._lock:
            before = monotonic() - age
            for share in self._active.values():
                self._returned += share.give_up(before)
            return bool(self._returned)

    def take_returned(self) -> list[QueuedMessage]:
        with self._lock:
            rows, self._returned = self._returned, []
            return rows

    def wake_all(self) -> None:
        with self._lock:
            while self._idle:
                self._wake_one()

    def _want(self, consumer: str | None, *, is_urgent: bool = False) -> None:
        for name in self._shares if consumer is None else (consumer,):
            share = self._active[name] = self._shares[name]
            share.want(is_urgent=is_urgent)

    def _adopt(self, row: QueuedMessage) -> None:
        share = self._active[row.consumer] = self._shares[row.consumer]
        share.add(row)

    def _wake_one(self) -> None:
        if self._idle:
            self._idle.pop().set()

    def _runs_beside(self, row: QueuedMessage) -> bool:
        return self.processors[row.consumer].runs_beside(row)

    def _is_free(self, row: QueuedMessage) -> bool:
        # Rows that were running at a second death run one at a time, so that the next is laid to the right one.
        is_busy = (self._is_writing or row.saga_id in self._busy) and not self._runs_beside(row)
        return not (is_busy or (self._has_suspect and row.starts))

    def _rank(self, share: Share) -> tuple[int, float]:
        return share.running, max(share.spent, self._least_spent)

    def _survey(self) -> tuple[dict[Share, QueuedMessage], list[Share]]:
        """The consumers that have a row to start, each with the first; and those that a claim could give one."""
        runnable, wanting = {}, []
        for name, share in tuple(self._active.items()):
            if first := share.first(self._is_free):
                runnable[share] = first
            elif not self._is_claiming and share.may_claim():
                wanting.append(share)
            elif share.is_idle:
                del self._active[name]
        return runnable, wanting

    def _claims_first(self, wanting: list[Share], runnable: Share) -> bool:
        is_quick = runnable.seconds_each * runnable.processor.batch_size < _BETWEEN_CLAIMS
        if (
            is_quick
            and not any(share.is_urgent for share in wanting)
            and monotonic() - self._claimed_at < _BETWEEN_CLAIMS
        ):
            return False
        return min(map(self._rank, wanting)) < self._rank(runnable)

    def _plan(self, wanting: list[Share]) -> ClaimRequest:
        wanting.sort(key=self._rank)
        crowded = wanting[0].crowded()
        goes_alone = crowded or wanting[0].turns
        shares = wanting[:1] if goes_alone else [share for share in wanting if not (share.crowded() or share.turns)]
        quotas = {share.processor.name: share.quota for share in shares}
        skips = [share.begin_claim(crowded) for share in shares]
        self._is_claiming, limit = True, max(len(quotas), *quotas.values())
        return ClaimRequest(quotas, limit, self._lease, skips[0], _LARGEST_WAITING_BODY, shares[0].turns)

    def _start(self, share: Share, first: QueuedMessage) -> list[QueuedMessage]:
        share.spent = self._least_spent = max(share.spent, self._least_spent)
        rows = share.take(first, self._is_free)
        self._has_suspect |= bool(first.starts)
        self._busy |= self.turns_of(rows)
        self._is_writing |= self._has_one_writer and not self._runs_beside(first)
        return rows
