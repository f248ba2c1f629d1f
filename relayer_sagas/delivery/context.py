"""What a handler or a saga is given beside its message."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import NoReturn

from sqlalchemy.orm import Session

from relayer_sagas.base import interruptions
from relayer_sagas.base.durations import seconds
from relayer_sagas.base.errors import DeliveryError
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.effects import Outgoing
from relayer_sagas.messages.envelope import Envelope


class BaseContext:
    """What `Context` and `AsyncContext` share. A context is good for one attempt, and does no I/O itself."""

    __slots__ = ("_delivery",)

    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery

    @property
    def envelope(self) -> Envelope:
        return self._delivery.envelope

    @property
    def now(self) -> datetime:
        """When this attempt began, by the database's clock, in UTC."""
        return self._delivery.unit.now

    @property
    def attempt(self) -> int:
        """From 1. Conflicts, outages and holds do not count."""
        return self._delivery.row.attempts + 1

    @property
    def idempotency_key(self) -> str:
        """For calls to outside services: the same across retries and replay, and distinct for each consumer."""
        return self._delivery.idempotency_key

    def send(
        self,
        message: object,
        *,
        id: str | None = None,
        source: str = "relayer",
        tenant: str | None = None,
        correlation_id: str | None = None,
        headers: Mapping[str, str] | None = None,
        after: timedelta | None = None,
        at: datetime | None = None,
        cancel_on_reject: bool = False,
        priority: int | None = None,
    ) -> str:
        """Send a message if this delivery commits, and return its id.

        It inherits the tenant, the correlation id and the priority. With `cancel_on_reject`, no attempt at it starts
        once this saga's rejection has committed.
        """
        outgoing = self._address(message, id, source, tenant, correlation_id, headers, after, at, priority)
        if cancel_on_reject:
            self._delivery.require_saga("send(cancel_on_reject=True)").tie(outgoing)
        return self._post(outgoing)

    def reply(self, message: object, *, headers: Mapping[str, str] | None = None) -> str:
        """Answer whoever sent the message at hand; in a timeout or a step, whoever started the saga. Returns the id."""
        delivery, cause = self._delivery, self._delivery.envelope
        kind, envelope = delivery.router.wrap(
            message, tenant=cause.tenant, correlation_id=cause.correlation_id, causation_id=cause.id, headers=headers
        )
        if delivery.saga and delivery.saga.answers_starter:
            delivery.saga.reply_to_starter(kind, envelope, kind.key_of(message))
            return envelope.id
        return self._post(delivery.router.address_reply(kind, envelope, kind.key_of(message), delivery.row.sender))

    def start(self, message: object, required: bool = True) -> str:
        """Send a message that starts one saga or flow, as a child of this one. Returns the message's id.

        This saga's rejection rejects the child. If the child is `required`, its rejection rejects this saga.
        """
        saga, outgoing = self._delivery.require_saga("start()"), self._address(message)
        saga.start(outgoing, required=required)
        return self._post(outgoing)

    def retry(self, after: timedelta | None = None) -> NoReturn:
        """Roll back and try again later, spending an attempt. By default the consumer's next delay applies."""
        delay = None if after is None else seconds(after, "ctx.retry(after=)", error=DeliveryError)
        self._interrupt(interruptions.Retry(delay))

    def defer(self, after: timedelta) -> NoReturn:
        """Roll back and run again after this long, spending no attempt. The consumer's hold limit bounds it."""
        self._interrupt(interruptions.Defer(seconds(after, "ctx.defer(after=)", error=DeliveryError)))

    def dead_letter(self, reason: str) -> NoReturn:
        """Roll back and keep the message as a dead letter."""
        self._interrupt(interruptions.DeadLetterRequested(reason))

    def discard(self, reason: str) -> NoReturn:
        """Roll back and drop the message. It is logged and counted."""
        self._interrupt(interruptions.Discard(reason))

    def postpone(self) -> NoReturn:
        """Roll back and hold the message until its saga next changes. It spends no attempt."""
        self._interrupt(interruptions.Postpone())

    @property
    def is_new(self) -> bool:
        """Whether this message starts the saga."""
        return self._delivery.require_saga("is_new").is_new

    @property
    def reason(self) -> str | None:
        """Why the saga was rejected, in `compensate`, an undo and `on_rejected`; otherwise None."""
        return self._delivery.require_saga("reason").reason

    @property
    def was_applied(self) -> bool:
        """In `compensate`, false for a message that was rolled back; in an undo, for a step with no known result."""
        return self._delivery.require_saga("was_applied").was_applied

    @property
    def step_key(self) -> str:
        """In an undo or in `compensate`, the `idempotency_key` of what is undone. Elsewhere, this delivery's own."""
        return self._delivery.require_saga("step_key").step_key

    def goto(self, step: object) -> None:
        """In a flow, name the next step, as in `ctx.goto(self.flight)`."""
        self._delivery.require_saga("goto()").goto(step)

    def complete(self) -> None:
        """End the saga when this transition commits. Its timeouts are cancelled."""
        self._delivery.require_saga("complete()").complete()

    def reject(self, reason: str) -> None:
        """Let this transition commit, then compensate every applied message, newest first."""
        self._delivery.require_saga("reject()").reject(reason)

    def set_timeout(
        self, name: str, message: object, *, after: timedelta | None = None, at: datetime | None = None
    ) -> str:
        """Have this saga get `message` later, in place of any earlier timeout of that name. Returns the id."""
        return self._delivery.require_saga("set_timeout()").set_timeout(name, message, after, at)

    def cancel_timeout(self, name: str) -> None:
        """Once this commits, the timeout of that name, if there is one, never reaches the saga."""
        self._delivery.require_saga("cancel_timeout()").cancel_timeout(name)

    def _address(
        self,
        message: object,
        id: str | None = None,
        source: str = "relayer",
        tenant: str | None = None,
        correlation_id: str | None = None,
        headers: Mapping[str, str] | None = None,
        after: timedelta | None = None,
        at: datetime | None = None,
        priority: int | None = None,
    ) -> Outgoing:
        delivery = self._delivery
        return delivery.router.address(
            message,
            id=id,
            source=source,
            tenant=delivery.envelope.tenant if tenant is None else tenant,
            correlation_id=delivery.correlation_id if correlation_id is None else correlation_id,
            causation_id=delivery.envelope.id,
            headers=headers,
            after=after,
            at=at,
            priority=priority,
        )

    def _post(self, outgoing: Outgoing) -> str:
        delivery = self._delivery
        for row in outgoing.rows:
            row.sender = delivery.sender
        delivery.add(outgoing.effects())
        return outgoing.envelope.id

    def _interrupt(self, interruption: interruptions.Interruption) -> NoReturn:
        self._delivery.add(())  # refuses a delivery that has ended
        self._delivery.unit.fail(interruption)


class Context(BaseContext):
    """One attempt at one message."""

    __slots__ = ()

    @property
    def session(self) -> Session:
        """What is written here commits with the message. Savepoints work; `commit`, `rollback` and `close` raise."""
        self._delivery.used_session = True
        return self._delivery.unit.session


def delivery_of(context: BaseContext) -> Delivery:
    """For the library's own code. It is no attribute, since a context's attributes are public."""
    return context._delivery  # noqa: SLF001
