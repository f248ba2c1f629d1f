"""One of a worker's threads or tasks: it claims when nobody else is, and processes what was claimed."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING

from relayer_sagas.base.errors import DatabaseUnavailableError
from relayer_sagas.storage.queue import claims
from relayer_sagas.storage.records import Row
from relayer_sagas.storage.slot import Link
from relayer_sagas.worker.backlog import subjects_of

if TYPE_CHECKING:
    from relayer_sagas.worker.supervisor import Supervisor

logger = logging.getLogger("relayer_sagas")

_BACKOFF_SECONDS = (0.05, 2.0)
_KEEP_CONNECTION_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class Work:
    rows: list[Row]
    subjects: set[str]
    started: float


class Lane:
    def __init__(self, worker: "Supervisor", first: Callable[[Link], None] | None = None) -> None:
        self.link = Link(worker.database)
        self.link.successor = worker.backlog if worker.database.is_postgres else None
        self.work: Work | None = None
        self.is_abandoned = False
        self._worker = worker
        self._first = first
        self._lock = threading.Lock()
        self._wake_up = worker.runtime.event()
        self.job = worker.runtime.spawn(self._run, "relayer-lane")

    def abandon(self, work: Work) -> bool:
        """Take this work from a lane that is stuck in it. The lane ends if its handler ever returns."""
        with self._lock:
            self.is_abandoned = self.work is work
            return self.is_abandoned

    def _run(self) -> None:
        worker, backoff = self._worker, _BACKOFF_SECONDS[0]
        with self.link:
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
                self.link.release()
                worker.stopped.wait(backoff)
                backoff = min(backoff * 2, _BACKOFF_SECONDS[1])

    def _step(self) -> None:
        worker, backlog = self._worker, self._worker.backlog
        if self._first:
            first, self._first = self._first, None
            with Link(worker.database, worker.side_engine) as link:
                first(link)
        rows = backlog.next(self._wake_up)
        if rows is True:
            backlog.claim(self.link)
            worker.note_contact()
        elif rows:
            self._process(Work(rows, subjects_of(rows), monotonic()))
        elif not worker.is_stopping and not self._wake_up.wait(
            _KEEP_CONNECTION_SECONDS if self.link.connection else None
        ):
            self.link.release()

    def _process(self, work: Work) -> None:
        worker, backlog = self._worker, self._worker.backlog
        self.work = work
        try:
            if backlog.is_deep:
                claims.refresh_plans(self.link)
            backlog.processors[work.rows[0].consumer].process(self.link, work.rows, worker.settings.lease)
        except BaseException as error:
            if isinstance(error, DatabaseUnavailableError) or not isinstance(error, Exception):
                backlog.give_back(work.rows)
            raise
        finally:
            with self._lock:
                self.work = None
                if not self.is_abandoned:
                    backlog.finish(work.rows, work.subjects, monotonic() - work.started)
