"""Handing a message to a saga: load, create, transition."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sqlalchemy.orm import object_session
from sqlalchemy.orm.attributes import instance_state

from relayer_sagas.base.errors import DeliveryError, MessageError, SagaNotFoundError
from relayer_sagas.base.interruptions import DeadLetter, Obsolete
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.unit_of_work import ConflictError, Transaction
from relayer_sagas.messages.declare import message_types
from relayer_sagas.sagas.call import Visit
from relayer_sagas.sagas.compensation import Compensator, Step
from relayer_sagas.sagas.records import Role
from relayer_sagas.sagas.repository import Keeper
from relayer_sagas.sagas.saga import overrides, parameters_of
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.stores import DocumentKind, MappedKind
from relayer_sagas.sagas.tracking import Creating, Loaded
from relayer_sagas.storage.records import Cancelled, Row
from relayer_sagas.storage.state import states, timeouts

if TYPE_CHECKING:
    from relayer_sagas.sagas.catalog import Catalog


class SagaDispatcher(Keeper):
    def __init__(self, saga: Any, catalog: "Catalog") -> None:
        state, messages = parameters_of(saga)
        super().__init__(catalog.kind_of(state))
        self.saga = saga
        self.types = message_types(messages)
        self.is_keyed = not overrides(saga, "load")
        self.compensator = Compensator(self, catalog)

    def dispatch(self, delivery: Delivery) -> None:
        if delivery.row.undo is not None:
            return self.compensator.undo(delivery, self.saga)
        with Visit(self, delivery) as visit:
            loaded = self._load(visit)
            if loaded is None:
                loaded = self._create(visit)
            else:
                self.refuse_repeat(delivery, loaded)
            visit.enter(loaded)
            if loaded.row.saga_status == SagaStatus.ACTIVE:
                self._transition(visit, loaded)
            else:
                self._arrive_late(visit, loaded)

    def prepare(self, transaction: Transaction, deliveries: Sequence[Delivery]) -> None:
        if self.is_keyed:
            super().prepare(transaction, deliveries)

    def reject(self, delivery: Delivery, reason: str) -> bool:
        if delivery.row.undo is not None:
            return False
        with Visit(self, delivery) as visit:
            loaded = self._load(visit)
        if loaded is None or loaded.row.saga_status != SagaStatus.ACTIVE:
            return False
        self.save(delivery, loaded, SagaStatus.COMPENSATING)
        self.record(delivery, loaded, Role.MESSAGE, Outcome.REJECTED, (), reason)
        self.compensator.queue_next(delivery.transaction, delivery.row, loaded.subject, Step(reason))
        return True

    def skip(self, transaction: Transaction, row: Row) -> None:
        self.compensator.skip(transaction, row)

    def _load(self, visit: Visit) -> Loaded | None:
        delivery = visit.delivery
        if isinstance(self.kind, MappedKind) and self.kind.is_tenanted:
            try:
                self.kind.require_tenant(delivery.envelope.tenant)
            except MessageError as error:
                raise DeadLetter() from error
        if delivery.row.timeout is not None:
            return self._load_for_timeout(delivery, delivery.row.timeout)
        if self.is_keyed:
            return visit.found[0] if visit.load_by_key(delivery.message) is not None else None
        delivery.used_session = True
        loaded = self._ask_locking(visit) if delivery.transaction.database.is_postgres else self._ask(visit)
        if loaded is not None and loaded.expected is None:
            loaded.expected = getattr(loaded.row, self.kind.version_attribute)
        return loaded

    def _ask_locking(self, visit: Visit) -> Loaded | None:
        """The application's query takes no lock, so where one is needed, take it on what that finds, and ask again.

        A query that leaves out the version needs one: read later, the version might be newer than the other columns.
        """
        transaction = visit.delivery.transaction
        session = transaction.session
        held = set(map(instance_state, session))  # middleware or a hook may go on to change these
        loaded = self._ask(visit)
        if loaded is None or loaded in visit.found or not (transaction.lock or loaded.expected is None):
            return loaded
        transaction.trackers.remove(loaded)
        session.flush()
        states.lock(session, self.kind.mapper(transaction.database), self.kind.identity_of(loaded.subject))
        if instance_state(loaded.row) in held:
            session.refresh(loaded.row)
        session._expunge_states(set(map(instance_state, session)) - held)  # expunge() would cascade to the held
        return self._ask(visit)

    def _ask(self, visit: Visit) -> Loaded | None:
        delivery, kind = visit.delivery, self.kind
        state = delivery.call(self.saga.load, delivery.message)
        if state is None:
            return None
        kind.require_instance(state, "load")
        for loaded in visit.found:
            if loaded.state is state:
                return loaded
        if isinstance(kind, DocumentKind):
            raise DeliveryError("For a document, load must return what super().load() found for some message.")
        if object_session(state) is not delivery.transaction.session or not instance_state(state).persistent:
            raise DeliveryError(
                f"load returned a {kind.cls.__name__} that is new or from another session. Query with ctx.session."
            )
        if kind.is_tenanted and state.tenant_id != delivery.envelope.tenant:
            raise DeliveryError(f"load returned another tenant's {kind.cls.__name__}.")
        return self.watch(delivery, state, state, kind.subject_of(state))

    def _load_for_timeout(self, delivery: Delivery, name: str) -> Loaded:
        transaction = delivery.transaction
        loaded = self.find_subject(delivery, delivery.row.subject or "")
        # Asked after loading: a cancellation that commits later changes the version, and so this attempt is rerun.
        if loaded is None or not timeouts.is_current(
            transaction.database, transaction.require_connection(), delivery.row
        ):
            transaction.fail(Obsolete(f"The timeout {name!r} was cancelled or replaced."))
        transaction.effects.append(Cancelled(loaded.subject, name))
        return loaded

    def _create(self, visit: Visit) -> Loaded:
        delivery, kind = visit.delivery, self.kind
        transaction, envelope = delivery.transaction, delivery.envelope
        key = delivery.correlation_id = self.key_of(delivery, delivery.message)
        visit.is_new = visit.is_active = True
        Creating(transaction, kind)
        state = delivery.call(self.saga.create, delivery.message)
        if state is None:
            which = "the message has no key and no correlation_id" if key is None else f"none has the key {key!r}"
            raise SagaNotFoundError(
                f"{envelope.type} found no {kind.cls.__name__} saga, and cannot start one: {which}."
            )
        kind.require_instance(state, "create")
        is_defaulted = self.is_keyed and delivery.consumer.types[envelope.type].key_fields and kind.lacks_key(state)
        row = kind.new_row(state, transaction.session, transaction.database, key, envelope.tenant)
        if is_defaulted and kind.subject_of(row) != self.subject(key or "", envelope.tenant):
            raise DeliveryError(
                f"create left {kind.cls.__name__}'s primary key to its default, so no message with the key {key!r} "
                "would find it again. Set it there from the message."
            )
        row.saga_status, row.saga_updated_at = SagaStatus.ACTIVE, transaction.now
        transaction.session.add(row)
        return self.watch(delivery, row, state, kind.subject_of(row))

    def _transition(self, visit: Visit, loaded: Loaded) -> None:
        delivery = visit.delivery
        visit.is_active = True
        delivery.call(self.saga.transition, loaded.state, delivery.message)
        visit.is_active = False
        visit.require_intact(SagaStatus.ACTIVE)
        ending = visit.ending
        self.save(delivery, loaded, ending.status if ending else SagaStatus.ACTIVE)
        self.record(delivery, loaded, Role.MESSAGE, Outcome.APPLIED, visit.effects, ending.reason if ending else None)
        if ending and ending.reason is not None:
            self.compensator.queue_next(delivery.transaction, delivery.row, loaded.subject, Step(ending.reason))

    def _arrive_late(self, visit: Visit, seen: Loaded) -> None:
        delivery, saga, transaction = visit.delivery, self.saga, visit.delivery.transaction
        if (
            seen.row.saga_status != SagaStatus.COMPLETED
            and overrides(saga, "compensate")
            and not overrides(saga, "on_late")
        ):
            transaction.fail(
                DeadLetter(
                    f"It arrived late, after its saga was rejected, and may report work that nobody will undo. "
                    f"Define {type(saga).__name__}.on_late to deal with such messages, then replay it."
                )
            )
        transaction.trackers.remove(seen)
        loaded = self.find_subject(delivery, seen.subject, lock=True)
        if loaded is None or loaded.row.saga_status == SagaStatus.ACTIVE:
            transaction.fail(ConflictError("The saga was purged while this message was on its way to it."))
        visit.enter(loaded)
        before = self.kind.codec.encode(loaded.state) if isinstance(self.kind, DocumentKind) else None
        version, status = loaded.expected, loaded.row.saga_status
        delivery.call(saga.on_late, loaded.state, delivery.message)
        visit.require_intact(status)
        if isinstance(self.kind, DocumentKind):
            is_changed = self.kind.codec.encode(loaded.state) != before
        else:
            is_modified = transaction.session.is_modified(loaded.row, include_collections=False)
            is_changed = is_modified or loaded.expected != version or bool(loaded.edited_in_place())
        if is_changed:
            self.save(delivery, loaded, status)
        self.record(delivery, loaded, Role.MESSAGE, Outcome.LATE, visit.effects)
        delivery.outcome = Outcome.LATE
