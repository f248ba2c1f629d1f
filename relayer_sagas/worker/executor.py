"""One of a worker's threads or tasks: it claims when nobody else is, and processes what was claimed."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from relayer_sagas.base.errors import DatabaseUnavailableError
from relayer_sagas.storage.records import QueuedMessage
from relayer_sagas.storage.slot import ConnectionSlot
from relayer_sagas.worker.backlog import saga_ids_of
from relayer_sagas.worker.shared import Shared

logger = logging.getLogger("relayer_sagas")

_BACKOFF_SECONDS = (0.05, 2.0)
_KEEP_CONNECTION_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class Work:
    rows: list[QueuedMessage]
    saga_ids: set[str]
    started: float


class Executor:
    def __init__(self, worker: Shared, first: Callable[[ConnectionSlot], None] | None = None) -> None:
        self.slot = ConnectionSlot(worker.database)
        self.slot.handoff = worker.backlog if worker.database.dialect.reports_wakes else None
        self.work: Work | None = None
        self.is_abandoned = False
        self._worker = worker
        self._first = first
        self._lock = threading.Lock()
        self._wake_up = worker.runtime.event()
        self.job = worker.runtime.spawn(self._run, "relayer-executor")

    def abandon(self, work: Work) -> bool:
        """Take this work from an executor that is stuck in it. It ends if its handler ever returns."""
        with self._lock:
            self.is_abandoned = self.work is work
            return self.is_abandoned

    def _run(self) -> None:
        worker, backoff = self._worker, _BACKOFF_SECONDS[0]
        with self.slot:
            while not worker.is_stopping and not self.is_abandoned:
                try:
                    self._step()
                    backoff = _BACKOFF_SECONDS[0]
                    continue
                except DatabaseUnavailableError as error:
                    worker.note_outage(error)
                except Exception:
                    logger.exception(
                        "The worker hit an unexpected error. What it had claimed runs when its lease ends."
                    )
                self.slot.release()
                worker.stopped.wait(backoff)
                backoff = min(backoff * 2, _BACKOFF_SECONDS[1])

    def _step(self) -> None:
        worker, backlog = self._worker, self._worker.backlog
        if self._first:
            first, self._first = self._first, None
            with ConnectionSlot(worker.database, worker.side_engine) as slot:
                first(slot)
        rows = backlog.next(self._wake_up)
        if rows is True:
            backlog.claim(self.slot)
            worker.note_contact()
        elif rows:
            self._process(Work(rows, saga_ids_of(rows), monotonic()))
        elif not worker.is_stopping and not self._wake_up.wait(
            _KEEP_CONNECTION_SECONDS if self.slot.connection else None
        ):
            self.slot.release()

    def _process(self, work: Work) -> None:
        worker, backlog = self._worker, self._worker.backlog
        self.work = work
        try:
            if backlog.is_deep:
                worker.database.dialect.refresh_plans(self.slot)
            backlog.processors[work.rows[0].consumer].process(self.slot, work.rows, worker.settings.lease)
        except BaseException as error:
            if isinstance(error, DatabaseUnavailableError) or not isinstance(error, Exception):
                backlog.give_back(work.rows)
            raise
        finally:
            with self._lock:
                self.work = None
                if not self.is_abandoned:
                    backlog.finish(work.rows, work.saga_ids, monotonic() - work.started)
