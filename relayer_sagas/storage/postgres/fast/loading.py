"""Loading a state as extra columns of another query, and making its object by hand."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from sqlalchemy import Select, and_
from sqlalchemy.orm import Mapper
from sqlalchemy.orm.attributes import instance_state

from relayer_sagas.storage.state.states import is_identified


class Joined:
    """A query of one row, then the columns of the state of `key_values`, which are all NULL if there is none."""

    def __init__(self, query: Select[Any], mapper: Mapper[Any]) -> None:
        loaded = [each for each in mapper.column_attrs if not each.deferred]
        joined = query.outerjoin(mapper.local_table, and_(*is_identified(mapper)))
        self.statement = joined.add_columns(*(each.columns[0] for each in loaded))
        self.start = len(query.selected_columns)
        self._mapper = mapper
        self._names = [each.key for each in loaded]
        self._key_names = [mapper.get_property_by_column(column).key for column in mapper.primary_key]
        self.key_index = self.start + self._names.index(self._key_names[0])

    def restore(self, values: Sequence[Any]) -> Any:
        """The object for the state's columns, in no session."""
        row = self._mapper.class_manager.new_instance()
        attributes = row.__dict__
        attributes.update(zip(self._names, values, strict=True))
        identity = tuple([attributes[name] for name in self._key_names])
        instance_state(row).key = self._mapper.identity_key_from_primary_key(identity)
        return row


@lru_cache(maxsize=512)
def joined(query: Select[Any], mapper: Mapper[Any], attributes: int) -> Joined:
    """`attributes` counts the class's, since they can grow."""
    return Joined(query, mapper)
