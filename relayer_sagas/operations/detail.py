"""All that is known of one saga."""

from sqlalchemy import Connection

from relayer_sagas.app.wiring import Wiring
from relayer_sagas.flows.definition import FlowDefinition
from relayer_sagas.flows.position import Mark, Position
from relayer_sagas.operations import summaries
from relayer_sagas.operations.diagnosis import diagnose
from relayer_sagas.operations.locating import Located, public_id, refusing_unfit_keys
from relayer_sagas.operations.records import Relation, SagaDetail, SagaId, StartedSaga
from relayer_sagas.operations.values import page_size, position
from relayer_sagas.operations.waiting import Waiting
from relayer_sagas.sagas.call import REJECTED_TYPE
from relayer_sagas.sagas.records import typed_entry
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.stores import StateStore
from relayer_sagas.storage.records import saga_id_of
from relayer_sagas.storage.reports import related, saga_search
from relayer_sagas.storage.slot import transaction_on
from relayer_sagas.storage.state import history, progress
from relayer_sagas.storage.state.progress import Progress

_MOST_STARTED = 200


def detail(wiring: Wiring, place: Located, before: int | None, limit: int) -> SagaDetail:
    database, tables, store = wiring.database, wiring.database.tables, place.store
    before = None if before is None else position(before, "before")
    with refusing_unfit_keys(wiring), transaction_on(database, write=False) as connection:
        # One snapshot: a message that moved on between two statements would make a healthy saga look stuck.
        database.dialect.begin_snapshot(connection)
        now, own = database.now(connection), wiring.catalog.all_of(store).among([place.identity])
        saga = next(iter(summaries.read(store, own, connection, 1, now)), None)
        if saga:  # whose row may spell the key differently
            place = place._replace(saga_id=saga_id_of(saga.name, saga.tenant, saga.key))
        saga_id, status = place.saga_id, saga.status if saga else None
        waiting = Waiting(wiring, connection, place, now)
        if saga is None and all(each.relation is Relation.RELATED for each in waiting.pending):
            raise place.not_found(", and no message for one is pending")
        entries = saga_search.newest_entries(tables, connection, saga_id, before, page_size(limit) + 1)
        found = progress.read(tables, connection, saga_id) or Progress()
        reason, skipped = None, list[str]()
        if status in (SagaStatus.COMPENSATING, SagaStatus.REJECTED):
            reason, skipped = saga_search.about_rejection(tables, connection, saga_id)
        left_undone = tuple("on_rejected" if each == REJECTED_TYPE else each for each in skipped)
        verdict = diagnose(tables, connection, saga_id, status, waiting.pending, found.children, left_undone)
        parent = _parent(wiring, connection, saga_id)
        started = related.started_by(tables, connection, saga_id, _MOST_STARTED + 1)
    text = verdict.text
    if saga and saga.step and status is SagaStatus.ACTIVE:
        text = f"{_standing(wiring, store, saga.step, found.position)} {text}"
    shown = tuple(typed_entry(entry, wiring.environment.router, needs_key=False) for entry in reversed(entries[:limit]))
    return SagaDetail(
        name=store.name,
        key=place.key,
        tenant=place.tenant,
        saga=saga,
        history=shown,
        earlier=shown[0].sequence if len(entries) > limit else None,
        waiting=waiting.pending,
        has_more_waiting=waiting.has_more,
        diagnosis=f"{saga.error} {text}" if saga and saga.error else text,
        is_stuck=verdict.is_stuck,
        now=now,
        children=found.children,
        is_guess=verdict.is_guess,
        reason=reason or waiting.reason or found.rejection,
        left_undone=left_undone,
        parent=parent,
        started=tuple(
            StartedSaga(public_id(each), SagaStatus(at) if at else None) for each, at in started[:_MOST_STARTED]
        ),
        has_more_started=len(started) > _MOST_STARTED,
    )


def _parent(wiring: Wiring, connection: Connection, saga_id: str) -> SagaId | None:
    tables = wiring.database.tables
    origin = history.origin(tables, connection, saga_id)
    parent = related.parent_of(tables, connection, saga_id) or (origin and origin.sender)
    return public_id(parent) if parent and parent != saga_id else None


def _standing(wiring: Wiring, store: StateStore, stands_at: str, position: str | None) -> str:
    flow = next((each for each in wiring.catalog.definitions_of(store) if isinstance(each, FlowDefinition)), None)
    places = []
    for name, mark in Position.of(position, stands_at).steps.items():
        awaits = flow.named[name].awaits if flow and name in flow.named and mark is Mark.WAITING else ()
        if mark is not Mark.DONE:
            places.append(
                f"{name!r}" + (f" (waiting for {' or '.join(kind.name for kind in awaits)})" if awaits else "")
            )
    return f"It is at the step{'s' * (len(places) > 1)} {' and '.join(places)}."
