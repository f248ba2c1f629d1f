"""Deleting what is old and done with, in short transactions."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from sqlalchemy.exc import IntegrityError

from relayer_sagas.app.wiring import Wiring
from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.operations import dead_letters
from relayer_sagas.operations.records import DeadLetterFilter, Progress, PurgeReport
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.stores import StateStore
from relayer_sagas.storage.queue import inbox
from relayer_sagas.storage.records import Identity, saga_id_parts
from relayer_sagas.storage.reports import dead_letter_search, queues, retention, saga_search
from relayer_sagas.storage.reports.saga_search import Selection
from relayer_sagas.storage.slot import transaction_on
from relayer_sagas.storage.state import progress as saga_progress

logger = logging.getLogger("relayer_sagas")

_INBOX_BATCH = 1000
_SAGA_BATCH = 2000  # larger, since each takes one pass over the outbox and the dead letters


class Purge:
    def __init__(self, wiring: Wiring, dry_run: bool, progress: Progress) -> None:
        self._wiring, self._dry_run, self._progress = wiring, dry_run, progress
        self._database = wiring.database
        self.report = PurgeReport()

    def inbox(self, before: datetime) -> None:
        if self._dry_run:
            with transaction_on(self._wiring.database, write=False) as connection:
                self._add(inbox=retention.count_expired(self._database.tables, connection, before))
            return
        deleted = _INBOX_BATCH
        while deleted == _INBOX_BATCH:
            with transaction_on(self._wiring.database) as connection:
                deleted = inbox.purge(self._database.tables, connection, before, _INBOX_BATCH)
            self._add(inbox=deleted)
            self._progress("inbox rows", self.report.inbox)

    def dead_letters(self, before: datetime) -> None:
        wiring, database, old = self._wiring, self._database, DeadLetterFilter(failed_before=before)
        where, is_free = dead_letters.conditions(wiring, old), dead_letter_search.holds_nothing_up(database.tables)
        with transaction_on(wiring.database, write=False) as connection:
            self._add(kept_dead_letters=dead_letter_search.count(database.tables, connection, [*where, ~is_free]))
            if self._dry_run:
                self._add(dead_letters=dead_letter_search.count(database.tables, connection, [*where, is_free]))
                return
        result = dead_letters.discard(
            wiring, old, lambda _, done: self._progress("dead letters", done), "a purge", [is_free]
        )
        self._add(dead_letters=result.count)

    def sagas(self, store: StateStore, before: datetime) -> None:
        old = self._wiring.catalog.all_of(store).having("saga_status", SagaStatus.COMPLETED, SagaStatus.REJECTED)
        old = old.changed_before(before)
        after: Identity | None = None
        while True:
            with transaction_on(self._wiring.database, write=False) as connection:
                identities = old.after(after).identities(connection, _SAGA_BATCH)
            if not identities:
                return
            after = identities[-1]
            saga_ids = {identity: store.saga_id_of(old.named(identity)) for identity in identities}
            needed = self._still_needed(store, list(saga_ids.values()))
            self._add(kept_sagas=len(needed))
            if free := {identity: saga_id for identity, saga_id in saga_ids.items() if saga_id not in needed}:
                self._delete(store, old, free)
            self._progress("sagas", self.report.sagas)

    def _still_needed(self, store: StateStore, saga_ids: Sequence[str]) -> set[str]:
        """Without its tombstone, a late message would start the saga again, and a reply would find nothing."""
        parts = {saga_id: saga_id_parts(saga_id)[1:] for saga_id in saga_ids}
        with transaction_on(self._wiring.database, write=False) as connection:
            records = queues.still_needed(
                self._database.tables, connection, saga_ids, {key for _, key in parts.values()}
            )
        addressed = {record.subject for record in records}
        correlated = {(record.tenant if store.has_tenants else None, record.correlation_id) for record in records}
        return {saga_id for saga_id in saga_ids if saga_id in addressed or parts[saga_id] in correlated}

    def _delete(self, store: StateStore, old: Selection, saga_ids: dict[Identity, str]) -> None:
        database = self._database
        if self._dry_run:
            with transaction_on(self._wiring.database, write=False) as connection:
                entries = saga_search.count_entries(database.tables, connection, list(saga_ids.values()))
            self._add(sagas=len(saga_ids), history=entries)
            return
        try:
            with transaction_on(self._wiring.database) as connection:
                # Asked again under the lock: since the first look, another purge may have let a key start anew.
                locked = old.among(list(saga_ids)).identities(connection, _SAGA_BATCH, lock=True)
                old.among(locked).delete(connection, _SAGA_BATCH)
                gone = [saga_ids[each] for each in locked]
                entries = saga_search.delete_entries(database.tables, connection, gone)
                saga_progress.remove(database.tables, connection, gone)
        except IntegrityError as error:
            raise ConfigurationError(
                f"Other rows refer to the {store.name} sagas, so they cannot be purged. Give the foreign key "
                f"ondelete='CASCADE', or the relationship cascade='all, delete'. {str(error.orig).splitlines()[0]}"
            ) from error
        logger.info("Purged %d ended %s sagas; their keys can start again.", len(locked), store.name)
        self._add(sagas=len(locked), history=entries)

    def _add(self, **counts: int) -> None:
        self.report = replace(self.report, **{name: getattr(self.report, name) + n for name, n in counts.items()})
