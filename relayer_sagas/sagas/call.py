"""One delivery's time in saga code: what stands behind the saga's part of `Context`."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from sqlalchemy.orm.attributes import instance_state

from relayer_sagas.base.durations import schedule
from relayer_sagas.base.errors import DeliveryError, MessageError
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.send.router import Outgoing
from relayer_sagas.delivery.unit_of_work import ConflictError, Spoiled
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.tracking import Loaded
from relayer_sagas.storage.records import Cancelled, Row, storable, subject_parts

if TYPE_CHECKING:
    from relayer_sagas.sagas.repository import Keeper

_UNBORN = ""  # stands for the subject while `create` has yet to return the state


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
    _key_values: object = None
    is_active = False  # whether `create` or `transition` is running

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
        self._key_values = self.keeper.kind.key_values(loaded.row)
        self.delivery.correlation_id = subject_parts(loaded.subject)[2]
        # If it is held, it is for this saga that it waits, whatever its own key.
        self.delivery.row.subject = loaded.subject
        if self.is_new:
            for effect in self.effects:
                if isinstance(effect, Row | Cancelled) and effect.subject == _UNBORN:
                    effect.subject = loaded.subject

    def require_intact(self, status: SagaStatus) -> None:
        """After saga code: refuse changes to the row that would cut it off from its history and timeouts."""
        assert self.loaded is not None
        row, kind, session = self.loaded.row, self.keeper.kind, self.delivery.transaction.session
        instance, name = instance_state(row), kind.cls.__name__
        if instance.session_id != session.hash_key or instance.deleted or instance in session._deleted:
            raise DeliveryError(
                f"The {name} was deleted or expunged. End a saga with ctx.complete(): "
                "its row stays, so that a repeated starting message cannot start it again."
            )
        if row.saga_status != status:
            if getattr(row, kind.version_attribute) != self.loaded.expected:  # a reload showed another's commit
                self.delivery.transaction.fail(ConflictError(f"The {name} became {row.saga_status} meanwhile."))
            raise DeliveryError(f"{name}.saga_status was assigned. Use ctx.complete() or ctx.reject() instead.")
        if kind.key_values(row) != self._key_values:
            raise DeliveryError(f"The {name}'s primary key was changed. A saga keeps the key that create gave it.")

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
        # Allowed once the saga has ended too, where there is none left to cancel.
        subject = self.loaded.subject if self.loaded else self._subject("cancel_timeout()")
        self.delivery.add([Cancelled(subject, _checked(name))])

    def _end(self, verb: str, ending: Ending) -> None:
        self._subject(verb)
        earlier = self.ending
        if earlier and earlier.status is not ending.status:
            raise DeliveryError("A transition cannot both complete and reject its saga.")
        self.delivery.add([ending])

    def _subject(self, verb: str) -> str:
        if not self.is_active:
            raise DeliveryError(f"ctx.{verb} can be used only in create and transition: it needs an active saga.")
        return self.loaded.subject if self.loaded else _UNBORN


def _checked(name: str) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= 100 and name.isprintable()):
        raise MessageError(f"A timeout's name must be 1 to 100 printable characters, not {name!a:.120}.")
    return name
