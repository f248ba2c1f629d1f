"""Finding sagas, and reading one."""

import json
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from typing import Any

from pydantic_core import to_jsonable_python
from sqlalchemy import Connection, inspect
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from relayer_sagas.app.wiring import Wiring
from relayer_sagas.base.durations import seconds
from relayer_sagas.base.errors import MessageError, SagaNotFoundError
from relayer_sagas.flows.definition import FlowDefinition
from relayer_sagas.flows.position import Mark, Position
from relayer_sagas.messages.keys import key_text
from relayer_sagas.operations import waiting
from relayer_sagas.operations.records import Page, Relation, SagaCounts, SagaDetail, SagaSummary
from relayer_sagas.operations.values import ago, page_size, position, searchable
from relayer_sagas.sagas.access import Sagas
from relayer_sagas.sagas.records import typed_entry
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.stores import DocumentStore, MappedStore, StateStore
from relayer_sagas.storage.connection import Fault
from relayer_sagas.storage.records import Identity, saga_id_parts
from relayer_sagas.storage.reports import blockage, saga_search
from relayer_sagas.storage.reports.saga_search import Selection
from relayer_sagas.storage.slot import transaction_on
from relayer_sagas.storage.state import progress

_OUR_COLUMNS = ("saga_version", "saga_status", "saga_updated_at", "saga_last_delivery")


def stores_of(wiring: Wiring) -> list[StateStore]:
    """One for each name: classes that share a table are one saga."""
    return list({store.name: store for store in reversed(wiring.catalog.stores.values())}.values())[::-1]


def store_named(wiring: Wiring, name: str) -> StateStore:
    if store := wiring.catalog.named(name):
        return store
    known = ", ".join(store.name for store in stores_of(wiring)) or "none"
    raise SagaNotFoundError(f"There is no kind of saga named {name!r}. This application has: {known}.")


def all_of(wiring: Wiring, store: StateStore) -> Selection:
    return wiring.catalog.all_of(store)


def count(wiring: Wiring) -> tuple[SagaCounts, ...]:
    with transaction_on(wiring.database, write=False) as connection:
        statuses = (SagaStatus.ACTIVE, SagaStatus.COMPLETED, SagaStatus.COMPENSATING, SagaStatus.REJECTED)
        return tuple(
            SagaCounts(store.name, *all_of(wiring, store).count_by_status(connection, statuses))
            for store in stores_of(wiring)
        )


@contextmanager
def _refusing_unfit_keys(wiring: Wiring) -> Iterator[None]:
    """Only the database knows, for example, how large a number its column takes."""
    try:
        yield
    except (OverflowError, DBAPIError) as error:
        if isinstance(error, DBAPIError) and wiring.database.dialect.classify(error.orig) is not Fault.BAD_VALUE:
            raise
        raise MessageError("The key does not fit the primary key's column, so no saga has it.") from error


@contextmanager
def _reading(wiring: Wiring) -> Iterator[tuple[Connection, Session]]:
    with (
        _refusing_unfit_keys(wiring),
        transaction_on(wiring.database, write=False) as connection,
        Session(connection) as session,
    ):
        yield connection, session


def search(
    wiring: Wiring,
    store: StateStore,
    *,
    key: object = None,
    status: str | None = None,
    idle_for: timedelta | None = None,
    tenant: str | None = None,
    after: str | None = None,
    limit: int,
) -> Page[SagaSummary]:
    selection = all_of(wiring, store).after(_read_cursor(store, after) if after else None)
    if status is not None:
        if status not in list(SagaStatus):
            raise MessageError(f"A saga's status is one of {', '.join(SagaStatus)}, not {status!r}.")
        selection = selection.having("saga_status", SagaStatus(status))
    if searchable(tenant, "The tenant") is not None:
        if not _has_tenants(store):
            raise MessageError(f"The {store.name} sagas have no tenants. Leave the tenant out.")
        selection = selection.having("tenant_id" if store.is_tenanted else "tenant", tenant)
    if key is not None:
        selection = _having_key(selection, store, _spelled(key))
    with _reading(wiring) as (connection, session):
        now = wiring.database.now(connection)
        if idle_for is not None:
            selection = selection.changed_before(ago(now, seconds(idle_for, "idle_for", error=MessageError)))
        rows = selection.load(session, page_size(limit) + 1)
        items = tuple(_summary(store, row, now) for row in rows[:limit])
        return Page(items, _cursor(store.saga_id_of(rows[limit - 1])) if len(rows) > limit else None)


def find(wiring: Wiring, key: object, tenant: str | None, limit: int) -> tuple[SagaSummary, ...]:
    found: list[SagaSummary] = []
    page_size(limit)
    for store in stores_of(wiring):
        with suppress(MessageError):  # it cannot be a key of this kind
            found += search(wiring, store, key=key, tenant=tenant if _has_tenants(store) else None, limit=limit).items
    return tuple(found[:limit])


