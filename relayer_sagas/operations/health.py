"""The state of the queues, and whether the database and the workers are well."""

from datetime import timedelta
from time import monotonic

from relayer_sagas.app.relayer import BaseRelayer
from relayer_sagas.base.errors import ConfigurationError, DatabaseUnavailableError
from relayer_sagas.operations.records import Health, QueueStatus
from relayer_sagas.operations.values import spell
from relayer_sagas.storage import schema
from relayer_sagas.storage.reports import queues, retention
from relayer_sagas.storage.slot import Link
from relayer_sagas.worker.supervisor import Vitals

_STALL_SECONDS = 30.0  # a worker's own loop goes round four times a second
_LONG_TRANSACTION = timedelta(minutes=5)
_MANY_TRANSACTIONS = 100_000  # for a holder whose age in time is not shown


def status(app: BaseRelayer) -> tuple[QueueStatus, ...]:
    database = app._database
    with app._transaction(write=False) as connection:
        now = database.now(connection)
        queued = {record.consumer: tuple(record) for record in queues.count_by_consumer(database, connection, now)}
        dead = queues.count_dead(database, connection)
    found = []
    for name in [*app._processors, *sorted({*queued, *dead} - set(app._processors))]:
        _, due, scheduled, retrying, held, behind, oldest = queued.get(name, (name, 0, 0, 0, 0, 0, None))
        counts = (due, scheduled, retrying, held, behind, dead.get(name, 0))
        found.append(QueueStatus(name, *counts, now - oldest if oldest else None, name in app._processors))
    return tuple(found)


def health(app: BaseRelayer, max_due_age: timedelta | None) -> Health:
    database = app._database
    workers = [of_worker(worker.vitals()) for worker in app._workers]
    problems = [problem for worker in workers for problem in worker.problems]
    warnings = [warning for worker in workers for warning in worker.warnings]
    try:
        with Link(database) as link, link.transaction(write=False) as connection:
            if not database.is_checked:
                schema.check(database, connection, app._sagas.tables)
            now = database.now(connection)
            since = {name: queues.oldest_due(database, connection, name, now) for name in app._processors}
            holder = retention.oldest_holder(database, connection)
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
    elif is_stalled(vitals, patience):
        problems.append(f"The worker's loop has not run for {monotonic() - vitals.ticked_at:.0f} s.")
    if vitals.outage is not None:
        problems.append("The worker cannot reach its database, and keeps trying.")
    if vitals.stuck_lanes:
        warnings.append(f"Handlers that outlasted their time limit and have not returned: {vitals.stuck_lanes}.")
    return Health(tuple(problems), tuple(warnings))


def is_stalled(vitals: Vitals, patience: float) -> bool:
    return vitals.is_running and monotonic() - vitals.ticked_at > patience
