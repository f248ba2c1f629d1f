"""Which dead letters were sent by a saga that has since been rejected."""

from sqlalchemy import ColumnElement, Connection, bindparam, or_, select

from relayer_sagas.app.wiring import Wiring
from relayer_sagas.operations.locating import stores_of
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.stores import StateStore
from relayer_sagas.storage.queue.dead_letters import Conditions
from relayer_sagas.storage.reports import rejected_senders

_PAGE = 500


def condition(wiring: Wiring, connection: Connection, where: Conditions) -> ColumnElement[bool]:
    """It holds for dead letters that meet `where`."""
    tables, stores = wiring.database.tables, stores_of(wiring)
    kinds = {store.name: store.has_tenants for store in stores if wiring.catalog.compensates(store)}
    seqs = [seq for store in stores if store.name not in kinds for seq in _by_state(wiring, connection, where, store)]
    is_listed = [tables.dead_letters.c.seq.in_(bindparam(None, seqs, literal_execute=True))] if seqs else []
    return or_(rejected_senders.by_history(tables, kinds), *is_listed)


def among(wiring: Wiring, connection: Connection, where: Conditions) -> set[int]:
    query = select(wiring.database.tables.dead_letters.c.seq).where(*where, condition(wiring, connection, where))
    return set(connection.scalars(query))


def _by_state(wiring: Wiring, connection: Connection, where: Conditions, store: StateStore) -> list[int]:
    """With no history, all that is known is what was sent before a rejected saga's last change."""
    rejected = wiring.catalog.all_of(store).having("saga_status", SagaStatus.COMPENSATING, SagaStatus.REJECTED)
    found, after = list[int](), 0
    while page := rejected_senders.sent_by_kind(wiring.database.tables, connection, where, store.name, after, _PAGE):
        changes = rejected.among([store.identity_of(each.sender) for each in page]).changes(connection)
        moments = {store.saga_id_of(rejected.named(identity)): moment for identity, moment in changes}
        found += (each.seq for each in page if each.created_at < moments.get(each.sender, each.created_at))
        after = page[-1].seq
    return found
