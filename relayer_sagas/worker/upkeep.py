"""A worker's database work beside its deliveries, on two connections that are not from the application's pool."""

import logging
import threading
from collections.abc import Iterable
from time import monotonic

from relayer_sagas.base.errors import DatabaseUnavailableError
from relayer_sagas.delivery import telemetry
from relayer_sagas.storage.connection import WatchedConnection
from relayer_sagas.storage.queue import inbox, outbox, usage
from relayer_sagas.storage.slot import ConnectionSlot
from relayer_sagas.worker.sampling import sample_queues
from relayer_sagas.worker.shared import Shared

logger = logging.getLogger("relayer_sagas")

_PURGE_SECONDS = 60.0
_PURGE_ROWS = 1000
_PAUSE_SECONDS = 0.5
_PATROL_SECONDS = 5.0


class Housekeeper:
    """Releases claims, passes notifications on, checks on quiet connections, its own and others', and purges."""

    def __init__(self, worker: Shared) -> None:
        self.slot = ConnectionSlot(worker.database, worker.side_engine)
        self._worker = worker
        self._wake_up = worker.runtime.event()
        self._lock = threading.Lock()
        self._announced: set[str] = set()
        self._quiet: dict[WatchedConnection, float] = {}
        self._purge_at = self._sample_at = self._replaced_at = 0.0
        self._patrol_at = monotonic() + _PATROL_SECONDS
        self._is_ending = False
        self.job = worker.runtime.spawn(self._run, "relayer-housekeeper")

    def wake(self) -> None:
        self._wake_up.set()

    def announce(self, consumers: Iterable[str]) -> None:
        with self._lock:
            self._announced.update(consumers)
        self.wake()

    def check_on(self, connection: WatchedConnection, waiting_since: float) -> None:
        """Whatever silenced that one may have silenced upkeep's own, even in mid-statement, so it asks on a new one."""
        with self._lock:
            if waiting_since > self._replaced_at:
                self._replaced_at = monotonic()
                if own := self.slot.connection:
                    own.sever(silent=True)
            self._quiet[connection] = waiting_since
        self.wake()

    def end(self) -> None:
        """Make one last round."""
        self._is_ending = True
        self.wake()

    def _run(self) -> None:
        with self.slot:
            while True:
                is_last = self._is_ending
                self._wake_up.clear()
                try:
                    self._round()
                    pause = min(self._purge_at, self._sample_at, self._patrol_at) - monotonic()
                except Exception as error:
                    if not isinstance(error, DatabaseUnavailableError):
                        logger.exception("The worker's upkeep failed, and is tried again shortly.")
                    self.slot.release()
                    self._purge_at, pause = monotonic() + _PURGE_SECONDS, _PAUSE_SECONDS
                if is_last:
                    return
                if not self._is_ending:
                    self._wake_up.wait(max(pause, 0.01))

    def _round(self) -> None:
        worker, database = self._worker, self._worker.database
        with self._lock:
            quiet, self._quiet = self._quiet, {}
        for watched, since in quiet.items():
            self._check_on(watched, since)
        if monotonic() >= self._patrol_at:  # first, since what follows may wait for such a transaction's locks
            self._patrol_at = monotonic() + _PATROL_SECONDS
            if not worker.is_stopping and (count := database.dialect.end_silent(self.slot)):
                logger.warning("%d transaction(s) of a worker that had fallen silent were ended.", count)
        if returned := worker.backlog.take_returned():
            try:
                with self.slot.transaction() as connection:
                    outbox.release(database.tables, connection, returned)
            except DatabaseUnavailableError:
                worker.backlog.give_back(returned)
                raise
            with self._lock:
                self._announced.update(row.consumer for row in returned)
            worker.backlog.want()
        with self._lock:
            announced, self._announced = self._announced, set()
        if announced and database.dialect.can_notify:
            with self.slot.transaction() as connection:
                database.dialect.notify(connection, announced)
        if not database.is_checked:  # it was out when the worker started
            self._purge_at = self._sample_at = monotonic() + _PAUSE_SECONDS
        elif worker.is_stopping:
            self._purge_at = monotonic() + _PURGE_SECONDS
        elif monotonic() >= self._purge_at:
            with self.slot.transaction() as connection:
                now = database.now(connection)
                before = now - worker.environment.inbox_retention
                if database.dialect.lane_rules:
                    usage.purge(database.tables, connection, now)
                is_done = inbox.purge(database.tables, connection, before, _PURGE_ROWS) < _PURGE_ROWS
                is_done &= database.dialect.forget_names(connection, _PURGE_ROWS) < _PURGE_ROWS
            self._purge_at = monotonic() + (_PURGE_SECONDS if is_done else 0.0)
        if monotonic() >= self._sample_at:
            self._sample_at = monotonic() + telemetry.SAMPLE_SECONDS
            if not worker.is_stopping:
                sample_queues(self.slot, worker.backlog.processors)

    def _check_on(self, watched: WatchedConnection, since: float) -> None:
        """A slow statement and a dead network look the same from the client. The server knows which it is."""
        backend, dialect = watched.backend, self._worker.database.dialect
        if backend is None:
            return
        try:
            with self.slot.transaction() as connection:
                if dialect.is_working(connection, backend) or watched.waiting_since != since:
                    return
                watched.sever(silent=True)
                dialect.terminate(connection, backend)
        except DatabaseUnavailableError:
            # Perhaps it was this connection that went silent with the other; a new one is tried next.
            self.check_on(watched, since)
            raise


class Listener:
    """Hears the database's notifications. Without them the worker is as correct, and only waits for its next poll."""

    def __init__(self, worker: Shared) -> None:
        self.slot = ConnectionSlot(worker.database, worker.side_engine)
        self._worker = worker
        self.job = worker.runtime.spawn(self._run, "relayer-listener")

    def _run(self) -> None:
        worker = self._worker
        while not worker.is_stopping:
            try:
                worker.database.dialect.listen(self.slot, worker.runtime, worker.hear, lambda: not worker.is_stopping)
                return
            except Exception as error:
                logger.debug("Not listening for notifications for now; polling goes on. %r", error)
            finally:
                if self.slot.connection:
                    self.slot.connection.severed = True  # it must not go back to a pool still listening
                self.slot.release()
            worker.stopped.wait(_PAUSE_SECONDS)
