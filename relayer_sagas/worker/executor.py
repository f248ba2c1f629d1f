"""One of a worker's threads or tasks: it claims when nobody else is, and processes what was claimed."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import inf
from time import monotonic

from relayer_sagas.base.errors import ConfigurationError, DatabaseUnavailableError
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery.lost_connections import LOSSES_ALLOWED
from relayer_sagas.delivery.registry import Processor
from relayer_sagas.storage.queue import bodies
from relayer_sagas.storage.records import ClaimRequest, QueuedMessage
from relayer_sagas.storage.slot import ConnectionSlot
from relayer_sagas.worker.shared import Shared

logger = logging.getLogger("relayer_sagas")

_BACKOFF_SECONDS = (0.05, 2.0)
_KEEP_CONNECTION_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class Work:
    rows: list[QueuedMessage]
    saga_ids: set[str]
    started: float
    error: BaseException | None = None  # once it has outlasted its time limit: the failure to record
    hung_follow_ups: int = 0  # how often the application's code has hung while that was recorded


def process(
    slot: ConnectionSlot, processor: Processor, rows: list[QueuedMessage], lease: float
) -> Sequence[Outcome | None]:
    """Read the bodies that were too large to wait in memory, and hand the rows over."""
    rows = bodies.load(slot.database.tables, slot, rows, inf)
    return processor.process(slot, rows, lease) if rows else ()


class Executor:
    def __init__(self, worker: Shared, overrun: Work | None = None) -> None:
        """With `overrun`, it only records that work's failure, on a connection that no stuck handler can hold."""
        self.slot = ConnectionSlot(worker.database, worker.side_engine if overrun else None)
        self.slot.handoff = worker.backlog if worker.database.dialect.reports_wakes and not overrun else None
        self.work: Work | None = None
        self.is_abandoned = False
        self._worker = worker
        self._lock = threading.Lock()
        self._wake_up = worker.runtime.event()
        self.job = worker.runtime.spawn(partial(self._record, overrun) if overrun else self._run, "relayer-executor")

    def abandon(self, work: Work) -> bool:
        """Take this work from an executor that is stuck in it. It ends if its handler ever returns."""
        with self._lock:
            self.is_abandoned = self.slot.is_retired = self.work is work
            return self.is_abandoned

    def _run(self) -> None:
        worker, backoff = self._worker, _BACKOFF_SECONDS[0]
        with self.slot:
            while not worker.is_stopping and not self.is_abandoned:
                try:
                    self._step()
                    backoff = _BACKOFF_SECONDS[0]
                    continue
                except Exception as error:
                    if self.is_abandoned:
                        return
                    self._report(error)
                self.slot.release()
                worker.stopped.wait(backoff)
                backoff = min(backoff * 2, _BACKOFF_SECONDS[1])

    def _record(self, work: Work) -> None:
        try:
            with self.slot, self._busy_with(work):
                # In a batch the blame is unclear. Its claims are left to expire, and then its rows run one at a time.
                if work.error is not None and len(work.rows) == 1:
                    processor = self._worker.backlog.processors[work.rows[0].consumer]
                    is_last_resort = work.hung_follow_ups >= LOSSES_ALLOWED
                    processor.fail(self.slot, work.rows[0], work.error, skip_user_code=is_last_resort)
        except Exception as error:
            if not self.is_abandoned:
                self._report(error)

    def _report(self, error: Exception) -> None:
        worker = self._worker
        is_outage = isinstance(error, DatabaseUnavailableError)
        is_refusal = self.slot.is_refusal(error) if is_outage else isinstance(error, ConfigurationError)
        if is_refusal and not worker.database.can_deliver:
            worker.wrong_set_up = error
        elif isinstance(error, DatabaseUnavailableError):
            worker.note_outage(error)
        else:
            message = "The worker hit an unexpected error. What it had claimed runs when its lease ends."
            logger.error(message, exc_info=error)

    def _step(self) -> None:
        worker, backlog = self._worker, self._worker.backlog
        rows = backlog.next(self._wake_up)
        if isinstance(rows, ClaimRequest):
            backlog.claim(self.slot, rows)
            worker.note_contact()
        elif rows:
            self._process(Work(rows, backlog.turns_of(rows), monotonic()))
        elif not worker.is_stopping and not self._wake_up.wait(
            _KEEP_CONNECTION_SECONDS if self.slot.connection else None
        ):
            self.slot.release()

    def _process(self, work: Work) -> None:
        worker, backlog = self._worker, self._worker.backlog
        with self._busy_with(work):
            try:
                if backlog.is_deep:
                    worker.database.dialect.refresh_plans(self.slot)
                process(self.slot, backlog.processors[work.rows[0].consumer], work.rows, worker.settings.lease)
            except BaseException as error:
                is_unfinished = isinstance(error, DatabaseUnavailableError) or not isinstance(error, Exception)
                if is_unfinished and not self.is_abandoned:
                    backlog.give_back(work.rows)
                raise

    @contextmanager
    def _busy_with(self, work: Work) -> Iterator[None]:
        self.work = work
        try:
            yield
        finally:
            with self._lock:
                self.work = None
                if not self.is_abandoned:
                    self._worker.backlog.finish(work.rows, work.saga_ids, monotonic() - work.started)
