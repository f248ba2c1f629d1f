"""Where sends go in a test: to stubs and local consumers, never to a broker."""

from collections.abc import Callable
from typing import Any

from relayer_sagas.delivery.consumer import Binding, Consumer, ConsumerSettings
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.hooks import Hooks
from relayer_sagas.delivery.registry import Registry
from relayer_sagas.delivery.send.router import Destination, Router
from relayer_sagas.messages.declare import MessageType
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.storage.records import QueuedMessage

STUB = "(stub)"


class Stubs:
    """A consumer that answers in place of others."""

    def __init__(self, registry: Registry) -> None:
        environment = registry.environment
        self.consumer = Consumer(STUB, environment, ConsumerSettings(Hooks([], environment.runtime)), is_stand_in=True)
        self.repeated: tuple[int, ...] = ()  # the places in a reply of the messages to send twice
        self.copy_ids: list[str] = []
        self._replaced = registry.consumers
        self._functions: dict[str, Callable[[Any], Any]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._functions

    def add(self, kind: MessageType, function: Callable[[Any], Any]) -> None:
        self._functions[kind.name] = function
        self.consumer.bindings[kind.name] = Binding(kind, dispatchers=[self])

    def dispatch(self, delivery: Delivery) -> None:
        reply = delivery.runtime.call(self._functions[delivery.envelope.type], delivery.message)
        for place, each in enumerate(messages_in(reply)):
            delivery.context.send(each)
            if place in self.repeated:
                self.copy_ids.append(delivery.context.send(each))

    def row_for(self, envelope: Envelope, key: str | None) -> QueuedMessage:
        row = QueuedMessage(envelope, STUB, key)
        # In the order group of the consumer that it replaces, so that it sees the same order.
        for replaced in self._replaced.values():
            if replaced.settings.is_ordered and envelope.type in replaced.bindings:
                row.order_group = replaced.row_for(envelope, key).order_group
        return row

    def row_for_reply(self, envelope: Envelope, key: str | None, saga_id: str) -> QueuedMessage:
        return self.row_for(envelope, key)

    def has_saga_for(self, type: str) -> bool:
        return True


def messages_in(reply: object) -> list[object]:
    return [] if reply is None else list(reply) if isinstance(reply, list | tuple) else [reply]


class LocalRouter(Router):
    """Routes are passed over, and a send that nothing consumes is no error."""

    stubs: Stubs  # set once there is a registry, which needs the router first

    def __init__(self, real: Router) -> None:
        super().__init__(real.serializer)
        self.types.update(real.types)
        self.made_id: Callable[[str], None] = lambda id: None

    def wrap(self, message: object, **fields: Any) -> tuple[MessageType, Envelope]:
        kind, envelope = super().wrap(message, **fields)
        if fields.get("id") is None:
            self.made_id(envelope.id)
        return kind, envelope

    def destinations_of(self, kind: MessageType) -> list[Destination]:
        return [self.stubs] if kind.name in self.stubs else [*self.consumers_of(kind.name)]

    def consumers_of(self, name: str) -> list[Consumer]:
        if name in self.stubs:
            return [self.stubs.consumer]
        return [each for each in self.destinations.get(name, ()) if isinstance(each, Consumer)]
