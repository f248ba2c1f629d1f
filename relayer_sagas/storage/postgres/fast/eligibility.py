"""What may take a fast path. Each function returns why not, or None."""

import os
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import InstanceState, Mapper, Session
from sqlalchemy.orm.attributes import instance_state
from sqlalchemy.orm.base import NO_VALUE

from relayer_sagas.storage.types import is_custom

TESTED_SQLALCHEMY = ("2.0.", "2.1.")

_HARMLESS_OPTIONS = {"isolation_level"}
_SESSION_METHODS = frozenset(name for name, member in vars(Session).items() if callable(member)) - {"__init__"}


def of_process() -> str | None:
    if os.environ.get("RELAYER_FAST_PATHS", "").strip() == "0":
        return "RELAYER_FAST_PATHS is 0"
    if not sa.__version__.startswith(TESTED_SQLALCHEMY):
        return f"they were not tested on SQLAlchemy {sa.__version__}"
    return None


def of_connection(connection: sa.Connection) -> str | None:
    if connection._has_events or connection.engine._has_events or connection.dialect.dispatch.do_execute:
        return "the engine has listeners"
    if connection._echo:
        return "the engine logs its statements"
    if not connection._execution_options.keys() <= _HARMLESS_OPTIONS:
        return "the engine has execution options"
    if not connection.in_transaction() or connection.invalidated or connection._nested_transaction:
        return "the connection is not in a plain transaction"
    return None


def of_loading(session: Session, mapper: Mapper[Any]) -> str | None:
    """The ORM must load this class by filling in its columns, with nothing listening."""
    if session.dispatch.do_orm_execute or session.dispatch.loaded_as_persistent:
        return "the session has listeners for loading"
    if mapper.class_manager.dispatch.load:
        return "the state has a reconstructor or a listener for loading"
    cls: type = type(session)
    # A backref or a column may be added to a class at any time.
    return _of_session_class(cls) or _of_loaded_class(mapper, len(mapper.attrs))


def of_flush(session: Session, states: Iterable[Any]) -> str | None:
    """A flush must have nothing to do but save these states."""
    dispatch = session.dispatch
    if dispatch.before_flush or dispatch.after_flush or dispatch.after_flush_postexec:
        return "the session has listeners for flushing"
    tracked = set(map(instance_state, states))
    if session._deleted or not tracked.issuperset(session._new) or not tracked >= session.identity_map._modified:
        return "other rows have changed"
    cls: type = type(session)
    return _of_session_class(cls)


def of_saving(row: Any, version_attribute: str) -> str | None:
    """A flush must do nothing for this state but issue one INSERT or UPDATE of the values that it holds."""
    instance = instance_state(row)
    if reason := _of_saved_class(instance.mapper):
        return reason
    return _of_insert(instance, version_attribute) if instance.pending else _of_update(instance)


def _of_insert(instance: InstanceState[Any], version_attribute: str) -> str | None:
    mapper, session, current = instance.mapper, instance.session, instance.dict
    if mapper.dispatch.before_insert or mapper.dispatch.after_insert:
        return "the state has listeners for inserting"
    if session is None or session.dispatch.pending_to_persistent:
        return "the session has listeners for inserting"
    if version_attribute in current:
        return "the new state was given a version"
    for name, column in mapper.columns.items():
        value = current.get(name)
        if _is_sql(value):
            return f"{name} is a SQL expression"
        is_omitted = value is None and not (name in current and column.type.should_evaluate_none)
        has_default = column.default is not None or column.server_default is not None or column.primary_key
        if is_omitted and has_default and name != version_attribute:
            return f"{name} is left to its default"
    if mapper.identity_key_from_instance(instance.obj()) in session.identity_map:
        return "the session holds another state with its key"
    return None


def _of_update(instance: InstanceState[Any]) -> str | None:
    mapper, current = instance.mapper, instance.dict
    if instance.key is None:
        return "the state is in no session"
    if mapper.dispatch.before_update or mapper.dispatch.after_update:
        return "the state has listeners for updating"
    settable = _settable(mapper)
    for name in instance.committed_state:
        value = current.get(name, NO_VALUE)
        if name not in settable or value is NO_VALUE or _is_sql(value):
            return f"{name} was not given a plain value"
    return None


@lru_cache(maxsize=512)
def _of_session_class(cls: type) -> str | None:
    for base in cls.__mro__[: cls.__mro__.index(Session)]:
        overridden = vars(base).keys() & _SESSION_METHODS
        if overridden and not base.__module__.startswith("relayer_sagas."):
            return f"{base.__name__} overrides Session.{min(overridden)}"
    return None


@lru_cache(maxsize=512)
def _of_loaded_class(mapper: Mapper[Any], attributes: int) -> str | None:
    if mapper.inherits or mapper.polymorphic_map or mapper.polymorphic_on is not None:
        return "the state has mapped inheritance"
    if len(mapper.column_attrs) != attributes:
        return "the state has attributes that are not columns"
    for each in mapper.column_attrs:
        if each.deferred or len(each.columns) != 1 or not _is_own_column(mapper, each.columns[0]):
            return f"{each.key} is deferred or computed"
        # For a missing row an outer join gives NULLs, which the type of a NOT NULL column need not be able to read.
        if is_custom(each.columns[0].type):
            return f"{each.key} has a custom type"
    return None


@lru_cache(maxsize=512)
def _of_saved_class(mapper: Mapper[Any]) -> str | None:
    table = mapper.local_table
    if mapper.inherits is not None:
        return "the state has mapped inheritance"
    if mapper.relationships:
        return "the state has relationships"
    if not callable(mapper.version_id_generator):
        return "the database makes the state's version"
    if not all(_is_own_column(mapper, column) for column in mapper.columns):
        return "the state has a computed attribute"
    if any(column.onupdate or column.server_onupdate for column in table.columns):
        return "a column has onupdate"
    if len(mapper.columns) != len(table.columns):
        return "a column is not mapped, and may have a default"
    return None


@lru_cache(maxsize=512)
def _settable(mapper: Mapper[Any]) -> frozenset[str]:
    fixed = {*mapper.primary_key, mapper.version_id_col}
    return frozenset(name for name, column in mapper.columns.items() if column not in fixed)


def _is_own_column(mapper: Mapper[Any], column: object) -> bool:
    return isinstance(column, sa.Column) and column.table is mapper.local_table


def _is_sql(value: object) -> bool:
    return isinstance(value, sa.ClauseElement) or hasattr(value, "__clause_element__")
