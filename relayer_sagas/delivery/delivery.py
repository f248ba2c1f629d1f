"""One message in one attempt, and the protocols of what it is dispatched to."""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Protocol

from relayer_sagas.base.errors import DeliveryError
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.base.runtime import Scope
from relayer_sagas.delivery.unit_of_work import Transaction
from relayer_sagas.messages.declare import MessageType
from relayer_sagas.storage.queue.inbox import Rider
from relayer_sagas.storage.records import Row, digest

if TYPE_CHECKING:
    from relayer_sagas.delivery.consumer import Consumer


class Dispatcher(Protocol):
    """Something that a consumer hands messages to: a handler or a saga."""

    def dispatch(self, delivery: "Delivery") -> None: ...


class Owner(Protocol):
    """Keeps state for the messages of its types. The pipeline knows a state only as a subject: an opaque text."""

    @property
    def types(self) -> Sequence[MessageType]: ...

    @property
    def is_keyed(self) -> bool:
        """Whether a message is always for the subject of its key."""

    def subject(self, key: str, tenant: str | None) -> str | None:
        """The subject that a message with this key is most likely for."""

    def rider(self, transaction: Transaction, subject: str) -> Rider | None:
        """The subject's state, if it may be loaded with the admission. What is found goes in `transaction.memo`."""

    def prepare(self, transaction: Transaction, deliveries: Sequence["Delivery"]) -> None:
        """Load together what these deliveries of one batch will need."""

    def reject(self, delivery: "Delivery", reason: str) -> bool:
        """Reject the message's subject because the message failed. False if there is none to reject."""

    def skip(self, transaction: Transaction, row: Row) -> None:
        """Go on without a step that is being discarded."""


class SagaControls(Protocol):
    """The part of a `Context` that only a saga has."""

    is_new: bool
    reason: str | None
    was_applied: bool

    def complete(self) -> None: ...
    def reject(self, reason: str) -> None: ...
    def set_timeout(self, name: str, message: object, after: timedelta | None, at: datetime | None) -> str: ...
    def cancel_timeout(self, name: str) -> None: ...


class Delivery:
    message: Any = None
    outcome = Outcome.APPLIED
    saga: SagaControls | None = None
    scope: Scope | None = None  # set once hooks have begun
    is_open = True
    used_session = False
    changed_subject = False
    _idempotency_key: str | None = None

    def __init__(self, consumer: "Consumer", row: Row, transaction: Transaction) -> None:
        self.consumer = consumer
        self.row = row
        self.envelope = row.envelope
        self.transaction = transaction
        self.correlation_id = row.envelope.correlation_id  # what its sends carry
        self.savers: list[Callable[[], None]] = []  # run after the handlers, before the flush
        self.context = consumer.app._context_class(self)

    @property
    def idempotency_key(self) -> str:
        if self._idempotency_key is None:
            self._idempotency_key = digest(self.row.scope, self.envelope.id)
        return self._idempotency_key

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call application code with these arguments and the context."""
        return self.consumer.runtime.call(function, *args, self.context, limit=self.transaction)

    def add(self, effects: Iterable[object]) -> None:
        # Under the mutex, a send from another thread is either written or refused.
        with self.transaction.mutex:
            if not (self.is_open and self.transaction.is_open):
                raise DeliveryError(
                    f"The delivery of {self.envelope.type} {self.envelope.id} has ended, so its context can do "
                    "nothing more. From a background thread or task, use app.send() with a Session of its own."
                )
            self.transaction.effects.extend(effects)

    def end(self) -> None:
        with self.transaction.mutex:
            self.is_open = False
