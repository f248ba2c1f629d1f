"""States as operators see them, also those that this code cannot load."""

import json
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from types import SimpleNamespace
from typing import Any

from sqlalchemy import Connection, inspect
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from relayer_sagas.base.errors import DecodeError, MissingKeyError
from relayer_sagas.delivery.failure.text import summary
from relayer_sagas.operations.records import SagaSummary
from relayer_sagas.operations.values import as_json_value
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.stores import DocumentStore, StateStore
from relayer_sagas.storage.records import Identity, saga_id_parts
from relayer_sagas.storage.reports.saga_search import Selection
from relayer_sagas.storage.state import states

_OUR_COLUMNS = ("saga_version", "saga_status", "saga_updated_at", "saga_last_delivery")


def read(store: StateStore, sagas: Selection, connection: Connection, limit: int, now: datetime) -> list[SagaSummary]:
    try:
        with Session(connection) as session:
            return [_of_row(store, row, now) for row in sagas.load(session, limit)]
    except DBAPIError:
        raise
    except Exception as error:
        identities = sagas.identities(connection, limit)
        if limit == 1:
            return [_of_unreadable(store, sagas, connection, each, now, error) for each in identities]
    return [found for each in identities for found in read(store, sagas.among([each]), connection, 1, now)]


def is_ours(store: StateStore, attribute: str) -> bool:
    return attribute in _OUR_COLUMNS or (attribute == "saga_step" and store.has_step)


def _of_row(store: StateStore, row: Any, now: datetime) -> SagaSummary:
    if not isinstance(store, DocumentStore):
        own = [each.key for each in inspect(row).mapper.column_attrs if not each.deferred]
        return _summary(store, row, now, {name: getattr(row, name) for name in own})
    found = _summary(store, row, now, {})
    try:
        # As stored, so that a document which this code cannot decode can still be looked at.
        text = store.stored_body(row).decode(errors="backslashreplace")
    except (MissingKeyError, DecodeError) as error:
        return replace(found, error=str(error))
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(text, parse_constant=str), dict):
            return replace(found, state=fields)
    return replace(found, state={"body": text})


def _of_unreadable(
    store: StateStore, sagas: Selection, connection: Connection, identity: Identity, now: datetime, error: Exception
) -> SagaSummary:
    values, texts = states.read_columns(connection, sagas.mapper, identity)
    values = {each.key: (values | texts)[each.key] for each in sagas.mapper.column_attrs if not each.deferred}
    found = _summary(store, SimpleNamespace(**{"saga_step": None} | values), now, values)
    return replace(found, error=f"This code cannot load its {', '.join(texts) or 'row'}. {summary(error)}")


def _summary(store: StateStore, row: Any, now: datetime, values: dict[str, Any]) -> SagaSummary:
    name, tenant, key = saga_id_parts(store.saga_id_of(row))
    status = SagaStatus(row.saga_status) if row.saga_status in list(SagaStatus) else row.saga_status
    standing = (status, getattr(row, store.version_attribute), row.saga_updated_at)
    idle_for, step = max(now - row.saga_updated_at, timedelta(0)), row.saga_step if store.has_step else None
    state = as_json_value({name: value for name, value in values.items() if not is_ours(store, name)})
    return SagaSummary(name, key, tenant, *standing, idle_for, state, step)
