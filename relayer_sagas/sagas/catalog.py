"""An application's sagas: which states it has, and which consumers serve them."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from sqlalchemy import MetaData

from relayer_sagas.base.errors import ConfigurationError, MessageError
from relayer_sagas.delivery.environment import Environment
from relayer_sagas.messages.declare import MessageType
from relayer_sagas.sagas.definition import SagaDefinition
from relayer_sagas.sagas.notices import CHILD_ENDED
from relayer_sagas.sagas.stores import DocumentStore, MappedStore, StateStore, StateStores
from relayer_sagas.sagas.tenants import filter_by_tenant
from relayer_sagas.sagas.watcher import Watcher
from relayer_sagas.storage.reports.saga_search import Selection


class Served(NamedTuple):
    consumer: str
    keeps_history: bool
    definition: SagaDefinition


class SagaCatalog:
    def __init__(self, environment: Environment, known: StateStores) -> None:
        self.environment = environment
        self.known = known
        self.stores: dict[type, StateStore] = {}  # those of built consumers
        self.consumers: set[str] = set()  # those that keep any state
        self.watcher = Watcher(environment)
        self._served: dict[str, list[Served]] = {}  # by saga name

    def add_store(self, consumer: str, store: StateStore) -> None:
        environment = self.environment
        self.stores[store.cls] = store
        self.consumers.add(consumer)
        database = environment.database
        if isinstance(store, MappedStore) and store.table not in database.state_tables:
            database.state_tables.append(store.table)
            database.state_mappers.append(store.mapper(database).base_mapper)
        if store.is_tenanted and filter_by_tenant not in environment.session_setups:
            environment.session_setups.append(filter_by_tenant)

    def add_saga(self, store: StateStore, served: Served) -> None:
        self._served.setdefault(store.name, []).append(served)

    def named(self, name: str) -> StateStore | None:
        """By saga name, or else by class name."""
        stores = self.stores.values()
        by_name = next((store for store in stores if store.name == name), None)
        return by_name or next((store for store in stores if store.cls.__name__ == name), None)

    @property
    def metadatas(self) -> list[MetaData]:
        return list(dict.fromkeys(table.metadata for table in self.environment.database.state_tables))

    def all_of(self, store: StateStore) -> Selection:
        selection = Selection(store.mapper(self.environment.database).base_mapper)
        return selection.having("name", store.name) if isinstance(store, DocumentStore) else selection

    def definitions_of(self, store: StateStore) -> list[SagaDefinition]:
        return [each.definition for each in self._served.get(store.name, ())]

    def compensates(self, store: StateStore) -> bool:
        """Whether history may hold anything to undo. Another process may have classes that this one lacks."""
        return any(each.keeps_history for each in self._served.get(store.name, ()))

    def never_undone(self, store: StateStore) -> list[tuple[str, str]]:
        """The consumers and types of message whose saga is known here, and has no `compensate`."""
        served = self._served.get(store.name, ())
        return [
            (each.consumer, kind.name)
            for each in served
            if not each.definition.undoes
            for kind in each.definition.types
        ]

    def steps_of(self, store: StateStore) -> Mapping[str, bool]:
        """As `SagaDefinition.steps`, of the state's flow if it has one."""
        return next((each.steps for each in self.definitions_of(store) if each.steps), {})

    def parent_consumer(self, store: StateStore, otherwise: str) -> str:
        """The consumer that hears of the end of a saga's children."""
        served = self._served[store.name]
        names = [each.consumer for each in served if each.definition.steps or CHILD_ENDED in each.definition.types]
        return names[0] if names else otherwise

    def closer_of(self, store: StateStore) -> str:
        """The consumer that runs `on_rejected`."""
        served = self._served.get(store.name)
        if not served:
            raise ConfigurationError(f"No consumer of this application has a Saga class for {store.cls.__name__}.")
        return next((each for each in served if each.definition.on_rejected), served[0]).consumer

    def consumer_for(self, store: StateStore, message: MessageType, preferred: str) -> str:
        """The consumer to get a timeout."""
        names = [each.consumer for each in self._served[store.name] if message in each.definition.types]
        if not names:
            raise MessageError(
                f"No saga of {store.cls.__name__} handles {message.cls.__name__}, so it cannot be its timeout. "
                "Add it to the saga's message types."
            )
        return preferred if preferred in names else names[0]


class HasCatalog(Protocol):
    """All that `Sagas` sees of an application. Ask at each use: the test kit lends an application another."""

    def __catalog__(self) -> SagaCatalog: ...
