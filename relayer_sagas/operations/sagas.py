"""Counting and finding sagas."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress
from datetime import timedelta

from relayer_sagas.app.wiring import Wiring
from relayer_sagas.base.durations import seconds
from relayer_sagas.base.errors import MessageError
from relayer_sagas.operations import summaries
from relayer_sagas.operations.locating import locate, public_id, refusing_unfit_keys, stores_of
from relayer_sagas.operations.records import Page, SagaCounts, SagaId, SagaSummary
from relayer_sagas.operations.values import ago, page_size, searchable
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.stores import MappedStore, StateStore
from relayer_sagas.storage.records import Identity
from relayer_sagas.storage.reports import related
from relayer_sagas.storage.reports.saga_search import Selection
from relayer_sagas.storage.slot import transaction_on

_ANY_TENANT = "any"


def count(wiring: Wiring) -> tuple[SagaCounts, ...]:
    with transaction_on(wiring.database, write=False) as connection:
        statuses = (SagaStatus.ACTIVE, SagaStatus.COMPLETED, SagaStatus.COMPENSATING, SagaStatus.REJECTED)
        return tuple(
            SagaCounts(store.name, *wiring.catalog.all_of(store).count_by_status(connection, statuses))
            for store in stores_of(wiring)
        )


def count_by_step(wiring: Wiring, store: StateStore) -> dict[str, int]:
    """A flow's active runs at each step: the declared ones in order, then any that this code lacks."""
    counts = dict.fromkeys(wiring.catalog.steps_of(store), 0)
    if counts:
        with transaction_on(wiring.database, write=False) as connection:
            active = wiring.catalog.all_of(store).having("saga_status", SagaStatus.ACTIVE).count_by_step(connection)
        counts |= {step: number for (_, step), number in active.items() if step is not None}
    return counts


def search(
    wiring: Wiring,
    store: StateStore,
    *,
    key: object = None,
    status: str | None = None,
    step: str | None = None,
    idle_for: timedelta | None = None,
    tenant: str | None = None,
    after: str | None = None,
    limit: int,
) -> Page[SagaSummary]:
    selection = wiring.catalog.all_of(store).after(_read_cursor(store, after) if after else None)
    if status is not None:
        if status not in list(SagaStatus):
            raise MessageError(f"A saga's status is one of {', '.join(SagaStatus)}, not {status!r}.")
        selection = selection.having("saga_status", SagaStatus(status))
    elif idle_for is not None:
        selection = selection.having("saga_status", SagaStatus.ACTIVE, SagaStatus.COMPENSATING)
    if step is not None:
        if not wiring.catalog.steps_of(store):
            raise MessageError(f"The {store.name} sagas are not flows, so they have no steps. Leave the step out.")
        selection = selection.at_step(searchable(step, "The step") or "")
    if searchable(tenant, "The tenant") is not None:
        if not store.has_tenants:
            raise MessageError(f"The {store.name} sagas have no tenants. Leave the tenant out.")
        selection = selection.having("tenant_id" if store.is_tenanted else "tenant", tenant)
    if key is not None:
        selection = _having_key(selection, store, locate(store, key, _ANY_TENANT).key)
    with refusing_unfit_keys(wiring), transaction_on(wiring.database, write=False) as connection:
        now = wiring.database.now(connection)
        if idle_for is not None:
            selection = selection.changed_before(ago(now, seconds(idle_for, "idle_for", error=MessageError)))
        items = summaries.read(store, selection, connection, page_size(limit) + 1, now)
    return Page(tuple(items[:limit]), _cursor(items[limit - 1]) if len(items) > limit else None)


def find(wiring: Wiring, key: object, tenant: str | None, limit: int) -> tuple[SagaSummary, ...]:
    found: list[SagaSummary] = []
    page_size(limit)
    for store in stores_of(wiring):
        with suppress(MessageError):  # it cannot be a key of this kind
            found += search(wiring, store, key=key, tenant=tenant if store.has_tenants else None, limit=limit).items
    return tuple(found[:limit])


def addressed(wiring: Wiring, key: object, limit: int) -> list[SagaId]:
    """The sagas of any name and tenant that have this key and a queued or dead message, started or not."""
    found: list[str] = []
    with transaction_on(wiring.database, write=False) as connection:
        for store in stores_of(wiring):
            with suppress(MessageError):
                spelled = locate(store, key, _ANY_TENANT).key
                found += related.unstarted(wiring.database.tables, connection, store.name, spelled, limit)
    return list(map(public_id, found[:limit]))


def _having_key(selection: Selection, store: StateStore, key: str) -> Selection:
    """In any tenant."""
    if not isinstance(store, MappedStore):
        return selection.having("key", key)
    for name, value in store.key_columns(key).items():
        selection = selection.having(name, value)
    return selection


def _cursor(saga: SagaSummary) -> str:
    return urlsafe_b64encode(f"{saga.tenant or ''}\t{saga.key}".encode()).decode().rstrip("=")


def _read_cursor(store: StateStore, cursor: str) -> Identity:
    try:
        tenant, key = urlsafe_b64decode(cursor + "==").decode().split("\t", 1)
        return store.locate(key, searchable(tenant, "The tenant") or None)[1]
    except ValueError:
        raise MessageError(
            f"{cursor!r:.80} does not mark a page of {store.name}. Use one that a listing gave."
        ) from None
