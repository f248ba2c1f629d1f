"""The fence. Each shortcut returns its result, or declines before it has changed anything."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

from sqlalchemy import Connection, Executable, Select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Mapper, Session
from sqlalchemy.orm.exc import StaleDataError

from relayer_sagas.storage.connection import WatchedConnection, sqlstate
from relayer_sagas.storage.fast import eligibility, rows, saving
from relayer_sagas.storage.fast.channels import Channel, CursorChannel
from relayer_sagas.storage.fast.rows import RowWrite
from relayer_sagas.storage.fast.statements import Call, compile_once
from relayer_sagas.storage.postgres.catalog import Catalog
from relayer_sagas.storage.postgres.fast import loading
from relayer_sagas.storage.postgres.fast.shapes import STALE, GuardedShape
from relayer_sagas.storage.records import Preload
from relayer_sagas.storage.state import observers
from relayer_sagas.storage.state.states import key_values

Statement = tuple[Executable, dict[str, Any]]

_PLAIN = Channel()
_NOT_SUPPORTED = "0A000"


class FastPaths:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._why_off = eligibility.of_process()

    def preload(
        self, connection: Connection, query: Select[Any], values: dict[str, Any], wanted: Preload
    ) -> tuple[Sequence[Any], Any] | None:
        """Run a query of one row, and load a state in the same statement. Returns the row, and the state or None."""
        mapper, identity = wanted
        if self._why_off or eligibility.of_loading(mapper):
            return None
        joined, channel = loading.joined(query, mapper, len(mapper.attrs)), self._channel(connection)
        if not compile_once(connection.dialect, joined.statement):
            return None
        # For a missing row an outer join gives NULLs, which the type of a NOT NULL column need not be able to read.
        if channel is _PLAIN and observers.has_custom_types(mapper):
            return None
        call = Call(joined.statement, values | key_values(identity))
        channel.run(connection, [call])  # type: ignore[arg-type]
        state = None if call.record[joined.key_index] is None else joined.restore(call.read(joined.start))
        return call.read(0, joined.start), state

    def save(self, connection: Connection, session: Session, states: Collection[Any]) -> list[RowWrite] | None:
        """Take the whole of an unobserved session's flush: one of these states, and any new rows. `execute` runs it."""
        if self._why_off:
            return None
        return saving.take(session, states, GuardedShape, connection.dialect, partial(self._of_tables, connection))

    def bind(self, connection: Connection, writes: Sequence[Any]) -> bool:
        """Fix the values of what `save` took, so that it can wait while other code runs. False if it cannot."""
        channel = self._channel(connection)
        for write in writes:  # noqa: SIM110
            if not (channel.bind(connection, write) or saving.holds_plain_values(write)):  # type: ignore[arg-type]
                return False
        return True

    def execute(
        self,
        connection: Connection,
        statements: Sequence[Statement],
        *,
        writes: Sequence[Any] = (),
        merge: Callable[[Any], Executable] | None = None,
        commit: bool = False,
    ) -> list[Sequence[Any]]:
        """Run what `save` took, then the statements, and return their rows. With the fast paths off, SQLAlchemy does.

        `merge` makes the first statement save a row too, given that as a column. `commit` is as in `Channel.run`.
        """
        calls = [Call(*statement) for statement in statements]
        separate = writes
        if merge and calls and len(writes) == 1 and writes[0].shape.as_column is not None and not writes[0].bound_by:
            calls[0], separate = Call(merge(writes[0].shape.as_column), calls[0].values | writes[0].values), ()
        try:
            self._channel(connection).run(connection, [*separate, *calls], commit=commit)  # type: ignore[arg-type]
        except DBAPIError as error:
            if writes and STALE in str(error.orig):
                raise StaleDataError("Another transaction changed the state since it was loaded.") from error
            if writes and sqlstate(error.orig) == _NOT_SUPPORTED and self._has_new_rules(error):
                raise StaleDataError("A rule was created on the state's table.") from error
            raise
        for write in writes:
            write.finish()
        return [call.read() for call in calls]

    def explain(self, connection: Connection, mapper: Mapper[Any] | None) -> Iterator[str]:
        """What keeps deliveries on this connection, or else those of this state, from a fast path."""
        if mapper is None:
            if self._why_off:
                yield f"The fast paths are off: {self._why_off}."
            elif reason := eligibility.of_connection(connection) or eligibility.of_driver(connection):
                yield f"BEGIN, COMMIT and each statement take a round trip of their own: {reason}."
        elif not self._why_off:
            if reason := eligibility.of_loading(mapper):
                yield f"The ORM loads the state, in a round trip of its own: {reason}."
            shape = rows.shape_of(GuardedShape, mapper, ("saga_last_delivery",), False)
            reason = eligibility.of_saving(mapper) or eligibility.of_shape(shape, connection.dialect)
            if reason := reason or self._of_tables(connection, [shape]):
                yield f"The ORM saves the state, in a round trip of its own: {reason}."

    def _of_tables(self, connection: Connection, shapes: Sequence[rows.Shape]) -> str | None:
        # For one row only rules matter, and a new one makes its statement fail.
        facts = self._catalog.facts(connection, [shape.table for shape in shapes], is_recent=len(shapes) > 1)
        return eligibility.of_tables(tuple(shapes), tuple(facts))

    def _has_new_rules(self, error: DBAPIError) -> bool:
        """A rule cannot be part of a WITH query, so the attempt is rerun, and the ORM then saves the state."""
        self._catalog.forget()
        return "WITH" in str(error.orig) or "RETURNING" in str(error.orig)

    def _channel(self, connection: Connection) -> Channel:
        if self._why_off or type(connection) is not WatchedConnection or eligibility.of_connection(connection):
            return _PLAIN
        if connection.channel is None:
            if eligibility.of_driver(connection):
                connection.channel = CursorChannel()
            else:
                from relayer_sagas.storage.postgres.fast.pipeline import PipelineChannel

                connection.channel = PipelineChannel()
        channel: Channel = connection.channel
        return channel
