"""Many deliveries in one transaction, with the stored results that they would have had one by one."""

from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy.orm import Mapper
from sqlalchemy.orm.attributes import instance_state

from relayer_sagas.delivery.consumer import Consumer
from relayer_sagas.delivery.session import keeps_to_one_transaction
from relayer_sagas.delivery.unit_of_work import UnitOfWork
from relayer_sagas.storage import compat
from relayer_sagas.storage.records import Identity, QueuedMessage
from relayer_sagas.storage.state import observers


def split(consumer: Consumer, rows: Sequence[QueuedMessage]) -> Iterator[list[QueuedMessage]]:
    """Cut claimed rows into runs that can share a transaction, keeping their order."""
    size = consumer.settings.batch_size if keeps_to_one_transaction(consumer.environment.database) else 1
    batch: list[QueuedMessage] = []
    identities: set[tuple[str, str]] = set()
    for row in rows:
        identity = (row.envelope.id, row.scope)
        # The slow, the suspect and those that have failed before go alone.
        is_alone = consumer.runs_outside(row) or row.starts is not None or row.attempts > 0
        if batch and (is_alone or identity in identities or len(batch) == size):
            yield batch
            batch, identities = [], set()
        if is_alone:
            yield [row]
        else:
            batch.append(row)
            identities.add(identity)
    if batch:
        yield batch


def in_turn(consumer: Consumer, unit: UnitOfWork, rows: Sequence[QueuedMessage]) -> Iterator[QueuedMessage]:
    """Yield each row when the session holds nothing of those before it. The caller commits after the last."""
    if len(rows) < 2:
        yield from rows
        return
    ahead = _StatesAhead(consumer, unit)
    for run in _runs_of_different_sagas(rows):
        ahead.load(run)
        for row in run:
            ahead.offer(row.saga_id)
            yield row
            if row is not rows[-1]:
                ahead.check()
                unit.pass_on()
                if unit.has_watched_sessions:  # a listener may have done anything
                    ahead.forget()


def why_not_loaded_ahead(consumer: Consumer, mapper: Mapper[Any]) -> str | None:
    """What keeps a batch from loading these states together, whatever its deliveries do."""
    settings = consumer.settings
    if settings.hooks:
        return "hooks run before each state is loaded"
    runs_code_first = settings.middleware or any(
        binding.saga and binding.dispatchers[0] is not binding.saga for binding in consumer.bindings.values()
    )
    if runs_code_first and observers.has_custom_types(mapper):
        return "middleware or a handler runs before the state is loaded, and a custom type may depend on it"
    return observers.of_loading(mapper) or next(
        filter(None, map(observers.of_saving, mapper.self_and_descendants)), None
    )


def tables_of(mapper: Mapper[Any]) -> set[str]:
    """Those that a flush of such an object may write."""
    tables = [*mapper.tables, *(each.secondary for each in mapper.relationships if each.secondary is not None)]
    return {getattr(table, "name", "") for table in tables}


def _runs_of_different_sagas(rows: Sequence[QueuedMessage]) -> Iterator[Sequence[QueuedMessage]]:
    start, saga_ids = 0, set[str]()
    for index, row in enumerate(rows):
        if row.saga_id in saga_ids:
            yield rows[start:index]
            start, saga_ids = index, set()
        if row.saga_id is not None:
            saga_ids.add(row.saga_id)
    yield rows[start:]


class _StatesAhead:
    """States loaded together, each kept for its delivery only while nothing can have changed its row."""

    def __init__(self, consumer: Consumer, unit: UnitOfWork) -> None:
        self._consumer = consumer
        self._unit = unit
        self._rows: dict[str, Any] = {}  # by saga id; None where there is no such saga
        self._mappers: set[Mapper[Any]] = set()  # their bases
        self._is_contained: dict[Mapper[Any], bool] = {}  # whether writing such a row touches no other

    def load(self, messages: Sequence[QueuedMessage]) -> None:
        unit = self._unit
        self._rows = {}
        wanted: dict[Mapper[Any], dict[str, Identity]] = {}
        for message in messages:
            stateful, saga_id = self._consumer.stateful_for(message.envelope), message.saga_id
            if stateful and stateful.is_keyed and saga_id is not None and (located := stateful.locate(saga_id)):
                wanted.setdefault(located[0], {})[saga_id] = located[1]
        for mapper, identities in wanted.items():
            if len(identities) < 2 or unit.is_observed or why_not_loaded_ahead(self._consumer, mapper):
                continue
            if self._writes_only_itself(mapper):
                self._load(mapper, identities)
        unit.used_sql = False

    def offer(self, saga_id: str | None) -> None:
        if saga_id in self._rows:
            self._unit.states.preloaded[saga_id] = self._rows.pop(saga_id)

    def forget(self) -> None:
        self._rows = {}

    def check(self) -> None:
        """After a delivery, and before its last flush."""
        if self._rows and not self._has_kept_to_itself():
            self._rows = {}

    def _load(self, mapper: Mapper[Any], by_saga_id: dict[str, Identity]) -> None:
        unit, identities = self._unit, list(by_saga_id.values())
        dialect, session = unit.database.dialect, unit.session
        if unit.locks_states:
            dialect.lock_states(session, mapper, identities)
        found = {instance_state(row).identity: row for row in dialect.load_states(session, mapper, identities)}
        session.expunge_all()
        rows = {saga_id: found.pop(identity, None) for saga_id, identity in by_saga_id.items()}
        if not found:  # else the database matches keys more loosely than Python does, and each must ask it
            self._rows.update(rows)
            self._mappers.add(mapper.base_mapper)

    def _has_kept_to_itself(self) -> bool:
        unit = self._unit
        new, changed, deletes = compat.changes_of(unit.session)
        if unit.used_sql or deletes:
            return False
        own = [instance_state(tracker.row) for tracker in unit.states.loaded]
        for instance in (*new, *changed):
            if instance not in own and (instance.key is not None or instance.mapper.base_mapper in self._mappers):
                return False
            if not self._writes_only_itself(instance.mapper):
                return False
        return True

    def _writes_only_itself(self, mapper: Mapper[Any]) -> bool:
        if mapper not in self._is_contained:
            dialect, connection = self._unit.database.dialect, self._unit.require_connection()
            is_active = observers.of_saving(mapper) or dialect.has_triggers(connection, tables_of(mapper))
            self._is_contained[mapper] = not is_active
        return self._is_contained[mapper]
