"""Holding a state to the version that was first loaded, through flushes, savepoints and refreshes."""

from collections.abc import Collection
from copy import deepcopy
from typing import Any

from sqlalchemy import event
from sqlalchemy.orm import InstanceState
from sqlalchemy.orm.attributes import flag_modified, instance_state

from relayer_sagas.base.errors import DeliveryError
from relayer_sagas.delivery.conflicts import ConflictError
from relayer_sagas.delivery.unit_of_work import UnitOfWork
from relayer_sagas.sagas import defaults
from relayer_sagas.sagas.edits import Edits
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
        self._edits = Edits(store, row) if store.mutable_attributes else None
        unit.states.loaded.append(self)

    def before_flush(self) -> None:
        row, attribute = self.row, self.version_attribute
        instance = instance_state(row)
        if self.saved_by and (row.__dict__.get("saga_last_delivery") != self.saved_by or not instance.session_id):
            self._refuse_loss()
        if instance.key is None:
            defaults.before_flush(instance, self.unit.session)
        for name in self.edited_in_place():
            flag_modified(row, name)
        if instance.modified and instance.persistent:
            if attribute not in row.__dict__:
                with self.unit.session.no_autoflush:
                    self.unit.session.refresh(row, [attribute])
            self._require(row.__dict__[attribute])
        self._version_before = None if instance.key is None else row.__dict__.get(attribute)

    def after_flush(self, *, is_last: bool) -> None:
        self.saved_by = None
        version = self.row.__dict__.get(self.version_attribute)
        if version is not None and version != self._version_before:  # this flush wrote it, and holds its lock
            if self.expected is not None:
                self._require(self._version_before)
            self.expected = version
        if self._edits and not is_last:
            self._edits.remember()

    def mark(self) -> Any:
        return self.expected, None if self.state is self.row else deepcopy(self.state.__dict__)

    def restore(self, mark: Any) -> None:
        self.expected, fields = mark
        self.saved_by = None
        if fields is not None:
            put_back(self.state, fields)
        elif edited := self.edited_in_place():
            self.unit.session.expire(self.row, edited)

    def note_reload(self, names: Collection[str] | None) -> None:
        if self._edits:
            self._edits.remember(names)

    def edited_in_place(self) -> list[str]:
        return self._edits.find() if self._edits else []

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


def follow_reloads(store: StateStore) -> None:
    """Have a value that is loaded later than its state, or again, compared with what was then loaded."""
    if store.mutable_attributes and not event.contains(store.cls, "refresh", _note_reload):
        event.listen(store.cls, "refresh", _note_reload, raw=True, propagate=True)


def _note_reload(instance: InstanceState[Any], context: object, names: Collection[str] | None) -> None:
    unit = getattr(instance.session, "relayer_unit", None)
    for tracker in unit.states.loaded if isinstance(unit, UnitOfWork) else ():
        if isinstance(tracker, Loaded) and tracker.row is instance.obj():
            tracker.note_reload(names)


def put_back(document: object, fields: dict[str, Any]) -> None:
    """Only the fields that changed are replaced: the application may hold on to the others, and edit them later."""
    current = document.__dict__
    for name, value in fields.items():
        if current.get(name) != value or repr(current.get(name)) != repr(value):
            current[name] = value
