"""Handing a message to a saga: load or create, apply, and follow up on what it decided."""

from abc import ABC, abstractmethod

from relayer_sagas.base.interruptions import DeadLetterRequested, Obsolete, Withdrawn
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery.conflicts import ConflictError
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.failure.policy import Verdict
from relayer_sagas.delivery.failure.text import summary
from relayer_sagas.sagas import notices, rejection
from relayer_sagas.sagas.call import Ending, SagaCall
from relayer_sagas.sagas.catalog import SagaCatalog
from relayer_sagas.sagas.compensation import Compensator
from relayer_sagas.sagas.definition import MessageSaga, SagaDefinition
from relayer_sagas.sagas.loading import SagaLoader
from relayer_sagas.sagas.notices import Notice
from relayer_sagas.sagas.records import Role
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.stores import DocumentStore
from relayer_sagas.sagas.tracking import Loaded
from relayer_sagas.storage.records import STARTS_CHILD, Link, Purpose, saga_id_parts
from relayer_sagas.storage.state import children


class BaseDispatcher(SagaLoader, ABC):
    """What every way to write a saga shares."""

    hears_children = False  # whether the application's code is given each `ChildEnded`

    def __init__(self, definition: SagaDefinition, catalog: SagaCatalog, keeps_history: bool) -> None:
        super().__init__(definition, catalog, keeps_history)
        self.compensator = Compensator(definition.state, catalog, keeps_history)

    def dispatch(self, delivery: Delivery) -> None:
        row = delivery.row
        if row.link == Link.NOTICE:
            return self._hear(delivery, None)
        with SagaCall(self, delivery) as call:
            loaded = self._load(call) if self._has_unique_key(delivery) else self._load_or_take_turn(call)
            if loaded is not None:
                self.refuse_repeat(delivery, loaded)
                if row.link in STARTS_CHILD:
                    delivery.unit.fail(self._key_taken(loaded))
            elif row.link == Link.REPLY or not self._may_create(delivery) or (loaded := self._create(call)) is None:
                call.forget_creation()
                return delivery.call(self.definition.on_missing, delivery.message)  # type: ignore[no-any-return]
            call.enter(loaded)
            self._apply(call, loaded)
            if call.is_new:
                self._require_findable(delivery, loaded)
            if row.link in STARTS_CHILD:
                self._join_parent(delivery, loaded)

    def reject(self, delivery: Delivery, reason: str) -> bool:
        if delivery.row.purpose is Purpose.COMPENSATION:
            return False
        with SagaCall(self, delivery) as call:
            loaded = self._load(call)
            if loaded is None or loaded.row.saga_status != SagaStatus.ACTIVE:
                return False
            self._conclude(call, loaded, Role.MESSAGE, Outcome.REJECTED, Ending(SagaStatus.COMPENSATING, reason))
        return True

    def after_failed_notice(self, delivery: Delivery, verdict: Verdict) -> Verdict:
        """The child is counted all the same, without the application's code."""
        self._hear(delivery, verdict)
        return verdict

    @abstractmethod
    def _apply(self, call: SagaCall, loaded: Loaded) -> None:
        """Give the message to a saga that was found or created."""

    @abstractmethod
    def _after_child(self, call: SagaCall, loaded: Loaded, notice: Notice, *, may_call: bool) -> Ending | None:
        """For an active saga."""

    def _may_create(self, delivery: Delivery) -> bool:
        return True

    def _conclude(
        self,
        call: SagaCall,
        loaded: Loaded,
        role: Role | None,
        outcome: Outcome,
        ending: Ending | None,
        step: str | None = None,
    ) -> None:
        """Save a saga that was active. With no `role`, history is silent."""
        delivery, reason = call.delivery, ending.reason if ending else None
        self.save(delivery, loaded, ending.status if ending else SagaStatus.ACTIVE)
        effects = call.finish()
        if role:
            self.record(delivery, loaded, role, outcome, effects, reason, step)
        if reason is not None:
            rejection.begin_after(self, delivery, loaded.saga_id, reason)

    def _conclude_ended(
        self, call: SagaCall, loaded: Loaded, role: Role | None, outcome: Outcome, step: str | None = None
    ) -> None:
        """Save a saga that is no longer active, after a step or a child that its compensation may have waited for."""
        delivery, status = call.delivery, SagaStatus(loaded.row.saga_status)
        self.save(delivery, loaded, status)
        effects = call.finish()
        if role:
            self.record(delivery, loaded, role, outcome, effects, None, step)
        if status is SagaStatus.COMPENSATING:
            rejection.resume_after(self, delivery, loaded.saga_id)

    def _hear(self, delivery: Delivery, verdict: Verdict | None) -> None:
        with SagaCall(self, delivery) as call:
            loaded = self.find_by_id(delivery, delivery.row.saga_id or "", lock=True)
            notice = notices.read(delivery)  # again, since only the lock makes its count exact
            if loaded is None or notice is None:
                return None if verdict else delivery.unit.fail(Obsolete("The child's parent is gone."))
            call.enter(loaded)
            call.children_ended = 1
            role = Role.MESSAGE if self.hears_children else Role.CHILD
            if loaded.row.saga_status != SagaStatus.ACTIVE:
                outcome = Outcome.DISCARDED if verdict else self._hear_late(call, loaded, notice)
                return self._conclude_ended(call, loaded, role, outcome)
            ending: Ending | None
            if verdict and verdict.outcome is Outcome.REJECTED:
                ending = Ending(SagaStatus.COMPENSATING, summary(verdict.error))
            else:
                ending = self._after_child(call, loaded, notice, may_call=verdict is None)
            if notice.rejection is not None and not (ending and ending.reason is not None):
                ending = Ending(SagaStatus.COMPENSATING, notice.rejection)
            self._conclude(call, loaded, role, verdict.outcome if verdict else Outcome.APPLIED, ending)

    def _hear_late(self, call: SagaCall, loaded: Loaded, notice: Notice) -> Outcome:
        """A child that completed as its parent was rejected has done work, which `compensate` must get to see."""
        saga, status = self.definition, loaded.row.saga_status
        if self.hears_children and saga.expects_late:
            call.delivery.call(saga.on_late, loaded.state, notice.message)
            call.require_intact(status)
        elif self.hears_children and saga.undoes and status == SagaStatus.COMPENSATING:
            return Outcome.REJECTED if notice.message.status is SagaStatus.COMPLETED else Outcome.LATE
        return Outcome.LATE

    def _join_parent(self, delivery: Delivery, loaded: Loaded) -> None:
        unit = delivery.unit
        reason = children.join(unit.database.dialect.tables, unit.require_connection(), delivery.row, loaded.saga_id)
        if reason is not None:
            unit.fail(Withdrawn(reason))

    def _key_taken(self, loaded: Loaded) -> DeadLetterRequested:
        return DeadLetterRequested(
            f"It should start a child, but the key {saga_id_parts(loaded.saga_id)[2]!r} is already taken by a "
            f"{self.store.name!r} saga. Give each child a key of its own. Discarding this counts the child as rejected."
        )

    def _refuse_late(self, delivery: Delivery) -> None:
        delivery.unit.fail(
            DeadLetterRequested(
                f"It arrived late, after its saga was rejected, and may report work that nobody will undo. "
                f"Define {self.definition.name}.on_late to deal with such messages, then replay it."
            )
        )

    def _arrive_late(self, call: SagaCall, seen: Loaded) -> None:
        delivery, unit = call.delivery, call.delivery.unit
        unit.states.loaded.remove(seen)
        loaded = self.find_by_id(delivery, seen.saga_id, lock=True)
        if loaded is None or loaded.row.saga_status == SagaStatus.ACTIVE:
            unit.fail(ConflictError("The saga was purged while this message was on its way to it."))
        call.enter(loaded)
        before = self.store.body_of(loaded.state) if isinstance(self.store, DocumentStore) else None
        version, status = loaded.expected, loaded.row.saga_status
        delivery.call(self.definition.on_late, loaded.state, delivery.message)
        call.require_intact(status)
        body = None
        if isinstance(self.store, DocumentStore):
            is_changed = (body := self.store.body_of(loaded.state)) != before
        else:
            is_modified = unit.session.is_modified(loaded.row, include_collections=False)
            is_changed = is_modified or loaded.expected != version or bool(loaded.edited_in_place())
        if is_changed:
            self.save(delivery, loaded, status, body)
        self.record(delivery, loaded, Role.MESSAGE, Outcome.LATE, call.finish())
        delivery.outcome = Outcome.LATE


