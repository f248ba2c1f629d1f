"""The statements that every delivery runs, sent on a cursor that the connection keeps for each.

SQLAlchemy and the driver spend more on setting up a call than the call itself takes.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from sqlalchemy import Connection, Dialect, Executable

from relayer_sagas.storage.connection import WatchedConnection

_MOST_CURSORS = 64
_OUTDATING_ERRORS = ("InvalidCachedStatementError", "InternalServerError")  # as in SQLAlchemy's asyncpg dialect


def one(connection: WatchedConnection, statement: Executable, values: dict[str, Any]) -> Sequence[Any] | None:
    """The statement's only row; None, with nothing sent, if its text or its defaults are worked out at each call."""
    cursors = connection.cursors
    if statement not in cursors:
        if len(cursors) >= _MOST_CURSORS:
            cursors.clear()
        cursors[statement] = _Cursor.for_statement(connection, statement)
    record: Sequence[Any] | None = (cursor := cursors[statement]) and connection.call(
        cursor.run, (connection, values), {}
    )
    return record


class _Cursor:
    def __init__(self, connection: Connection, compiled: Any) -> None:
        self._compiled = compiled
        self._sql: str = compiled.string
        self._cursor = connection.connection.cursor()
        self._is_asyncpg = connection.dialect.driver == "asyncpg"
        if self._is_asyncpg:  # it prepares a statement again only if told of a later change to the schema
            self._cursor._invalidate_schema_cache_asof = compiled.dialect._invalidate_schema_cache_asof  # type: ignore[attr-defined]
        escaped = compiled.escaped_bind_names
        self._binds = [
            (name, escaped.get(name, name), compiled.binds[name].value, compiled._bind_processors.get(name))
            for name in compiled.positiontup or dict.fromkeys(compiled.bind_names.values())
        ]
        self._readers: list[tuple[int, Callable[[Any], Any]]] | None = None

    @classmethod
    def for_statement(cls, connection: Connection, statement: Any) -> "_Cursor | None":
        compiled = _compile(connection.dialect, statement)
        is_dynamic = compiled.post_compile_params or compiled.literal_execute_params
        return None if is_dynamic or any(bind.callable for bind in compiled.bind_names) else cls(connection, compiled)

    def run(self, connection: WatchedConnection, values: dict[str, Any]) -> Sequence[Any]:
        cursor, parameters = self._cursor, None
        try:
            given = [
                (key, write(values.get(name, fixed)) if write else values.get(name, fixed))
                for name, key, fixed, write in self._binds
            ]
            parameters = tuple(value for _, value in given) if self._compiled.positional else dict(given)
            cursor.execute(self._sql, parameters)
            record = list(cursor.fetchall()[0])
        except BaseException as error:
            connection.cursors.clear()
            if self._is_asyncpg and type(error).__name__ in _OUTDATING_ERRORS:
                self._compiled.dialect._invalidate_schema_cache()
            connection._handle_dbapi_exception(error, self._sql, parameters, cursor, None)
        if self._readers is None:
            described = zip(self._compiled._result_columns, cursor.description or (), strict=True)
            readers = (column.type._cached_result_processor(connection.dialect, told[1]) for column, told in described)
            self._readers = [(index, read) for index, read in enumerate(readers) if read]
        for index, read in self._readers:
            record[index] = read(record[index])
        return record


@lru_cache(maxsize=1024)
def _compile(dialect: Dialect, statement: Any) -> Any:
    return statement.compile(dialect=dialect)
