"""Loading a state as extra columns of another query, and making its object by hand."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from sqlalchemy import Select, and_
from sqlalchemy.orm import Mapper, Session
from sqlalchemy.orm.attributes import instance_state

from relayer_sagas.storage.state.states import is_identified


@lru_cache(maxsize=512)
def joined(query: Select[Any], mapper: Mapper[Any], attributes: int) -> Select[Any]:
    """The query, then the columns of the state of `key_values`. `attributes` counts them, since they can grow."""
    query = query.outerjoin(mapper.local_table, and_(*is_identified(mapper)))
    return query.add_columns(*(each.columns[0] for each in mapper.column_attrs))


def restore(session: Session, mapper: Mapper[Any], values: Sequence[Any]) -> Any:
    """The object for those columns, in a session that does not hold it yet; None for no row."""
    names, key_names = _names(mapper, len(values))
    attributes = dict(zip(names, values, strict=True))
    identity = tuple([attributes[name] for name in key_names])
    if identity[0] is None:
        return None
    row = mapper.class_manager.new_instance()
    row.__dict__.update(attributes)
    instance = instance_state(row)
    instance.key, instance.session_id = mapper.identity_key_from_primary_key(identity), session.hash_key
    session.identity_map.add(instance)
    return row


@lru_cache(maxsize=512)
def _names(mapper: Mapper[Any], attributes: int) -> tuple[list[str], list[str]]:
    key_names = [mapper.get_property_by_column(column).key for column in mapper.primary_key]
    return [each.key for each in mapper.column_attrs], key_names
