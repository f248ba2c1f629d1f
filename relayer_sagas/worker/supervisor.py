"""A worker's own loop. It does no I/O, so that nothing can keep it from polling, watching the others, or stopping."""

import heapq
import logging
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic

from relayer_sagas.base.errors import ConfigurationError, DatabaseUnavailableError, TimeLimitError
from relayer_sagas.delivery.registry import HasRegistry
from relayer_sagas.storage.connection import SILENCE_SECONDS
from relayer_sagas.storage.database import Database
from relayer_sagas.storage.slot import ConnectionSlot
from relayer_sagas.worker.backlog import Backlog
from relayer_sagas.worker.executor import Executor, Work
from relayer_sagas.worker.settings import Settings, check_pool
from relayer_sagas.worker.shared import Shared
from relayer_sagas.worker.upkeep import Housekeeper, Listener

logger = logging.getLogger("relayer_sagas")

_TICK_SECONDS = 0.25
_LONGEST_WAIT_SECONDS = 2.0  # a claimed row that has not started by then goes back, for other workers
_ANSWER_SECONDS = 1.0  # how long past its statement timeout the server may take to say so
_LAST_ROUND_SECONDS = 2.0


@dataclass(frozen=True)
class Vitals:
    """Times are those of `time.monotonic()`."""

    is_running: bool
    ticked_at: float  # when the supervisor last went round
    outage: DatabaseUnavailableError | None  # while the database is out
    stuck_handlers: int  # those that outlasted their time limit and have not returned


def _check_set_up(database: Database) -> DatabaseUnavailableError | None:
    """Raises what is wrong with it. An outage is returned instead, and the first claim after it checks."""
    database.is_checked = database.can_deliver = False
    with ConnectionSlot(database) as slot:
        try:
            slot.connect()
            with suppress(DatabaseUnavailableError):  # a pooled connection may date from before an outage
                slot.ensure_deliverable()
            slot.ensure_deliverable()
        except DatabaseUnavailableError as error:
            if slot.is_refusal(error):
                raise
            return error
    return None


