"""A built consumer: its settings, what it does with each type of message, and what follows for one message."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from relayer_sagas.base.errors import RelayerError, UnknownMessageError, UnknownStepError
from relayer_sagas.base.interruptions import Early
from relayer_sagas.delivery.delivery import Delivery, StatefulHandler
from relayer_sagas.delivery.environment import Environment
from relayer_sagas.delivery.failure.policy import FailurePolicy, Verdict
from relayer_sagas.delivery.gate import Gate
from relayer_sagas.delivery.hooks import Hooks
from relayer_sagas.delivery.limits import Limit
from relayer_sagas.delivery.unit_of_work import UnitOfWork
from relayer_sagas.messages.declare import MessageType
from relayer_sagas.messages.envelope import Envelope, new_id
from relayer_sagas.messages.steps import step_in
from relayer_sagas.storage.records import Link, Purpose, QueuedMessage, digest, saga_id_parts


class Dispatcher(Protocol):
    """Something that a consumer hands messages to: a handler or a saga."""

    def dispatch(self, delivery: Delivery) -> None: ...


# After the failure of a row that its saga cannot end without, in the transaction that records the verdict returned.
FollowUp = Callable[[Delivery, Verdict], Verdict]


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
    is_reported: bool = True  # to `on_dead_letter`
    read: Callable[[Delivery], object] | None = None  # makes the message, for a row whose body does not hold it
    delays: tuple[float, ...] | None = None  # in place of the consumer's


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
    limits: tuple[Limit, ...] = ()
    is_fair: bool = False


@dataclass(eq=False)
class Consumer:
    name: str
    environment: Environment
    settings: ConsumerSettings
    bindings: dict[str, Binding] = field(default_factory=dict)  # by wire name
    first_stateful: StatefulHandler | None = None
    gate: Gate | None = None  # if it has limits, or is fair
    follow_ups: dict[Purpose, FollowUp] = field(default_factory=dict)
    is_stand_in: bool = False  # it answers in place of others, in a test, and a child that it gets is completed
    built: str = field(default_factory=new_id)  # ids sort by time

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

    def row_for_reply(self, envelope: Envelope, key: str | None, saga_id: str) -> QueuedMessage | None:
        if (stateful := self.stateful_for(envelope)) is None:
            return self.row_for(envelope, key)
        if stateful.locate(saga_id) is None:
            return None
        group = digest(self.name, saga_id) if self.settings.is_ordered else None
        return QueuedMessage(envelope, self.name, saga_id_parts(saga_id)[2], saga_id, group, link=Link.REPLY.value)

    def has_saga_for(self, type: str) -> bool:
        return self.bindings[type].saga is not None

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

    def message_for(self, delivery: Delivery) -> Any:
        binding = self._binding_of(delivery.row)
        return binding.read(delivery) if binding.read else self.decode(delivery.row)

    def decode(self, row: QueuedMessage) -> Any:
        """As far as the row alone can say."""
        envelope, binding = row.envelope, self._binding_of(row)
        if binding.read:
            return step_in(envelope.type) or envelope
        return self.environment.serializer.decode(binding.kind, envelope.body, envelope.version)

    def set_up_session(self, delivery: Delivery) -> None:
        for set_up in self.environment.session_setups:
            set_up(delivery)

    def runs_outside(self, row: QueuedMessage) -> bool:
        binding = self.bindings.get(row.envelope.type)
        return binding is not None and bool(binding.outside) and binding.is_internal == row.self_addressed

    def is_limited(self, row: QueuedMessage) -> bool:
        return self.gate is not None and bool(self.gate.limits_of(row.envelope.type))

    def is_outside_step(self, row: QueuedMessage) -> bool:
        """Nothing waits its turn behind a flow's outside call: the flow's other steps, and its rejection, must not."""
        return row.self_addressed and self.runs_outside(row)

    def loads_first(self, row: QueuedMessage) -> StatefulHandler | None:
        """The handler of the row's state, if loading that by its key is the first thing that a delivery does."""
        binding, settings = self.bindings.get(row.envelope.type), self.settings
        if not (binding and binding.stateful and binding.stateful.is_keyed):
            return None
        if settings.hooks or settings.middleware:
            return None
        return binding.stateful if binding.dispatchers[:1] == [binding.saga] and row.link != Link.NOTICE else None

    def dispatchers_of(self, row: QueuedMessage) -> list[Dispatcher]:
        """Of a row that has been decoded."""
        binding = self.bindings[row.envelope.type]
        if binding.is_internal or not row.self_addressed:
            return binding.dispatchers
        if binding.saga is None:
            raise UnknownMessageError(f"The consumer {self.name!r} has no saga for {row.envelope.type!r}.")
        return [binding.saga]

    def follow_up(self, unit: UnitOfWork, row: QueuedMessage, verdict: Verdict) -> Verdict:
        """For a row that `holds_saga_up`, so that its going is not the end of the saga's; or that awaits a step."""
        purpose = Purpose.STEP if isinstance(verdict.error, Early) else row.purpose
        if purpose not in self.follow_ups:
            raise UnknownMessageError(f"The consumer {self.name!r} has no saga to go on without this {row.purpose}.")
        delivery = self.open(row, unit)
        self.set_up_session(delivery)
        return self.follow_ups[purpose](delivery, verdict)

    def _binding_of(self, row: QueuedMessage) -> Binding:
        envelope = row.envelope
        binding = self.bindings.get(envelope.type)
        if binding is None and row.self_addressed and (step := step_in(envelope.type)):
            error = unknown_step(self.name, step.name)
            error.may_come = envelope.id > self.built
            raise error
        if binding is None or (binding.is_internal and not row.self_addressed):
            raise UnknownMessageError(f"The consumer {self.name!r} has no handler or saga for {envelope.type!r}.")
        return binding

    def _group_of(self, key: str, tenant: str | None) -> str:
        """A message that only handlers take is in the same order group as the saga's messages with its key."""
        stateful = self.first_stateful
        return (stateful and stateful.saga_id(key, tenant)) or f"{tenant or ''}\t{key}"


def unknown_step(consumer: str, name: str) -> UnknownStepError:
    return UnknownStepError(
        f"The flow of {consumer!r} has no step named {name!r}. If it was renamed, write @step(name={name!r}). "
        "If it was removed, keep it, empty, until no flow needs it. Then replay this."
    )
