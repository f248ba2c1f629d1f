"""Many deliveries in one transaction, with the stored results that they would have had one by one."""

from collections.abc import Iterator, Sequence

from relayer_sagas.delivery.consumer import Consumer
from relayer_sagas.delivery.delivery import Delivery, Owner
from relayer_sagas.delivery.unit_of_work import Transaction
from relayer_sagas.storage.records import Row


def split(consumer: Consumer, rows: Sequence[Row]) -> Iterator[list[Row]]:
    """Cut claimed rows into runs that can share a transaction, keeping their order."""
    batch: list[Row] = []
    identities: set[tuple[str, str]] = set()
    for row in rows:
        identity = (row.envelope.id, row.scope)
        # The slow, the suspect and those that have failed before go alone.
        is_alone = consumer.runs_outside(row) or row.starts is not None or row.attempts > 0
        if batch and (is_alone or identity in identities or len(batch) == consumer.batch_size):
            yield batch
            batch, identities = [], set()
        if is_alone:
            yield [row]
        else:
            batch.append(row)
            identities.add(identity)
    if batch:
        yield batch


def rounds(transaction: Transaction, deliveries: Sequence[Delivery]) -> Iterator[Sequence[Delivery]]:
    """Yield runs of deliveries for different subjects, each with its states loaded. The caller writes after each."""
    if len(deliveries) < 2:
        yield deliveries
        return
    consumer = deliveries[0].consumer
    start, subjects = 0, set[str]()
    for index, delivery in enumerate(deliveries):
        subject, owner = delivery.row.subject, consumer.owners.get(delivery.envelope.type)
        is_unforeseeable = owner is not None and not owner.is_keyed
        # A session that is set up for one tenant must not hold another's objects.
        is_foreign = consumer.app._session_setups and delivery.envelope.tenant != deliveries[start].envelope.tenant
        if index > start and (subject in subjects or is_unforeseeable or is_foreign):
            yield _prepared(transaction, deliveries[start:index])
            start, subjects = index, set()
        if subject is not None:
            subjects.add(subject)
    yield _prepared(transaction, deliveries[start:])


def _prepared(transaction: Transaction, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
    transaction.forget()
    by_owner: dict[Owner, list[Delivery]] = {}
    for delivery in deliveries:
        if owner := delivery.consumer.owners.get(delivery.envelope.type):
            by_owner.setdefault(owner, []).append(delivery)
    for enter in deliveries[0].consumer.app._session_setups:
        enter(deliveries[0])
    for owner, owned in by_owner.items():
        owner.prepare(transaction, owned)
    return deliveries
