"""Many deliveries in one transaction, with the stored results that they would have had one by one."""

from collections.abc import Iterator, Sequence

from relayer_sagas.delivery.consumer import Consumer
from relayer_sagas.delivery.session import keeps_to_one_transaction
from relayer_sagas.delivery.states_ahead import StatesAhead
from relayer_sagas.delivery.unit_of_work import UnitOfWork
from relayer_sagas.storage.records import QueuedMessage


def split(consumer: Consumer, rows: Sequence[QueuedMessage]) -> Iterator[list[QueuedMessage]]:
    """Cut claimed rows into runs that can share a transaction, keeping their order."""
    size = consumer.settings.batch_size if keeps_to_one_transaction(consumer.environment.database) else 1
    batch: list[QueuedMessage] = []
    identities: set[tuple[str, str]] = set()
    for row in rows:
        identity = (row.envelope.id, row.scope)
        # The slow, the suspect and those that have failed before go alone.
        is_alone = consumer.runs_outside(row) or row.starts is not None or row.attempts > 0
        if batch and (is_alone or identity in identities or len(batch) == size):
            yield batch
            batch, identities = [], set()
        if is_alone:
            yield [row]
        else:
            batch.append(row)
            identities.add(identity)
    if batch:
        yield batch


def in_turn(consumer: Consumer, unit: UnitOfWork, rows: Sequence[QueuedMessage]) -> Iterator[QueuedMessage]:
    """Yield each row when the session holds nothing of those before it. The caller commits after the last."""
    if len(rows) < 2:
        yield from rows
        return
    ahead = StatesAhead(consumer, unit)
    for run in _runs_of_different_sagas(rows):
        ahead.load(run)
        for row in run:
            ahead.offer(row.saga_id)
            yield row
            if row is not rows[-1]:
                ahead.pass_on()


def _runs_of_different_sagas(rows: Sequence[QueuedMessage]) -> Iterator[Sequence[QueuedMessage]]:
    start, saga_ids = 0, set[str]()
    for index, row in enumerate(rows):
        if row.saga_id in saga_ids:
            yield rows[start:index]
            start, saga_ids = index, set()
        if row.saga_id is not None:
            saga_ids.add(row.saga_id)
    yield rows[start:]
