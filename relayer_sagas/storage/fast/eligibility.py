"""What may take a fast path. Each function returns why not, or None."""

import os
import sys
from collections.abc import Collection, Sequence
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.orm import InstanceState, Mapper
from sqlalchemy.orm.identity import IdentityMap

from relayer_sagas.storage import compat
from relayer_sagas.storage.fast.rows import Shape
from relayer_sagas.storage.fast.statements import compile_once
from relayer_sagas.storage.records import Relation
from relayer_sagas.storage.state import observers

TESTED_SQLALCHEMY = ("2.0.", "2.1.")
TESTED_PSYCOPG = ("3.2.", "3.3.")

TESTED_MYSQL_DRIVERS = ("pymysql", "asyncmy")

_HARMLESS_OPTIONS = {"isolation_level"}
_LITERALS = {int, str, bool, float, type(None), datetime, Decimal, UUID}


def of_process() -> str | None:
    if os.environ.get("RELAYER_FAST_PATHS", "").strip() == "0":
        return "RELAYER_FAST_PATHS is 0"
    if not sa.__version__.startswith(TESTED_SQLALCHEMY):
        return f"they were not tested on SQLAlchemy {sa.__version__}"
    return None


def of_connection(connection: sa.Connection) -> str | None:
    """For going straight to the driver."""
    dispatch = connection.dialect.dispatch
    if connection._has_events or connection.engine._has_events or dispatch.do_execute or dispatch.do_executemany:
        return "the engine has event listeners"
    if connection._echo:
        return "the engine logs its statements"
    if not connection._execution_options.keys() <= _HARMLESS_OPTIONS:
        return "the engine has execution options"
    if not connection.in_transaction() or connection.invalidated or connection._nested_transaction:
        return "the connection is not in a plain transaction"
    return None


def of_driver(connection: sa.Connection) -> str | None:
    """For pipelining."""
    if connection.dialect.driver != "psycopg":
        return f"{connection.dialect.driver} cannot send several statements at once"
    psycopg, driver = sys.modules["psycopg"], compat.driver_of(connection)
    if not psycopg.__version__.startswith(TESTED_PSYCOPG):
        return f"pipelining was not tested on psycopg {psycopg.__version__}"
    if not psycopg.capabilities.has_pipeline():
        return "libpq is older than version 14"
    kinds = (type(driver), driver.cursor_factory)
    if kinds not in ((psycopg.Connection, psycopg.Cursor), (psycopg.AsyncConnection, psycopg.AsyncCursor)):
        return "psycopg has a connection or cursor class of the application's"
    if driver.autocommit or driver.pgconn.pipeline_status:
        return "psycopg's connection is in a mode of the application's"
    return None


def of_loading(mapper: Mapper[Any]) -> str | None:
    """The ORM must load this class by filling in its columns."""
    return observers.of_loading(mapper) or _of_class(mapper, len(mapper._props))


def of_saving(mapper: Mapper[Any]) -> str | None:
    """A flush must do nothing for an object of this class but issue one statement."""
    return observers.of_saving(mapper) or _of_saved_class(mapper, len(mapper._props))


def of_object(mapper: Mapper[Any], instance: InstanceState[Any], identity_map: IdentityMap) -> str | None:
    if reason := of_saving(mapper):
        return reason
    current, is_new = instance.obj().__dict__, instance.key is None
    settable = _settable(mapper, is_new)
    for name in instance.committed_state:
        if name not in settable or name not in current:
            return f"{name} is not a plain column, or was deleted"
        if type(value := current[name]) not in _LITERALS and (
            hasattr(value, "__clause_element__") or isinstance(value, sa.ClauseElement)
        ):
            return f"{name} is a SQL expression"
    if is_new and identity_map and any(each.manager.mapper is mapper for each in identity_map.all_states()):
        return "the session may hold another object with its key"
    return None


def of_shape(shape: Shape, dialect: sa.Dialect) -> str | None:
    if shape.defaults or shape.generated:
        events = shape.mapper.class_manager.dispatch
        if events.refresh_flush or events.expire:
            return "the class has listeners for the values that a flush makes"
    return _of_shape(shape.mapper, shape, dialect)


