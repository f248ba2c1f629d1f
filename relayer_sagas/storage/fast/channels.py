"""Ways to run calls, in order, in a connection's transaction.

SQLAlchemy and the driver spend more on setting up a call than the call itself takes, so where nothing could tell the
difference, calls go straight to the driver.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NoReturn

from relayer_sagas.storage.connection import WatchedConnection
from relayer_sagas.storage.fast.statements import Call, Compiled, compile_once
from relayer_sagas.storage.state.observers import UNCHANGING

_MOST_KEPT = 128
_KEPT_BYTES = 2**16  # a cursor holds on to its last parameters
_OUTDATING_ERRORS = ("InvalidCachedStatementError", "InternalServerError")  # as in SQLAlchemy's asyncpg dialect


class Channel:
    """Through SQLAlchemy, so that its listeners, its log and its options apply."""

    def bind(self, connection: WatchedConnection, call: Call) -> bool:
        """Convert its values now, so that it can be run later. False if this channel cannot."""
        return False

    def run(self, connection: WatchedConnection, calls: Sequence[Call], *, commit: bool = False) -> None:
        """`commit` is done only where it saves a round trip, which `WatchedConnection.note_commit` then knows."""
        for group in _runs(calls):
            if len(group) > 1:
                connection.execute(group[0].statement, [call.values for call in group])
                continue
            result = connection.execute(group[0].statement, group[0].values)
            group[0].record = (result.first() or ()) if result.returns_rows else ()


class DriverChannel(Channel):
    """What the channels that go around SQLAlchemy share. One serves one connection."""

    def __init__(self) -> None:
        self._kept: dict[object, tuple[Compiled, Any]] = {}

    def bind(self, connection: WatchedConnection, call: Call) -> bool:
        if call.bound_by is not self:
            compiled, kept = self._prepared(connection, call.statement)
            try:
                parameters = compiled.parameters(call.values)
            except BaseException as error:
                connection._handle_dbapi_exception(error, compiled.sql, [call.values], None, None)
            try:
                call.bound, call.bound_by = self._dump(compiled, kept, parameters), self
            except BaseException as error:
                self._fail(connection, error, compiled.sql, parameters)
        return True

    def run(self, connection: WatchedConnection, calls: Sequence[Call], *, commit: bool = False) -> None:
        for call in calls:
            self.bind(connection, call)
        connection.call(self._send, (connection, calls, commit), {})

    def _prepared(self, connection: WatchedConnection, statement: object) -> tuple[Compiled, Any]:
        if (found := self._kept.get(statement)) is None:
            if len(self._kept) >= _MOST_KEPT:
                self._kept.clear()
            compiled = compile_once(connection.dialect, statement)
            assert compiled is not None
            found = self._kept[statement] = compiled, self._keep(connection)
        return found

    def _fail(self, connection: WatchedConnection, error: BaseException, sql: str, parameters: Any) -> NoReturn:
        """Raise it as SQLAlchemy would have, which wraps only the driver's own errors."""
        self._kept.clear()
        is_drivers = isinstance(error, connection.dialect.loaded_dbapi.Error)
        try:
            raise error
        except BaseException:  # it reads `sys.exc_info()`
            connection._handle_dbapi_exception(error, sql if is_drivers else None, parameters, None, None)

    def _keep(self, connection: WatchedConnection) -> Any:
        """Whatever is worth keeping for each statement."""
        raise NotImplementedError

    def _dump(self, compiled: Compiled, kept: Any, parameters: Any) -> Any:
        raise NotImplementedError

    def _send(self, connection: WatchedConnection, calls: Sequence[Call], commit: bool) -> None:
        raise NotImplementedError


class CursorChannel(DriverChannel):
    """On a cursor that it keeps for each statement."""

    def bind(self, connection: WatchedConnection, call: Call) -> bool:
        """The driver reads a container, or psycopg's wrapper for JSON, only as it sends it."""
        super().bind(connection, call)
        values = call.bound.values() if isinstance(call.bound, dict) else call.bound
        return all(isinstance(each, UNCHANGING) for each in values)

    def _keep(self, connection: WatchedConnection) -> Any:
        cursor: Any = connection.connection.cursor()
        if connection.dialect.driver == "asyncpg":  # it prepares again only if told of a later change to the schema
            cursor._invalidate_schema_cache_asof = connection.dialect._invalidate_schema_cache_asof  # type: ignore[attr-defined]
        return cursor

    def _dump(self, compiled: Compiled, kept: Any, parameters: Any) -> Any:
        return parameters

    def _send(self, connection: WatchedConnection, calls: Sequence[Call], commit: bool) -> None:
        for first, *others in _runs(calls):
            compiled, cursor = self._prepared(connection, first.statement)
            try:
                if others:
                    cursor.executemany(compiled.sql, [call.bound for call in (first, *others)])
                else:
                    cursor.execute(compiled.sql, first.bound)
                    if first.wants_record and (records := cursor.fetchall()):
                        first.record = records[0]
                        first.readers = compiled.readers(tuple([column[1] for column in cursor.description]))
            except BaseException as error:
                if connection.dialect.driver == "asyncpg" and type(error).__name__ in _OUTDATING_ERRORS:
                    connection.dialect._invalidate_schema_cache()  # type: ignore[attr-defined]
                self._fail(connection, error, compiled.sql, first.bound)
            if others or any(type(value) is str and len(value) > _KEPT_BYTES for value in first.values.values()):
                self._kept.pop(first.statement, None)


def _runs(calls: Sequence[Call]) -> list[list[Call]]:
    """Neighbours with one statement and no result go together."""
    return [list(run) for _, run in groupby(calls, lambda call: id(call if call.wants_record else call.statement))]
