"""MySQL's shortcuts: a delivery's flush goes straight to the driver."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from sqlalchemy import Connection, Executable, Insert
from sqlalchemy.orm import Mapper, Session
from sqlalchemy.orm.exc import StaleDataError

from relayer_sagas.storage.connection import WatchedConnection
from relayer_sagas.storage.fast import eligibility, rows, saving
from relayer_sagas.storage.fast.channels import CursorChannel
from relayer_sagas.storage.fast.rows import RowWrite, Shape
from relayer_sagas.storage.mysql.catalog import Catalog


class _MariadbShape(Shape):
    def finish_insert(self, statement: Insert) -> Executable:
        self.plain = statement  # for rows whose results nobody could read
        return super().finish_insert(statement)


class _MysqlShape(_MariadbShape):
    def finish_insert(self, statement: Insert) -> Executable:
        """With no RETURNING, the ORM fetches only the key."""
        self.returned = [name for name in self.returned if self.mapper.columns[name].primary_key]
        self.plain = statement
        return statement


class FastPaths:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._why_off = eligibility.of_process()

    def save(self, connection: Connection, session: Session, states: Collection[Any]) -> list[RowWrite] | None:
        """As `saving.take`. `run` writes them."""
        if self._why_not(connection):
            return None
        of_tables = partial(self._of_tables, connection)
        return saving.take(session, states, _kind_of(connection), connection.dialect, of_tables)

    def bind(self, connection: Any, writes: Sequence[Any]) -> bool:
        """Fix the values of what `save` took, so that it can wait while other code runs. False if it cannot."""
        return all(_channel(connection).bind(connection, write) for write in writes)

    def run(self, connection: Any, writes: Sequence[Any]) -> None:
        """An UPDATE changes no key, so where nothing acts on a write, the updates may go before the inserts."""
        tables = self._catalog.facts(connection, {write.shape.table for write in writes}) if len(writes) > 2 else ()
        is_inert = bool(tables) and not any(each.has_triggers or each.has_unique_columns for each in tables)
        ordered = sorted(writes, key=lambda write: write.shape.is_insert) if is_inert else writes
        _channel(connection).run(connection, ordered)
        for write in writes:
            write.finish()

    def explain(self, connection: Connection, mapper: Mapper[Any] | None) -> Iterator[str]:
        if mapper is None:
            if reason := self._why_not(connection):
                yield f"The fast paths are off: {reason}."
        elif not self._why_not(connection):
            shape = rows.shape_of(_kind_of(connection), mapper, ("saga_last_delivery",), False)
            reason = eligibility.of_saving(mapper) or eligibility.of_shape(shape, connection.dialect)
            if reason := reason or self._of_tables(connection, [shape]):
                yield f"The ORM saves the state: {reason}."
            elif self._catalog.facts(connection, [shape.table])[0].has_triggers:
                yield "A batch loads each state alone: its table has triggers, or this login may not see them."

    def _why_not(self, connection: Connection) -> str | None:
        if connection.dialect.driver not in eligibility.TESTED_MYSQL_DRIVERS:
            return f"they were not tested on {connection.dialect.driver}"
        return self._why_off or eligibility.of_connection(connection)

    def _of_tables(self, connection: Connection, shapes: Sequence[Shape]) -> str | None:
        if any(shape.mapper.local_table.schema for shape in shapes):
            return "a table is in another database"
        facts = self._catalog.facts(connection, [shape.table for shape in shapes])
        return eligibility.of_tables(tuple(shapes), tuple(facts))


class _Channel(CursorChannel):
    def _send(self, connection: WatchedConnection, calls: Sequence[Any], commit: bool) -> None:
        for _, run in groupby(calls, lambda write: id(write.shape if _can_share(write) else write)):
            first, *others = run
            compiled, cursor = self._prepared(connection, first.shape.plain if others else first.statement)
            try:
                if others:
                    cursor.executemany(compiled.sql, [write.bound for write in (first, *others)])
                    continue
                cursor.execute(compiled.sql, first.bound)
                if first.wants_record and cursor.description:
                    first.record = cursor.fetchall()[0]
                    first.readers = compiled.readers(tuple([column[1] for column in cursor.description]))
                elif first.wants_record:
                    first.record = (cursor.lastrowid,)
            except BaseException as error:
                self._fail(connection, error, compiled.sql, first.bound)
            if not first.shape.is_insert and cursor.rowcount != 1:
                raise StaleDataError("Another transaction changed the state since it was loaded.")


def _can_share(write: RowWrite) -> bool:
    """One INSERT with its neighbours. Strict mode judges each of its rows as it would one alone."""
    return write.shape.is_insert and write.is_forgotten()


def _channel(connection: Any) -> _Channel:
    if connection.channel is None:
        connection.channel = _Channel()
    channel: _Channel = connection.channel
    return channel


def _kind_of(connection: Connection) -> Any:
    return _MariadbShape if connection.dialect.insert_returning else _MysqlShape