class Supervisor:
    def __init__(self, app: HasRegistry, settings: Settings) -> None:
        """It serves whichever registry is current when it starts."""
        self.runtime = app.__registry__().environment.runtime
        self._registry = app.__registry__
        self._settings = settings
        self._is_stopping = False
        self._is_started = False
        self._executors: list[Executor] = []
        self._stuck: list[Executor] = []
        self._stop_services: list[Callable[[float], None]] = []
        self._expected: list[float] = []
        self._ticked_at = monotonic()
        self._thread: int | None = None

    def start(self) -> None:
        """Check the set-up, raising what is wrong with it, and start everything but `supervise`."""
        if self._is_started:
            raise ConfigurationError("A worker runs once. Make another with app.worker().")
        registry, settings, runtime = self._registry(), self._settings, self.runtime
        environment, processors = registry.environment, registry.select(settings.consumers)
        database, dialect = environment.database, environment.database.dialect
        if not processors:
            raise ConfigurationError("The worker has no consumer or route to serve. Build one before starting it.")
        concurrency = min(settings.concurrency, dialect.max_writers or settings.concurrency)
        has_more = registry.has_outside_steps(processors) and not database.has_one_connection
        threads = settings.concurrency if has_more else concurrency
        check_pool(database, threads)
        outage = _check_set_up(database)
        self._backlog = Backlog(
            processors,
            threads,
            settings.lease,
            is_told=dialect.reports_wakes,
            runtime=runtime,
            has_one_writer=threads > concurrency,
        )
        self._shared = shared = Shared(environment, settings, self._backlog, database.side_engine(), runtime.event())
        self._wake_up = runtime.event()
        try:
            for service in registry.services_of(processors):
                self._stop_services.append(service.start(concurrency, draining=False))
        except BaseException:
            for stop in self._stop_services:
                stop(settings.stop_timeout)
            raise
        if outage:
            shared.note_outage(outage)
        shared.is_stopping = self._is_stopping
        self._housekeeper = Housekeeper(shared)
        self._listener = Listener(shared) if dialect.can_notify else None
        self._executors = [Executor(shared) for _ in range(threads)]
        self._is_started = True
        environment.signals.subscribe(self)
        logger.info("The worker is serving %s on %s, %d at a time.", ", ".join(processors), database.label, concurrency)

    def supervise(self) -> None:
        """Until told to stop, or until the set-up proves wrong; then stop, by the deadline."""
        self._thread, poll_at = threading.get_ident(), 0.0
        try:
            while not self._is_stopping:
                if error := self._shared.wrong_set_up:
                    logger.error("The worker cannot start. %s", error)
                    return
                self._wake_up.clear()
                now = monotonic()
                if now >= poll_at or (self._expected and now >= self._expected[0]):
                    poll_at = now + self._settings.poll_interval
                    while self._expected and now >= self._expected[0]:
                        heapq.heappop(self._expected)
                    self._backlog.want()
                self._watch(now)
                if not self._is_stopping:
                    self._wake_up.wait(min(poll_at, now + _TICK_SECONDS, *self._expected[:1]) - now)
        finally:
            self._shut_down()

    def raise_if_failed(self) -> None:
        """After `supervise`."""
        if self._is_started and self._shared.wrong_set_up:
            raise self._shared.wrong_set_up

    def stop(self) -> None:
        self._is_stopping = True
        if not self._is_started:
            return
        self._start_nothing_more()
        # A signal handler may have interrupted the supervisor inside the event's own lock. It sees the flag in a tick.
        if self.runtime.is_async or threading.get_ident() != self._thread:
            self._wake_up.set()

    def hear(self, consumer: str) -> bool:
        return self._shared.hear(consumer)

    def announce(self, consumers: Iterable[str]) -> None:
        self._housekeeper.announce(consumers)

    def expect(self, delay: float) -> None:
        if delay < 10 * self._settings.poll_interval and len(self._expected) < 1000:
            heapq.heappush(self._expected, monotonic() + delay + 0.002)
            self._wake_up.set()

    def vitals(self) -> Vitals:
        outage = self._shared.outage if self._is_started else None
        return Vitals(self._is_started and not self._is_stopping, self._ticked_at, outage, len(self._stuck))

    def _start_nothing_more(self) -> None:
        self._shared.is_stopping = True
        for executor in self._executors:
            executor.slot.is_stopping = True

    def _watch(self, now: float) -> None:
        self._ticked_at = now
        if self._backlog.expire(0.0 if self._is_stopping else min(self._settings.lease / 2, _LONGEST_WAIT_SECONDS)):
            self._housekeeper.wake()
        self._stuck = [executor for executor in self._stuck if executor.job.is_alive()]
        for index, executor in enumerate(self._executors):
            work, overdue_at, connection = executor.work, executor.slot.overdue_at, executor.slot.connection
            # While it waits on the database, the database's own timeout will answer, or else it is an outage.
            is_in_code = connection is None or connection.waiting_since is None
            grace = _ANSWER_SECONDS / 2 if self.runtime.is_async else 0.0  # a coroutine is cancelled at its limit
            if work and overdue_at and now > overdue_at + grace and is_in_code:
                self._replace(index, work)
            elif not executor.job.is_alive() and not self._is_stopping:
                self._executors[index] = Executor(self._shared)
        if self._shared.database.dialect.is_remote:
            helpers = (self._housekeeper, self._listener, self._shared.environment.renewals, self._registry().scheduler)
            for part in (*self._executors, *helpers):
                if slot := getattr(part, "slot", None):
                    self._check_for_silence(slot, now)

    def _replace(self, index: int, work: Work) -> None:
        """A thread cannot be interrupted, so one past its time limit is left behind, with nothing to commit."""
        executor = self._executors[index]
        connection, failure = executor.slot.connection, executor.slot.recording
        if connection is not None:
            connection.sever()
        if self._is_stopping or not executor.abandon(work):
            return
        executor.slot.leave_pool()
        self.runtime.cancel(executor.job)
        self._stuck.append(executor)
        if failure is None:
            error = TimeLimitError("The attempt outlasted its time limit, and its handler had not returned.")
            overrun = replace(work, error=error)
        else:
            overrun = replace(work, error=failure, hung_follow_ups=work.hung_follow_ups + 1)
        self._executors[index] = Executor(self._shared, overrun)

    def _check_for_silence(self, slot: ConnectionSlot, now: float) -> None:
        since = slot.opening.waiting_since
        if since is not None and now - since > SILENCE_SECONDS:
            logger.warning("A new connection has had no answer for %.0f s, and is being replaced.", now - since)
            slot.opening.sever()
        connection = slot.connection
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
        self._is_stopping = True
        self._start_nothing_more()
        deadline = monotonic() + self._settings.stop_timeout
        self._shared.stopped.set()
        self._backlog.wake_all()
        self._watch(monotonic())
        if self._listener:
            self._interrupt(self._listener)
        stopping = [
            self.runtime.spawn(partial(self._stop_service, stop, deadline), "relayer-stop")
            for stop in self._stop_services
        ]
        try:
            for job in [*(executor.job for executor in self._executors), *stopping]:
                while job.is_alive() and (now := monotonic()) < deadline:
                    job.join(min(_TICK_SECONDS, deadline - now))
                    self._watch(monotonic())
        finally:
            self._finish()

    def _stop_service(self, stop: Callable[[float], None], deadline: float) -> None:
        stop(max(0.0, deadline - monotonic()))

    def _finish(self) -> None:
        running = [executor for executor in self._executors if executor.job.is_alive()]
        for executor in running:
            if executor.work:
                row = executor.work.rows[0]
                logger.warning(
                    "Stopping without waiting for %s %s; it will run again.", row.envelope.type, row.envelope.id
                )
            self._interrupt(executor)
        deadline = monotonic() + _LAST_ROUND_SECONDS
        for executor in running if self.runtime.is_async else ():
            executor.job.join(max(0.0, deadline - monotonic()) / 2)
        self._backlog.expire(0.0)
        self._housekeeper.end()
        for helper in (self._housekeeper, self._listener):
            if helper:
                helper.job.join(max(0.0, deadline - monotonic()))
                self._interrupt(helper)
        self._shared.environment.signals.unsubscribe(self)
        self._shared.side_engine.dispose()
        logger.info("The worker has stopped.")

    def _interrupt(self, part: Executor | Housekeeper | Listener) -> None:
        if part.job.is_alive():
            part.slot.is_retired = True
            if connection := part.slot.connection:
                connection.sever(silent=True)
            self.runtime.cancel(part.job)
