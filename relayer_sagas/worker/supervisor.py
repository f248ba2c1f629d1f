"""A worker's own loop. It does no I/O, so that nothing can keep it from polling, watching the others, or stopping."""

import heapq
import logging
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from relayer_sagas.base.errors import ConfigurationError, DatabaseUnavailableError, TimeLimitError
from relayer_sagas.storage.slot import Link
from relayer_sagas.worker.backlog import Backlog
from relayer_sagas.worker.executor import Lane, Work
from relayer_sagas.worker.settings import Settings, check_pool, choose_processors
from relayer_sagas.worker.upkeep import Housekeeper, Listener

if TYPE_CHECKING:
    from relayer_sagas.app.relayer import BaseRelayer

logger = logging.getLogger("relayer_sagas")

SILENCE_SECONDS = 10.0  # a call to PostgreSQL that has no answer for this long is looked into
_TICK_SECONDS = 0.25
_LONGEST_WAIT_SECONDS = 2.0  # a claimed row that has not started by then goes back, for other workers
_ANSWER_SECONDS = 1.0  # how long past its statement timeout the server may take to say so
_LAST_ROUND_SECONDS = 2.0
_MOST_STUCK = 64

_registry_lock = threading.Lock()


@dataclass(frozen=True)
class Vitals:
    """Times are those of `time.monotonic()`."""

    is_running: bool
    ticked_at: float  # when the supervisor last went round
    outage: DatabaseUnavailableError | None  # while the database is out
    lanes: int
    busy_lanes: int
    stuck_lanes: int  # handlers that outlasted their time limit and have not returned