@lru_cache(maxsize=256)
def of_tables(shapes: Sequence[Shape], facts: Sequence[Relation]) -> str | None:
    """For a state, which comes first, and new rows. The ORM's own order of writing must make no difference."""
    if any(each.has_rules for each in facts):
        return "a table has rules, or is a view"
    if len(shapes) == 1:
        return None
    if any(each.has_triggers for each in facts):
        return "a table has triggers, and the delivery writes several rows"
    state, new = shapes[0], {shape.table for shape in shapes[1:]}
    if any(each.refers_to & new for each in facts) or state.table in new:
        return "a row may refer to a new one"
    for shape, each in zip(shapes[1:], facts[1:], strict=True):
        if state.is_insert and state.table in each.refers_to and not _is_written_after(shape.mapper, state.mapper):
            return "a new row refers to the new state, and no relationship tells the ORM their order"
    return None


@lru_cache(maxsize=512)
def _of_class(mapper: Mapper[Any], attributes: int) -> str | None:
    name, table = mapper.class_.__name__, mapper.local_table
    if mapper.inherits or mapper.polymorphic_map or mapper.polymorphic_on is not None or mapper.concrete:
        return f"{name} has mapped inheritance"
    if not isinstance(table, sa.Table):
        return f"{name} is not mapped to a table"
    for each in mapper.column_attrs:
        if len(each.columns) != 1 or not isinstance(each.columns[0], sa.Column) or each.columns[0].table is not table:
            return f"{each} is not one column of its table"
        if each.deferred and each.columns[0] in set(mapper.primary_key):
            return f"{each} is a deferred key"
    return None


@lru_cache(maxsize=512)
def _of_saved_class(mapper: Mapper[Any], attributes: int) -> str | None:
    name, table = mapper.class_.__name__, mapper.local_table
    if reason := _of_class(mapper, attributes):
        return reason
    if mapper.version_id_col is not None and not callable(mapper.version_id_generator):
        return f"the database makes {name}'s version"
    if len(mapper.columns) != len(table.columns):
        return f"a column of {name}'s table is not mapped, and may have a default"
    if mapper._delete_orphans or any(each.post_update for each in mapper.relationships):
        return f"a relationship has {name} deleted as an orphan, or updated twice"
    return None


@lru_cache(maxsize=2048)
def _of_shape(mapper: Mapper[Any], shape: Shape, dialect: sa.Dialect) -> str | None:
    table: Any = mapper.local_table
    if any(default.is_callable and compat.takes_context(default) for _, default in shape.defaults):
        return "a default reads its statement's context"
    if shape.is_insert and shape.generated and not table.implicit_returning:
        return "the table does not allow RETURNING"
    for column in (mapper.columns[name] for name in shape.generated):
        has_default = column.default is not None or column.server_default is not None
        if column.primary_key and not (shape.is_insert and (has_default or column is table.autoincrement_column)):
            return "part of the primary key is unset"
    is_numbered = all(mapper.columns[name] is table.autoincrement_column for name in shape.returned)
    if not (is_numbered or dialect.insert_returning):
        return "the database makes a key that it cannot return"
    if shape.generated and mapper.eager_defaults is True and not (shape.is_insert and dialect.insert_returning):
        return "the class has eager_defaults"
    return None if compile_once(dialect, shape.statement) else "its statement is worked out at each run"


def _is_written_after(mapper: Mapper[Any], state: Mapper[Any]) -> bool:
    def leads(source: Mapper[Any], direction: str, target: Mapper[Any]) -> bool:
        related = (each for each in source.relationships if not each.viewonly and not each.post_update)
        return any(each.mapper is target and each.direction.name == direction for each in related)

    return leads(state, "ONETOMANY", mapper) or leads(mapper, "MANYTOONE", state)


@lru_cache(maxsize=1024)
def _settable(mapper: Mapper[Any], is_new: bool) -> Collection[str]:
    fixed = {mapper.version_id_col, *(() if is_new else mapper.primary_key)}
    # The ORM passes a change to a column that a relationship refers to on to the rows that refer to it.
    fixed.update(pair[0] for each in mapper.relationships for pair in each.synchronize_pairs if not is_new)
    return frozenset(name for name, column in mapper.columns.items() if column not in fixed)
