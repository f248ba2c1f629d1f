"""From a message to its outbox rows: one for each consumer of its type, and each route."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any, Protocol, runtime_checkable

from relayer_sagas.base.durations import schedule
from relayer_sagas.base.errors import ConfigurationError, MessageError, UnknownMessageError
from relayer_sagas.delivery import telemetry
from relayer_sagas.delivery.effects import Outgoing
from relayer_sagas.delivery.limits import checked_priority
from relayer_sagas.messages.declare import MessageType, message_type
from relayer_sagas.messages.envelope import Envelope, new_id
from relayer_sagas.messages.serializer import Serializer
from relayer_sagas.messages.steps import step_in
from relayer_sagas.storage.records import Link, QueuedMessage, saga_id_parts


class Destination(Protocol):
    def row_for(self, envelope: Envelope, key: str | None) -> QueuedMessage: ...


@runtime_checkable
class SagaHost(Protocol):
    """A destination that may keep sagas."""

    def row_for_reply(self, envelope: Envelope, key: str | None, saga_id: str) -> QueuedMessage | None:
        """None if it would give the message to another kind of saga."""

    def has_saga_for(self, type: str) -> bool: ...


class Router:
    def __init__(self, serializer: Serializer) -> None:
        self.serializer = serializer
        self.types: dict[str, MessageType] = {}  # every type that this application knows, by wire name
        self.destinations: dict[str, list[Destination]] = {}

    def learn(self, *kinds: MessageType) -> None:
        known = dict(self.types)
        for kind in kinds:
            if (other := known.setdefault(kind.name, kind)) is not kind:
                raise ConfigurationError(
                    f"{other.cls.__qualname__} and {kind.cls.__qualname__} are both named {kind.name!r}. "
                    "Give one of them another name in @message()."
                )
            kind.codec  # noqa: B018 - a class that cannot be carried is refused at set-up
        self.types.update(known)

    def subscribe(self, kind: MessageType, destination: Destination) -> None:
        self.learn(kind)
        self.destinations.setdefault(kind.name, []).append(destination)

    def wrap(
        self,
        message: object,
        *,
        id: str | None = None,
        source: str = "relayer",
        tenant: str | None = None,
        correlation_id: str | None = None,
        causation_id: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> tuple[MessageType, Envelope]:
        kind = message_type(type(message))
        body = self.serializer.encode(kind, message)
        envelope = Envelope(
            new_id() if id is None else id,
            kind.name,
            body,
            kind.version,
            source,
            correlation_id,
            causation_id,
            tenant,
            telemetry.with_trace(headers),
        )
        self.serializer.check_size(envelope)
        return kind, envelope

    def address(
        self,
        message: object,
        *,
        id: str | None,
        source: str,
        tenant: str | None,
        correlation_id: str | None,
        causation_id: str | None,
        headers: Mapping[str, str] | None,
        after: timedelta | None,
        at: datetime | None,
        priority: int | None = None,
    ) -> Outgoing:
        kind, envelope = self.wrap(
            message,
            id=id,
            source=source,
            tenant=tenant,
            correlation_id=correlation_id,
            causation_id=causation_id,
            headers=headers,
        )
        key = kind.key_of(message) if kind.key_fields else envelope.correlation_id
        rows = [destination.row_for(envelope, key) for destination in self.destinations_of(kind)]
        if priority is not None:
            priority = checked_priority(priority)
            for row in rows:
                row.priority = priority
        if after is not None or at is not None:
            moment, delay = schedule(after, at)
            for row in rows:
                row.at, row.delay, row.order_group = moment, delay, None
        return Outgoing(envelope, kind, rows)

    def address_reply(self, kind: MessageType, envelope: Envelope, key: str | None, asker: str | None) -> Outgoing:
        """`key` is the message's own, and `asker` the saga that is answered, if it is one."""
        if asker is not None:
            name, tenant, asker_key = saga_id_parts(asker)
            envelope = replace(envelope, tenant=tenant or envelope.tenant, correlation_id=asker_key)
        key = key if kind.key_fields else envelope.correlation_id
        found = [
            each.row_for_reply(envelope, key, asker)
            if asker and isinstance(each, SagaHost)
            else each.row_for(envelope, key)
            for each in self.destinations_of(kind)
        ]
        if found and not any(found):
            raise MessageError(
                f"The reply {kind.cls.__name__} is for the saga {name!r}, which does not handle it. "
                "Add it to that saga's message types."
            )
        return Outgoing(envelope, kind, list(filter(None, found)))

    def mark_child(self, outgoing: Outgoing, link: Link) -> None:
        """Tie the one row that starts a saga to its parent."""
        kind = outgoing.kind
        pairs = zip(self.destinations_of(kind), outgoing.rows, strict=True)
        starts = [row for each, row in pairs if isinstance(each, SagaHost) and each.has_saga_for(kind.name)]
        if len(starts) != 1:
            found = f"the sagas of {' and '.join(repr(row.consumer) for row in starts)} do" if starts else "none does"
            raise MessageError(
                f"ctx.start() needs exactly one saga or flow of this application to handle {kind.cls.__name__}, "
                f"from local sends, but {found}. For any other message, use ctx.send()."
            )
        starts[0].link = link.value

    def destinations_of(self, kind: MessageType) -> list[Destination]:
        if destinations := self.destinations.get(kind.name):
            return destinations
        raise MessageError(
            f"Nothing would receive {kind.cls.__name__} ({kind.name!r}). Build a consumer for it, with "
            f"app.consumer(...).handler(...).build(), or publish it with app.route({kind.cls.__name__}, ...)."
        )

    def decode(self, envelope: Envelope) -> Any:
        """Whichever consumer it was for."""
        if (kind := self.types.get(envelope.type)) is None:
            if step := step_in(envelope.type):
                return step
            raise UnknownMessageError(f"No consumer of this application knows {envelope.type!r}.")
        return self.serializer.decode(kind, envelope.body, envelope.version)
