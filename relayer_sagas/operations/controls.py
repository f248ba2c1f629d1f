"""Pausing and resuming, and reading the schedules."""

import logging
from datetime import datetime

from relayer_sagas.app.wiring import Wiring
from relayer_sagas.base.errors import MessageError
from relayer_sagas.operations.records import ScheduleStatus
from relayer_sagas.operations.values import searchable
from relayer_sagas.storage.queue import pauses, ticks
from relayer_sagas.storage.slot import transaction_on

logger = logging.getLogger("relayer_sagas")


def pause(wiring: Wiring, name: str) -> bool:
    require_known(wiring, name)
    database = wiring.database
    with transaction_on(database) as connection:
        database.dialect.lock_names(connection, [f"pause\t{name}"])
        if pauses.has(database.tables, connection, name):
            return False
        pauses.add(database.tables, connection, name, database.now(connection))
    logger.warning("%r is paused, until it is resumed.", name)
    return True


def resume(wiring: Wiring, name: str) -> bool:
    """A stored pause is lifted even if this application no longer has that name."""
    database = wiring.database
    with transaction_on(database) as connection:
        if not pauses.remove(database.tables, connection, searchable(name, "The name") or ""):
            require_known(wiring, name)
            return False
        database.dialect.notify(connection, [name])
    wiring.environment.signals.wake([name])
    logger.warning("%r is resumed.", name)
    return True


def schedules(wiring: Wiring) -> tuple[ScheduleStatus, ...]:
    database = wiring.database
    if not wiring.schedules:
        return ()
    with transaction_on(database, write=False) as connection:
        stored, paused = ticks.read(database.tables, connection), pauses.read(database.tables, connection)
    found = []
    for name, schedule in wiring.schedules.items():
        record, rule = stored.get(name), str(schedule.rule)
        times: tuple[datetime | None, datetime | None] = (
            (record.last_tick, record.next_tick) if record else (None, None)
        )
        other = record.rule if record and record.rule != rule else None
        found.append(
            ScheduleStatus(name, rule, schedule.missed, *times, name in paused, record.error if record else None, other)
        )
    return tuple(found)


def require_known(wiring: Wiring, name: str) -> None:
    known = dict.fromkeys([*wiring.registry.processors, *wiring.schedules])
    if not isinstance(name, str) or name not in known:
        raise MessageError(
            f"There is no consumer, route or schedule named {name!r:.120}. "
            f"This application has: {', '.join(known) or 'none'}."
        )
