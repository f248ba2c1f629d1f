"""A built consumer: its settings, what it does with each type of message, and what follows for one message."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from relayer_sagas.base.errors import RelayerError, UnknownMessageError
from relayer_sagas.delivery.delivery import Delivery, StatefulHandler
from relayer_sagas.delivery.environment import Environment
from relayer_sagas.delivery.failure.policy import FailurePolicy
from relayer_sagas.delivery.hooks import Hooks
from relayer_sagas.delivery.unit_of_work import UnitOfWork
from relayer_sagas.messages.declare import MessageType
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.storage.records import QueuedMessage, digest


class Dispatcher(Protocol):
    """Something that a consumer hands messages to: a handler or a saga."""

    def dispatch(self, delivery: Delivery) -> None: ...


@dataclass(eq=False)
class Binding:
    """What a consumer does with one type of message."""

    kind: MessageType
    outside: list[Dispatcher] = field(default_factory=list)  # handlers that run before the transaction
    dispatchers: list[Dispatcher] = field(default_factory=list)
    stateful: StatefulHandler | None = None
    saga: Dispatcher | None = None  # the one dispatcher that takes what a saga sent to itself
    reject: Callable[[Delivery, str], bool] | None = None  # rejects the failed message's saga; False if it has none
    is_internal: bool = False  # only a saga sends it, to itself


@dataclass(frozen=True)
class ConsumerSettings:
    hooks: Hooks
    policy: FailurePolicy = field(default_factory=FailurePolicy)
    middleware: tuple[Callable[..., Any], ...] = ()
    on_dead_letter: tuple[Callable[..., Any], ...] = ()
    settle: tuple[Callable[..., Any], ...] = ()
    time_limit: float = 300.0
    is_pessimistic: bool = False
    is_ordered: bool = False
    batch_size: int = 1


@dataclass(eq=False)
class Consumer:
    name: str
    environment: Environment
    settings: ConsumerSettings
    bindings: dict[str, Binding] = field(default_factory=dict)  # by wire name
    first_stateful: StatefulHandler | None = None
    skip_undo: Callable[[UnitOfWork, QueuedMessage], None] | None = None  # goes on with a compensation without a step

    def stateful_for(self, envelope: Envelope) -> StatefulHandler | None:
        binding = self.bindings.get(envelope.type)
        return binding.stateful if binding else None

    def row_for(self, envelope: Envelope, key: str | None) -> QueuedMessage:
        row = QueuedMessage(envelope, self.name, key)
        if key is not None:
            if stateful := self.stateful_for(envelope):
                row.saga_id = stateful.saga_id(key, envelope.tenant)
            if self.settings.is_ordered:
                row.order_group = digest(self.name, row.saga_id or self._group_of(key, envelope.tenant))
        return row

    def row_for_arrival(self, envelope: Envelope) -> QueuedMessage:
        """The key is read ahead of the delivery. A body that does not decode fails there, not here."""
        key, binding = envelope.correlation_id, self.bindings.get(envelope.type)
        envelope = self.environment.serializer.vet(binding.kind if binding else None, envelope)
        if binding and binding.kind.key_fields and (self.settings.is_ordered or binding.stateful):
            try:
                key = binding.kind.key_of(self.decode(QueuedMessage(envelope, self.name)))
            except RelayerError:
                key = None
        return self.row_for(envelope, key)

    def open(self, row: QueuedMessage, unit: UnitOfWork) -> Delivery:
        environment = self.environment
        delivery = Delivery(row, unit, environment.runtime, environment.router, self.stateful_for(row.envelope))
        delivery.context = environment.make_context(delivery)
        return delivery

    def decode(self, row: QueuedMessage) -> Any:
        envelope = row.envelope
        binding = self.bindings.get(envelope.type)
        if binding is None or (binding.is_internal and not row.self_addressed):
            raise UnknownMessageError(f"The consumer {self.name!r} has no handler or saga for {envelope.type!r}.")
        return self.environment.serializer.decode(binding.kind, envelope.body, envelope.version)

    def set_up_session(self, delivery: Delivery) -> None:
        for set_up in self.environment.session_setups:
            set_up(delivery)

    def runs_outside(self, row: QueuedMessage) -> bool:
        binding = self.bindings.get(row.envelope.type)
        return binding is not None and bool(binding.outside) and not row.self_addressed

    def loads_first(self, row: QueuedMessage) -> StatefulHandler | None:
        """The handler of the row's state, if loading that by its key is the first thing that a delivery does."""
        binding, settings = self.bindings.get(row.envelope.type), self.settings
        if not (binding and binding.stateful and binding.stateful.is_keyed):
            return None
        if settings.hooks or settings.middleware:
            return None
        return binding.stateful if binding.dispatchers[0] is binding.saga else None

    def dispatchers_of(self, row: QueuedMessage) -> list[Dispatcher]:
        """Of a row that has been decoded."""
        binding = self.bindings[row.envelope.type]
        if not row.self_addressed:
            return binding.dispatchers
        if binding.saga is None:
            raise UnknownMessageError(f"The consumer {self.name!r} has no saga for {row.envelope.type!r}.")
        return [binding.saga]

    def skip(self, unit: UnitOfWork, row: QueuedMessage) -> None:
        """A discarded step of a compensation must not be its end."""
        if self.skip_undo is None:
            raise UnknownMessageError(f"The consumer {self.name!r} has no saga to go on compensating.")
        self.skip_undo(unit, row)

    def _group_of(self, key: str, tenant: str | None) -> str:
        """A message that only handlers take is in the same order group as the saga's messages with its key."""
        stateful = self.first_stateful
        return (stateful and stateful.saga_id(key, tenant)) or f"{tenant or ''}\t{key}"
