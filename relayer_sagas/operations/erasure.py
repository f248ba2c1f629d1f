"""Erasing one saga: its state, and every stored body that is to it, is from it, or follows from what it sent."""

import logging
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.exc import IntegrityError

from relayer_sagas.app.wiring import Wiring
from relayer_sagas.base.errors import RepairRefusedError
from relayer_sagas.delivery import withdrawal
from relayer_sagas.delivery.effects import Woken
from relayer_sagas.delivery.unit_of_work import UnitOfWork
from relayer_sagas.operations import repairs, summaries
from relayer_sagas.operations.locating import Located, public_id, refusing_unfit_keys
from relayer_sagas.operations.records import EraseReport
from relayer_sagas.operations.repairs import Request
from relayer_sagas.operations.values import counted, tallied
from relayer_sagas.sagas.notices import by_child
from relayer_sagas.sagas.rejection import BY_PARENT
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.storage.records import STARTS_CHILD, Ended, Link, Purpose, purpose_of, saga_id_of
from relayer_sagas.storage.reports import erasure, related
from relayer_sagas.storage.slot import transaction_on
from relayer_sagas.storage.tables import Tables

logger = logging.getLogger("relayer_sagas")

_ERASED_KEY = "(erased)"
_WHY = "It was erased."
_NAMED = 10


class _Search:
    """It remembers the messages that it has found, since more may follow from them while they are being deleted."""

    def __init__(self, wiring: Wiring, tables: Tables, connection: Connection, place: Located) -> None:
        self._consumers, self._tables, self._connection, self._place = (
            wiring.registry.consumers,
            tables,
            connection,
            place,
        )
        self._identities: set[tuple[str, str, str | None]] = set()
        self.untraced = 0

    def rows(self) -> Collection[Any]:
        place, find = self._place, partial(erasure.find, self._tables, self._connection)
        seen, sent = related.traffic(self._tables, self._connection, [place.saga_id])
        own = find(related.to(place.saga_id), related.timing(place.saga_id), related.sent_by(place.saga_id))
        doubtful = {each.seq for each in own if self._may_be_anothers(each)}
        own = [each for each in own if each.seq not in doubtful]
        found = {each.seq: each for each in own if each.subject == place.saga_id or each.link != Link.NOTICE}
        self._identities |= seen | set(map(_identity, found.values()))
        ids = {*sent, *(id for id, _, _ in self._identities)}
        for where in related.with_ids(ids):
            for each in find(where):
                # Another saga's copy of a message that this one only received is that saga's own.
                is_copy = each.subject is None and _identity(each) in self._identities
                if is_copy or (each.sender is None and sent.get(each.message_id, "") == each.causation_id):
                    found[each.seq] = each
        rest = [each for each in find(related.carrying(place.key)) if each.seq not in found]
        while following := [each for each in rest if each.causation_id in ids]:
            found |= {each.seq: each for each in following}
            self._identities |= set(map(_identity, following))
            ids |= {each.message_id for each in following}
            rest = [each for each in rest if each.seq not in found]
        self.untraced = sum(each.tenant == place.tenant or not place.store.has_tenants for each in rest)
        self.untraced += len(doubtful - found.keys())
        return found.values()

    def _may_be_anothers(self, record: Any) -> bool:
        """It is addressed by its key, which a custom `load` may take for something else, such as a payment's id."""
        if record.sender == self._place.saga_id or record.link in (Link.REPLY, Link.NOTICE):
            return False
        consumer = self._consumers.get(record.consumer)
        binding = consumer.bindings.get(record.type) if consumer else None
        is_loaded_otherwise = bool(binding and binding.stateful and not binding.stateful.is_keyed)
        return is_loaded_otherwise and purpose_of(record) is Purpose.MESSAGE and record.key == self._place.key


def erase(wiring: Wiring, request: Request, *, force: bool, dry_run: bool) -> EraseReport:
    place, report = _look(wiring, request.place)
    if dry_run:
        return report
    require_ended(report.status, force)
    try:
        report = repairs.in_unit(wiring, partial(_erase, wiring, replace(request, place=place), force))
    except IntegrityError as error:
        cause = str(error.orig).partition("\n")[0]
        raise RepairRefusedError(
            f"Other rows refer to this {place.store.name} saga, so nothing was erased. Delete them, or give the "
            f"foreign key ondelete='CASCADE' or the relationship cascade='all, delete'. {cause}"
        ) from error
    logger.warning("For %r, a saga of %s was erased.", request.by, place.store.name)  # its key may be personal too
    return report


def in_words(report: EraseReport) -> tuple[list[str], list[str]]:
    """What goes, as phrases, and what stays, as sentences."""
    counts = (
        (report.history, "history entry", "history entries"),
        (report.timeouts, "timeout", None),
        (report.messages, "queued message", None),
        (report.dead_letters, "dead letter", None),
        (report.copies, "body in another saga's history", "bodies in other sagas' history"),
    )
    going = ["its state"] * (report.status is not None) + [counted(*each) for each in counts if each[0]]
    staying = []
    if report.undelivered:
        staying.append(f"What it sent and is still unhandled never runs: {', '.join(tallied(report.undelivered))}.")
    if others := report.others:
        named = ", ".join(f"{each.name} {each.key}" for each in others[:_NAMED]) + ", ..." * (len(others) > _NAMED)
        staying.append(f"It sent messages to {counted(len(others), 'saga')} whose state stays: {named}.")
    if report.untraced:
        what = counted(report.untraced, "queued or dead message")
        staying.append(f"Left alone, since nothing but the key ties them to this saga: {what}.")
    return going, staying


