"""Finding sagas, and reading one."""

import json
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from typing import Any

from pydantic_core import to_jsonable_python
from sqlalchemy import inspect
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from relayer_sagas.app.relayer import BaseRelayer
from relayer_sagas.base.durations import seconds
from relayer_sagas.base.errors import MessageError, SagaNotFoundError
from relayer_sagas.messages.keys import key_parts, key_text
from relayer_sagas.operations import waiting
from relayer_sagas.operations.records import Page, Relation, SagaCounts, SagaDetail, SagaSummary
from relayer_sagas.operations.values import ago, page_size, position, searchable
from relayer_sagas.sagas.access import Sagas
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.stores import DocumentKind, Kind, MappedKind
from relayer_sagas.storage.connection import sqlstate
from relayer_sagas.storage.records import subject_parts
from relayer_sagas.storage.reports import saga_search
from relayer_sagas.storage.reports.saga_search import Selection
from relayer_sagas.storage.state.states import Identity

_OUR_COLUMNS = ("saga_version", "saga_status", "saga_updated_at", "saga_last_delivery")


def kinds_of(app: BaseRelayer) -> list[Kind]:
    """One for each name: classes that share a table are one saga."""
    return list({kind.name: kind for kind in reversed(app._sagas.kinds.values())}.values())[::-1]


def kind_named(app: BaseRelayer, name: str) -> Kind:
    if kind := app._sagas.named(name):
        return kind
    known = ", ".join(kind.name for kind in kinds_of(app)) or "none"
    raise SagaNotFoundError(f"There is no kind of saga named {name!r}. This application has: {known}.")


def all_of(app: BaseRelayer, kind: Kind) -> Selection:
    selection = Selection(kind.mapper(app._database).base_mapper)
    return selection.having("name", kind.name) if isinstance(kind, DocumentKind) else selection


def count(app: BaseRelayer) -> tuple[SagaCounts, ...]:
    with app._transaction(write=False) as connection:
        statuses = (SagaStatus.ACTIVE, SagaStatus.COMPLETED, SagaStatus.COMPENSATING, SagaStatus.REJECTED)
        return tuple(
            SagaCounts(kind.name, *all_of(app, kind).count_by_status(connection, statuses)) for kind in kinds_of(app)
        )


@contextmanager
def _refusing_unfit_keys() -> Iterator[None]:
    """Only the database knows, for example, how large a number its column takes."""
    try:
        yield
    except (OverflowError, DBAPIError) as error:
        if isinstance(error, DBAPIError) and not sqlstate(error.orig).startswith("22"):
            raise
        raise MessageError("The key does not fit the primary key's column, so no saga has it.") from error


@_refusing_unfit_keys()
def search(
    app: BaseRelayer,
    kind: Kind,
    *,
    key: object = None,
    status: str | None = None,
    idle_for: timedelta | None = None,
    tenant: str | None = None,
    after: str | None = None,
    limit: int,
) -> Page[SagaSummary]:
    selection = all_of(app, kind).after(_read_cursor(kind, after) if after else None)
    if status is not None:
        if status not in list(SagaStatus):
            raise MessageError(f"A saga's status is one of {', '.join(SagaStatus)}, not {status!r}.")
        selection = selection.having("saga_status", SagaStatus(status))
    if searchable(tenant, "The tenant") is not None:
        if not _has_tenants(kind):
            raise MessageError(f"The {kind.name} sagas have no tenants. Leave the tenant out.")
        selection = selection.having("tenant_id" if kind.is_tenanted else "tenant", tenant)
    if key is not None:
        selection = _having_key(selection, kind, _spelled(key))
    with app._transaction(write=False) as connection, Session(connection) as session:
        now = app._database.now(connection)
        if idle_for is not None:
            selection = selection.changed_before(ago(now, seconds(idle_for, "idle_for", error=MessageError)))
        rows = selection.load(session, page_size(limit) + 1)
        items = tuple(_summary(kind, row, now) for row in rows[:limit])
        return Page(items, _cursor(kind.subject_of(rows[limit - 1])) if len(rows) > limit else None)


