"""A batch's states, loaded together, each kept for its delivery only while nothing can have changed its row."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy.orm import InstanceState, Mapper, Session
from sqlalchemy.orm.attributes import instance_state

from relayer_sagas.delivery.consumer import Consumer
from relayer_sagas.delivery.unit_of_work import UnitOfWork
from relayer_sagas.storage import compat
from relayer_sagas.storage.records import Identity, QueuedMessage, TableFacts
from relayer_sagas.storage.state import observers


def why_not(consumer: Consumer, mapper: Mapper[Any]) -> str | None:
    """What keeps a batch from loading these states together, whatever the session, the tables and the deliveries."""
    settings = consumer.settings
    if settings.hooks:
        return "hooks run before each state is loaded"
    runs_code_first = settings.middleware or any(
        binding.saga and binding.dispatchers[:1] not in ([], [binding.saga]) for binding in consumer.bindings.values()
    )
    if runs_code_first and observers.has_custom_types(mapper):
        return "middleware or a handler runs before the state is loaded, and a custom type may depend on it"
    reasons = (observers.of_loading(mapper), *map(observers.of_saving, mapper.self_and_descendants))
    return next(filter(None, reasons), None)


def tables_of(mapper: Mapper[Any]) -> set[str]:
    """Those that a flush of such an object may write."""
    tables = [*mapper.tables, *(each.secondary for each in mapper.relationships if each.secondary is not None)]
    return {getattr(table, "name", "") for table in tables}


class StatesAhead:
    def __init__(self, consumer: Consumer, unit: UnitOfWork) -> None:
        self._consumer = consumer
        self._unit = unit
        self._rows: dict[str, Any] = {}  # by saga id; None where there is no such saga
        self._mappers: set[Mapper[Any]] = set()  # their bases
        self._facts: dict[Mapper[Any], TableFacts | None] = {}  # None where a write may touch other rows

    def load(self, messages: Sequence[QueuedMessage]) -> None:
        """For messages of different sagas."""
        unit = self._unit
        self._rows = {}
        wanted: dict[Mapper[Any], dict[str, Identity]] = {}
        for message in messages:
            stateful, saga_id = self._consumer.stateful_for(message.envelope), message.saga_id
            if stateful and stateful.is_keyed and saga_id is not None and (located := stateful.locate(saga_id)):
                wanted.setdefault(located[0], {})[saga_id] = located[1]
        for mapper, identities in wanted.items():
            if (
                len(identities) > 1
                and not (unit.is_observed or why_not(self._consumer, mapper))
                and self._inert(mapper)
            ):
                self._load(mapper, identities)
        unit.used_sql = False

    def offer(self, saga_id: str | None) -> None:
        """Before a delivery."""
        if saga_id in self._rows:
            self._unit.states.preloaded[saga_id] = self._rows.pop(saga_id)

    def pass_on(self) -> None:
        """After a delivery that is not the last."""
        is_kept = bool(self._rows) and self._has_kept_to_itself()
        self._unit.pass_on(self._may_flush_later if is_kept else None)
        # A listener may have done anything.
        if not is_kept or self._unit.has_watched_sessions or self._unit.has_changed_other_states:
            self._rows = {}

    def _load(self, mapper: Mapper[Any], by_saga_id: dict[str, Identity]) -> None:
        unit, identities = self._unit, list(by_saga_id.values())
        dialect = unit.database.dialect
        # Not in the deliveries' session, which may still filter by the last one's tenant.
        with Session(unit.lend_connection(), join_transaction_mode="rollback_only") as session:
            if unit.locks_states:
                dialect.lock_states(session, mapper, identities)
            found = {instance_state(row).identity: row for row in dialect.load_states(session, mapper, identities)}
        rows = {saga_id: found.pop(identity, None) for saga_id, identity in by_saga_id.items()}
        if not found:  # else the database matches keys more loosely than Python does, and each must ask it
            self._rows.update(rows)
            self._mappers.add(mapper.base_mapper)

    def _has_kept_to_itself(self) -> bool:
        """Whether the delivery ran no SQL, and its flush will only save its own state and insert other kinds of row."""
        unit = self._unit
        new, changed, deletes = compat.changes_of(unit.session)
        if unit.used_sql or deletes:
            return False
        own = [instance_state(tracker.row) for tracker in unit.states.loaded]
        for instance in (*new, *changed):
            mapper = instance.manager.mapper
            if instance not in own and (instance.key is not None or mapper.base_mapper in self._mappers):
                return False
            if not self._inert(mapper):
                return False
        return True

    def _may_flush_later(self, instance: InstanceState[Any]) -> bool:
        """Whether one flush of such states, in the ORM's own order, equals a flush of each in turn."""
        facts = self._inert(instance.mapper)
        is_state = instance.mapper.base_mapper in self._mappers
        return is_state and facts is not None and not facts.has_unique_columns and observers.is_self_contained(instance)

    def _inert(self, mapper: Mapper[Any]) -> TableFacts | None:
        """The facts of its tables, unless a listener or a trigger may act when one of its rows is written."""
        if mapper not in self._facts:
            facts = self._unit.database.dialect.facts_of(self._unit.require_connection(), tables_of(mapper))
            self._facts[mapper] = None if observers.of_saving(mapper) or facts.has_triggers else facts
        return self._facts[mapper]
