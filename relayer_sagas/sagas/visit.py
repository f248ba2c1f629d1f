"""One delivery's time in saga code: what stands behind the saga's part of `Context`."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from relayer_sagas.delivery import Delivery
from relayer_sagas.durations import schedule
from relayer_sagas.errors import DeliveryError, MessageError
from relayer_sagas.router import Outgoing
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.tracking import Loaded
from relayer_sagas.storage.records import Cancelled, Row, storable, subject_parts
from relayer_sagas.transaction import Spoiled

if TYPE_CHECKING:
    from relayer_sagas.sagas.keeper import Keeper


@dataclass(slots=True)
class Ending:
    """An effect, so that a savepoint can take it back."""

    status: SagaStatus
    reason: str | None = None


class Visit:
    is_new = False
    reason: str | None = None
    was_applied = True
    loaded: Loaded | None = None
    is_transition = False

    def __init__(self, keeper: "Keeper", delivery: Delivery) -> None:
        self.keeper = keeper
        self.delivery = delivery
        self.found: list[Loaded] = []  # by `load_by_key`, for a custom `load` to choose from
        self._start = len(delivery.transaction.effects)

    def __enter__(self) -> "Visit":
        self.delivery.saga = self
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        delivery = self.delivery
        delivery.saga, delivery.correlation_id = None, delivery.envelope.correlation_id
        if error is not None:
            # Middleware may catch this, and half a transition must not commit.
            delivery.transaction.effects.append(Spoiled(error))

    @property
    def effects(self) -> list[object]:
        return self.delivery.transaction.effects[self._start :]

    @property
    def ending(self) -> Ending | None:
        return next((effect for effect in self.effects if type(effect) is Ending), None)

    def enter(self, loaded: Loaded) -> None:
        self.loaded = loaded
        self.delivery.correlation_id = subject_parts(loaded.subject)[2]
        # If it is held, it is for this saga that it waits, whatever its own key.
        self.delivery.row.subject = loaded.subject

    def load_by_key(self, message: object) -> object:
        key = self.keeper.key_of(self.delivery, message)
        loaded = None if key is None else self.keeper.find(self.delivery, key, self.delivery.envelope.tenant)
        if loaded is None:
            return None
        self.found.append(loaded)
        return loaded.state

    def complete(self) -> None:
        self._end("complete()", Ending(SagaStatus.COMPLETED))

    def reject(self, reason: str) -> None:
        self._end("reject()", Ending(SagaStatus.COMPENSATING, storable(str(reason))))

    def set_timeout(self, name: str, message: object, after: timedelta | None, at: datetime | None) -> str:
        subject, delivery = self._subject("set_timeout()"), self.delivery
        if after is None and at is None:
            raise MessageError(f"The timeout {name!r} needs after= or at=.")
        moment, delay = schedule(after, at)
        app, cause = delivery.consumer.app, delivery.envelope
        kind, envelope = app._router.wrap(
            message, tenant=cause.tenant, correlation_id=delivery.correlation_id, causation_id=cause.id
        )
        consumer = app._sagas.consumer_for(self.keeper.kind, kind, delivery.consumer.name)
        row = Row(envelope, consumer, delivery.correlation_id, subject, timeout=_checked(name), at=moment, delay=delay)
        delivery.add(Outgoing(envelope, kind, [row]).effects())
        return envelope.id

    def cancel_timeout(self, name: str) -> None:
        # A saga that has ended has none left, and a new one has none yet.
        self.delivery.add([Cancelled(self.loaded.subject, _checked(name))] if self.loaded else [])

    def _end(self, verb: str, ending: Ending) -> None:
        self._subject(verb)
        earlier = self.ending
        if earlier and earlier.status is not ending.status:
            raise DeliveryError("A transition cannot both complete and reject its saga.")
        self.delivery.add([ending])

    def _subject(self, verb: str) -> str:
        if not self.is_transition or self.loaded is None:
            raise DeliveryError(f"ctx.{verb} can be used only in transition: it needs a saga that is active.")
        return self.loaded.subject


def _checked(name: str) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= 100 and name.isprintable()):
        raise MessageError(f"A timeout's name must be 1 to 100 printable characters, not {name!a:.120}.")
    return name
