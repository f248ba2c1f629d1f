"""What is refused when a consumer's sagas and documents join an application."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.sagas.catalog import SagaCatalog
from relayer_sagas.sagas.definition import SagaDefinition
from relayer_sagas.sagas.notices import CHILD_ENDED
from relayer_sagas.sagas.stores import MappedStore, StateStore
from relayer_sagas.storage.database import Database


def check_sagas(catalog: SagaCatalog, consumer: str, sagas: Sequence[SagaDefinition], keeps_history: bool) -> None:
    stores = [catalog.known.of(saga.state) for saga in sagas]
    if len(set(stores)) > 1:
        names = ", ".join(sorted({store.cls.__name__ for store in stores}))
        raise ConfigurationError(
            f"The consumer {consumer!r} has sagas of several state types ({names}). "
            "Give each state a consumer of its own."
        )
    for saga, store in zip(sagas, stores, strict=True):
        if saga.load is None and isinstance(store, MappedStore):
            for message in saga.types:
                store.check_key(message)
        if (saga.undoes or any(saga.steps.values())) and not keeps_history:
            raise ConfigurationError(
                f"{saga.name} compensates, which it does from its history. Remove .history(False)."
            )
    if stores:
        _check_parents(stores[0], [*catalog.definitions_of(stores[0]), *sagas])


def check_stores(catalog: SagaCatalog, stores: Sequence[StateStore]) -> None:
    for store in stores:
        _check_name(store, [*catalog.stores.values(), *stores])
        if isinstance(store, MappedStore):
            _check_database(catalog.environment.database, store)


def _check_parents(store: StateStore, sagas: Sequence[SagaDefinition]) -> None:
    """A state stands at one step, and each of its children is counted once."""
    found = [saga for saga in sagas if saga.steps or CHILD_ENDED in saga.types]
    if len(found) < 2:
        return
    names, state = f"{found[0].name} and {found[1].name}", store.cls.__name__
    if found[0].steps and found[1].steps:
        raise ConfigurationError(f"{names} are both flows of {state}. Give each a state of its own.")
    raise ConfigurationError(
        f"{names} would both hear of the children of {state}. "
        "Leave that to a flow's steps, or to one saga's ChildEnded."
    )


def _check_name(store: StateStore, others: Sequence[StateStore]) -> None:
    for other in others:
        is_same = other is store or getattr(other, "table", other) is getattr(store, "table", store)
        if other.name == store.name and not is_same:
            raise ConfigurationError(
                f"{other.cls.__name__} and {store.cls.__name__} are both the saga {store.name!r}. "
                "Give one another __saga_name__, or for a document another name=."
            )


def _check_database(database: Database, store: MappedStore) -> None:
    name = store.cls.__name__
    if store.is_xmin and not database.dialect.has_xmin:
        raise ConfigurationError(
            f"{name} is an XminSagaState, which needs PostgreSQL. Give a PostgreSQL URL, or use SagaState."
        )
    database.dialect.check_declaration(store.mapper(database), database.url)
    if database.owns_engine and database.session_class is Session:
        return
    options: dict[str, Any] = database.session_options | {"bind": database.engine}
    try:
        bind = database.session_class(**options).get_bind(store.mapper(database))
    except SQLAlchemyError as error:
        raise ConfigurationError(f"The sessionmaker has no engine for {name}: {error}") from error
    if bind is not database.engine:
        raise ConfigurationError(
            f"The sessionmaker binds {name} to a different engine than the outbox, so the two could "
            "not commit together. Bind both to one engine."
        )
