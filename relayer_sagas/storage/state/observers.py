"""Whether the application's own code could notice how a session or a mapped class is loaded and saved."""

from collections.abc import Callable, Iterable
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from operator import attrgetter
from types import NoneType
from typing import Any, TypeVar
from uuid import UUID

from sqlalchemy import Column
from sqlalchemy.orm import InstanceState, Mapper, Session, SessionEvents
from sqlalchemy.sql import functions

from relayer_sagas.storage import compat
from relayer_sagas.storage.types import is_custom

F = TypeVar("F", bound=Callable[..., Any])

_SESSION_EVENTS = attrgetter(*(name for name in vars(SessionEvents) if not name.startswith(("_", "dispatch"))))
_SESSION_METHODS = frozenset(name for name, member in vars(Session).items() if callable(member))
_KNOWN_SESSIONS = ("relayer_sagas.", "flask_sqlalchemy.")  # the second only chooses an engine
_FLUSH_EVENTS = attrgetter("before_insert", "after_insert", "before_update", "after_update")
UNCHANGING = (NoneType, int, float, str, bytes, Decimal, UUID, date, time, timedelta, Enum)
_CLOCKS = (functions.now, functions.current_timestamp)
_LOADED_ON_USE = ("select", True, "raise", "raise_on_sql", "dynamic", "write_only")


def passive(listener: F) -> F:
    """Mark a listener of the library's own as one that need not be called when a shortcut is taken."""
    listener.relayer_is_passive = True  # type: ignore[attr-defined]
    return listener


def _has_active(events: Iterable[Iterable[object]]) -> bool:
    return not all(hasattr(each, "relayer_is_passive") for event in events for each in event)


def of_session(session: Session) -> str | None:
    """What watches this session, if anything does."""
    if compat.may_have_listeners(events := _SESSION_EVENTS(session.dispatch)) and _has_active(events):
        return "the session has event listeners"
    if getattr(session, "execution_options", None):  # from SQLAlchemy 2.1
        return "the session has execution options"
    cls: type = type(session)
    return _of_session_class(cls)


def of_saving(mapper: Mapper[Any]) -> str | None:
    if compat.may_have_listeners(events := _FLUSH_EVENTS(mapper.dispatch)) and _has_active(events):
        return f"{mapper.class_.__name__} has listeners for inserting or updating"
    return None


def of_loading(mapper: Mapper[Any]) -> str | None:
    """Why loading an object of this class early would differ from loading it in its turn, if its row is the same."""
    for each in mapper.self_and_descendants:
        if each.class_manager.dispatch.load:
            return f"{each.class_.__name__} has a reconstructor, a composite or a listener for loading"
        if reason := _reads_other_rows(each, len(each.attrs)):  # a backref or a column may be added at any time
            return reason
    return None


def is_self_contained(instance: InstanceState[Any]) -> bool:
    """Whether its statement will be the same in a later flush that it shares with others of its class.

    No code of the application's may make or convert a value, no value may change meanwhile, and the ORM must not
    merge it into an INSERT of many rows, whose casts differ.
    """
    mapper, values, is_new = instance.mapper, instance.dict, instance.key is None
    if has_custom_types(mapper) or (is_new and len(mapper.tables) > 1):
        return False
    for name in values.keys() & mapper.attrs.keys() if is_new else instance.committed_state:
        if name not in mapper.columns or not isinstance(values.get(name), UNCHANGING):
            return False
    for name, column in mapper.columns.items():
        is_given = values.get(name) is not None if is_new else name in instance.committed_state
        if is_given or not isinstance(column, Column):
            continue
        default: Any = column.default if is_new else column.onupdate
        if default is not None and not (default.is_scalar or isinstance(getattr(default, "arg", None), _CLOCKS)):
            return False
        if (
            is_new
            and (default is not None or column.server_default is not None)
            and column is not mapper.version_id_col
        ):
            return False
    return not is_new or callable(mapper.version_id_generator)


@lru_cache(maxsize=512)
def has_custom_types(mapper: Mapper[Any]) -> bool:
    return any(is_custom(column.type) for each in mapper.self_and_descendants for column in each.columns)


@lru_cache(maxsize=512)
def _of_session_class(cls: type) -> str | None:
    for base in cls.__mro__[: cls.__mro__.index(Session)]:
        overridden = vars(base).keys() & _SESSION_METHODS
        if overridden and not base.__module__.startswith(_KNOWN_SESSIONS):
            return f"{base.__name__} overrides Session.{min(overridden)}"
    return None


@lru_cache(maxsize=512)
def _reads_other_rows(mapper: Mapper[Any], attributes: int) -> str | None:
    for relationship in mapper.relationships:
        if relationship.lazy not in _LOADED_ON_USE:
            return f"{relationship} is loaded with its parent"
    for attribute in mapper.column_attrs:
        if not attribute.deferred and not all(isinstance(column, Column) for column in attribute.columns):
            return f"{attribute} is a SQL expression"
    return None
