"""Loading and locking the rows that hold sagas' states."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from sqlalchemy import ARRAY, Column, ColumnElement, Executable, any_, bindparam, literal_column, select, tuple_
from sqlalchemy.orm import Mapper, Session
from sqlalchemy.orm.attributes import instance_state

from relayer_sagas.storage.postgres.fast.updates import element_type
from relayer_sagas.storage.types import is_custom

Identity = tuple[Any, ...]

_REFRESH = {"populate_existing": True}


def load(session: Session, mapper: Mapper[Any], identity: Identity, *, refresh: bool = False) -> Any:
    # Session.get() builds its statement anew each time, which costs about as much as running it.
    result = session.execute(_load(mapper), key_values(identity), execution_options=_REFRESH if refresh else {})
    return result.unique().scalar_one_or_none()


def load_many(
    session: Session, mapper: Mapper[Any], identities: Sequence[Identity], is_postgres: bool
) -> Sequence[Any]:
    if is_postgres and (statement := _load_by_array(mapper)) is not None:
        return session.scalars(statement, {"keys": [key for (key,) in identities]}).unique().all()
    return session.scalars(select(mapper).where(_among(mapper, identities))).unique().all()


def can_restore(session: Session, mapper: Mapper[Any]) -> bool:
    """Whether the ORM would load this class by filling in its columns, with nothing listening."""
    is_observed = session.dispatch.do_orm_execute or session.dispatch.loaded_as_persistent
    return bool(plain_columns(mapper)) and not (is_observed or mapper.class_manager.dispatch.load)


def restore(session: Session, mapper: Mapper[Any], values: Sequence[Any]) -> Any:
    """The object for an outer join's `plain_columns`, in a session that does not hold it yet; None for no row."""
    attributes = dict(zip(plain_columns(mapper), values, strict=True))
    identity = tuple([attributes[name] for name in _key_attributes(mapper)])
    if identity[0] is None:
        return None
    row = mapper.class_manager.new_instance()
    row.__dict__.update(attributes)
    instance = instance_state(row)
    instance.key, instance.session_id = mapper.identity_key_from_primary_key(identity), session.hash_key
    session.identity_map.add(instance)
    return row


def plain_columns(mapper: Mapper[Any]) -> dict[str, Column[Any]]:
    """Each attribute's column; none unless the class is nothing but columns of one table, all loaded at once."""
    return _plain_columns(mapper, len(mapper.attrs))  # a backref or a column may be added to a class at any time


@lru_cache(maxsize=512)
def _plain_columns(mapper: Mapper[Any], count: int) -> dict[str, Column[Any]]:
    columns = {
        each.key: each.columns[0] for each in mapper.column_attrs if len(each.columns) == 1 and not each.deferred
    }
    own = {name: c for name, c in columns.items() if isinstance(c, Column) and c.table is mapper.local_table}
    is_plain = len(own) == count and not (
        mapper.inherits or mapper.polymorphic_map or mapper.polymorphic_on is not None
    )
    # For a missing row an outer join gives NULLs, which the type of a NOT NULL column need not be able to read.
    return own if is_plain and not any(is_custom(column.type) for column in own.values()) else {}


@lru_cache(maxsize=512)
def _key_attributes(mapper: Mapper[Any]) -> list[str]:
    return [mapper.get_property_by_column(column).key for column in mapper.primary_key]


def lock(session: Session, mapper: Mapper[Any], identity: Identity) -> None:
    """In a statement of its own: one that also loaded would return the row as it is after the wait for the lock,
    but its joined children as they were before."""
    session.execute(_lock(mapper), key_values(identity), bind_arguments={"mapper": mapper})


def lock_many(session: Session, mapper: Mapper[Any], identities: Sequence[Identity]) -> None:
    locking = select(*mapper.primary_key).where(_among(mapper, identities)).order_by(*mapper.primary_key)
    session.execute(locking.with_for_update(key_share=True), bind_arguments={"mapper": mapper})


def key_values(identity: Identity) -> dict[str, Any]:
    return {f"key_{index}": value for index, value in enumerate(identity)}


def is_identified(mapper: Mapper[Any]) -> list[ColumnElement[bool]]:
    return [column == bindparam(f"key_{index}") for index, column in enumerate(mapper.primary_key)]


def _among(mapper: Mapper[Any], identities: Sequence[Identity]) -> ColumnElement[bool]:
    if len(mapper.primary_key) == 1:
        return mapper.primary_key[0].in_([identity[0] for identity in identities])
    return tuple_(*mapper.primary_key).in_(identities)


@lru_cache(maxsize=512)
def _load(mapper: Mapper[Any]) -> Executable:
    return select(mapper).where(*is_identified(mapper))


@lru_cache(maxsize=512)
def _load_by_array(mapper: Mapper[Any]) -> Executable | None:
    """One parameter for any number of keys, so that the driver parses it and the server plans it only once."""
    key, *others = mapper.primary_key
    if others or (element := element_type(key.type)) is None:
        return None
    return select(mapper).where(key == any_(bindparam("keys", type_=ARRAY(element, dimensions=1))))


@lru_cache(maxsize=512)
def _lock(mapper: Mapper[Any]) -> Executable:
    # FOR NO KEY UPDATE is what an UPDATE takes; it does not wait for those who only insert a child row.
    return select(literal_column("1")).where(*is_identified(mapper)).with_for_update(key_share=True)
