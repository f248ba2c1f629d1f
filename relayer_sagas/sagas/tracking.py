"""Holding a state to the version that was first loaded, through flushes, savepoints and refreshes."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import is_dataclass
from typing import Any

from sqlalchemy import ARRAY, JSON
from sqlalchemy.orm.attributes import flag_modified, instance_state

from relayer_sagas.base.errors import DeliveryError
from relayer_sagas.delivery.conflicts import ConflictError
from relayer_sagas.delivery.unit_of_work import UnitOfWork
from relayer_sagas.sagas.stores import StateStore


class Loaded:
    """A state in a unit of work. The ORM checks the version it last read, which a reload replaces; this does not."""

    saved_by: str | None = None  # the `saga_last_delivery` that the row has been given, until it is flushed

    def __init__(self, unit: UnitOfWork, store: StateStore, row: Any, state: Any, saga_id: str) -> None:
        self.unit = unit
        self.store = store
        self.version_attribute = store.version_attribute
        self.row = row
        self.state = state
        self.saga_id = saga_id
        self.expected = row.__dict__.get(store.version_attribute) if instance_state(row).has_identity else None
        self._version_before: object = None
        self._snapshots = self._snapshot() if store.mutable_attributes else {}
        unit.states.loaded.append(self)

    def before_flush(self) -> None:
        row, attribute = self.row, self.version_attribute
        instance = instance_state(row)
        if self.saved_by and (row.__dict__.get("saga_last_delivery") != self.saved_by or not instance.session_id):
            self._refuse_loss()
        for name in self.edited_in_place():
            flag_modified(row, name)
        if instance.modified and instance.persistent:
            if attribute not in row.__dict__:
                with self.unit.session.no_autoflush:
                    self.unit.session.refresh(row, [attribute])
            self._require(row.__dict__[attribute])
        self._version_before = row.__dict__.get(attribute)

    def after_flush(self) -> None:
        self.saved_by = None
        version = self.row.__dict__.get(self.version_attribute)
        if version is not None and version != self._version_before:  # this flush wrote it, and holds its lock
            if self.expected is not None:
                self._require(self._version_before)
            self.expected = version
        if self.store.mutable_attributes:
            self._snapshots = self._snapshot()

    def mark(self) -> Any:
        return self.expected, None if self.state is self.row else deepcopy(self.state.__dict__)

    def restore(self, mark: Any) -> None:
        self.expected, fields = mark
        self.saved_by = None
        if fields is not None:
            put_back(self.state, fields)
        elif edited := self.edited_in_place():
            self.unit.session.expire(self.row, edited)

    def edited_in_place(self) -> list[str]:
        """A value that was reloaded since its snapshot counts as edited, because nothing says otherwise."""
        edited = []
        for name, value in self._mutable_values():
            seen, text, copy = self._snapshots.get(name, (None, None, None))
            if value is not seen or repr(value) != text or (copy is not None and copy != value):
                edited.append(name)
        return edited

    def _snapshot(self) -> dict[str, tuple[object, str, object]]:
        # repr tells 1 from True, as == does not; a custom type's objects may not show their contents in theirs.
        columns, snapshots = instance_state(self.row).mapper.columns, {}
        for name, value in self._mutable_values():
            is_plain = isinstance(columns[name].type, JSON | ARRAY)
            snapshots[name] = (value, repr(value), None if is_plain else deepcopy(value))
        return snapshots

    def _mutable_values(self) -> Iterator[tuple[str, object]]:
        values, custom = self.row.__dict__, self.store.custom_attributes
        for name in self.store.mutable_attributes:
            if (value := values.get(name)) is not None and (name not in custom or _is_container(value)):
                yield name, value

    def _refuse_loss(self) -> None:
        """Else the saga's sends and history would commit without its state, and without a version check."""
        if self.unit.session.is_active:  # a failed flush expires everything too, and has its own error
            self.unit.fail(
                DeliveryError(
                    f"The {self.store.cls.__name__} was refreshed, expired or expunged after its saga had changed it, "
                    "which drops those changes. In the later handler or middleware, call session.flush() first."
                )
            )

    def _require(self, version: object) -> None:
        if version != self.expected:
            message = f"{self.store.cls.__name__} was at version {self.expected} when loaded, and is now at {version}."
            self.unit.fail(ConflictError(message))


def put_back(document: object, fields: dict[str, Any]) -> None:
    """Only the fields that changed are replaced: the application may hold on to the others, and edit them later."""
    current = document.__dict__
    for name, value in fields.items():
        if current.get(name) != value or repr(current.get(name)) != repr(value):
            current[name] = value


def _is_container(value: object) -> bool:
    return isinstance(value, dict | list | set) or is_dataclass(value) or hasattr(type(value), "__pydantic_fields__")
