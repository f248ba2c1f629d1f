"""Setting a state's columns or a document's fields to what an operator gave, through the model's own checks."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import Any, ForwardRef, get_args, get_origin

from pydantic import ValidationError
from sqlalchemy import ARRAY, JSON, Column, DateTime, Float, Interval, Numeric, Time, TypeDecorator, inspect
from sqlalchemy.orm import Mapped, Session
from sqlalchemy.orm.attributes import flag_modified
from sqlalchemy.types import TypeEngine

from relayer_sagas.base.errors import MessageError
from relayer_sagas.operations import typed_values
from relayer_sagas.operations.summaries import is_ours
from relayer_sagas.operations.values import as_json_value
from relayer_sagas.sagas.stores import DocumentStore, StateStore
from relayer_sagas.storage.types import is_custom


class RowEditor:
    def __init__(self, store: StateStore, row: Any, unreadable: Mapping[str, str | None]) -> None:
        self._store, self._row, self._unreadable = store, row, dict(unreadable)
        self._mapper = mapper = inspect(row).mapper
        self._own = {each.key: each for each in mapper.column_attrs if not is_ours(store, each.key)}
        self._own.pop(store.version_attribute, None)
        self._named: set[str] = set()

    def names_in(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """By attribute, though a column may be given by its name in the table."""
        by_column = {getattr(each.columns[0], "name", None): name for name, each in self._own.items()}
        found = {name if name in self._own else by_column.get(name, name): value for name, value in changes.items()}
        for name in found:
            if why := self._why_not(name):
                raise MessageError(f"{name!r:.120} cannot be edited: {why}. Nothing was changed.")
        self._named = set(found)
        return found

    def values(self) -> dict[str, Any]:
        shown = (name for name, each in self._own.items() if not each.deferred or name in self._named)
        return {
            name: self._unreadable[name] if name in self._unreadable else deepcopy(getattr(self._row, name))
            for name in shown
        }

    def texts(self) -> dict[str, str]:
        editable = {name: value for name, value in self.values().items() if not self._why_not(name)}
        return {name: self._text(name, value) for name, value in editable.items()}

    def set(self, changes: Mapping[str, Any]) -> None:
        for name, given in changes.items():
            column = self._own[name].columns[0]
            with _refusing(name, given):
                value = typed_values.read(given, self._annotation(name), is_json=isinstance(column.type, JSON))
                if value is None and not column.nullable:
                    raise ValueError("the column cannot be null")
                if value is not None and not is_custom(column.type):
                    value = typed_values.fitted(value, _underlying(column.type))
                setattr(self._row, name, value)
            if isinstance(column.type, JSON | ARRAY):  # to the ORM, 1 equals true
                flag_modified(self._row, name)
            self._unreadable.pop(name, None)

    def reload(self, session: Session) -> None:
        """After the flush, to see what the database made of it."""
        written = {name: value for name, value in vars(self._row).items() if name in self._named}
        session.expire(self._row, [name for name in self._own if name not in self._unreadable])
        for name, value in written.items():
            column_type = self._own[name].columns[0].type
            if isinstance(column_type, ARRAY | Numeric | Float | Time | DateTime) and not is_custom(column_type):
                with _refusing(name, value):
                    typed_values.require_kept(value, getattr(self._row, name))

    def _text(self, name: str, value: Any) -> str:
        is_json = isinstance(self._own[name].columns[0].type, JSON)
        return typed_values.text_for(as_json_value(value), self._annotation(name), is_json=is_json)

    def _why_not(self, name: str) -> str | None:
        if name not in self._own:
            if name in self._mapper.column_attrs:
                return "the library keeps it"
            editable = ", ".join(each for each in self._own if not self._why_not(each)) or "none"
            return f"{self._mapper.class_.__name__} has no such column. Those that can be are: {editable}"
        columns = self._own[name].columns
        if not isinstance(columns[0], Column) or columns[0].computed is not None:
            return "the database computes it"
        if any(each is key for each in columns for key in self._mapper.primary_key):
            return "it is part of the saga's key"
        return "it says which class the row is" if columns[0] is self._mapper.polymorphic_on else None

    def _annotation(self, name: str) -> Any:
        """The column's type says what it holds, unless it is JSON or the application's own."""
        column_type = self._own[name].columns[0].type
        if isinstance(column_type, JSON) or is_custom(column_type):
            if (declared := _declared(self._mapper.class_, name)) is not None:
                return declared
            if isinstance(column_type, TypeDecorator) and (value := self._row.__dict__.get(name)) is not None:
                return type(value)
        with suppress(NotImplementedError):
            if isinstance(column_type, ARRAY) and (column_type.dimensions or 1) == 1:
                return list[column_type.item_type.python_type]  # type: ignore[name-defined]
            if not isinstance(column_type, JSON):
                return _underlying(column_type).python_type
        return Any if isinstance(column_type, JSON) else str


class DocumentEditor:
    def __init__(self, store: DocumentStore, row: Any) -> None:
        self._store, self._row, self._document = store, row, store.state_of(row)
        self._fields = type(self._document).model_fields

    def names_in(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """By field, though one may be given by its alias."""
        by_alias = {field.alias: name for name, field in self._fields.items()}
        found = {name if name in self._fields else by_alias.get(name, name): value for name, value in changes.items()}
        for name in found.keys() - self.values().keys():
            raise MessageError(
                f"{name!r:.120} cannot be edited: {self._store.cls.__name__} has no such field. "
                f"It has: {', '.join(self.values()) or 'none'}. Nothing was changed."
            )
        return found

    def values(self) -> dict[str, Any]:
        return deepcopy(dict(self._document))

    def texts(self) -> dict[str, str]:
        return {
            name: typed_values.text_for(as_json_value(value), self._annotation(name), is_json=False)
            for name, value in self.values().items()
        }

    def set(self, changes: Mapping[str, Any]) -> None:
        document, values = self._document, {}
        for name, given in changes.items():
            with _refusing(name, given):
                values[name] = typed_values.read(given, self._annotation(name))
        # First all at once, so that a rule about two fields is never asked about half of the change.
        vars(document).update({name: value for name, value in values.items() if name in self._fields})
        for name, value in values.items():
            with _refusing(name, changes[name]):
                document.__pydantic_validator__.validate_assignment(document, name, value)
        self._store.write_back(self._row, self._store.body_of(document))

    def reload(self, session: Session) -> None:
        self._document = self._store.state_of(self._row)

    def _annotation(self, name: str) -> Any:
        return self._fields[name].annotation if name in self._fields else Any


def editor_of(store: StateStore, row: Any, unreadable: Mapping[str, str | None]) -> RowEditor | DocumentEditor:
    return DocumentEditor(store, row) if isinstance(store, DocumentStore) else RowEditor(store, row, unreadable)


def _underlying(column_type: TypeEngine[Any]) -> TypeEngine[Any]:
    """`Interval` decorates a `DateTime`, but takes durations."""
    return column_type if isinstance(column_type, Interval) else getattr(column_type, "impl_instance", column_type)


@contextmanager
def _refusing(name: str, given: object) -> Iterator[None]:
    """The application's validators may raise anything."""
    try:
        yield
    except Exception as error:
        why = typed_values.problem_in(error) if isinstance(error, ValidationError) else str(error) or repr(error)
        why = why.removeprefix(f"{name}: ").rstrip(".")
        raise MessageError(f"{name} cannot be set to {given!r:.80}: {why}. Nothing was changed.") from error


def _declared(cls: type, name: str) -> Any:
    """What `Mapped[...]` holds for this attribute; None if it has no annotation that can be read."""
    for owner in cls.__mro__:
        with suppress(Exception):
            annotation = owner.__annotations__[name]
            if isinstance(annotation, str):
                annotation = eval(annotation, vars(sys.modules[owner.__module__]))
            origin: object = get_origin(annotation)
            if origin is Mapped and not isinstance(held := get_args(annotation)[0], ForwardRef):
                return held
    return None
