"""What follows a rejection: nothing more starts, and compensation begins once what was running has ended.

All of it runs in the transaction that holds the saga's state, after that and its history are written.
"""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import Connection
from sqlalchemy.orm import Session

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.effects import AfterWrite, Effect, Woken
from relayer_sagas.delivery.unit_of_work import UnitOfWork
from relayer_sagas.sagas.catalog import SagaCatalog
from relayer_sagas.sagas.compensation import UndoCursor, next_step
from relayer_sagas.sagas.records import Repair, entry_for
from relayer_sagas.sagas.repository import StateRepository
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.status import move_to
from relayer_sagas.sagas.stores import StateStore
from relayer_sagas.storage.queue import unfinished, withdrawals
from relayer_sagas.storage.records import WITHDRAWABLE, QueuedMessage, saga_id_parts, storable
from relayer_sagas.storage.state import children, history, progress
from relayer_sagas.storage.tables import Tables

BY_PARENT = "Its parent was rejected: "
_PAGE = 500


class Rejected(NamedTuple):
    store: StateStore
    saga_id: str
    tenant: str | None


@dataclass(frozen=True)
class Rejection:
    catalog: SagaCatalog
    connection: Connection
    now: datetime
    cause: str | None = None  # the id of the message at hand
    unit: UnitOfWork | None = None

    def begin(self, saga: Rejected, reason: str) -> list[Effect]:
        """For a saga that has just become compensating. Its children are rejected with it, and theirs."""
        effects: list[Effect] = []
        pages = deque([([saga], reason)])
        while pages:
            sagas, reason = pages.popleft()
            saga_ids = {each.saga_id for each in sagas}
            upcoming = {row.saga_id for row in self._upcoming if row.step}
            upcoming |= {row.sender for row in self._upcoming if row.link in WITHDRAWABLE}
            busy = {*unfinished.with_any(self._tables, self.connection, saga_ids), *saga_ids.intersection(upcoming)}
            if busy:
                effects.append(self._stop(busy, reason))
                for page in children.running(self._tables, self.connection, busy, _PAGE):
                    if rejected := self._reject_children(page, effects):
                        pages.append((rejected, storable(f"{BY_PARENT}{reason}")))
                        self._note(*pages[-1], None)
            waiting = self._waiting(busy) if busy else ()
            effects += (self._first_undo(each, reason) for each in sagas if each.saga_id not in waiting)
        return effects

    def begin_from_outside(self, saga: Rejected, reason: str, by: str | None) -> list[Effect]:
        self._note([saga], reason, by)
        return self.begin(saga, reason)

    def resume(self, saga: Rejected) -> list[Effect]:
        """For a compensating saga, one of whose steps or children has just ended."""
        found = progress.read(self._tables, self.connection, saga.saga_id)
        if found is None or found.rejection is None or found.children or self._waiting({saga.saga_id}):
            return []
        return [self._first_undo(saga, found.rejection)]

    @property
    def _tables(self) -> Tables:
        return self.catalog.environment.database.dialect.tables

    @property
    def _upcoming(self) -> Collection[QueuedMessage]:
        return self.unit.upcoming if self.unit else ()

    def _note(self, sagas: Sequence[Rejected], reason: str, by: str | None) -> None:
        """No message of theirs tells of it."""
        entries = [
            entry_for(Repair("reject"), each.saga_id, SagaStatus.COMPENSATING, reason, by, self.now)
            for each in sagas
            if self.catalog.compensates(each.store)
        ]
        history.add(self._tables, self.connection, entries, self.catalog.environment.database.dialect.cipher)

    def _stop(self, saga_ids: Collection[str], reason: str) -> Woken:
        tables, connection = self._tables, self.connection
        progress.reject(tables, connection, saga_ids, reason)
        unstarted, freed = withdrawals.of_sagas(tables, connection, saga_ids, reason, self.now)
        for saga_id, count in unstarted.items():
            progress.change(tables, connection, saga_id, children=-count)
        return Woken(freed | unfinished.wake(tables, connection, saga_ids, self.now))

    def _waiting(self, saga_ids: Collection[str]) -> set[str | None]:
        stored = unfinished.waiting(self._tables, self.connection, saga_ids)
        return {*stored, *(row.saga_id for row in self._upcoming if row.step and row.saga_id in saga_ids)}

    def _reject_children(self, page: Sequence[Any], effects: list[Effect]) -> list[Rejected]:
        """Returns those that were active."""
        database, rejected = self.catalog.environment.database, []
        if self.unit:
            self.unit.has_changed_other_states = True
        tenants = {each.child: saga_id_parts(each.child)[1] or each.tenant for each in page}
        with Session(self.connection, join_transaction_mode="rollback_only") as session:
            for name in sorted({saga_id_parts(child)[0] for child in tenants}):
                store = self._store_of(name)
                mapper = store.mapper_for_sessions(database)
                identities = [store.identity_of(child) for child in tenants if saga_id_parts(child)[0] == name]
                database.dialect.lock_states(session, mapper, identities)
                for row in database.dialect.load_states(session, mapper, identities):
                    if row.saga_status == SagaStatus.ACTIVE:
                        saga_id = store.saga_id_of(row)
                        effects += move_to(row, saga_id, SagaStatus.COMPENSATING, self.now)
                        rejected.append(Rejected(store, saga_id, tenants.get(saga_id)))
            session.flush()
        return rejected

    def _store_of(self, name: str) -> StateStore:
        if store := self.catalog.named(name):
            return store
        raise ConfigurationError(
            f"The saga has children of the kind {name!r}, which this application lacks and so cannot reject with it. "
            "Build their consumer here too; a worker need not serve it."
        )

    def _first_undo(self, saga: Rejected, reason: str) -> QueuedMessage:
        first = UndoCursor(reason)
        return next_step(self.catalog, saga.store, self.connection, saga.saga_id, first, saga.tenant, self.cause)


def begin_after(repository: StateRepository, delivery: Delivery, saga_id: str, reason: str) -> None:
    """Once this delivery's own history entry is written, since the rejecting message is undone too."""
    saga = Rejected(repository.store, saga_id, delivery.envelope.tenant)
    _after_write(delivery, lambda: _within(repository, delivery).begin(saga, reason))


def resume_after(repository: StateRepository, delivery: Delivery, saga_id: str) -> None:
    saga = Rejected(repository.store, saga_id, delivery.envelope.tenant)
    _after_write(delivery, lambda: _within(repository, delivery).resume(saga))


def _after_write(delivery: Delivery, act: Callable[[], list[Effect]]) -> None:
    def run() -> None:
        delivery.pass_on_priority(effects := act())
        delivery.unit.effects.extend(effects)

    delivery.unit.effects.append(AfterWrite(run))


def _within(repository: StateRepository, delivery: Delivery) -> Rejection:
    unit = delivery.unit
    return Rejection(repository.catalog, unit.require_connection(), unit.now, delivery.envelope.id, unit)
