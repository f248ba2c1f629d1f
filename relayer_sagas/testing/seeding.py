"""Storing a saga in mid-flight, without running its code."""

from collections.abc import Iterable, Mapping
from datetime import timedelta

from sqlalchemy.orm import Session

from relayer_sagas.base.durations import seconds
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery.effects import Effect, write_set
from relayer_sagas.flows.definition import FlowDefinition
from relayer_sagas.flows.position import StepCursor
from relayer_sagas.messages.envelope import Envelope, new_id
from relayer_sagas.messages.keys import key_text
from relayer_sagas.messages.steps import FlowStep, type_of
from relayer_sagas.sagas.records import Role
from relayer_sagas.sagas.repository import StateRepository
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.stores import DocumentStore, StateStore
from relayer_sagas.storage.records import Entry, QueuedMessage, saga_id_parts
from relayer_sagas.testing.errors import HarnessError
from relayer_sagas.testing.sandbox import Sandbox
from relayer_sagas.testing.steps import find_step, is_step


def seed(
    sandbox: Sandbox,
    state: object,
    key: object,
    tenant: str | None,
    history: Iterable[object],
    timeouts: Mapping[str, tuple[object, timedelta]],
    step: object,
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
        history = list(history)
        if step is not None or (store.has_step and row.saga_step is not None):
            row.saga_step = _name_of(sandbox, store, row.saga_step if step is None else step)
            history += [] if any(map(is_step, history)) else _steps_before(sandbox, store, row.saga_step, state)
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

        def own_row(named: FlowStep) -> tuple[Envelope, str]:
            envelope = Envelope(
                new_id(), type_of(named.name, named.action), b"{}", correlation_id=correlation_id, tenant=tenant
            )
            return envelope, sandbox.wiring.catalog.parent_consumer(store, "")

        for each in history:
            name = _name_of(sandbox, store, each) if is_step(each) else None
            described = (
                saga_id,
                Role.STEP if name else Role.MESSAGE,
                Outcome.APPLIED,
                SagaStatus.ACTIVE,
                None,
                (),
                now,
            )
            envelope, consumer = own_row(FlowStep(name)) if name else address(each)
            effects.append(Entry(envelope, consumer, *described, name))
        if store.has_step and row.saga_step is not None and row.saga_status == SagaStatus.ACTIVE:
            effects.append(
                QueuedMessage(
                    *own_row(FlowStep(row.saga_step, "when")), correlation_id, saga_id, step=StepCursor().text()
                )
            )
        for name, timeout in timeouts.items():
            if not (isinstance(timeout, tuple) and len(timeout) == 2):
                raise HarnessError(f"The timeout {name!r} must be a pair: (message, timedelta).")
            delay = seconds(timeout[1], f"The delay of the timeout {name!r}", error=HarnessError)
            effects.append(QueuedMessage(*address(timeout[0]), correlation_id, saga_id, timeout=name, delay=delay))
        database.dialect.write(connection, write_set(effects), now)


def _name_of(sandbox: Sandbox, store: StateStore, step: object) -> str:
    catalog = sandbox.wiring.catalog
    for flow, _, named in find_step(catalog, FlowStep(step) if isinstance(step, str) else step):
        if flow in catalog.definitions_of(store) and named.action == "step":
            return named.name
    raise HarnessError(f"{getattr(step, '__qualname__', step)} is no step of the flow of {store.cls.__name__}.")


def _steps_before(sandbox: Sandbox, store: StateStore, name: str, state: object) -> list[FlowStep]:
    [flow] = (each for each in sandbox.wiring.catalog.definitions_of(store) if isinstance(each, FlowDefinition))
    return [FlowStep(each.name) for each in flow.order[: flow.named[name].index] if not each.when or each.when(state)]


def _store_of(sandbox: Sandbox, state: object) -> StateStore:
    stores = sandbox.wiring.catalog.stores
    for cls in type(state).__mro__:
        if cls in stores:
            return stores[cls]
    raise HarnessError(f"{type(state).__name__} is not the state of any saga. Add other rows through h.session().")
