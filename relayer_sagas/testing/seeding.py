"""Storing a saga in mid-flight, without running its code."""

from collections.abc import Iterable, Mapping
from datetime import timedelta

from sqlalchemy.orm import Session

from relayer_sagas.base.durations import seconds
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery.effects import Effect, write_set
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.messages.keys import key_text
from relayer_sagas.sagas.records import Role
from relayer_sagas.sagas.repository import StateRepository
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.stores import DocumentStore, StateStore
from relayer_sagas.storage.records import Entry, QueuedMessage, saga_id_parts
from relayer_sagas.testing.errors import HarnessError
from relayer_sagas.testing.sandbox import Sandbox


def seed(
    sandbox: Sandbox,
    state: object,
    key: object,
    tenant: str | None,
    history: Iterable[object],
    timeouts: Mapping[str, tuple[object, timedelta]],
) -> None:
    database, now = sandbox.database, sandbox.now
    store = _store_of(sandbox, state)
    if isinstance(store, DocumentStore) == (key is None):
        raise HarnessError("A document is given with key=, and a mapped state with its primary key set and no key=.")
    if store.is_tenanted and (tenant := tenant or getattr(state, "tenant_id", None)) is None:
        raise HarnessError(f"{store.cls.__name__} is a TenantSagaState, but no tenant was given. Pass tenant=.")
    text = None if key is None else key_text(key if isinstance(key, tuple) else (key,))
    with sandbox.slot.transaction() as connection, Session(connection, expire_on_commit=False) as session:
        row = store.new_row(state, session, database, text, tenant)
        if isinstance(store, DocumentStore):
            store.write_back(row, store.body_of(state))
        row.saga_status, row.saga_updated_at = row.saga_status or SagaStatus.ACTIVE, now
        if row.saga_status == SagaStatus.COMPENSATING or (timeouts and row.saga_status != SagaStatus.ACTIVE):
            raise HarnessError(
                f"A saga cannot be given as {row.saga_status} with work still to do. "
                "Give it active, then send what ends it or call app.sagas.reject()."
            )
        session.add(row)
        session.flush()
        saga_id, effects = store.saga_id_of(row), list[Effect]()
        correlation_id = saga_id_parts(saga_id)[2]

        def address(message: object) -> tuple[Envelope, str]:
            _, envelope = sandbox.router.wrap(message, tenant=tenant, correlation_id=correlation_id)
            for consumer in sandbox.wiring.registry.consumers.values():
                if isinstance(found := consumer.stateful_for(envelope), StateRepository) and found.store is store:
                    return envelope, consumer.name
            raise HarnessError(f"No saga of {store.cls.__name__} handles {type(message).__name__}.")

        for message in history:
            described = (saga_id, Role.MESSAGE, Outcome.APPLIED, SagaStatus.ACTIVE, None, (), now)
            envelope, consumer = address(message)
            effects.append(Entry(envelope, consumer, *described))
        for name, timeout in timeouts.items():
            if not (isinstance(timeout, tuple) and len(timeout) == 2):
                raise HarnessError(f"The timeout {name!r} must be a pair: (message, timedelta).")
            delay = seconds(timeout[1], f"The delay of the timeout {name!r}", error=HarnessError)
            effects.append(QueuedMessage(*address(timeout[0]), correlation_id, saga_id, timeout=name, delay=delay))
        database.dialect.write(connection, write_set(effects), now)


def _store_of(sandbox: Sandbox, state: object) -> StateStore:
    stores = sandbox.wiring.catalog.stores
    for cls in type(state).__mro__:
        if cls in stores:
            return stores[cls]
    raise HarnessError(f"{type(state).__name__} is not the state of any saga. Add other rows through h.session().")
