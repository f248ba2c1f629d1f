"""One delivery's time in saga code: what stands behind the saga's part of `Context`."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy.orm.attributes import instance_state

from relayer_sagas.base.durations import schedule
from relayer_sagas.base.errors import DeliveryError, MessageError
from relayer_sagas.delivery.conflicts import ConflictError
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.effects import AbortedStep, Cancelled, Decision, Effect, Outgoing
from relayer_sagas.sagas.repository import StateRepository
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.tracking import Loaded
from relayer_sagas.storage.compat import is_marked_deleted
from relayer_sagas.storage.records import QueuedMessage, saga_id_parts, storable

_UNBORN = ""  # stands for the saga id while `create` has yet to return the state


@dataclass(slots=True)
class Ending(Decision):
    status: SagaStatus
    reason: str | None = None


class SagaCall:
    is_new = False
    reason: str | None = None
    was_applied = True
    loaded: Loaded | None = None
    _key_values: object = None
    is_active = False  # whether `create` or `transition` is running

    def __init__(self, repository: StateRepository, delivery: Delivery) -> None:
        self.repository = repository
        self.delivery = delivery
        self.found: list[Loaded] = []  # by `load_by_key`, for a custom `load` to choose from
        self._start = len(delivery.unit.effects)

    def __enter__(self) -> "SagaCall":
        self.delivery.saga = self
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        delivery = self.delivery
        delivery.saga, delivery.correlation_id = None, delivery.envelope.correlation_id
        if error is not None:
            # Middleware may catch this, and half a transition must not commit.
            delivery.unit.effects.append(AbortedStep(error))

    @property
    def effects(self) -> list[Effect]:
        return self.delivery.unit.effects[self._start :]

    @property
    def ending(self) -> Ending | None:
        for effect in self.effects:
            if type(effect) is Ending:
                return effect
        return None

    def enter(self, loaded: Loaded) -> None:
        self.loaded = loaded
        self._key_values = self.repository.store.key_values(loaded.row)
        self.delivery.correlation_id = saga_id_parts(loaded.saga_id)[2]
        # If it is held, it is for this saga that it waits, whatever its own key.
        self.delivery.row.saga_id = loaded.saga_id
        if self.is_new:
            for effect in self.effects:
                if isinstance(effect, QueuedMessage | Cancelled) and effect.saga_id == _UNBORN:
                    effect.saga_id = loaded.saga_id

    def require_intact(self, status: SagaStatus) -> None:
        """After saga code: refuse changes to the row that would cut it off from its history and timeouts."""
        assert self.loaded is not None
        row, store, session = self.loaded.row, self.repository.store, self.delivery.unit.session
        instance, name = instance_state(row), store.cls.__name__
        if instance.session_id != session.hash_key or instance.deleted or is_marked_deleted(session, instance):
            raise DeliveryError(
                f"The {name} was deleted or expunged. End a saga with ctx.complete(): "
                "its row stays, so that a repeated starting message cannot start it again."
            )
        if "saga_status" in instance.expired_attributes:
            with session.no_autoflush:  # a flush here would cost the saga a version
                row.saga_status  # noqa: B018
        if row.saga_status != status:
            if getattr(row, store.version_attribute) != self.loaded.expected:  # a reload showed another's commit
                self.delivery.unit.fail(ConflictError(f"The {name} became {row.saga_status} meanwhile."))
            raise DeliveryError(f"{name}.saga_status was assigned. Use ctx.complete() or ctx.reject() instead.")
        if store.key_values(row) != self._key_values:
            raise DeliveryError(f"The {name}'s primary key was changed. A saga keeps the key that create gave it.")

    def load_by_key(self, message: object) -> object:
        key = self.repository.key_of(self.delivery, message)
        loaded = None if key is None else self.repository.find(self.delivery, key, self.delivery.envelope.tenant)
        if loaded is None:
            return None
        self.found.append(loaded)
        return loaded.state

    def complete(self) -> None:
        self._end("complete()", Ending(SagaStatus.COMPLETED))

    def reject(self, reason: str) -> None:
        self._end("reject()", Ending(SagaStatus.COMPENSATING, storable(str(reason))))

    def set_timeout(self, name: str, message: object, after: timedelta | None, at: datetime | None) -> str:
        saga_id, delivery = self._saga_id("set_timeout()"), self.delivery
        if after is None and at is None:
            raise MessageError(f"The timeout {name!r} needs after= or at=.")
        moment, delay = schedule(after, at)
        repository, cause = self.repository, delivery.envelope
        kind, envelope = delivery.router.wrap(
            message, tenant=cause.tenant, correlation_id=delivery.correlation_id, causation_id=cause.id
        )
        consumer = repository.catalog.consumer_for(repository.store, kind, delivery.row.consumer)
        row = QueuedMessage(
            envelope, consumer, delivery.correlation_id, saga_id, timeout=_checked(name), at=moment, delay=delay
        )
        delivery.add(Outgoing(envelope, kind, [row]).effects())
        return envelope.id

    def cancel_timeout(self, name: str) -> None:
        # Allowed once the saga has ended too, where there is none left to cancel.
        saga_id = self.loaded.saga_id if self.loaded else self._saga_id("cancel_timeout()")
        self.delivery.add([Cancelled(saga_id, _checked(name))])

    def _end(self, verb: str, ending: Ending) -> None:
        self._saga_id(verb)
        earlier = self.ending
        if earlier and earlier.status is not ending.status:
            raise DeliveryError("A transition cannot both complete and reject its saga.")
        self.delivery.add([ending])

    def _saga_id(self, verb: str) -> str:
        if not self.is_active:
            raise DeliveryError(f"ctx.{verb} can be used only in create and transition: it needs an active saga.")
        return self.loaded.saga_id if self.loaded else _UNBORN


def _checked(name: str) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= 100 and name.isprintable()):
        raise MessageError(f"A timeout's name must be 1 to 100 printable characters, not {name!a:.120}.")
    return name
