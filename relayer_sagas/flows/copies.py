"""The copy of a state that an outside step works on, and how its changes join those that others made meanwhile."""

from collections.abc import Iterable
from copy import deepcopy
from decimal import Decimal
from enum import Enum
from typing import Any

from sqlalchemy import Column
from sqlalchemy.orm import Session
from sqlalchemy.orm.attributes import flag_modified, instance_state

from relayer_sagas.base.errors import DeliveryError
from relayer_sagas.delivery.conflicts import ConflictError
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.sagas.repository import StateRepository
from relayer_sagas.sagas.stores import DocumentStore
from relayer_sagas.sagas.tracking import Loaded
from relayer_sagas.storage.state import states

_LIBRARY_COLUMNS = ("saga_status", "saga_step", "saga_updated_at", "saga_last_delivery")


class DocumentCopy:
    def __init__(self, repository: StateRepository, row: Any, saga_id: str) -> None:
        self.state = repository.store.state_of(row)
        self._repository, self._saga_id = repository, saga_id
        self._before = repository.store.state_of(row)

    def lend(self, delivery: Delivery) -> None:
        """A document is in no session."""

    def merge(self, delivery: Delivery) -> Loaded | None:
        """In the delivery's transaction. None if the saga is gone."""
        loaded = self._repository.find_by_id(delivery, self._saga_id, lock=True)
        if loaded is None:
            return None
        changed, mine = self._changed_in(self.state), _fields(self.state)
        _refuse_overlap(delivery, changed & self._changed_in(loaded.state))
        for name in changed:
            place = vars(loaded.state) if name in vars(self.state) else loaded.state.model_extra
            if name in mine:
                place[name] = mine[name]
                loaded.state.model_fields_set.add(name)
            else:
                del place[name]
        return loaded

    def _changed_in(self, document: Any) -> set[str]:
        before, now = _fields(self._before), _fields(document)
        return before.keys() ^ now.keys() | {
            name for name in before.keys() & now.keys() if _differ(before[name], now[name])
        }


class RowCopy:
    """It is the ORM object itself, so that validators run once, and what the step adds to a relationship is saved."""

    def __init__(self, repository: StateRepository, row: Any, saga_id: str) -> None:
        self.state = row
        self._repository, self._saga_id = repository, saga_id
        instance, store = instance_state(row), repository.store
        names = {each.key for each in instance.mapper.column_attrs if isinstance(each.columns[0], Column)}
        if (unloaded := instance.unloaded & names) and instance.session:
            instance.session.refresh(row, list(unloaded))
        self._before = {name: deepcopy(getattr(row, name)) for name in names}
        self._key = store.key_values(row)

    def lend(self, delivery: Delivery) -> None:
        delivery.unit.session.add(self.state)

    def merge(self, delivery: Delivery) -> Loaded | None:
        """In the delivery's transaction. None if the saga is gone."""
        repository, row, unit = self._repository, self.state, delivery.unit
        store, session, values = repository.store, unit.session, row.__dict__
        changed = [name for name, before in self._before.items() if name in values and _differ(before, values[name])]
        if {*_LIBRARY_COLUMNS, store.version_attribute}.intersection(changed) or store.key_values(row) != self._key:
            raise DeliveryError(
                f"The step assigned {store.cls.__name__}'s primary key or one of its saga_ columns. "
                "Use ctx.complete(), ctx.reject() or ctx.goto() instead."
            )
        identity = store.identity_of(self._saga_id)
        with session.no_autoflush, Session(unit.lend_connection(), join_transaction_mode="rollback_only") as beside:
            unit.database.dialect.lock_states(session, repository.mapper, [identity])
            if (theirs := states.load(beside, repository.mapper, identity)) is None:
                session.expunge(row)
                return None
            version = store.version_attribute
            if store.may_keep_version or getattr(theirs, version) != self._before[version]:
                _refuse_overlap(
                    delivery, (name for name in changed if _differ(self._before[name], getattr(theirs, name)))
                )
                session.refresh(row, [name for name in self._before if name not in changed])
        for name in changed:
            if name in store.mutable_attributes:
                flag_modified(row, name)
        return repository.watch(delivery, row, row, self._saga_id)


def copy_of(repository: StateRepository, row: Any, saga_id: str) -> DocumentCopy | RowCopy:
    """While the row is in the session that loaded it."""
    return (DocumentCopy if isinstance(repository.store, DocumentStore) else RowCopy)(repository, row, saga_id)


def _fields(document: Any) -> dict[str, Any]:
    return {**vars(document), **(document.model_extra or {})}


def _differ(one: Any, other: Any) -> bool:
    """By what they hold: `==` takes 1 for True, and neither NaN nor most objects for their own copies."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() != other.keys() or any(_differ(one[name], other[name]) for name in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) != len(other) or any(map(_differ, one, other))
    if isinstance(one, set | frozenset) and isinstance(other, set | frozenset):
        return one != other
    if type(one) is not type(other):
        return True
    if isinstance(one, float | Decimal):
        return repr(one) != repr(other)
    if one is not other and not any("__eq__" in vars(cls) for cls in type(one).__mro__[:-1]):
        return isinstance(one, Enum) or _differ(one.__getstate__(), other.__getstate__())
    return (one == other) is not True  # an array's comparison is no bool


def _refuse_overlap(delivery: Delivery, names: Iterable[str]) -> None:
    if both := sorted(names):
        delivery.unit.fail(ConflictError(f"The step changed {', '.join(both)}, and so did another meanwhile."))
