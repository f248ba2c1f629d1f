"""The state of the queues, and whether the database and the workers are well."""

from datetime import timedelta
from time import monotonic

from relayer_sagas.app.wiring import Wiring
from relayer_sagas.base.errors import ConfigurationError, DatabaseUnavailableError
from relayer_sagas.operations.records import Health, QueueStatus
from relayer_sagas.operations.values import spell
from relayer_sagas.storage import schema
from relayer_sagas.storage.reports import queues
from relayer_sagas.storage.slot import ConnectionSlot, transaction_on
from relayer_sagas.worker.supervisor import Supervisor, Vitals

_COUNTS = ("due", "scheduled", "retrying", "held", "behind")
_STALL_SECONDS = 30.0  # a worker's own loop goes round four times a second
_MOST_STUCK = 64
_LONG_TRANSACTION = timedelta(minutes=5)
_MANY_TRANSACTIONS = 100_000  # for a holder whose age in time is not shown


def status(wiring: Wiring) -> tuple[QueueStatus, ...]:
    database = wiring.database
    with transaction_on(wiring.database, write=False) as connection:
        now = database.now(connection)
        queued = {record.consumer: record for record in queues.count_by_consumer(database.tables, connection, now)}
        dead = queues.count_dead(database.tables, connection)
    found, known = [], wiring.registry.processors
    for name in [*known, *sorted({*queued, *dead} - set(known))]:
        record = queued.get(name)
        counts = {count: getattr(record, count) for count in _COUNTS} if record else {}
        age = now - record.oldest if record and record.oldest else None
        found.append(QueueStatus(name, **counts, dead=dead.get(name, 0), oldest_due_age=age, is_known=name in known))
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
            since = {
                name: queues.oldest_due(database.tables, connection, name, now) for name in wiring.registry.processors
            }
            holder = database.dialect.oldest_snapshot(connection)
    except (DatabaseUnavailableError, ConfigurationError) as error:
        return Health((str(error), *problems), tuple(warnings))
    ages = {name: now - moment for name, moment in since.items() if moment}
    for name, age in ages.items():
        if max_due_age is not None and age > max_due_age:
            problems.append(f"A message for {name} has been due for {spell(age)}. Start or add workers for it.")
    if holder and (holder.age > _LONG_TRANSACTION if holder.age else holder.transactions > _MANY_TRANSACTIONS):
        how_long = spell(holder.age) if holder.age else f"{holder.transactions:,} transactions"
        warnings.append(f"Vacuum has been held back for {how_long} by {holder.holder}. Queues slow down until it ends.")
    return Health(tuple(problems), tuple(warnings), max(ages.values(), default=None), holder.age if holder else None)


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