class SagaDispatcher(BaseDispatcher):
    """For a saga that is written as one transition."""

    definition: MessageSaga

    def __init__(self, definition: MessageSaga, catalog: SagaCatalog, keeps_history: bool) -> None:
        super().__init__(definition, catalog, keeps_history)
        self.hears_children = notices.CHILD_ENDED in definition.types

    def dispatch(self, delivery: Delivery) -> None:
        if delivery.row.undo is not None:
            return self.compensator.undo(delivery, self.definition.compensate)
        super().dispatch(delivery)

    def _apply(self, call: SagaCall, loaded: Loaded) -> None:
        status, saga = loaded.row.saga_status, self.definition
        if status == SagaStatus.ACTIVE:
            return self._conclude(call, loaded, Role.MESSAGE, Outcome.APPLIED, self._transition(call, loaded))
        if status != SagaStatus.COMPLETED and saga.undoes and not saga.expects_late:
            self._refuse_late(call.delivery)
        self._arrive_late(call, loaded)

    def _after_child(self, call: SagaCall, loaded: Loaded, notice: Notice, *, may_call: bool) -> Ending | None:
        return self._transition(call, loaded) if may_call and self.hears_children else None

    def _transition(self, call: SagaCall, loaded: Loaded) -> Ending | None:
        call.is_active = True
        call.delivery.call(self.definition.transition, loaded.state, call.delivery.message)
        call.is_active = False
        call.require_intact(SagaStatus.ACTIVE)
        return call.ending
