"""An application's sagas: which states it has and which consumers serve them, and the checks on adding one."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sqlalchemy import MetaData, Table
from sqlalchemy.exc import SQLAlchemyError

from relayer_sagas.base.errors import ConfigurationError, MessageError
from relayer_sagas.delivery.consumer import Consumer
from relayer_sagas.messages.declare import MessageType
from relayer_sagas.sagas.dispatcher import SagaDispatcher
from relayer_sagas.sagas.repository import Keeper
from relayer_sagas.sagas.saga import overrides
from relayer_sagas.sagas.stores import Kind, MappedKind, kind_of
from relayer_sagas.sagas.tenants import filter_by_tenant

if TYPE_CHECKING:
    from relayer_sagas.app.relayer import BaseRelayer


class Catalog:
    def __init__(self, app: "BaseRelayer") -> None:
        self._app = app
        self._known: dict[object, Kind] = {}
        self.kinds: dict[type, Kind] = {}  # those of built consumers
        self._dispatchers: dict[str, list[tuple[Consumer, SagaDispatcher]]] = {}  # by saga name

    def kind_of(self, cls: object) -> Kind:
        if cls not in self._known:
            self._known[cls] = kind_of(cls, self._app._upcasters)
        return self._known[cls]

    def named(self, name: str) -> Kind | None:
        """By saga name, or else by class name."""
        kinds = self.kinds.values()
        return next((k for k in kinds if k.name == name), None) or next(
            (k for k in kinds if k.cls.__name__ == name), None
        )

    @property
    def tables(self) -> list[Table]:
        return [kind.table for kind in self.kinds.values() if isinstance(kind, MappedKind)]

    @property
    def metadatas(self) -> list[MetaData]:
        return list(dict.fromkeys(table.metadata for table in self.tables))

    def sagas_of(self, kind: Kind) -> list[Any]:
        return [dispatcher.saga for _, dispatcher in self._dispatchers.get(kind.name, ())]

    def compensates(self, kind: Kind) -> bool:
        """Whether history may hold anything to undo. Another process may have classes that this one lacks."""
        return any(consumer.keeps_history for consumer, _ in self._dispatchers.get(kind.name, ()))

    def keeps_history(self, consumer: str) -> bool:
        return self._app._consumers[consumer].keeps_history

    def first_of(self, kind: Kind) -> tuple[Consumer, SagaDispatcher]:
        if not self._dispatchers.get(kind.name):
            raise ConfigurationError(f"No consumer of this application has a Saga class for {kind.cls.__name__}.")
        return self._dispatchers[kind.name][0]

    def closer_of(self, kind: Kind) -> str:
        """The consumer that runs `on_rejected`."""
        pairs = self._dispatchers.get(kind.name, ())
        return next((pair for pair in pairs if overrides(pair[1].saga, "on_rejected")), self.first_of(kind))[0].name

    def consumer_for(self, kind: Kind, message: MessageType, preferred: str) -> str:
        """The consumer to get a timeout."""
        names = [consumer.name for consumer, each in self._dispatchers[kind.name] if message in each.types]
        if not names:
            raise MessageError(
                f"No saga of {kind.cls.__name__} handles {message.cls.__name__}, so it cannot be its timeout. "
                "Add it to the saga's message types."
            )
        return preferred if preferred in names else names[0]

    def check(self, consumer: Consumer, keepers: Sequence[Keeper]) -> None:
        sagas = [keeper for keeper in keepers if isinstance(keeper, SagaDispatcher)]
        if len(states := {keeper.kind.cls.__name__ for keeper in sagas}) > 1 or len({k.kind for k in sagas}) > 1:
            raise ConfigurationError(
                f"The consumer {consumer.name!r} has sagas of several state types ({', '.join(sorted(states))}). "
                "Give each state a consumer of its own."
            )
        for keeper in keepers:
            self._check_name(keeper.kind, [*self.kinds.values(), *(each.kind for each in keepers)])
            if isinstance(keeper.kind, MappedKind):
                self._check_database(keeper.kind)
        for keeper in sagas:
            if keeper.is_keyed and isinstance(keeper.kind, MappedKind):
                for message in keeper.types:
                    keeper.kind.check_key(message)
            if overrides(keeper.saga, "compensate") and not consumer.keeps_history:
                raise ConfigurationError(
                    f"{type(keeper.saga).__name__} compensates, which it does from its history. Remove .history(False)."
                )

    def add(self, consumer: Consumer, keepers: Sequence[Keeper]) -> None:
        for keeper in keepers:
            self.kinds[keeper.kind.cls] = keeper.kind
            if isinstance(keeper, SagaDispatcher):
                self._dispatchers.setdefault(keeper.kind.name, []).append((consumer, keeper))
            if keeper.kind.is_tenanted and filter_by_tenant not in self._app._session_setups:
                self._app._session_setups.append(filter_by_tenant)

    def _check_name(self, kind: Kind, others: Sequence[Kind]) -> None:
        for other in others:
            is_same = other is kind or getattr(other, "table", other) is getattr(kind, "table", kind)
            if other.name == kind.name and not is_same:
                raise ConfigurationError(
                    f"{other.cls.__name__} and {kind.cls.__name__} are both the saga {kind.name!r}. "
                    "Give one another __saga_name__, or for a document another name=."
                )

    def _check_database(self, kind: MappedKind) -> None:
        database = self._app._database
        require_dialect(kind, database.is_postgres)
        if database.owns_engine:
            return
        options: dict[str, Any] = database.session_options | {"bind": database.engine}
        session = database.session_class(**options)
        try:
            bind = session.get_bind(kind.mapper(database))
        except SQLAlchemyError as error:
            raise ConfigurationError(f"The sessionmaker has no engine for {kind.cls.__name__}: {error}") from error
        if bind is not database.engine:
            raise ConfigurationError(
                f"The sessionmaker binds {kind.cls.__name__} to a different engine than the outbox, so the two could "
                "not commit together. Bind both to one engine."
            )

    def check_dialect(self) -> None:
        for kind in self.kinds.values():
            require_dialect(kind, self._app._database.is_postgres)


def require_dialect(kind: Kind, is_postgres: bool) -> None:
    if isinstance(kind, MappedKind) and kind.is_xmin and not is_postgres:
        raise ConfigurationError(
            f"{kind.cls.__name__} is an XminSagaState, which needs PostgreSQL. Give a PostgreSQL URL, or use SagaState."
        )
