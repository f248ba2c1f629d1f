"""Where sends go in a test: to stubs and local consumers, never to a broker."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from relayer_sagas.delivery.consumer import Consumer
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.hooks import Hooks
from relayer_sagas.delivery.send.router import Destination, Router
from relayer_sagas.messages.declare import MessageType
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.storage.records import Row

if TYPE_CHECKING:
    from relayer_sagas.app.relayer import BaseRelayer

STUB = "(stub)"


class Stubs:
    """A consumer that answers in place of others."""

    def __init__(self, app: "BaseRelayer") -> None:
        self.consumer = Consumer(app, STUB, app._runtime, Hooks([], app._runtime))
        self._functions: dict[str, Callable[[Any], Any]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._functions

    def add(self, kind: MessageType, function: Callable[[Any], Any]) -> None:
        self._functions[kind.name] = function
        self.consumer.types[kind.name], self.consumer.dispatchers[kind.name] = kind, [self]

    def dispatch(self, delivery: Delivery) -> None:
        reply = self.consumer.runtime.call(self._functions[delivery.envelope.type], delivery.message)
        for each in messages_in(reply):
            delivery.context.send(each)

    def row_for(self, envelope: Envelope, key: str | None) -> Row:
        row = Row(envelope, STUB, key)
        # In the line of the ordered consumer that it replaces, so that it sees the same order.
        for replaced in self.consumer.app._consumers.values():
            if replaced.is_ordered and envelope.type in replaced.types:
                row.line = replaced.row_for(envelope, key).line
        return row


def messages_in(reply: object) -> list[object]:
    return [] if reply is None else list(reply) if isinstance(reply, list | tuple) else [reply]


class LocalRouter(Router):
    """A consumer with a source gets local sends too, and a send that nothing consumes is no error."""

    def __init__(self, app: "BaseRelayer", stubs: Stubs) -> None:
        real = app._router
        super().__init__(real.max_body_size, real.max_headers_size)
        self.types.update(real.types)
        self.made_id: Callable[[str], None] = lambda id: None
        self._app, self._stubs = app, stubs

    def wrap(self, message: object, **fields: Any) -> tuple[MessageType, Envelope]:
        kind, envelope = super().wrap(message, **fields)
        if fields.get("id") is None:
            self.made_id(envelope.id)
        return kind, envelope

    def destinations_of(self, kind: MessageType) -> list[Destination]:
        return [self._stubs] if kind.name in self._stubs else [*self.consumers_of(kind.name)]

    def consumers_of(self, name: str) -> list[Consumer]:
        if name in self._stubs:
            return [self._stubs.consumer]
        return [each for each in self._app._consumers.values() if name in each.types and name not in each.internal]