class Supervisor:
    def __init__(self, app: "BaseRelayer", settings: Settings) -> None:
        self.app = app
        self.settings = settings
        self.runtime = app._runtime
        self.is_stopping = False
        self._is_started = False
        self._lanes: list[Lane] = []
        self._stuck: list[Lane] = []
        self._stop_services: list[Callable[[float], None]] = []
        self._expected: list[float] = []
        self._outage: DatabaseUnavailableError | None = None
        self._ticked_at = monotonic()
        self._thread: int | None = None

    def start(self) -> None:
        """Check the set-up, raising what is wrong with it, and start everything but `supervise`."""
        if self._is_started:
            raise ConfigurationError("A worker runs once. Make another with app.worker().")
        app, settings = self.app, self.settings
        self.database = database = app._database
        processors = choose_processors(app, settings.consumers)
        if not processors:
            raise ConfigurationError("The worker has no consumer or route to serve. Build one before starting it.")
        concurrency = settings.concurrency if database.is_postgres else 1
        check_pool(database, concurrency)
        database.is_checked = False
        with Link(database) as link:
            link.connect()
            with suppress(DatabaseUnavailableError):  # a pooled connection may date from before an outage
                app._check_schema(link)
            app._check_schema(link)
        self.backlog = Backlog(
            processors, concurrency, settings.lease, is_told=database.is_postgres, runtime=self.runtime
        )
        self.side_engine = database.side_engine()
        self.stopped, self._wake_up = self.runtime.event(), self.runtime.event()
        try:
            for name in processors:
                self._stop_services += [each.start(concurrency, draining=False) for each in app._services[name]]
        except BaseException:
            for stop in self._stop_services:
                stop(settings.stop_timeout)
            raise
        self._housekeeper = Housekeeper(self)
        self._listener = Listener(self) if database.is_postgres else None
        self._lanes = [Lane(self) for _ in range(concurrency)]
        self._is_started = True
        with _registry_lock:
            app._workers += (self,)
        logger.info("The worker is serving %s on %s, %d at a time.", ", ".join(processors), database.label, concurrency)

    def supervise(self) -> None:
        """Until told to stop; then stop, by the deadline."""
        self._thread, poll_at = threading.get_ident(), 0.0
        try:
            while not self.is_stopping:
                self._wake_up.clear()
                now = monotonic()
                if now >= poll_at or (self._expected and now >= self._expected[0]):
                    poll_at = now + self.settings.poll_interval
                    while self._expected and now >= self._expected[0]:
                        heapq.heappop(self._expected)
                    self.backlog.want()
                self._watch(now)
                if not self.is_stopping:
                    self._wake_up.wait(min(poll_at, now + _TICK_SECONDS, *self._expected[:1]) - now)
        finally:
            self._shut_down()

    def stop(self) -> None:
        self.is_stopping = True
        # A signal handler may have interrupted the supervisor inside the event's own lock. It sees the flag in a tick.
        if self._is_started and (self.runtime.is_async or threading.get_ident() != self._thread):
            self._wake_up.set()

    def hear(self, consumer: str | None) -> bool:
        """There is work for this consumer, or for any. Returns whether this worker serves it."""
        is_served = not self.is_stopping and (consumer is None or consumer in self.backlog.processors)
        if is_served:
            self.backlog.want()
        return is_served

    def announce(self, consumers: Iterable[str]) -> None:
        self._housekeeper.announce(consumers)

    def expect(self, delay: float) -> None:
        if delay < 2 * self.settings.poll_interval and len(self._expected) < 1000:
            heapq.heappush(self._expected, monotonic() + delay + 0.002)
            self._wake_up.set()

    def note_outage(self, error: DatabaseUnavailableError) -> None:
        if self._outage is None and not self.is_stopping:
            logger.warning("%s The worker keeps trying; no attempt is spent.", error)
        self._outage = error

    def note_contact(self) -> None:
        if self._outage is not None:
            self._outage = None
            logger.warning("The database is back.")

    def vitals(self) -> Vitals:
        busy = sum(lane.work is not None for lane in self._lanes)
        is_running = self._is_started and not self.is_stopping
        return Vitals(is_running, self._ticked_at, self._outage, len(self._lanes), busy, len(self._stuck))

    def _watch(self, now: float) -> None:
        self._ticked_at = now
        if self.backlog.expire(0.0 if self.is_stopping else min(self.settings.lease / 2, _LONGEST_WAIT_SECONDS)):
            self._housekeeper.wake()
        self._stuck = [lane for lane in self._stuck if lane.job.is_alive()]
        for index, lane in enumerate(self._lanes):
            work, overdue_at, connection = lane.work, lane.link.overdue_at, lane.link.connection
            # While it waits on the database, the database's own timeout will answer, or else it is an outage.
            is_in_code = connection is None or connection.waiting_since is None
            grace = _ANSWER_SECONDS / 2 if self.runtime.is_async else 0.0  # a coroutine is cancelled at its limit
            if work and overdue_at and now > overdue_at + grace and is_in_code:
                self._replace(index, work)
            elif not lane.job.is_alive() and not self.is_stopping:
                self._lanes[index] = Lane(self)
        if self.database.is_postgres:
            for part in (*self._lanes, self._housekeeper, self._listener):
                if part:
                    self._check_for_silence(part.link, now)

    def _replace(self, index: int, work: Work) -> None:
        """A thread cannot be interrupted, so one past its time limit is left behind, with nothing to commit."""
        lane = self._lanes[index]
        connection = lane.link.connection
        if connection is not None:
            connection.sever()
        if self.is_stopping or len(self._stuck) >= _MOST_STUCK or not lane.abandon(work):
            return
        self.runtime.cancel(lane.job)
        self._stuck.append(lane)
        self._lanes[index] = Lane(self, partial(self._record_overrun, work))

    def _record_overrun(self, work: Work, link: Link) -> None:
        try:
            # In a batch the blame is unclear. Its claims are left to expire, and then its rows run one at a time.
            if len(work.rows) == 1:
                error = TimeLimitError("The attempt outlasted its time limit, and its handler had not returned.")
                self.backlog.processors[work.rows[0].consumer].fail(link, work.rows[0], error)
        finally:
            self.backlog.finish(work.rows, work.subjects, monotonic() - work.started)

    def _check_for_silence(self, link: Link, now: float) -> None:
        since = link.opening.waiting_since
        if since is not None and now - since > SILENCE_SECONDS:
            logger.warning("A new connection has had no answer for %.0f s, and is being replaced.", now - since)
            link.opening.sever()
        connection = link.connection
        since = connection.waiting_since if connection else None
        if connection is None or since is None:
            return
        if connection.backend is None:
            is_silent = now - since > SILENCE_SECONDS
        else:
            is_silent = now - since > connection.time_limit + _ANSWER_SECONDS and connection.time_limit > 0
            if now - since > SILENCE_SECONDS:
                self._housekeeper.check_on(connection, since)
        if is_silent and not connection.severed:
            logger.warning("A connection has had no answer for %.0f s, and is being replaced.", now - since)
            connection.sever(silent=True)

    def _shut_down(self) -> None:
        self.is_stopping = True
        deadline = monotonic() + self.settings.stop_timeout
        self.stopped.set()
        self.backlog.wake_all()
        self._watch(monotonic())
        if self._listener:
            self._interrupt(self._listener)
        stopping = [
            self.runtime.spawn(partial(self._stop_service, stop, deadline), "relayer-stop")
            for stop in self._stop_services
        ]
        try:
            for job in [*(lane.job for lane in self._lanes), *stopping]:
                while job.is_alive() and (now := monotonic()) < deadline:
                    job.join(min(_TICK_SECONDS, deadline - now))
                    self._watch(monotonic())
        finally:
            self._finish()

    def _stop_service(self, stop: Callable[[float], None], deadline: float) -> None:
        stop(max(0.0, deadline - monotonic()))

    def _finish(self) -> None:
        running = [lane for lane in self._lanes if lane.job.is_alive()]
        for lane in running:
            if lane.work:
                row = lane.work.rows[0]
                logger.warning(
                    "Stopping without waiting for %s %s; it will run again.", row.envelope.type, row.envelope.id
                )
            self._interrupt(lane)
        deadline = monotonic() + _LAST_ROUND_SECONDS
        for lane in running if self.runtime.is_async else ():
            lane.job.join(max(0.0, deadline - monotonic()) / 2)
        self.backlog.expire(0.0)
        self._housekeeper.end()
        for helper in (self._housekeeper, self._listener):
            if helper:
                helper.job.join(max(0.0, deadline - monotonic()))
                self._interrupt(helper)
        with _registry_lock:
            self.app._workers = tuple(worker for worker in self.app._workers if worker is not self)
        self.side_engine.dispose()
        logger.info("The worker has stopped.")

    def _interrupt(self, part: Lane | Housekeeper | Listener) -> None:
        if part.job.is_alive():
            part.link.is_retired = True
            if connection := part.link.connection:
                connection.sever(silent=True)
            self.runtime.cancel(part.job)