def detail(
    wiring: Wiring, store: StateStore, key: object, tenant: str | None, before: int | None, limit: int
) -> SagaDetail:
    database = wiring.database
    saga_id, identity = store.locate(_spelled(key), searchable(tenant, "The tenant"))
    _, tenant, spelled = saga_id_parts(saga_id)
    before = None if before is None else position(before, "before")
    with _reading(wiring) as (connection, session):
        # One snapshot: a message that moved on between two statements would make a healthy saga look stuck.
        database.dialect.begin_snapshot(connection)
        now = database.now(connection)
        rows = all_of(wiring, store).among([identity]).load(session, 1)
        saga = _summary(store, rows[0], now) if rows else None
        entries = saga_search.newest_entries(database.tables, connection, saga_id, before, page_size(limit) + 1)
        pending, has_more = waiting.find(wiring, connection, saga_id, _has_tenants(store), now)
        found = progress.read(database.tables, connection, saga_id)
        children = found.children if found else 0
        letters = blockage.dead_letters_of(database.tables, connection, saga_id) if children else ()
    if saga is None and all(each.relation is Relation.RELATED for each in pending):
        where = f" in the tenant {tenant!r}" if tenant else ""
        raise SagaNotFoundError(
            f"No {store.name} saga has the key {spelled!r}{where}, and no message for one is pending."
        )
    history = tuple(typed_entry(entry, wiring.environment.router.decode) for entry in reversed(entries[:limit]))
    earlier = history[0].sequence if len(entries) > limit else None
    diagnosis, is_stuck = waiting.diagnose(
        saga.status if saga else None, pending, children, letters[0].seq if letters else None
    )
    if saga and saga.step and saga.status is SagaStatus.ACTIVE:
        diagnosis = f"{_standing(wiring, store, saga.step, found.position if found else None)} {diagnosis}"
    return SagaDetail(
        store.name, spelled, tenant, saga, history, earlier, pending, has_more, diagnosis, is_stuck, now, children
    )


def reject(wiring: Wiring, store: StateStore, key: object, reason: str, tenant: str | None) -> bool:
    with _refusing_unfit_keys(wiring):
        return Sagas(wiring).reject(store.cls, key, reason, tenant=searchable(tenant, "The tenant"))


def _standing(wiring: Wiring, store: StateStore, stands_at: str, position: str | None) -> str:
    flow = next((each for each in wiring.catalog.definitions_of(store) if isinstance(each, FlowDefinition)), None)
    places = []
    for name, mark in Position.of(position, stands_at).steps.items():
        awaits = flow.named[name].awaits if flow and name in flow.named and mark is Mark.WAITING else ()
        if mark is not Mark.DONE:
            places.append(
                f"{name!r}" + (f" (waiting for {' or '.join(kind.name for kind in awaits)})" if awaits else "")
            )
    return f"It is at the step{'s' * (len(places) > 1)} {' and '.join(places)}."


def _has_tenants(store: StateStore) -> bool:
    return store.is_tenanted or isinstance(store, DocumentStore)


def _spelled(key: object) -> str:
    return key_text(key if isinstance(key, tuple) else (key,))


def _having_key(selection: Selection, store: StateStore, key: str) -> Selection:
    """In any tenant."""
    if not isinstance(store, MappedStore):
        return selection.having("key", store.locate(key, None)[1][2])
    for name, value in store.key_columns(key).items():
        selection = selection.having(name, value)
    return selection


def _summary(store: StateStore, row: Any, now: datetime) -> SagaSummary:
    name, tenant, key = saga_id_parts(store.saga_id_of(row))
    standing = (SagaStatus(row.saga_status), getattr(row, store.version_attribute), row.saga_updated_at)
    idle_for, step = max(now - row.saga_updated_at, timedelta(0)), row.saga_step if store.has_step else None
    return SagaSummary(name, key, tenant, *standing, idle_for, _state(store, row), step)


def _state(store: StateStore, row: Any) -> dict[str, Any]:
    if isinstance(store, DocumentStore):
        # As stored, so that a document which this code cannot decode can still be looked at.
        text = row.body.decode(errors="backslashreplace")
        with suppress(ValueError, RecursionError):
            if isinstance(fields := json.loads(text, parse_constant=str), dict):
                return fields
        return {"body": text}
    ours = (*_OUR_COLUMNS, *(["saga_step"] if store.has_step else []))
    own = [each for each in inspect(row).mapper.column_attrs if each.key not in ours and not each.deferred]
    values = {each.key: getattr(row, each.key) for each in own}
    state: dict[str, Any] = to_jsonable_python(values, fallback=str, bytes_mode="hex", inf_nan_mode="strings")
    return state


def _cursor(saga_id: str) -> str:
    return urlsafe_b64encode(saga_id.partition("\t")[2].encode()).decode().rstrip("=")


def _read_cursor(store: StateStore, cursor: str) -> Identity:
    try:
        tenant, key = urlsafe_b64decode(cursor + "==").decode().split("\t", 1)
        return store.locate(key, searchable(tenant, "The tenant") or None)[1]
    except ValueError:
        raise MessageError(
            f"{cursor!r:.80} does not mark a page of {store.name}. Use one that a listing gave."
        ) from None
