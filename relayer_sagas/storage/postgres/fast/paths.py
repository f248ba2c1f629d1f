"""The fence. Each shortcut returns its result, or declines before it has changed anything."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Executable, Select
from sqlalchemy.orm import Session

from relayer_sagas.storage.connection import WatchedConnection
from relayer_sagas.storage.postgres.fast import direct, eligibility, loading, updates
from relayer_sagas.storage.records import Preload, StateWrite
from relayer_sagas.storage.state.states import key_values


class Preloaded(NamedTuple):
    record: Sequence[Any]
    state: Any


class FastPaths:
    def __init__(self) -> None:
        self._is_on = eligibility.of_process() is None

    def execute(self, connection: Connection, statement: Executable, values: dict[str, Any]) -> Sequence[Any] | None:
        """The statement's only row. It must be the same object each time, and have no defaults to work out."""
        if self._is_on and type(connection) is WatchedConnection and not eligibility.of_connection(connection):
            return direct.one(connection, statement, values)
        return None

    def preload(
        self, connection: Connection, query: Select[Any], values: dict[str, Any], wanted: Preload
    ) -> Preloaded | None:
        """Run a query of one row, and load a state in the same statement."""
        session, mapper, identity = wanted
        if not self._is_on or eligibility.of_loading(session, mapper):
            return None
        statement, values = loading.joined(query, mapper, len(mapper.attrs)), values | key_values(identity)
        record = self.execute(connection, statement, values) or connection.execute(statement, values).one()
        return Preloaded(record, loading.restore(session, mapper, record[len(query.selected_columns) :]))

    def save(self, session: Session, versioned: Iterable[tuple[Any, str]]) -> list[StateWrite]:
        """Where nothing changed but these states, mark those that allow it as saved: a flush costs more than its SQL.

        What it returns must then be given to `write_or_merge`.
        """
        states = list(versioned)
        if not (self._is_on and states) or eligibility.of_flush(session, [row for row, _ in states]):
            return []
        eligible = [(row, version) for row, version in states if not eligibility.of_saving(row, version)]
        return [write for row, version in eligible if (write := updates.take(row, version))]

    def write_or_merge(self, connection: Connection, writes: Sequence[StateWrite]) -> updates.Mergeable | None:
        """Write several states now, or return a single one's statement for the caller to send with its own."""
        if len(writes) == 1:
            return updates.Mergeable(writes[0])
        updates.write_all(connection, writes)
        return None
