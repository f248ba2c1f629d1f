"""Many deliveries in one transaction, with the stored results that they would have had one by one."""

from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy.orm import Mapper
from sqlalchemy.orm.attributes import instance_state

from relayer_sagas.delivery.consumer import Consumer
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.unit_of_work import UnitOfWork
from relayer_sagas.storage.records import Identity, QueuedMessage


def split(consumer: Consumer, rows: Sequence[QueuedMessage]) -> Iterator[list[QueuedMessage]]:
    """Cut claimed rows into runs that can share a transaction, keeping their order."""
    batch: list[QueuedMessage] = []
    identities: set[tuple[str, str]] = set()
    for row in rows:
        identity = (row.envelope.id, row.scope)
        # The slow, the suspect and those that have failed before go alone.
        is_alone = consumer.runs_outside(row) or row.starts is not None or row.attempts > 0
        if batch and (is_alone or identity in identities or len(batch) == consumer.settings.batch_size):
            yield batch
            batch, identities = [], set()
        if is_alone:
            yield [row]
        else:
            batch.append(row)
            identities.add(identity)
    if batch:
        yield batch


def rounds(consumer: Consumer, unit: UnitOfWork, deliveries: Sequence[Delivery]) -> Iterator[Sequence[Delivery]]:
    """Yield runs of deliveries for different sagas, each with its states loaded. The caller writes after each."""
    if len(deliveries) < 2:
        yield deliveries
        return
    start, saga_ids, has_setups = 0, set[str](), bool(consumer.environment.session_setups)
    for index, delivery in enumerate(deliveries):
        saga_id = delivery.row.saga_id
        is_unforeseeable = delivery.stateful is not None and not delivery.stateful.is_keyed
        # A session that is set up for one tenant must not hold another's objects.
        is_foreign = has_setups and delivery.envelope.tenant != deliveries[start].envelope.tenant
        if index > start and (saga_id in saga_ids or is_unforeseeable or is_foreign):
            yield _prepared(consumer, unit, deliveries[start:index])
            start, saga_ids = index, set()
        if saga_id is not None:
            saga_ids.add(saga_id)
    yield _prepared(consumer, unit, deliveries[start:])


def _prepared(consumer: Consumer, unit: UnitOfWork, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
    unit.forget()
    wanted: dict[Mapper[Any], dict[str, Identity]] = {}
    for delivery in deliveries:
        stateful, saga_id = delivery.stateful, delivery.row.saga_id
        if stateful and stateful.is_keyed and saga_id is not None and (located := stateful.locate(saga_id)):
            wanted.setdefault(located[0], {})[saga_id] = located[1]
    consumer.set_up_session(deliveries[0])
    for mapper, identities in wanted.items():
        if len(identities) > 1:
            _preload(unit, mapper, identities)
    return deliveries


def _preload(unit: UnitOfWork, mapper: Mapper[Any], by_saga_id: dict[str, Identity]) -> None:
    dialect, identities = unit.database.dialect, list(by_saga_id.values())
    if unit.locks_states:
        dialect.lock_states(unit.session, mapper, identities)
    found = {instance_state(row).identity: row for row in dialect.load_states(unit.session, mapper, identities)}
    rows = {saga_id: found.pop(identity, None) for saga_id, identity in by_saga_id.items()}
    if not found:  # else the database matches keys more loosely than Python does, and each must ask it
        unit.states.preloaded.update(rows)
