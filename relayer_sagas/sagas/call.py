"""One delivery's time in saga code: what stands behind the saga's part of `Context`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any, NoReturn, cast

from sqlalchemy.orm.attributes import instance_state

from relayer_sagas.base.durations import schedule
from relayer_sagas.base.errors import DeliveryError, MessageError, SagaNotFoundError
from relayer_sagas.delivery.conflicts import ConflictError
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.effects import AbortedStep, AfterWrite, Cancelled, Decision, Effect, Outgoing
from relayer_sagas.messages.declare import MessageType
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.sagas.repository import StateRepository
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.tracking import Loaded
from relayer_sagas.storage.compat import is_marked_deleted
from relayer_sagas.storage.records import STARTS_CHILD, Link, QueuedMessage, digest, saga_id_parts, storable
from relayer_sagas.storage.state import history, progress

REJECTED_TYPE = "relayer.saga_rejected"

_GOES_ON_AND_ENDS = "A step cannot both complete its flow and name the next step. Call ctx.complete() or ctx.goto()."
_UNBORN = ""  # stands for the saga id while `create` has yet to return the state


@dataclass(slots=True)
class Ending(Decision):
    status: SagaStatus
    reason: str | None = None


@dataclass(slots=True)
class _Goto(Decision):
    step: str


@dataclass(slots=True)
class _Reply(Decision):
    """To whoever started the saga, who is looked up once the application's code has returned."""

    kind: MessageType
    envelope: Envelope
    key: str | None