def _look(wiring: Wiring, place: Located) -> tuple[Located, EraseReport]:
    database, own = wiring.database, wiring.catalog.all_of(place.store).among([place.identity])
    with refusing_unfit_keys(wiring), transaction_on(database, write=False) as connection:
        database.dialect.begin_snapshot(connection)
        saga = next(iter(summaries.read(place.store, own, connection, 1, database.now(connection))), None)
        if saga:  # whose row may spell the key differently
            place = place._replace(saga_id=saga_id_of(saga.name, saga.tenant, saga.key))
        search = _Search(wiring, database.tables, connection, place)
        rows = search.rows()
        report = _report(database.tables, connection, place, saga.status if saga else None, rows, search.untraced)
    if not (saga or rows or report.history or report.copies):
        raise place.not_found(", and nothing is stored about one")
    return place, report


def _erase(wiring: Wiring, request: Request, force: bool, unit: UnitOfWork) -> EraseReport:
    place, connection, dialect = request.place, unit.require_connection(), unit.database.dialect
    tables, saga_id = dialect.tables, place.saga_id
    search, stand_in = _Search(wiring, tables, connection, place), saga_id_of(place.store.name, None, _ERASED_KEY)
    # Messages before the state, as a delivery locks them. One that was running may have sent more, so it looks again.
    deleted = _delete(unit, saga_id, stand_in, search.rows())
    row, _ = repairs.lock(wiring, unit, request)
    status = None if row is None else SagaStatus(row.saga_status)
    require_ended(status, force)
    while rows := search.rows():
        deleted += _delete(unit, saga_id, stand_in, rows)
    report = _report(tables, connection, place, status, deleted, search.untraced)

    if parent := related.parent_of(tables, connection, saga_id):
        family = erasure.family_of(tables, connection, parent)
        erasure.blank_reasons(dialect, connection, family, by_child(saga_id))
        erasure.rename_child(tables, connection, saga_id, stand_in)
        unit.effects.append(Ended(stand_in, SagaStatus.REJECTED, _WHY))  # which tells only of one that was running
    erasure.blank_reasons(dialect, connection, erasure.descendants(tables, connection, saga_id), BY_PARENT)
    for receiver, ids in erasure.receivers(tables, connection, saga_id).items():
        erasure.blank_copies(tables, connection, saga_id, place.key, receiver, ids)
    erasure.remove_own(tables, connection, saga_id)
    if row is not None:
        unit.session.delete(row)
        unit.session.flush()
    return report


def _delete(unit: UnitOfWork, saga_id: str, stand_in: str, found: Collection[Any]) -> list[Any]:
    """Returns those that were still there. Their identities stay in the inbox, so that a repeat is a duplicate."""
    dialect, connection, gone = unit.database.dialect, unit.require_connection(), set[int | None]()
    for is_dead, table in enumerate((dialect.tables.outbox, dialect.tables.dead_letters)):
        for row in erasure.take(
            dialect, connection, table, sorted(each.seq for each in found if each.is_dead == is_dead)
        ):
            gone.add(row.seq)
            if not row.self_addressed:
                dialect.finish_identity(connection, row, unit.now)
            if row.link in STARTS_CHILD and row.sender != saga_id:
                row.saga_id = stand_in
                unit.effects.append(Woken(withdrawal.before_removal(dialect.tables, connection, row, _WHY, unit.now)))
            if row.order_group:
                unit.effects.order_groups.add(row.order_group)
                unit.effects.append(Woken([row.consumer]))
    return [each for each in found if each.seq in gone]


def _report(
    tables: Tables,
    connection: Connection,
    place: Located,
    status: SagaStatus | None,
    rows: Collection[Any],
    untraced: int,
) -> EraseReport:
    receivers, dead = erasure.receivers(tables, connection, place.saga_id), sum(each.is_dead for each in rows)
    timeouts = sum(each.timeout is not None and not each.is_dead for each in rows)
    sent = sorted((each for each in rows if each.sender == place.saga_id != each.subject), key=lambda each: each.seq)
    return EraseReport(
        status=status,
        history=erasure.count_entries(tables, connection, place.saga_id),
        timeouts=timeouts,
        messages=len(rows) - dead - timeouts,
        dead_letters=dead,
        copies=sum(map(len, receivers.values())),
        others=tuple(map(public_id, sorted({*receivers, *filter(None, (each.subject for each in sent))}))),
        undelivered=tuple(each.type for each in sent),
        untraced=untraced,
    )


def require_ended(status: SagaStatus | None, force: bool) -> None:
    if status in (SagaStatus.ACTIVE, SagaStatus.COMPENSATING) and not force:
        raise RepairRefusedError(
            f"The saga is {status}, and erasing it would undo nothing that it has done. Let it end, or force it."
        )


def _identity(record: Any) -> tuple[str, str, str | None]:
    return record.message_id, record.source, record.tenant
