"""The state of the queues, and whether the database and the workers are well."""

from datetime import datetime, timedelta
from time import monotonic
from typing import NamedTuple

from sqlalchemy import Connection

from relayer_sagas.app.wiring import Wiring
from relayer_sagas.base.errors import ConfigurationError, DatabaseUnavailableError, MissingKeyError
from relayer_sagas.delivery.failure.policy import LEFT_SECONDS
from relayer_sagas.operations.records import Health, QueueStatus
from relayer_sagas.operations.values import spell
from relayer_sagas.storage import schema
from relayer_sagas.storage.queue import lanes, pauses, ticks
from relayer_sagas.storage.records import lane_parts
from relayer_sagas.storage.reports import queues
from relayer_sagas.storage.slot import ConnectionSlot, transaction_on
from relayer_sagas.worker.supervisor import Supervisor, Vitals

_COUNTS = ("due", "scheduled", "retrying", "held", "behind")
_STALL_SECONDS = 30.0  # a worker's own loop goes round four times a second
_MOST_STUCK = 64
_LANES_ASKED = 20
_LATE_TICK = timedelta(minutes=2)
_LONG_TRANSACTION = timedelta(minutes=5)
_MANY_TRANSACTIONS = 100_000  # for a holder whose age in time is not shown


class _Limited(NamedTuple):
    limits: tuple[str, ...] = ()
    is_whole: bool = False  # whether they explain all of the backlog that was looked at


def status(wiring: Wiring) -> tuple[QueueStatus, ...]:
    database = wiring.database
    with transaction_on(wiring.database, write=False) as connection:
        now = database.now(connection)
        queued = {record.consumer: record for record in queues.count_by_consumer(database.tables, connection, now)}
        dead, paused = queues.count_dead(database.tables, connection), pauses.read(database.tables, connection)
        limited = {name: _limits_in_use(wiring, connection, name, now) for name in wiring.registry.consumers}
    found, known = [], wiring.registry.processors
    for name in [*known, *sorted({*queued, *dead} - set(known))]:
        record = queued.get(name)
        counts = {count: getattr(record, count) for count in _COUNTS} if record else {}
        age = now - record.oldest if record and record.oldest else None
        found.append(
            QueueStatus(
                name,
                **counts,
                dead=dead.get(name, 0),
                oldest_due_age=age,
                is_known=name in known,
                is_paused=name in paused,
                limited_by=limited.get(name, _Limited()).limits,
                limits=_declared_limits(wiring, name),
            )
        )
    return tuple(found)


def health(wiring: Wiring, max_due_age: timedelta | None) -> Health:
    database = wiring.database
    workers = [
        of_worker(worker.vitals()) for worker in wiring.environment.signals.workers if isinstance(worker, Supervisor)
    ]
    problems = [problem for worker in workers for problem in worker.problems]
    warnings = [warning for worker in workers for warning in worker.warnings]
    try:
        with ConnectionSlot(database) as slot, slot.transaction(write=False) as connection:
            if not database.is_checked:
                schema.check(database, connection, database.state_tables)
            now = database.now(connection)
            paused, schedules = pauses.read(database.tables, connection), ticks.read(database.tables, connection)
            limited = {name: _limits_in_use(wiring, connection, name, now) for name in wiring.registry.consumers}
            served = (
                name
                for name in wiring.registry.processors
                if name not in paused and not limited.get(name, _Limited()).is_whole
            )
            since = {name: queues.oldest_due(database.tables, connection, name, now) for name in served}
            soon = (MissingKeyError.__name__, now, now + timedelta(seconds=LEFT_SECONDS[1]))
            unread = {name: queues.recent_error(database.tables, connection, name, *soon) for name in since}
            holder = database.dialect.oldest_snapshot(connection)
    except (DatabaseUnavailableError, ConfigurationError) as error:
        return Health((str(error), *problems), tuple(warnings))
    ages = {name: now - moment for name, moment in since.items() if moment}
    for name, age in ages.items():
        if max_due_age is not None and age > max_due_age:
            problems.append(f"A message for {name} has been due for {spell(age)}. Start or add workers for it.")
    problems += [
        f"A worker has left a message for {name} that it cannot decrypt. {why}" for name, why in unread.items() if why
    ]
    known = {*wiring.registry.processors, *wiring.schedules}
    warnings += [f"{name} has been paused for {spell(now - at)}." for name, at in paused.items() if name in known]
    for name, (limits, _) in limited.items():
        warnings += [f"Messages for {name} wait for its limit of {each}." for each in limits if name not in paused]
    for name, record in schedules.items():
        if name in wiring.schedules and record.error:
            warnings.append(f"The schedule {name} sent nothing at its last tick. {record.error}")
        if name in wiring.schedules and name not in paused and now - (record.next_tick or now) > _LATE_TICK:
            warnings.append(f"The schedule {name} is {spell(now - record.next_tick)} late. Is a worker running?")
    if holder and (holder.age > _LONG_TRANSACTION if holder.age else holder.transactions > _MANY_TRANSACTIONS):
        how_long = spell(holder.age) if holder.age else f"{holder.transactions:,} transactions"
        warnings.append(f"Vacuum has been held back for {how_long} by {holder.holder}. Queues slow down until it ends.")
    return Health(tuple(problems), tuple(warnings), max(ages.values(), default=None), holder.age if holder else None)


def _declared_limits(wiring: Wiring, name: str) -> tuple[str, ...]:
    consumer = wiring.registry.consumers.get(name)
    return tuple(map(str, consumer.gate.limits)) if consumer and consumer.gate else ()


def _limits_in_use(wiring: Wiring, connection: Connection, name: str, now: datetime) -> _Limited:
    gate = wiring.registry.consumers[name].gate
    if gate is None or not gate.limits:
        return _Limited()
    waiting = dict.fromkeys(map(lane_parts, lanes.first(wiring.database.tables, connection, name, _LANES_ASKED)))
    found = [gate.in_use(connection, *each, now) for each in waiting]
    return _Limited(tuple(dict.fromkeys(str(limit) for each in found for limit in each)), bool(found) and all(found))


def of_worker(vitals: Vitals, patience: float = _STALL_SECONDS) -> Health:
    """It does no I/O, so it answers whatever the database does."""
    problems, warnings = [], []
    if not vitals.is_running:
        problems.append("The worker is not running.")
    elif _is_stalled(vitals, patience):
        problems.append(f"The worker's loop has not run for {monotonic() - vitals.ticked_at:.0f} s.")
    if vitals.outage is not None:
        problems.append("The worker cannot reach its database, and keeps trying.")
    if vitals.stuck_handlers >= _MOST_STUCK:
        problems.append(
            f"{vitals.stuck_handlers} handlers outlasted their time limit and have not returned, and each keeps a "
            "thread. Restart the worker, and give its network calls timeouts."
        )
    elif vitals.stuck_handlers:
        warnings.append(f"Handlers that outlasted their time limit and have not returned: {vitals.stuck_handlers}.")
    return Health(tuple(problems), tuple(warnings))


def needs_restart(vitals: Vitals, patience: float) -> bool:
    return _is_stalled(vitals, patience) or vitals.stuck_handlers >= _MOST_STUCK


def _is_stalled(vitals: Vitals, patience: float) -> bool:
    return vitals.is_running and monotonic() - vitals.ticked_at > patience
