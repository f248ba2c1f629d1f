"""Loading and saving one kind of state for a delivery: the code that sagas, hooks and documents share."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy.orm.attributes import instance_state

from relayer_sagas.base.errors import MessageError
from relayer_sagas.base.interruptions import DeadLetter, Duplicate
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.send.router import Outgoing
from relayer_sagas.delivery.unit_of_work import Transaction
from relayer_sagas.messages.declare import message_type
from relayer_sagas.sagas.records import Role
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.stores import Kind
from relayer_sagas.sagas.tracking import Loaded
from relayer_sagas.storage.queue.inbox import Rider
from relayer_sagas.storage.records import Changed, Entry, subject_parts
from relayer_sagas.storage.state import states


class Keeper:
    def __init__(self, kind: Kind) -> None:
        self.kind = kind

    def subject(self, key: str, tenant: str | None) -> str | None:
        try:
            return self.kind.locate(key, tenant)[0]
        except MessageError:
            return None

    def rider(self, transaction: Transaction, subject: str) -> Rider | None:
        session, mapper = transaction.session, self.kind.mapper(transaction.database)
        if not states.can_restore(session, mapper) or subject_parts(subject)[0] != self.kind.name:
            return None
        return Rider(session, mapper, self.kind.identity_of(subject))

    def prepare(self, transaction: Transaction, deliveries: Sequence[Delivery]) -> None:
        kind, session = self.kind, transaction.session
        subjects = [delivery.row.subject for delivery in deliveries if delivery.row.subject is not None]
        subjects = [subject for subject in subjects if subject_parts(subject)[0] == kind.name]
        if len(subjects) < 2:
            return
        mapper, identities = kind.mapper(transaction.database), [kind.identity_of(subject) for subject in subjects]
        if transaction.lock and transaction.database.is_postgres:
            states.lock_many(session, mapper, identities)
        loaded = states.load_many(session, mapper, identities, transaction.database.is_postgres)
        found = {instance_state(row).identity: row for row in loaded}
        rows = [found.pop(identity, None) for identity in identities]
        if not found:  # else the database matches keys more loosely than Python does, and each must ask it
            transaction.memo.update(zip(subjects, rows, strict=True))

    def key_of(self, delivery: Delivery, message: object) -> str | None:
        kind = delivery.consumer.types[delivery.envelope.type]
        if type(message) is not kind.cls:
            kind = message_type(type(message))
        try:
            return kind.key_of(message) if kind.key_fields else delivery.envelope.correlation_id
        except MessageError as error:
            raise DeadLetter() from error

    def find(self, delivery: Delivery, key: str, tenant: str | None, *, lock: bool = False) -> Loaded | None:
        try:
            subject, identity = self.kind.locate(key, tenant)
        except MessageError as error:
            raise DeadLetter() from error
        transaction = delivery.transaction
        if not lock and subject in transaction.memo:
            row = transaction.memo.pop(subject)
        else:
            row = self.fetch(transaction, identity, lock=lock or transaction.lock)
        if row is None:
            return None
        if instance_state(row).identity != identity:  # the column has its own idea of equality, such as ignoring case
            subject = self.kind.subject_of(row)
        return self.watch(delivery, row, self.kind.state_of(row), subject)

    def find_subject(self, delivery: Delivery, subject: str, *, lock: bool = False) -> Loaded | None:
        name, tenant, key = subject_parts(subject)
        if name != self.kind.name:
            raise DeadLetter(
                f"It is for the saga {name!r}, but the consumer's state is now {self.kind.name!r}. "
                f"If its table was renamed, set __saga_name__ = {name!r}."
            )
        return self.find(delivery, key, tenant, lock=lock)

    def fetch(self, transaction: Transaction, identity: states.Identity, *, lock: bool) -> Any:
        session, mapper = transaction.session, self.kind.mapper(transaction.database)
        if not lock:
            return states.load(session, mapper, identity)
        # Flushed first, so that reading afresh overwrites nothing that an earlier handler changed.
        session.flush()
        if transaction.database.is_postgres:
            states.lock(session, mapper, identity)
        return states.load(session, mapper, identity, refresh=True)

    def watch(self, delivery: Delivery, row: Any, state: Any, subject: str) -> Loaded:
        if instance_state(row).mapper.relationships:
            delivery.used_session = True  # through them it can reach any row
        return Loaded(delivery.transaction, self.kind, row, state, subject)

    def refuse_repeat(self, delivery: Delivery, loaded: Loaded) -> None:
        if loaded.row.saga_last_delivery == delivery.idempotency_key and not delivery.changed_subject:
            delivery.transaction.fail(Duplicate())

    def save(self, delivery: Delivery, loaded: Loaded, status: SagaStatus) -> None:
        """Change the row whatever the state did, so that the flush checks its version."""
        row = loaded.row
        self.kind.store(row, loaded.state)
        if row.saga_status != status:
            row.saga_status = status
        row.saga_last_delivery = loaded.saved_by = delivery.idempotency_key
        row.saga_updated_at = delivery.transaction.now
        delivery.changed_subject = True
        delivery.transaction.effects.append(Changed(loaded.subject, ended=status != SagaStatus.ACTIVE))

    def record(
        self,
        delivery: Delivery,
        loaded: Loaded,
        role: Role,
        outcome: Outcome,
        effects: Sequence[object],
        reason: str | None = None,
    ) -> None:
        consumer, transaction = delivery.consumer, delivery.transaction
        if consumer.keeps_history:
            sent = [(each.envelope.id, each.envelope.type) for each in effects if type(each) is Outgoing]
            status = loaded.row.saga_status
            described = (consumer.name, loaded.subject, role, outcome, status, reason, sent, transaction.now)
            transaction.effects.append(Entry(delivery.envelope, *described))
