"""Showing a new state its Python-side defaults, which the ORM applies only as it inserts.

Flushing for them would cost the first message a version. To the ORM and to listeners they must still be defaults, so
they pass no validator, and one that the saga left alone is unset again while listeners may fill it.
"""

import threading
from copy import deepcopy
from typing import Any

from sqlalchemy import Column, event
from sqlalchemy.orm import InstanceState, Mapper, Session
from sqlalchemy.orm.attributes import instance_state
from sqlalchemy.orm.base import NO_VALUE

from relayer_sagas.storage.compat import coerce_mutables, takes_context
from relayer_sagas.storage.state import observers

_SHOWN, _HIDDEN = "relayer_shown_defaults", "relayer_hidden_defaults"
_OURS = ("saga_status", "saga_updated_at")
_lock = threading.Lock()


def defaults_of(mapper: Mapper[Any]) -> list[tuple[str, Column[Any]]]:
    """One that reads the INSERT's context, or is SQL, has to wait for the INSERT."""
    found = []
    for name, column in mapper.columns.items():
        default: Any = column.default if isinstance(column, Column) and name not in _OURS else None
        if default is not None and (default.is_scalar or (default.is_callable and not takes_context(default))):
            found.append((name, column))
    return found


def show(state: Any, defaults: list[tuple[str, Column[Any]]]) -> None:
    instance, values, shown = instance_state(state), state.__dict__, {}
    for name, column in defaults:
        if values.get(name) is None and not (name in values and column.type.should_evaluate_none):
            default: Any = column.default
            was_given = name in values
            values[name] = deepcopy(default.arg) if default.is_scalar else default.arg(None)
            coerce_mutables(instance, [name])
            instance.committed_state.pop(name, None)
            if not column.primary_key:  # the saga is already known by it
                shown[name] = repr(values[name]), was_given
    if shown:
        instance.info[_SHOWN] = shown


def before_flush(instance: InstanceState[Any], session: Session) -> None:
    """For a state that is about to be inserted."""
    shown = instance.info.pop(_SHOWN, None)
    if not shown or not (observers.of_saving(instance.mapper) or observers.of_session(session)):
        return
    hidden = instance.info[_HIDDEN] = {}
    for name, (text, was_given) in shown.items():
        if name in instance.committed_state:
            instance.committed_state[name] = NO_VALUE  # its history has no earlier value
        elif repr(instance.dict.get(name)) == text:
            hidden[name] = instance.dict.pop(name)
            if was_given:
                instance.dict[name], instance.committed_state[name] = None, NO_VALUE
    listen_last(instance.mapper)


def listen_last(mapper: Mapper[Any]) -> None:
    """Have what `before_flush` hid put back after the application's own `before_insert` listeners."""
    with _lock:
        listeners = list(mapper.dispatch.before_insert)
        if listeners[-1:] != [_put_back]:
            if _put_back in listeners:
                event.remove(mapper, "before_insert", _put_back)
            event.listen(mapper, "before_insert", _put_back, raw=True, retval=True)


@observers.passive
def _put_back(mapper: object, connection: object, instance: InstanceState[Any]) -> None:
    for name, value in instance.info.pop(_HIDDEN, {}).items():
        if instance.dict.get(name) is None:
            instance.dict[name] = value
            if name in instance.committed_state:  # a default is no change in an attribute's history
                instance.committed_state[name] = value
