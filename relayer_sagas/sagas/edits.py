"""Finding the values of a state that were edited in place, which the ORM does not see."""

from collections.abc import Collection, Iterator
from copy import deepcopy
from dataclasses import is_dataclass
from typing import Any, NamedTuple

from sqlalchemy.orm.attributes import instance_state
from sqlalchemy.orm.base import NO_VALUE

from relayer_sagas.sagas.stores import StateStore


class _Snapshot(NamedTuple):
    text: str  # repr tells 1 from True, as == does not
    copy: object  # None for plain JSON; a custom type's objects may not show their contents in their repr


class Edits:
    """Of one row, since each of its values was loaded or flushed."""

    def __init__(self, store: StateStore, row: Any) -> None:
        self._store, self._row = store, row
        self._snapshots: dict[str, _Snapshot] = {}
        self.remember()

    def remember(self, names: Collection[str] | None = None) -> None:
        """These attributes, or all, now hold what the database does."""
        for name, value in self._values():
            if names is None or name in names:
                copy = None if name in self._store.json_attributes else deepcopy(value)
                self._snapshots[name] = _Snapshot(repr(value), copy)

    def find(self) -> list[str]:
        instance, edited = instance_state(self._row), []
        if instance.key is None:
            return []  # an INSERT takes whatever it holds
        for name, current in self._values():
            # After an assignment the ORM compares with the value before, and is misled only if that was edited.
            value = instance.committed_state.get(name, current)
            if value is None or value is NO_VALUE:
                continue
            if name not in self._snapshots or _differs(value, self._snapshots[name]):
                edited.append(name)
        return edited

    def _values(self) -> Iterator[tuple[str, object]]:
        values, custom = self._row.__dict__, self._store.custom_attributes
        for name in self._store.mutable_attributes:
            if (value := values.get(name)) is not None and (name not in custom or _is_container(value)):
                yield name, value


def _differs(value: object, snapshot: _Snapshot) -> bool:
    copy = snapshot.copy
    if copy is not None and type(value).__eq__ is object.__eq__ and hasattr(value, "__dict__"):
        return type(copy) is not type(value) or vars(copy) != vars(value)  # its repr may be only its address
    return repr(value) != snapshot.text or (copy is not None and copy != value)


def _is_container(value: object) -> bool:
    return isinstance(value, dict | list | set) or is_dataclass(value) or hasattr(type(value), "__pydantic_fields__")
