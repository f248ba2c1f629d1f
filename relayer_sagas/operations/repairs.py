"""An operator's changes to one saga. Each takes its lock, raises its version and leaves an entry in its history."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from sqlalchemy.exc import DBAPIError, StatementError
from sqlalchemy.orm import Session
from sqlalchemy.orm.attributes import flag_modified

from relayer_sagas.app.wiring import Wiring
from relayer_sagas.base.errors import MessageError, RelayerError, RepairRefusedError
from relayer_sagas.delivery.conflicts import is_conflict
from relayer_sagas.delivery.diagnosis import AttemptFailed
from relayer_sagas.delivery.effects import Woken
from relayer_sagas.delivery.failure.policy import CONFLICT_BUDGET
from relayer_sagas.delivery.unit_of_work import UnitOfWork
from relayer_sagas.messages.steps import type_of
from relayer_sagas.operations.editors import editor_of
from relayer_sagas.operations.locating import Located, refusing_unfit_keys
from relayer_sagas.operations.records import Pending, Relation, Stage
from relayer_sagas.operations.values import as_json_value
from relayer_sagas.sagas.outside import require_version
from relayer_sagas.sagas.records import Repair, entry_for
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.status import move_to
from relayer_sagas.storage.connection import Fault
from relayer_sagas.storage.queue import unfinished
from relayer_sagas.storage.reports import queues, related
from relayer_sagas.storage.slot import ConnectionSlot, transaction_on
from relayer_sagas.storage.state import states, timeouts

T = TypeVar("T")

_SECONDS = 600.0  # it may have to wait for a delivery
_MOST_TIMEOUTS = 100_000


@dataclass(frozen=True)
class Request:
    place: Located
    reason: str | None
    by: str | None
    version: int | str | None


def in_unit(wiring: Wiring, act: Callable[[UnitOfWork], T]) -> T:
    """In a session of the application's kind, so that its listeners see the change."""
    environment, conflicts = wiring.environment, 0
    with ConnectionSlot(environment.database, notifies=True) as slot:
        slot.ensure_schema()
        while True:
            try:
                with UnitOfWork(slot, environment.runtime, _SECONDS, lock=True) as unit:
                    unit.now = unit.database.dialect.limit_time(unit.begin(), _SECONDS)
                    unit.start()
                    result = act(unit)
                    committed = unit.commit()
            except AttemptFailed as failed:
                conflicts += 1
                if is_conflict(failed.cause) and conflicts <= CONFLICT_BUDGET:
                    continue
                raise failed.cause from failed.cause.__cause__
            environment.signals.committed(committed.written, committed.due, slot)
            environment.signals.wake(wiring.catalog.consumers)  # not every database says whose messages were woken
            return result


def lock(wiring: Wiring, unit: UnitOfWork, request: Request) -> tuple[Any, dict[str, str | None]]:
    """The saga's row or None, and as text its columns that cannot be loaded."""
    store, identity = request.place.store, request.place.identity
    mapper, dialect = store.mapper_for_sessions(unit.database), unit.database.dialect
    with refusing_unfit_keys(wiring):
        dialect.lock_states(unit.session, mapper, [identity])
        row, unreadable = states.load_readable(unit.session, mapper, identity)
    require_version(store, row, request.version)
    unit.now = dialect.now(unit.require_connection())
    return row, unreadable