class SagaCall:
    is_new = False
    reason: str | None = None
    was_applied = True
    loaded: Loaded | None = None
    is_active = False  # whether `create`, `transition` or a step is running
    find_step: Callable[[object], str] | None = None  # where `goto` may be used
    children_ended = 0
    _saga: str | None = None
    _key_values: object = None
    _has_relations = False  # whether `finish` has anything to look for

    def __init__(self, repository: StateRepository, delivery: Delivery) -> None:
        self.repository = repository
        self.delivery = delivery
        self.found: list[Loaded] = []  # by `load_by_key`, for a custom `load` to choose from
        self.progress: dict[str, Any] = {}  # columns of the saga's `Progress` to set
        self.answers_starter = delivery.row.self_addressed
        self._start = len(delivery.unit.effects)

    def __enter__(self) -> "SagaCall":
        self.delivery.saga = self
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        delivery = self.delivery
        delivery.saga, delivery.sender, delivery.correlation_id = None, None, delivery.envelope.correlation_id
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

    @property
    def next_step(self) -> str | None:
        return next((effect.step for effect in reversed(self.effects) if type(effect) is _Goto), None)

    @property
    def children_started(self) -> int:
        if not self._has_relations:
            return 0
        return sum(type(effect) is QueuedMessage and effect.link in STARTS_CHILD for effect in self.effects)

    @property
    def step_key(self) -> str:
        row, undone = self.delivery.row, self.delivery.envelope.causation_id
        is_undo = row.undo is not None and undone is not None and row.envelope.type != REJECTED_TYPE
        return digest(row.scope, undone or "") if is_undo else self.delivery.idempotency_key

    def begin_creation(self) -> None:
        self.is_new = self.is_active = True
        self.delivery.sender = _UNBORN

    def forget_creation(self) -> None:
        """`create` returned None, so there is no saga to have sent or decided anything."""
        delivery = self.delivery
        del delivery.unit.effects[self._start :]
        self.is_new = self.is_active = False
        delivery.sender = None

    def attend(self, saga_id: str) -> None:
        delivery = self.delivery
        # If the row is held, it is for this saga that it waits, whatever its own key.
        self._saga = delivery.sender = delivery.row.saga_id = saga_id
        delivery.correlation_id = saga_id_parts(saga_id)[2]

    def enter(self, loaded: Loaded) -> None:
        self.loaded = loaded
        self._key_values = self.repository.store.key_values(loaded.row)
        self.attend(loaded.saga_id)
        for effect in self.effects if self.is_new else ():
            if isinstance(effect, QueuedMessage | Cancelled) and effect.saga_id == _UNBORN:
                effect.saga_id = loaded.saga_id
            if type(effect) is QueuedMessage and effect.sender == _UNBORN:
                effect.sender = loaded.saga_id

    def finish(self) -> list[Effect]:
        """Once the application's code has returned, and the saga is saved. Returns its effects, for history."""
        if self._has_relations:
            self._address_replies()
        started, delivery = self.children_started, self.delivery
        if started:
            consumer = self.repository.catalog.parent_consumer(self.repository.store, delivery.row.consumer)
            self.progress.update(consumer=consumer, tenant=delivery.envelope.tenant)
        if self.progress or self.children_ended:
            unit = delivery.unit
            change = partial(progress.change, unit.database.dialect.tables, unit.require_connection(), self._saga or "")
            unit.effects.append(AfterWrite(partial(change, started - self.children_ended, **self.progress)))
        return self.effects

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
            self.refuse_assignment("saga_status", "ctx.complete() or ctx.reject()")
        if store.key_values(row) != self._key_values:
            raise DeliveryError(f"The {name}'s primary key was changed. A saga keeps the key that create gave it.")

    def refuse_assignment(self, column: str, instead: str) -> NoReturn:
        assert self.loaded is not None
        row, store = self.loaded.row, self.repository.store
        name = store.cls.__name__
        if getattr(row, store.version_attribute) != self.loaded.expected:  # a reload showed another's commit
            self.delivery.unit.fail(ConflictError(f"The {name} became {getattr(row, column)} meanwhile."))
        raise DeliveryError(f"{name}.{column} was assigned. Use {instead} instead.")

    def not_found(self) -> SagaNotFoundError:
        delivery = self.delivery
        key = (
            delivery.row.key if delivery.row.link == Link.REPLY else self.repository.key_of(delivery, delivery.message)
        )
        which = "the message has no key and no correlation_id" if key is None else f"none has the key {key!r}"
        name = self.repository.store.cls.__name__
        return SagaNotFoundError(f"{delivery.envelope.type} found no {name} saga, and cannot start one: {which}.")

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

    def goto(self, step: object) -> None:
        if self.find_step is None or not self.is_active:
            raise DeliveryError("ctx.goto() can be used only in a flow's steps, and in its create.")
        if self.ending and self.ending.status is SagaStatus.COMPLETED:
            raise DeliveryError(_GOES_ON_AND_ENDS)
        self.delivery.add([_Goto(self.find_step(step))])

    def start(self, outgoing: Outgoing, *, required: bool) -> None:
        self._saga_id("start()")
        self.delivery.router.mark_child(outgoing, Link.CHILD if required else Link.OPTIONAL_CHILD)
        self._has_relations = True

    def tie(self, outgoing: Outgoing) -> None:
        self._saga_id("send(cancel_on_reject=True)")
        for row in outgoing.rows:
            row.link = Link.WITHDRAWABLE.value

    def reply_to_starter(self, kind: MessageType, envelope: Envelope, key: str | None) -> None:
        if not self.repository.keeps_history:
            raise DeliveryError(
                "Here ctx.reply() answers whoever started the saga, which only its history knows. "
                "Remove .history(False)."
            )
        self.delivery.router.destinations_of(kind)
        self.delivery.add([_Reply(kind, envelope, key)])
        self._has_relations = True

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
        saga_id = self._saga or self._saga_id("cancel_timeout()")
        self.delivery.add([Cancelled(saga_id, _checked(name))])

    def _end(self, verb: str, ending: Ending) -> None:
        self._saga_id(verb)
        earlier = self.ending
        if earlier and earlier.status is not ending.status:
            raise DeliveryError("A transition cannot both complete and reject its saga.")
        if ending.status is SagaStatus.COMPLETED and self.find_step and self.next_step:
            raise DeliveryError(_GOES_ON_AND_ENDS)
        self.delivery.add([ending])

    def _address_replies(self) -> None:
        unit, effects = self.delivery.unit, self.delivery.unit.effects
        places = [index for index in range(self._start, len(effects)) if type(effects[index]) is _Reply]
        if not places:
            return
        unit.catch_up()
        origin = history.origin(unit.database.dialect.tables, unit.require_connection(), self._saga or "")
        for index in reversed(places):
            reply = cast(_Reply, effects[index])
            envelope = replace(reply.envelope, correlation_id=origin.correlation_id) if origin else reply.envelope
            outgoing = self.delivery.router.address_reply(reply.kind, envelope, reply.key, origin and origin.sender)
            for row in outgoing.rows:
                row.sender = self._saga
            self.delivery.pass_on_priority(outgoing.rows)
            effects[index : index + 1] = outgoing.effects()  # in its place among the sends

    def _saga_id(self, verb: str) -> str:
        if not self.is_active:
            raise DeliveryError(
                f"ctx.{verb} can be used only in create and transition, or in a step: it needs an active saga."
            )
        return self._saga or _UNBORN


def _checked(name: str) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= 100 and name.isprintable()):
        raise MessageError(f"A timeout's name must be 1 to 100 printable characters, not {name!a:.120}.")
    return name
