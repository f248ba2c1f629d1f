"""Rejecting a saga from outside its own deliveries, in a session of the caller's."""

from typing import Any

from sqlalchemy import Connection
from sqlalchemy.orm import Session

from relayer_sagas.base.errors import ConfigurationError, RepairRefusedError, SagaNotFoundError
from relayer_sagas.delivery.effects import AfterWrite, write_set
from relayer_sagas.delivery.send.sending import connection_of, require_outbox
from relayer_sagas.delivery.unit_of_work import unit_of
from relayer_sagas.messages.keys import key_text
from relayer_sagas.sagas.catalog import SagaCatalog
from relayer_sagas.sagas.rejection import Rejected, Rejection
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.status import move_to
from relayer_sagas.sagas.stores import StateStore
from relayer_sagas.storage.dialect import Dialect
from relayer_sagas.storage.queue import unfinished
from relayer_sagas.storage.records import storable
from relayer_sagas.storage.slot import transaction_on
from relayer_sagas.storage.state import states


def reject(
    catalog: SagaCatalog,
    session: Session | None,
    store: StateStore,
    key: object,
    tenant: str | None,
    reason: str,
    *,
    by: str | None = None,
    version: int | str | None = None,
) -> bool:
    """With no session, in a transaction of its own."""
    database = catalog.environment.database
    if session is None:
        with transaction_on(database) as own_connection, Session(own_connection) as own:
            is_rejected = reject(catalog, own, store, key, tenant, reason, by=by, version=version)
        catalog.environment.signals.wake(catalog.consumers)
        return is_rejected
    _, identity = store.locate(key_text(key if isinstance(key, tuple) else (key,)), tenant)
    catalog.closer_of(store)  # raises if nothing here could compensate
    dialect, connection = database.dialect, connection_of(session, database)
    require_outbox(database, connection)
    mapper = store.mapper_for_sessions(database)
    session.flush()
    dialect.begin_writing(connection)
    dialect.lock_states(session, mapper, [identity])
    row, _ = states.load_readable(session, mapper, identity)
    if row is None:
        raise SagaNotFoundError(f"No {store.cls.__name__} saga has the key {key!r}.")
    require_version(store, row, version)
    if row.saga_status != SagaStatus.ACTIVE:
        return False
    saga_id, now = store.saga_id_of(row), dialect.now(connection)
    _require_current_view(dialect, connection, saga_id)
    changed = move_to(row, saga_id, SagaStatus.COMPENSATING, now)
    session.flush()
    unit = unit_of(session, database)
    rejection, saga = Rejection(catalog, connection, now, None, unit), Rejected(store, saga_id, tenant)
    reason = storable(str(reason))
    if unit:
        # It may have buffered this saga's latest history entry and timeouts, which must be written first.
        unit.add([*changed, AfterWrite(lambda: unit.effects.extend(rejection.begin_from_outside(saga, reason, by)))])
    else:
        work = write_set([*changed, *rejection.begin_from_outside(saga, reason, by)])
        work.tells_waiters = not session.twophase
        dialect.write(connection, work, now, notify=work.tells_waiters)
    return True


def _require_current_view(dialect: Dialect, connection: Connection, saga_id: str) -> None:
    """The version guards all else. Steps, children and commands move on without changing it, and would be missed."""
    if not dialect.sees_later_commits(connection) and unfinished.with_any(dialect.tables, connection, [saga_id]):
        raise ConfigurationError(
            "This saga has a step, a child or a command under way, which a session in REPEATABLE READ could miss. "
            "Give its engine isolation_level='READ COMMITTED', or leave session= out."
        )


def require_version(store: StateStore, row: Any, version: object) -> None:
    """A saga that has no row is at version 0. It is compared as text, since a model's own version may be a UUID."""
    current = 0 if row is None else getattr(row, store.version_attribute)
    if version is not None and str(version) != str(current):
        raise RepairRefusedError(
            f"The saga has changed since it was read: it is at version {current}, not {version}. Nothing was changed."
        )
