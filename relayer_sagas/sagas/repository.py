"""Loading and saving one kind of state for a delivery: the code that sagas, hooks and documents share."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy.orm import Mapper
from sqlalchemy.orm.attributes import instance_state

from relayer_sagas.base.errors import MessageError
from relayer_sagas.base.interruptions import DeadLetterRequested, Duplicate
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.effects import Effect, Outgoing, Started
from relayer_sagas.delivery.unit_of_work import UnitOfWork
from relayer_sagas.messages.declare import message_type
from relayer_sagas.sagas.catalog import SagaCatalog
from relayer_sagas.sagas.records import Role
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.status import move_to
from relayer_sagas.sagas.stores import DocumentStore
from relayer_sagas.sagas.tracking import Loaded, follow_reloads
from relayer_sagas.storage.records import Entry, Identity, saga_id_parts
from relayer_sagas.storage.state import states


class StateRepository:
    is_keyed = True

    def __init__(self, state: object, catalog: SagaCatalog, keeps_history: bool) -> None:
        self.store = catalog.known.of(state)
        follow_reloads(self.store)
        self.catalog = catalog
        self.keeps_history = keeps_history

    @property
    def mapper(self) -> Mapper[Any]:
        return self.store.mapper_for_sessions(self.catalog.environment.database)

    def saga_id(self, key: str, tenant: str | None) -> str | None:
        try:
            return self.store.locate(key, tenant)[0]
        except MessageError:
            return None

    def locate(self, saga_id: str) -> tuple[Mapper[Any], Identity] | None:
        name, tenant, key = saga_id_parts(saga_id)
        return (self.mapper, self.store.locate(key, tenant)[1]) if name == self.store.name else None

    def key_of(self, delivery: Delivery, message: object) -> str | None:
        kind = message_type(type(message))
        try:
            return kind.key_of(message) if kind.key_fields else delivery.envelope.correlation_id
        except MessageError as error:
            raise DeadLetterRequested() from error

    def find(self, delivery: Delivery, key: str, tenant: str | None, *, lock: bool = False) -> Loaded | None:
        try:
            saga_id, identity = self.store.locate(key, tenant)
        except MessageError as error:
            raise DeadLetterRequested() from error
        unit, lock = delivery.unit, lock or self.store.may_keep_version
        is_preloaded, row = (False, None) if lock else unit.take_preloaded(saga_id)
        if not is_preloaded:
            row = self.fetch(unit, identity, lock=lock or unit.locks_states)
        if row is None:
            return None
        if instance_state(row).identity != identity:  # the column has its own idea of equality, such as ignoring case
            saga_id = self.store.saga_id_of(row)
        return self.watch(delivery, row, self.store.state_of(row), saga_id)

    def find_by_id(self, delivery: Delivery, saga_id: str, *, lock: bool = False) -> Loaded | None:
        name, tenant, key = saga_id_parts(saga_id)
        self._require_name(name)
        return self.find(delivery, key, tenant, lock=lock)

    def identity_of(self, saga_id: str) -> Identity:
        self._require_name(saga_id_parts(saga_id)[0])
        return self.store.identity_of(saga_id)

    def fetch(self, unit: UnitOfWork, identity: Identity, *, lock: bool) -> Any:
        session, mapper = unit.session, self.mapper
        if not lock:
            return states.load(session, mapper, identity)
        # Flushed first, so that reading afresh overwrites nothing that an earlier handler changed.
        session.flush()
        unit.database.dialect.lock_states(session, mapper, [identity])
        return states.load(session, mapper, identity, refresh=True)

    def watch(self, delivery: Delivery, row: Any, state: Any, saga_id: str) -> Loaded:
        if instance_state(row).mapper.relationships:
            delivery.used_session = True  # through them it can reach any row
        return Loaded(delivery.unit, self.store, row, state, saga_id)

    def watch_new(self, delivery: Delivery, row: Any, state: Any) -> Loaded:
        """For a row that has its key. An earlier saga of that key, whose row was deleted, leaves it nothing."""
        loaded = self.watch(delivery, row, state, self.store.saga_id_of(row))
        delivery.unit.effects.append(Started(loaded.saga_id))
        return loaded

    def refuse_repeat(self, delivery: Delivery, loaded: Loaded) -> None:
        if loaded.row.saga_last_delivery == delivery.idempotency_key and not delivery.changed_saga:
            delivery.unit.fail(Duplicate())

    def save(
        self,
        delivery: Delivery,
        loaded: Loaded,
        status: SagaStatus,
        body: bytes | None = None,
        reason: str | None = None,
    ) -> None:
        """Change the row whatever the state did, so that the flush checks its version. `body` saves encoding again."""
        row = loaded.row
        if isinstance(self.store, DocumentStore):
            self.store.write_back(row, body or self.store.body_of(loaded.state))
        row.saga_last_delivery = loaded.saved_by = delivery.idempotency_key
        delivery.changed_saga = True
        if status is SagaStatus.COMPLETED and self.store.has_step and row.saga_step is not None:
            row.saga_step = None
        delivery.unit.effects.extend(move_to(row, loaded.saga_id, status, delivery.unit.now, reason))

    def expect_creation(self, unit: UnitOfWork) -> None:
        """From now on, a unique violation on inserting into the state's table may be a lost race."""
        unit.states.creating.add(self.mapper.base_mapper.local_table)  # type: ignore[arg-type]

    def record(
        self,
        delivery: Delivery,
        loaded: Loaded,
        role: Role,
        outcome: Outcome,
        effects: Sequence[Effect],
        reason: str | None = None,
        step: str | None = None,
    ) -> None:
        unit = delivery.unit
        if self.keeps_history:
            sent = [(each.envelope.id, each.envelope.type) for each in effects if type(each) is Outgoing]
            status = loaded.row.saga_status
            described = (delivery.row.consumer, loaded.saga_id, role, outcome, status, reason, sent, unit.now)
            unit.effects.append(Entry(delivery.envelope, *described, step, delivery.row.sender))

    def _require_name(self, name: str) -> None:
        if name != self.store.name:
            raise DeadLetterRequested(
                f"It is for the saga {name!r}, but the consumer's state is now {self.store.name!r}. "
                f"If its table was renamed, set __saga_name__ = {name!r}."
            )
