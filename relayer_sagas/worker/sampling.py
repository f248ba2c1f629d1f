"""Measuring the queues for the gauges."""

from collections.abc import Iterable

from relayer_sagas.delivery import telemetry
from relayer_sagas.storage.reports import queues
from relayer_sagas.storage.slot import ConnectionSlot


def sample_queues(slot: ConnectionSlot, consumers: Iterable[str]) -> None:
    """A worker calls it every `telemetry.SAMPLE_SECONDS`; without an SDK it does nothing."""
    if not telemetry.is_measuring():
        return
    tables = slot.database.tables
    with slot.transaction(write=False) as connection:
        now, dead = slot.database.now(connection), queues.count_dead(tables, connection)
        for name in consumers:
            due = queues.count_due(tables, connection, name, now)
            age = now - (queues.oldest_due(tables, connection, name, now) or now)
            telemetry.record_sample(name, due, dead.get(name, 0), age.total_seconds())