def find(app: BaseRelayer, key: object, tenant: str | None, limit: int) -> tuple[SagaSummary, ...]:
    found: list[SagaSummary] = []
    page_size(limit)
    for kind in kinds_of(app):
        with suppress(MessageError):  # it cannot be a key of this kind
            found += search(app, kind, key=key, tenant=tenant if _has_tenants(kind) else None, limit=limit).items
    return tuple(found[:limit])


@_refusing_unfit_keys()
def detail(app: BaseRelayer, kind: Kind, key: object, tenant: str | None, before: int | None, limit: int) -> SagaDetail:
    database = app._database
    subject, identity = kind.locate(_spelled(key), searchable(tenant, "The tenant"))
    _, tenant, spelled = subject_parts(subject)
    before = None if before is None else position(before, "before")
    with app._transaction(write=False) as connection, Session(connection) as session:
        # One snapshot: a message that moved on between two statements would make a healthy saga look stuck.
        saga_search.read_one_snapshot(database, connection)
        now = database.now(connection)
        rows = all_of(app, kind).among([identity]).load(session, 1)
        saga = _summary(kind, rows[0], now) if rows else None
        entries = saga_search.newest_entries(database, connection, subject, before, page_size(limit) + 1)
        pending, has_more = waiting.find(database, connection, subject, _has_tenants(kind), now)
    if saga is None and all(each.relation is Relation.RELATED for each in pending):
        where = f" in the tenant {tenant!r}" if tenant else ""
        raise SagaNotFoundError(
            f"No {kind.name} saga has the key {spelled!r}{where}, and no message for one is pending."
        )
    history = tuple(map(Sagas(app)._typed, reversed(entries[:limit])))
    earlier = history[0].sequence if len(entries) > limit else None
    diagnosis, is_stuck = waiting.diagnose(saga.status if saga else None, pending)
    return SagaDetail(kind.name, spelled, tenant, saga, history, earlier, pending, has_more, diagnosis, is_stuck, now)


@_refusing_unfit_keys()
def reject(app: BaseRelayer, kind: Kind, key: object, reason: str, tenant: str | None) -> bool:
    return Sagas(app).reject(kind.cls, key, reason, tenant=searchable(tenant, "The tenant"))


def _has_tenants(kind: Kind) -> bool:
    return kind.is_tenanted or isinstance(kind, DocumentKind)


def _spelled(key: object) -> str:
    return key_text(key if isinstance(key, tuple) else (key,))


def _having_key(selection: Selection, kind: Kind, key: str) -> Selection:
    """In any tenant."""
    if not isinstance(kind, MappedKind):
        return selection.having("key", kind.locate(key, None)[1][2])
    for name, value in zip(kind._key, key_parts(key, kind._key_types), strict=True):
        selection = selection.having(name, value)
    return selection


def _summary(kind: Kind, row: Any, now: datetime) -> SagaSummary:
    name, tenant, key = subject_parts(kind.subject_of(row))
    standing = (SagaStatus(row.saga_status), getattr(row, kind.version_attribute), row.saga_updated_at)
    return SagaSummary(name, key, tenant, *standing, max(now - row.saga_updated_at, timedelta(0)), _state(kind, row))


def _state(kind: Kind, row: Any) -> dict[str, Any]:
    if isinstance(kind, DocumentKind):
        # As stored, so that a document which this code cannot decode can still be looked at.
        text = row.body.decode(errors="backslashreplace")
        with suppress(ValueError, RecursionError):
            if isinstance(fields := json.loads(text, parse_constant=str), dict):
                return fields
        return {"body": text}
    own = [each for each in inspect(row).mapper.column_attrs if each.key not in _OUR_COLUMNS and not each.deferred]
    values = {each.key: getattr(row, each.key) for each in own}
    state: dict[str, Any] = to_jsonable_python(values, fallback=str, bytes_mode="hex", inf_nan_mode="strings")
    return state


def _cursor(subject: str) -> str:
    return urlsafe_b64encode(subject.partition("\t")[2].encode()).decode().rstrip("=")


def _read_cursor(kind: Kind, cursor: str) -> Identity:
    try:
        tenant, key = urlsafe_b64decode(cursor + "==").decode().split("\t", 1)
        return kind.locate(key, searchable(tenant, "The tenant") or None)[1]
    except ValueError:
        raise MessageError(
            f"{cursor!r:.80} does not mark a page of {kind.name}. Use one that a listing gave."
        ) from None
