"""Taking a delivery's flush from its session."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from sqlalchemy import Dialect
from sqlalchemy.orm import Session
from sqlalchemy.orm.attributes import instance_state

from relayer_sagas.storage.fast import eligibility, rows
from relayer_sagas.storage.fast.rows import RowWrite, Shape
from relayer_sagas.storage.state import observers


def take(
    session: Session,
    states: Collection[Any],
    kind: type[Shape],
    dialect: Dialect,
    of_tables: Callable[[Sequence[Shape]], str | None],
) -> list[RowWrite] | None:
    """The whole of an unobserved session's flush: one of these states, and any new rows. None leaves it untouched."""
    identity_map, new = session.identity_map, session._new
    changed = identity_map._modified
    if session._deleted or len(changed) > 1 or not (changed or new):
        return None
    own = [each for each in map(instance_state, states) if each in changed or each in new]
    if len(own) > 1 or not changed.issubset(own):
        return None
    instances = own if len(own) == len(changed) + len(new) else [*own, *(each for each in new if each not in own)]
    shapes = []
    for instance in instances:
        mapper = instance.manager.mapper
        if eligibility.of_object(mapper, instance, identity_map):
            return None
        shape = rows.shape_for(kind, mapper, instance)
        if shape is None or eligibility.of_shape(shape, dialect):
            return None
        shapes.append(shape)
    if of_tables(shapes):
        return None
    return [RowWrite(session, instance, shape) for instance, shape in zip(instances, shapes, strict=True)]


def holds_plain_values(write: RowWrite) -> bool:
    """Whether converting its values later gives the same: no code of the application's does it, and none can change."""
    is_unchanging = (isinstance(each, observers.UNCHANGING) for each in write.values.values())
    return not write.shape.has_custom_types and all(is_unchanging)