def edit(wiring: Wiring, request: Request, changes: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    if not isinstance(changes, Mapping) or not changes:
        raise MessageError("An edit needs its changes, as a mapping from each column's name to its new value.")

    def act(unit: UnitOfWork) -> dict[str, tuple[Any, Any]]:
        row, unreadable = _lock_existing(wiring, unit, request)
        editor = editor_of(request.place.store, row, unreadable)
        given = editor.names_in(changes)
        before, status = editor.values(), row.saga_status
        with unit.session.no_autoflush:
            editor.set(given)
        saga_id = _save(unit, request, row, status)
        editor.reload(unit.session)
        pairs = {name: (before.get(name), value) for name, value in editor.values().items()}
        shown = {name: (as_json_value(old), as_json_value(new)) for name, (old, new) in pairs.items()}
        changed = {name: pair for name, pair in shown.items() if name in given or pair[0] != pair[1]}
        _record(unit, request, saga_id, status, Repair("edit", changes=changed))
        return changed

    try:
        return in_unit(wiring, act)
    except RelayerError:
        raise
    except Exception as error:  # of a constraint, a column's type, or one of the application's listeners
        cause = error.orig if isinstance(error, StatementError) else error
        if isinstance(error, DBAPIError) and wiring.database.dialect.classify(cause) is Fault.CONFLICT:
            raise
        why = str(cause).partition("\n")[0].rstrip(".") or type(cause).__name__
        raise MessageError(f"The change to {', '.join(changes)} was refused: {why}. Nothing was changed.") from error


def editable_texts(wiring: Wiring, place: Located) -> tuple[int, dict[str, str]]:
    """Its version, and for each column that can be edited what one would type for its present value."""
    database, store = wiring.database, place.store
    with (
        refusing_unfit_keys(wiring),
        transaction_on(database, write=False) as connection,
        Session(connection) as session,
    ):
        row, unreadable = states.load_readable(session, store.mapper(database), place.identity)
        if row is None:
            raise place.not_found()
        return getattr(row, store.version_attribute), editor_of(store, row, unreadable).texts()


def complete(wiring: Wiring, request: Request) -> bool:
    def act(unit: UnitOfWork) -> bool:
        row, _ = _lock_existing(wiring, unit, request)
        if row.saga_status != SagaStatus.ACTIVE:
            return False
        if request.place.store.has_step:
            row.saga_step = None
        saga_id = _save(unit, request, row, SagaStatus.COMPLETED)
        _record(unit, request, saga_id, SagaStatus.COMPLETED, Repair("complete"))
        # A step that is asleep, retrying or dead then finds that its flow has ended, and goes.
        woken = unfinished.wake(unit.database.dialect.tables, unit.require_connection(), [saga_id], unit.now)
        unit.effects.append(Woken(woken))
        return True

    return in_unit(wiring, act)


def fire(wiring: Wiring, request: Request, timeout: str) -> bool:
    def act(unit: UnitOfWork) -> bool:
        row, _ = _lock_existing(wiring, unit, request)
        tables, connection = unit.database.dialect.tables, unit.require_connection()
        saga_id = request.place.store.saga_id_of(row)
        found = {each.timeout: each for each in queues.timers_of(tables, connection, saga_id, _MOST_TIMEOUTS)}
        sleeps = queues.queued_where(tables, connection, lambda table: _is_sleep(table, saga_id), _MOST_TIMEOUTS)
        found |= {each.type.removeprefix(type_of("", "sleep")): each for each in sleeps}
        if timeout not in found:
            for dead in queues.dead_where(tables, connection, related.timing(saga_id), _MOST_TIMEOUTS):
                if dead.timeout == timeout:
                    raise RepairRefusedError(f"The timeout {timeout!r} has fired, and is dead letter {dead.seq}.")
            known = ", ".join(map(repr, list(found)[:20])) or "none"
            raise MessageError(f"The saga has no timeout or sleep named {timeout!r:.120}. It has: {known}.")
        if not timeouts.bring_forward(tables, connection, found[timeout].seq, unit.now):
            return False
        _save(unit, request, row, row.saga_status)
        _record(unit, request, saga_id, row.saga_status, Repair("fire", timeout))
        unit.effects.append(Woken([found[timeout].consumer]))
        return True

    return in_unit(wiring, act)


def name_to_fire(pending: Pending) -> str | None:
    """What `fire` takes to make this due, if it can."""
    if pending.stage is not Stage.SCHEDULED or pending.relation not in (Relation.TIMEOUT, Relation.STEP):
        return None
    return pending.step if pending.type.startswith(type_of("", "sleep")) else pending.timeout


def _is_sleep(table: Any, saga_id: str) -> Any:
    return (table.c.subject == saga_id) & table.c.step.is_not(None) & table.c.type.startswith(type_of("", "sleep"))


def _lock_existing(wiring: Wiring, unit: UnitOfWork, request: Request) -> tuple[Any, dict[str, str | None]]:
    row, unreadable = lock(wiring, unit, request)
    if row is None:
        raise request.place.not_found()
    return row, unreadable


def _save(unit: UnitOfWork, request: Request, row: Any, status: SagaStatus) -> str:
    saga_id = request.place.store.saga_id_of(row)
    unit.effects.extend(move_to(row, saga_id, status, unit.now))
    flag_modified(row, "saga_updated_at")  # a test's clock may not have moved
    unit.session.flush()
    return saga_id


def _record(unit: UnitOfWork, request: Request, saga_id: str, status: str, repair: Repair) -> None:
    unit.effects.append(entry_for(repair, saga_id, status, request.reason, request.by, unit.now))
