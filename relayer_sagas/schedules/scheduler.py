"""An application's schedules, as its workers serve them. A tick's message commits with the record that it was sent.

A schedule's row holds the rule in force. A worker that starts puts its own there. One with another rule stands by, and
takes over only if nobody has served the rule in force for a while, as when an old worker was the last to start.
"""

import logging
from collections.abc import Callable
from datetime import datetime, timedelta
from time import monotonic
from typing import Any

from sqlalchemy import Connection

from relayer_sagas.base.errors import ConfigurationError, DatabaseUnavailableError, MessageError
from relayer_sagas.base.runtime import Event
from relayer_sagas.delivery.effects import Effect, write_set
from relayer_sagas.delivery.environment import Environment
from relayer_sagas.delivery.failure.text import summary
from relayer_sagas.schedules.schedule import Schedule
from relayer_sagas.storage.queue import pauses, ticks
from relayer_sagas.storage.slot import ConnectionSlot

logger = logging.getLogger("relayer_sagas")

SOURCE = "relayer.schedule"
_HEARTBEAT = timedelta(seconds=40)
_ABANDONED = timedelta(seconds=120)
_PAUSED_SECONDS = 2.0
_MAKING_SECONDS = 0.5  # for one schedule's messages in one round; the server ends a transaction that idles for long
_AFTER_FAILURE_SECONDS = 1.0


class Scheduler:
    def __init__(self, environment: Environment) -> None:
        self.schedules: dict[str, Schedule] = {}
        self.next_tick: datetime | None = None  # of those that it serves, as of its last round
        self.slot: ConnectionSlot | None = None  # for a worker to watch
        self._environment = environment

    def add(self, schedule: Schedule) -> None:
        if schedule.name in self.schedules:
            raise ConfigurationError(
                f"There is already a schedule named {schedule.name!r}. Give this one another name."
            )
        self.schedules[schedule.name] = schedule

    def start(self, concurrency: int, *, draining: bool) -> Callable[[float], None]:
        """As a `Service`."""
        environment = self._environment
        for schedule in self.schedules.values():
            try:
                if schedule.kind:
                    environment.router.destinations_of(schedule.kind)
            except MessageError as error:
                raise ConfigurationError(f"The schedule {schedule.name!r} cannot send. {error}") from None
        if draining:
            with ConnectionSlot(environment.database) as slot:
                self.catch_up(slot)
            return lambda seconds: None
        stopped = environment.runtime.event()
        job = environment.runtime.spawn(lambda: self._serve(stopped), "relayer-schedules")

        def stop(seconds: float) -> None:
            stopped.set()
            job.join(seconds)
            environment.runtime.cancel(job)

        return stop

    def catch_up(self, slot: ConnectionSlot) -> None:
        while self.schedules and self._round(slot, is_first=True) <= 0:
            pass

    def _serve(self, stopped: Event) -> None:
        database, is_first = self._environment.database, True
        engine = database.side_engine()
        try:
            with ConnectionSlot(database, engine, notifies=True) as self.slot:
                while not stopped.is_set():
                    try:
                        self.slot.ensure_schema()
                        pause, is_first = self._round(self.slot, is_first=is_first), False
                    except Exception as error:
                        if not isinstance(error, DatabaseUnavailableError | ConfigurationError):  # the worker says so
                            logger.exception("Serving the schedules failed, and is tried again shortly.")
                        pause = _AFTER_FAILURE_SECONDS
                        self.slot.release()
                    stopped.wait(max(pause, 0.0))
        finally:
            engine.dispose()

    def _round(self, slot: ConnectionSlot, *, is_first: bool) -> float:
        """Returns the seconds until the next."""
        database, effects = self._environment.database, list[Effect]()
        with slot.transaction() as connection:
            database.dialect.lock_names(connection, [ticks.LOCK])
            tables, now = database.tables, database.now(connection)
            stored, paused, upcoming, served = ticks.read(tables, connection), pauses.read(tables, connection), [], []
            for name, schedule in tuple(self.schedules.items()):
                record = stored.get(name)
                if record is None or record.rule != str(schedule.rule):
                    if record is None or is_first or now - record.served_at > _ABANDONED:
                        since = now if record is None or is_first else max(record.served_at, record.since)
                        upcoming.append(self._adopt(connection, schedule, since, now))
                    continue
                served += [name] if now - record.served_at >= _HEARTBEAT else []
                if name not in paused:
                    is_due = record.next_tick is not None and record.next_tick <= now
                    upcoming.append(
                        self._send(connection, schedule, record, now, effects) if is_due else record.next_tick
                    )
            ticks.note_served(tables, connection, served, now)
            due = database.dialect.write(connection, write_set(effects), now, notify=True)
        self._environment.signals.committed(effects, due)
        self.next_tick = min(filter(None, upcoming), default=None)
        longest = _PAUSED_SECONDS if paused.keys() & self.schedules.keys() else _HEARTBEAT.total_seconds()
        return min((self.next_tick - now).total_seconds(), longest) if self.next_tick else longest

    def _adopt(self, connection: Connection, schedule: Schedule, since: datetime, now: datetime) -> datetime | None:
        next_tick, tables = next(schedule.rule.ticks(since), None), self._environment.database.tables
        values = {"rule": str(schedule.rule), "since": since, "next_tick": next_tick, "served_at": now}
        ticks.change(tables, connection, schedule.name, **values)
        return next_tick

    def _send(
        self, connection: Connection, schedule: Schedule, record: Any, now: datetime, effects: list[Effect]
    ) -> datetime | None:
        """Returns the next tick."""
        (due, since), last_tick, error = schedule.due(record.since, now), record.last_tick, record.error
        ends_at = monotonic() + _MAKING_SECONDS
        for tick in due:
            last_tick, error = tick, None
            try:
                effects += self._address(schedule, tick)
            except (Exception, SystemExit) as raised:
                error = summary(raised).encode("ascii", "backslashreplace").decode()
                logger.exception("The schedule %r sends nothing for its tick at %s.", schedule.name, tick.isoformat())
            if monotonic() > ends_at:
                since = tick
                break
        next_tick = next(schedule.rule.ticks(since), None)
        values = {"since": since, "last_tick": last_tick, "next_tick": next_tick, "error": error}
        ticks.change(self._environment.database.tables, connection, schedule.name, **values)
        return next_tick

    def _address(self, schedule: Schedule, tick: datetime) -> list[Effect]:
        message = schedule.make(tick.astimezone(schedule.rule.zone))
        blank: dict[str, Any] = dict.fromkeys(("tenant", "correlation_id", "causation_id", "headers", "after", "at"))
        id = f"{schedule.name}@{tick.isoformat()}"
        return self._environment.router.address(message, id=id, source=SOURCE, **blank).effects()
