"""Many deliveries in one transaction, with the stored results that they would have had one by one."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

from relayer_sagas.base.interruptions import Stopping
from relayer_sagas.delivery.consumer import Consumer
from relayer_sagas.delivery.session import keeps_to_one_transaction
from relayer_sagas.delivery.states_ahead import StatesAhead
from relayer_sagas.delivery.unit_of_work import UnitOfWork
from relayer_sagas.delivery.writer import Committed
from relayer_sagas.storage.records import QueuedMessage


def goes_alone(consumer: Consumer, row: QueuedMessage) -> bool:
    """The slow, the limited, the suspect and those that have failed before do."""
    return consumer.runs_outside(row) or row.starts is not None or row.attempts > 0 or consumer.is_limited(row)


def size_of(consumer: Consumer) -> int:
    return consumer.settings.batch_size if keeps_to_one_transaction(consumer.environment.database) else 1


def split(consumer: Consumer, rows: Sequence[QueuedMessage]) -> Iterator[list[QueuedMessage]]:
    """Cut claimed rows into runs that can share a transaction, keeping their order."""
    size = size_of(consumer)
    batch: list[QueuedMessage] = []
    identities: set[tuple[str, str]] = set()
    for row in rows:
        identity = (row.envelope.id, row.scope)
        is_alone = goes_alone(consumer, row)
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


def in_turn(
    consumer: Consumer, unit: UnitOfWork, rows: Sequence[QueuedMessage]
) -> Iterator[tuple[QueuedMessage, Callable[[], Committed | None]]]:
    """Yield each row when the session holds nothing of those before it, with what ends its turn. The last commits."""
    if len(rows) < 2:
        yield from ((row, unit.commit) for row in rows)
        return
    ahead, unit.upcoming = StatesAhead(consumer, unit), (upcoming := deque(rows))
    for run in _runs_of_different_sagas(rows):
        ahead.load(run)
        for row in run:
            if unit.slot.is_stopping:
                raise Stopping
            ahead.offer(upcoming.popleft().saga_id)
            yield row, unit.commit if row is rows[-1] else ahead.pass_on


def _runs_of_different_sagas(rows: Sequence[QueuedMessage]) -> Iterator[Sequence[QueuedMessage]]:
    start, saga_ids = 0, set[str]()
    for index, row in enumerate(rows):
        if row.saga_id in saga_ids:
            yield rows[start:index]
            start, saga_ids = index, set()
        if row.saga_id is not None:
            saga_ids.add(row.saga_id)
    yield rows[start:]
