"""One message in one attempt, and what it knows of the state that it is for."""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta
from time import monotonic
from typing import Any, Protocol

from sqlalchemy.orm import Mapper

from relayer_sagas.base.errors import DeliveryError
from relayer_sagas.base.interruptions import Tardy
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.base.runtime import Runtime
from relayer_sagas.delivery.effects import Effect, Outgoing
from relayer_sagas.delivery.send.router import Router
from relayer_sagas.delivery.unit_of_work import UnitOfWork
from relayer_sagas.messages.declare import MessageType
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.storage.records import Identity, QueuedMessage, digest


class StatefulHandler(Protocol):
    """Keeps state for the messages of some types. This package knows a state only by its saga id, an opaque text."""

    @property
    def is_keyed(self) -> bool:
        """Whether a message is always for the saga of its key."""

    def saga_id(self, key: str, tenant: str | None) -> str | None:
        """The saga that a message with this key is most likely for."""

    def locate(self, saga_id: str) -> tuple[Mapper[Any], Identity] | None:
        """Its row, for loading it ahead into `TrackedStates.preloaded`; None if the saga is of another kind."""


class SagaControls(Protocol):
    """The part of a `Context` that only a saga has."""

    is_new: bool
    reason: str | None
    was_applied: bool
    answers_starter: bool  # whether a reply is for whoever started the saga

    @property
    def step_key(self) -> str: ...

    def start(self, outgoing: Outgoing, *, required: bool) -> None: ...
    def tie(self, outgoing: Outgoing) -> None: ...
    def goto(self, step: object) -> None: ...
    def reply_to_starter(self, kind: MessageType, envelope: Envelope, key: str | None) -> None: ...
    def not_found(self) -> Exception: ...
    def load_by_key(self, message: object) -> object: ...
    def complete(self) -> None: ...
    def reject(self, reason: str) -> None: ...
    def set_timeout(self, name: str, message: object, after: timedelta | None, at: datetime | None) -> str: ...
    def cancel_timeout(self, name: str) -> None: ...


class Delivery:
    context: Any  # what application code is given
    message: Any = None
    outcome = Outcome.APPLIED
    saga: SagaControls | None = None
    sender: str | None = None  # the saga that its sends come from
    has_begun_hooks = False
    is_open = True
    used_session = False
    changed_saga = False
    _idempotency_key: str | None = None

    def __init__(
        self, row: QueuedMessage, unit: UnitOfWork, runtime: Runtime, router: Router, stateful: StatefulHandler | None
    ) -> None:
        self.row = row
        self.envelope = row.envelope
        self.unit = unit
        self.runtime = runtime
        self.router = router
        self.stateful = stateful
        self.correlation_id = row.envelope.correlation_id  # what its sends carry
        self.savers: list[Callable[[], None]] = []  # run after the handlers, before the flush

    @property
    def idempotency_key(self) -> str:
        if self._idempotency_key is None:
            self._idempotency_key = digest(self.row.scope, self.envelope.id)
        return self._idempotency_key

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call application code with these arguments and the context."""
        if (start_by := self.row.start_by) is not None:
            self.row.start_by = None
            if (late := monotonic() - start_by) > 0:
                self.unit.fail(Tardy(late))
        return self.runtime.call(function, *args, self.context, limit=self.unit.deadline)

    def require_saga(self, member: str) -> SagaControls:
        if self.saga is None:
            raise DeliveryError(f"ctx.{member} can be used only while a method of a Saga runs.")
        return self.saga

    def pass_on_priority(self, effects: Iterable[Effect]) -> None:
        """A timeout gets none above the usual, by which it would overtake a reply that came in time."""
        priority = self.row.priority or 0
        for effect in effects if priority else ():
            if type(effect) is QueuedMessage and effect.priority is None:
                effect.priority = priority if effect.timeout is None else min(priority, 0)

    def add(self, effects: Sequence[Effect]) -> None:
        self.pass_on_priority(effects)
        buffer = self.unit.effects
        with buffer.mutex:
            if not (self.is_open and self.unit.is_open):
                raise DeliveryError(
                    f"The delivery of {self.envelope.type} {self.envelope.id} has ended, so its context can do "
                    "nothing more. From a background thread or task, use app.send() with a Session of its own."
                )
            buffer.extend(effects)

    def end(self) -> None:
        with self.unit.effects.mutex:
            self.is_open = False
