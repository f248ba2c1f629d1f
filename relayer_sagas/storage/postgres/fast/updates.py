"""Saving states without the ORM's flush, where that could do nothing but issue the same INSERT or UPDATE."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection, Insert, Update, bindparam, func, insert, select, update
from sqlalchemy.orm import InstanceState
from sqlalchemy.orm.attributes import instance_state
from sqlalchemy.orm.base import NO_VALUE
from sqlalchemy.orm.exc import StaleDataError

from relayer_sagas.storage.postgres.arrays import element_type
from relayer_sagas.storage.records import StateShape, StateWrite


class Mergeable:
    """One state's statement, to be sent as part of another."""

    def __init__(self, write: StateWrite) -> None:
        self.statement = _update_one(write.shape)
        self.values = _parameters(write.values)
        self._shape = write.shape

    def require_saved(self, count: int) -> None:
        _require_updated(self._shape, 1, count)


def take(row: Any, version_attribute: str) -> StateWrite | None:
    """Turn an eligible row into its statement and mark it as saved. None if it has not changed."""
    instance, current = instance_state(row), row.__dict__
    mapper = instance.mapper
    if instance.pending:
        return _take_insert(instance, version_attribute)
    attributes = [
        name
        for name, old in instance.committed_state.items()
        if old is NO_VALUE or mapper.columns[name].type.compare_values(old, current[name]) is not True
    ]
    if not attributes:
        return None
    loaded = current[version_attribute]
    current[version_attribute] = mapper.version_id_generator(loaded)  # type: ignore[misc,operator]
    instance._commit_all(current, instance.session.identity_map if instance.session else None)
    shape = StateShape(mapper, (*attributes, version_attribute))
    return StateWrite(shape, [*(current[name] for name in shape.attributes), *instance.identity, loaded])  # type: ignore[misc]


def _take_insert(instance: InstanceState[Any], version_attribute: str) -> StateWrite:
    mapper, current = instance.mapper, instance.dict
    given = {
        name: current[name]
        for name, column in mapper.columns.items()
        if current.get(name) is not None or (name in current and column.type.should_evaluate_none)
    }
    given[version_attribute] = mapper.version_id_generator(None)  # type: ignore[misc,operator]
    current.update(dict.fromkeys(mapper.columns.keys()) | given)
    instance.session._register_persistent({instance})  # type: ignore[union-attr]
    return StateWrite(StateShape(mapper, tuple(given), is_insert=True), list(given.values()))


def _parameters(values: Sequence[Any]) -> dict[str, Any]:
    return {f"relayer_{index}": value for index, value in enumerate(values)}


def write_all(connection: Connection, updates: Sequence[StateWrite]) -> None:
    by_shape = defaultdict(list)
    for each in updates:
        by_shape[each.shape].append(each)
    for shape, group in by_shape.items():
        if (together := _update_many(shape)) is not None and len(group) > 1:
            arrays = [list(column) for column in zip(*(each.values for each in group), strict=True)]
            count = connection.execute(together, _parameters(arrays)).rowcount
        else:
            count = sum(connection.execute(_update_one(shape), _parameters(each.values)).rowcount for each in group)
        _require_updated(shape, len(group), count)


def _require_updated(shape: StateShape, expected: int, count: int) -> None:
    if count != expected and not shape.is_insert:
        name = shape.mapper.class_.__name__
        raise StaleDataError(
            f"Another transaction changed {expected - count} of {expected} {name} since it was loaded."
        )


@lru_cache(maxsize=1024)
def _update_one(shape: StateShape) -> Insert | Update:
    columns = _columns(shape)
    values = [bindparam(f"relayer_{index}", type_=column.type) for index, column in enumerate(columns)]
    table: Any = shape.mapper.local_table
    return insert(table).values(dict(zip(columns, values, strict=True))) if shape.is_insert else _update(shape, values)


@lru_cache(maxsize=1024)
def _update_many(shape: StateShape) -> Insert | Update | None:
    arrays = []
    for index, column in enumerate(_columns(shape)):
        if (element := element_type(column.type)) is None:
            return None
        arrays.append(bindparam(f"relayer_{index}", type_=sa.ARRAY(element, dimensions=1)))
    names = [f"value_{index}" for index in range(len(arrays))]
    given = func.unnest(*arrays).table_valued(*names).render_derived(name="relayer_given")
    if shape.is_insert:
        table: Any = shape.mapper.local_table
        return insert(table).from_select(_columns(shape), select(given))
    statement = _update(shape, list(given.c))
    # Said twice, so that no plan can read the whole table to join it.
    return statement.where(shape.mapper.primary_key[0] == sa.any_(arrays[len(shape.attributes)]))


def _update(shape: StateShape, values: Sequence[Any]) -> Update:
    pairs, count = list(zip(_columns(shape), values, strict=True)), len(shape.attributes)
    table: Any = shape.mapper.local_table
    return update(table).values(dict(pairs[:count])).where(*(column == value for column, value in pairs[count:]))


def _columns(shape: StateShape) -> list[Any]:
    mapper = shape.mapper
    columns = [mapper.columns[name] for name in shape.attributes]
    return columns if shape.is_insert else [*columns, *mapper.primary_key, mapper.version_id_col]
