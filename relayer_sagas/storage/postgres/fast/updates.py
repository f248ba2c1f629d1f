"""Saving states without the ORM's flush, where that could do nothing but issue the same INSERT or UPDATE."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection, Insert, Update, bindparam, func, insert, select, update
from sqlalchemy.orm import InstanceState, Mapper, Session
from sqlalchemy.orm.attributes import instance_state
from sqlalchemy.orm.base import NO_VALUE
from sqlalchemy.orm.exc import StaleDataError
from sqlalchemy.types import TypeEngine

from relayer_sagas.storage.types import IDENTIFIER, UtcDateTime


class Shape(NamedTuple):
    """Which attributes of which class a statement sets, the version last."""

    mapper: Mapper[Any]
    attributes: tuple[str, ...]
    is_insert: bool = False


@dataclass(slots=True)
class StateUpdate:
    shape: Shape
    values: list[Any]  # the attributes'; for an UPDATE, then the primary key's and the version that was loaded

    def parameters(self) -> dict[str, Any]:
        return {f"relayer_{index}": value for index, value in enumerate(self.values)}


def has_plain_flush(session: Session) -> bool:
    dispatch = session.dispatch
    return not (dispatch.before_flush or dispatch.after_flush or dispatch.after_flush_postexec)


def take_update(row: Any, version_attribute: str) -> StateUpdate | None:
    """Turn a new or changed row into its statement and mark it as saved; or return None, and leave it to the flush."""
    instance, current = instance_state(row), row.__dict__
    mapper = instance.mapper
    settable = _settable(mapper)
    if settable and instance.pending:
        return _take_insert(instance, version_attribute)
    if not settable or instance.key is None or mapper.dispatch.before_update or mapper.dispatch.after_update:
        return None
    attributes, values = [], []
    for name, old in instance.committed_state.items():
        value = current.get(name, NO_VALUE)
        if name not in settable or value is NO_VALUE or _is_sql(value):
            return None
        if old is NO_VALUE or settable[name].compare_values(old, value) is not True:
            attributes.append(name)
            values.append(value)
    if not attributes:
        return None
    loaded = current[version_attribute]
    current[version_attribute] = mapper.version_id_generator(loaded)  # type: ignore[misc,operator]
    instance._commit_all(current, instance.session.identity_map if instance.session else None)
    shape = Shape(mapper, (*attributes, version_attribute))
    return StateUpdate(shape, [*values, current[version_attribute], *instance.key[1], loaded])


def _take_insert(instance: InstanceState[Any], version_attribute: str) -> StateUpdate | None:
    mapper, session, current = instance.mapper, instance.session, instance.dict
    if mapper.dispatch.before_insert or mapper.dispatch.after_insert or version_attribute in current:
        return None
    if session is None or session.dispatch.pending_to_persistent:
        return None
    given, omitted = {}, []
    for name, column in mapper.columns.items():
        value = current.get(name)
        if _is_sql(value):
            return None
        if value is not None or (name in current and column.type.should_evaluate_none):
            given[name] = value
        elif name != version_attribute:
            if column.default is not None or column.server_default is not None or column.primary_key:
                return None
            omitted.append(name)
    if mapper.identity_key_from_instance(instance.obj()) in session.identity_map:
        return None
    given[version_attribute] = current[version_attribute] = mapper.version_id_generator(None)  # type: ignore[misc,operator]
    current.update(dict.fromkeys(omitted))
    session._register_persistent({instance})
    return StateUpdate(Shape(mapper, tuple(given), is_insert=True), list(given.values()))


def _is_sql(value: object) -> bool:
    return isinstance(value, sa.ClauseElement) or hasattr(value, "__clause_element__")


def update_all(connection: Connection, updates: Sequence[StateUpdate]) -> None:
    by_shape = defaultdict(list)
    for each in updates:
        by_shape[each.shape].append(each)
    for shape, group in by_shape.items():
        if (together := _update_many(shape)) is not None and len(group) > 1:
            arrays = StateUpdate(shape, [list(column) for column in zip(*(each.values for each in group), strict=True)])
            count = connection.execute(together, arrays.parameters()).rowcount
        else:
            count = sum(connection.execute(update_one(shape), each.parameters()).rowcount for each in group)
        require_updated(shape, len(group), count)


def require_updated(shape: Shape, expected: int, count: int) -> None:
    if count != expected and not shape.is_insert:
        name = shape.mapper.class_.__name__
        raise StaleDataError(
            f"Another transaction changed {expected - count} of {expected} {name} since it was loaded."
        )


@lru_cache(maxsize=1024)
def update_one(shape: Shape) -> Insert | Update:
    columns = _columns(shape)
    values = [bindparam(f"relayer_{index}", type_=column.type) for index, column in enumerate(columns)]
    table: Any = shape.mapper.local_table
    return insert(table).values(dict(zip(columns, values, strict=True))) if shape.is_insert else _update(shape, values)


@lru_cache(maxsize=1024)
def _update_many(shape: Shape) -> Insert | Update | None:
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


def _update(shape: Shape, values: Sequence[Any]) -> Update:
    pairs, count = list(zip(_columns(shape), values, strict=True)), len(shape.attributes)
    table: Any = shape.mapper.local_table
    return update(table).values(dict(pairs[:count])).where(*(column == value for column, value in pairs[count:]))


def _columns(shape: Shape) -> list[Any]:
    mapper = shape.mapper
    columns = [mapper.columns[name] for name in shape.attributes]
    return columns if shape.is_insert else [*columns, *mapper.primary_key, mapper.version_id_col]


def element_type(column_type: TypeEngine[Any]) -> TypeEngine[Any] | None:
    """The type of an array that carries such values unchanged. It has no length: a cast would cut them to it."""
    kind = type(column_type)
    if kind in (sa.String, sa.Text, sa.Unicode, sa.UnicodeText, sa.VARCHAR, sa.TEXT):
        return sa.Text() if column_type._variant_mapping.keys() <= {"sqlite"} or column_type is IDENTIFIER else None
    is_exact = kind in (sa.Integer, sa.BigInteger, sa.SmallInteger, sa.Boolean, sa.Date, sa.DateTime, sa.Uuid, sa.UUID)
    is_exact = is_exact or kind in (sa.Numeric, sa.Float, sa.Double, sa.LargeBinary, UtcDateTime)
    if isinstance(column_type, sa.Enum) and not column_type.native_enum:
        is_exact = column_type.enum_class is not None
    return column_type if is_exact and column_type._variant_mapping.keys() <= {"sqlite"} else None


@lru_cache(maxsize=512)
def _settable(mapper: Mapper[Any]) -> dict[str, TypeEngine[Any]]:
    """The attributes that a plain UPDATE can set; none if saving this class takes more than that."""
    table = mapper.local_table
    is_plain = (
        mapper.inherits is None
        and not mapper.relationships
        and callable(mapper.version_id_generator)
        and all(isinstance(column, sa.Column) and column.table is table for column in mapper.columns)
        and not any(column.onupdate or column.server_onupdate for column in table.columns)
        and len(mapper.columns) == len(table.columns)  # an unmapped column may have a default
    )
    fixed = {*mapper.primary_key, mapper.version_id_col}
    return {name: column.type for name, column in mapper.columns.items() if is_plain and column not in fixed}
