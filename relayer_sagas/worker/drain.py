"""Handling everything that is due, on the caller's thread or task."""

from collections.abc import Collection
from contextlib import ExitStack, suppress
from time import monotonic

from relayer_sagas.base.errors import DatabaseUnavailableError
from relayer_sagas.delivery.registry import Registry
from relayer_sagas.storage.queue import outbox
from relayer_sagas.storage.records import ClaimRequest
from relayer_sagas.storage.slot import ConnectionSlot
from relayer_sagas.worker.backlog import Backlog
from relayer_sagas.worker.executor import process
from relayer_sagas.worker.settings import Settings


def drain(registry: Registry, settings: Settings | None = None) -> int:
    settings = settings or Settings.of()
    backlog = Backlog(registry.select(settings.consumers), 1, settings.lease, is_told=False, runtime=None)
    attempts = 0
    left: dict[int | None, int] = {}  # the rows that it lacks a key for, each with the attempts made until then
    with ExitStack() as stack:
        slot = stack.enter_context(ConnectionSlot(registry.environment.database))
        slot.ensure_deliverable()
        for service in registry.services_of(backlog.processors):
            stack.callback(service.start(1, draining=True), settings.stop_timeout)
        stack.callback(_release, slot, backlog, 0.0)
        stack.callback(_offer_to_others, slot, left)
        while work := backlog.next(None):
            started = monotonic()
            if isinstance(work, ClaimRequest):
                backlog.claim(slot, work)
                continue
            if backlog.is_deep:
                slot.database.dialect.refresh_plans(slot)
            saga_ids = backlog.turns_of(work)
            try:
                outcomes = process(slot, backlog.processors[work[0].consumer], work, settings.lease)
            except BaseException:
                backlog.give_back(work)
                raise
            unread = [row.seq for row in work if row.lacks_key]
            attempts += sum(outcome is not None for outcome in outcomes) - len(unread)
            if any(left.get(seq) == attempts for seq in unread):
                break  # they have come round again, and nothing else was due
            left.update(dict.fromkeys(unread, attempts))
            backlog.finish(work, saga_ids, monotonic() - started)
            _release(slot, backlog, settings.lease / 2)
    return attempts


def _offer_to_others(slot: ConnectionSlot, seqs: Collection[int | None]) -> None:
    if seqs:
        with suppress(DatabaseUnavailableError), slot.transaction() as connection:
            outbox.bring_forward(slot.database.tables, connection, list(seqs), slot.database.now(connection))


def _release(slot: ConnectionSlot, backlog: Backlog, age: float) -> None:
    if backlog.expire(age):
        # In an outage the claims expire by themselves.
        with suppress(DatabaseUnavailableError), slot.transaction() as connection:
            outbox.release(slot.database.tables, connection, backlog.take_returned())
