"""Loading and locking the rows that hold sagas' states."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Executable,
    Text,
    bindparam,
    cast,
    inspect,
    literal_column,
    select,
    tuple_,
)
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Mapper, Session, defer

from relayer_sagas.base.errors import MessageError, RelayerError
from relayer_sagas.storage.locking import by_index
from relayer_sagas.storage.records import Identity

_REFRESH = {"populate_existing": True}


def load(session: Session, mapper: Mapper[Any], identity: Identity, *, refresh: bool = False) -> Any:
    # Session.get() builds its statement anew each time, which costs about as much as running it.
    result = session.execute(_load(mapper), key_values(identity), execution_options=_REFRESH if refresh else {})
    return result.unique().scalar_one_or_none()


def load_readable(session: Session, mapper: Mapper[Any], identity: Identity) -> tuple[Any, dict[str, str | None]]:
    """As `load`, but a column whose type refuses its stored value is left unloaded, and returned beside it as text."""
    try:
        return load(session, mapper, identity, refresh=True), {}
    except (SQLAlchemyError, RelayerError):
        raise
    except Exception as error:
        unreadable = read_columns(session.connection(bind_arguments={"mapper": mapper}), mapper, identity)[1]
        if not unreadable and isinstance(error, AssertionError) and mapper.polymorphic_on is not None:
            raise MessageError(f"The saga's row is of a class that this code lacks. {error}") from error
        if not unreadable:
            raise
    query = select(mapper).where(*is_identified(mapper))
    query = query.options(*(defer(getattr(mapper.class_, name)) for name in unreadable))
    return session.execute(query, key_values(identity)).unique().scalar_one_or_none(), unreadable


def read_columns(
    connection: Connection, mapper: Mapper[Any], identity: Identity
) -> tuple[dict[str, Any], dict[str, str | None]]:
    """One at a time, by attribute: the values that can be read, and the others as text."""
    values, unreadable = {}, {}
    for attribute in (each for each in mapper.column_attrs if not each.deferred):
        column = attribute.columns[0]
        of_row = select(column).select_from(mapper.persist_selectable).where(*is_identified(mapper))
        try:
            values[attribute.key] = connection.scalar(of_row, key_values(identity))
        except (SQLAlchemyError, RelayerError):
            raise
        except Exception:
            unreadable[attribute.key] = connection.scalar(
                of_row.with_only_columns(cast(column, Text)), key_values(identity)
            )
    return values, unreadable


def load_many(session: Session, mapper: Mapper[Any], identities: Sequence[Identity]) -> Sequence[Any]:
    return session.scalars(select(mapper).where(among(mapper, identities))).unique().all()


def lock(session: Session, mapper: Mapper[Any], identities: Sequence[Identity]) -> None:
    """In a statement of its own: one that also loaded would return a row as it is after the wait for the lock,
    but its joined children as they were before."""
    if len(identities) == 1:
        session.execute(_lock(mapper), key_values(identities[0]), bind_arguments={"mapper": mapper})
        return
    base: Any = mapper.base_mapper
    locking = (
        select(*mapper.primary_key, base.version_id_col).where(among(mapper, identities)).order_by(*mapper.primary_key)
    )
    locking = by_index(locking.with_for_update(key_share=True), mapper.primary_key[0].table)
    session.execute(locking, bind_arguments={"mapper": mapper})


def key_values(identity: Identity) -> dict[str, Any]:
    return {f"key_{index}": value for index, value in enumerate(identity)}


def is_identified(mapper: Mapper[Any]) -> list[ColumnElement[bool]]:
    """The row of `key_values`."""
    return [column == bindparam(f"key_{index}") for index, column in enumerate(mapper.primary_key)]


def among(mapper: Mapper[Any], identities: Sequence[Identity]) -> ColumnElement[bool]:
    if len(mapper.primary_key) == 1:
        return mapper.primary_key[0].in_([identity[0] for identity in identities])
    return tuple_(*mapper.primary_key).in_(identities)


@lru_cache(maxsize=512)
def _load(mapper: Mapper[Any]) -> Executable:
    return select(mapper).where(*is_identified(mapper))


@lru_cache(maxsize=512)
def _lock(mapper: Mapper[Any]) -> Executable:
    # FOR NO KEY UPDATE is what an UPDATE takes; it does not wait for those who only insert a child row.
    return select(literal_column("1")).where(*is_identified(mapper)).with_for_update(key_share=True)


def missing_columns(connection: Connection, table: Any) -> list[str] | None:
    """The table's columns that the database lacks; None if it lacks the table. SQLite's names ignore case."""
    inspector, schema = inspect(connection), connection.schema_for_object(table)
    if not inspector.has_table(table.name, schema):
        return None
    stored = {column["name"].lower() for column in inspector.get_columns(table.name, schema)}
    return [column.name for column in table.columns if column.name.lower() not in stored and not column.system]
