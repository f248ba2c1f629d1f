"""A flush of eligible objects, as the INSERT or UPDATE that the ORM would issue for each, to be sent later.

Each row has a statement of its own, so its values are bound as a session binds them, whatever its neighbours are.
"""

from functools import lru_cache
from typing import Any
from weakref import ref

from sqlalchemy import (
    Column,
    Executable,
    Insert,
    Update,
    bindparam,
    insert,
)
from sqlalchemy import update as sql_update
from sqlalchemy.orm import InstanceState, Mapper, Session
from sqlalchemy.orm.attributes import instance_state
from sqlalchemy.orm.base import NO_VALUE

from relayer_sagas.storage.fast.statements import Call
from relayer_sagas.storage.types import is_custom


class Shape:
    """The statement for a class and the attributes that its object has values for."""

    def __init__(self, mapper: Mapper[Any], given: tuple[str, ...], is_insert: bool) -> None:
        self.mapper, self.is_insert = mapper, is_insert
        self.table: str = mapper.local_table.name  # type: ignore[attr-defined]
        self.version: str | None = None
        self.defaults: list[tuple[str, Any]] = []  # attributes whose values Python makes
        self.generated: list[str] = []  # attributes whose values the database makes
        self.returned: list[str] = []  # those of them that the ORM would fetch at once
        names = list(given)
        for name, column in mapper.columns.items():
            default: Any = column.default if is_insert else column.onupdate
            by_server = column.server_default if is_insert else column.server_onupdate
            if name in given:
                continue
            if column is mapper.version_id_col:
                self.version = name
            elif default is not None and (default.is_scalar or default.is_callable):
                self.defaults.append((name, default))
            elif default is not None or by_server is not None or (is_insert and column.primary_key):
                self.generated.append(name)
                continue
            elif not is_insert or column.type.should_evaluate_none:
                continue
            names.append(name)  # in an INSERT, NULL unless it is one of the above
        self.names, self.keys = names, [f"relayer_{index}" for index in range(len(names))]
        self.fence_keys = [f"relayer_was_{index}" for index in range(len(mapper.primary_key) + 1)]
        columns = [mapper.columns[name] for name in names]
        values = {column: bindparam(key, type_=column.type) for key, column in zip(self.keys, columns, strict=True)}
        self.has_custom_types = any(is_custom(column.type) for column in values)
        self.statement = self._insert(mapper, values) if is_insert else self._update(mapper, values)

    def finish_insert(self, statement: Insert) -> Executable:
        return (
            statement.returning(*(self.mapper.columns[name] for name in self.returned)) if self.returned else statement
        )

    def finish_update(self, statement: Update) -> Executable:
        return statement

    def _insert(self, mapper: Mapper[Any], values: dict[Column[Any], Any]) -> Executable:
        is_eager = mapper.eager_defaults is not False
        self.returned = [name for name in self.generated if is_eager or mapper.columns[name].primary_key]
        table: Any = mapper.local_table
        return self.finish_insert(insert(table).values(values).inline())

    def _update(self, mapper: Mapper[Any], values: dict[Column[Any], Any]) -> Executable:
        table: Any = mapper.local_table
        fence: list[Any] = [*mapper.primary_key, mapper.version_id_col]
        where = [
            column == bindparam(key, type_=column.type) for key, column in zip(self.fence_keys, fence, strict=True)
        ]
        return self.finish_update(sql_update(table).values(values).where(*where))


@lru_cache(maxsize=2048)
def shape_of(kind: type[Shape], mapper: Mapper[Any], given: tuple[str, ...], is_insert: bool) -> Shape:
    return kind(mapper, given, is_insert)


def shape_for(kind: Any, mapper: Mapper[Any], instance: InstanceState[Any]) -> Shape | None:
    """None for an object that has not really changed."""
    current, columns = instance.obj().__dict__, _columns(mapper)
    if instance.key is None:  # the ORM leaves None to a default, unless the type stores it
        given = [name for name in columns if name in current and (current[name] is not None or columns[name][1])]
        return shape_of(kind, mapper, tuple(given), True)
    changes = instance.committed_state.items()
    given = [name for name, old in changes if old is NO_VALUE or columns[name][0](current[name], old) is not True]
    return shape_of(kind, mapper, tuple(given), False) if given else None


class RowWrite(Call):
    """Making one marks its object as flushed."""

    __slots__ = ("_row", "shape")

    def __init__(self, session: Session, instance: InstanceState[Any], shape: Shape) -> None:
        row = instance.obj()
        current, was = row.__dict__, None
        if shape.version:
            was = None if shape.is_insert else current[shape.version]
            current[shape.version] = shape.mapper.version_id_generator(was)  # type: ignore[misc,operator]
        for name, default in shape.defaults:
            current[name] = default.arg if default.is_scalar else default.arg(None)
        values = dict(zip(shape.keys, map(current.get, shape.names), strict=False))
        if instance.key is not None:
            values.update(zip(shape.fence_keys, (*instance.key[1], was), strict=False))
        Call.__init__(self, shape.statement, values, wants_record=bool(shape.returned))
        self.shape = shape
        self._row = row if shape.is_insert or shape.generated else None
        instance._commit_all_states([(instance, current)], session.identity_map)
        if shape.is_insert:
            # It leaves the session as it would at the close, since its key may not be known until it is sent.
            del session._new[instance]
            instance.session_id = None

    def is_forgotten(self) -> bool:
        """Whether nothing else holds its object, so that nobody could read what the database makes for it."""
        if self._row is not None:
            held, self._row = ref(self._row), None
            self._row = held()
        return self._row is None

    def finish(self) -> None:
        """Once it has been run."""
        if self._row is None:
            return
        shape, current, instance = self.shape, self._row.__dict__, instance_state(self._row)
        if self.record:
            current.update(zip(shape.returned, self.read(), strict=True))
        if shape.is_insert:
            instance.key = shape.mapper._identity_key_from_state(instance)
        if len(shape.generated) > len(shape.returned):
            instance._expire_attributes(current, [name for name in shape.generated if name not in shape.returned])


@lru_cache(maxsize=512)
def _columns(mapper: Mapper[Any]) -> dict[str, tuple[Any, bool]]:
    return {
        name: (column.type.compare_values, column.type.should_evaluate_none) for name, column in mapper.columns.items()
    }
