"""MySQL and MariaDB, on InnoDB in READ COMMITTED. With no notifications, other processes poll."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

from sqlalchemy import URL, ColumnElement, Connection, Engine, Integer, Select, Text, func
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.orm import Mapper, Session
from sqlalchemy.schema import ExecutableDDLElement
from sqlalchemy.sql.expression import FunctionElement

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.storage import compat, version_2_mysql
from relayer_sagas.storage.connection import Backend, Fault, Transactions, WatchedConnection, shut_down_socket
from relayer_sagas.storage.dialect import Clock, Dialect
from relayer_sagas.storage.locking import delete_by_key
from relayer_sagas.storage.mysql import admission, checks, claims, engines, sessions, writes
from relayer_sagas.storage.mysql.catalog import Catalog
from relayer_sagas.storage.mysql.fast import FastPaths
from relayer_sagas.storage.queue.writes import assign_lanes
from relayer_sagas.storage.records import (
    Admission,
    Admitted,
    Claimed,
    ClaimRequest,
    Preload,
    QueuedMessage,
    TableFacts,
    WriteSet,
    digest,
)

_WRITING_SECONDS, _READING_SECONDS = 10.0, 60.0
_LOCK = "INSERT INTO relayer_locks (number) VALUES (%s) ON DUPLICATE KEY UPDATE number = number"
_CREATION = "CONCAT('relayer ', CRC32(coalesce(DATABASE(), '')))"

_FAULTS = {
    # Unreachable, lost or killed; shutting down; out of connections or of disk; read-only, as after a failover.
    Fault.OUTAGE: (2002, 2003, 2006, 2013, 2055, 1927, 4031, 1053, 1040, 1203, 1226, 1021, 1114, 1290, 1792, 1836),
    Fault.CONFLICT: (1213, 1020, 1412),  # a deadlock; a row, or a table's definition, that changed since a snapshot
    Fault.UNIQUE: (1022, 1062, 1586),
    Fault.BAD_VALUE: (1264, 1265, 1292, 1300, 1366, 1367, 1406, 1525),
}
_FAULT_OF = {code: fault for fault, codes in _FAULTS.items() for code in codes}
_REFUSALS = (
    1044,
    1045,
    1049,
    1130,
    1251,
    1698,
    1862,
    2026,
    2059,
    2061,
    3118,
    3159,
    4151,
)  # the login, the database, TLS
_COMMITTING = re.compile(
    r"""(?:\s|/\*(?!M?!).*?\*/|(?:--\s|\#)[^\n]*\n)*
    (?: (?:create|drop)\b (?!\s+(?:or\s+replace\s+)?temporary\b|\s+prepare\b)
      | (?:alter|rename|truncate|grant|revoke|flush|optimize|repair|reset|install|uninstall|commit|xa)\b
      | rollback\b (?!(?:\s+work)?\s+to\b) | begin\b (?!\s+not\s+atomic\b) | start\s+transaction\b
      | (?:lock|unlock|check|analyze(?:\s+\w+)?)\s+tables?\b | set\b[^'"]*\bautocommit\b | set\s+password\b )""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)


class MysqlDialect(Dialect):
    has_schemas = False

    def __init__(self, schema: str | None, clock: Clock | None = None) -> None:
        super().__init__(schema, clock)
        self._catalog = Catalog()
        self._fast = FastPaths(self._catalog)
        self._severed: list[Backend] = []

    def make_engine(self, url: URL, *, is_async: bool) -> Engine:
        return engines.make_engine(url, is_async=is_async)

    def prepare_connection(self, connection: Connection) -> None:
        level = connection.get_execution_options().get("isolation_level", connection.default_isolation_level)
        checks.of_autocommit(connection)
        if level != "READ COMMITTED" or compat.is_autocommit(connection):
            super().prepare_connection(connection)

    @contextmanager
    def lock_schema(self, connection: Connection) -> Iterator[None]:
        """DDL commits, so the lock is the session's."""
        connection.exec_driver_sql(f"SELECT GET_LOCK({_CREATION}, 3600)")
        try:
            yield
            connection.exec_driver_sql("COMMIT")
        finally:
            if not connection.invalidated:
                with suppress(DBAPIError):
                    connection.exec_driver_sql(f"SELECT RELEASE_LOCK({_CREATION})")

    def create_tables(self, connection: Connection) -> None:
        for statement in version_2_mysql.CREATE:
            connection.exec_driver_sql(statement)

    def upgrade_tables(self, connection: Connection, version: int) -> None:
        """Version 1 has the tables of version 2."""

    def check_connection(self, connection: Connection) -> None:
        if connection.schema_for_object(self.tables.outbox):
            raise ConfigurationError(
                "On MySQL the library's tables are in the URL's database, so schema_translate_map cannot translate "
                "None. Name that database in the URL."
            )
        checks.of_connection(connection, self.largest_message)

    def check_declaration(self, mapper: Mapper[Any], url: URL) -> None:
        checks.of_declaration(mapper, url)

    def check_state(self, connection: Connection, mapper: Mapper[Any]) -> None:
        checks.of_stored_state(connection, mapper)

    def bound(self, connection: Connection, *, write: bool) -> None:
        if write:
            sessions.limit(connection, _WRITING_SECONDS, of_statements=False)

    def unbound(self, connection: WatchedConnection) -> None:
        sessions.restore(connection)

    def begin_snapshot(self, connection: Connection) -> None:
        sessions.limit(connection, _READING_SECONDS, of_statements=False)
        super().begin_snapshot(connection)

    def sees_later_commits(self, connection: Connection) -> bool:
        return connection.get_isolation_level() in ("READ COMMITTED", "SERIALIZABLE")  # which locks what it reads

    def ends_transaction(self, statement: object, sql: str) -> bool:
        if isinstance(statement, ExecutableDDLElement):
            sql = str(statement.compile(dialect=URL.create("mysql").get_dialect()()))
        return _COMMITTING.match(sql) is not None

    def given_time(self) -> datetime | None:
        return self.clock().astimezone(UTC) if self.clock else None

    def now(self, connection: Connection) -> datetime:
        now: datetime = self.given_time() or connection.exec_driver_sql("SELECT UTC_TIMESTAMP(6)").scalar_one()
        return now.replace(tzinfo=UTC)

    def limit_time(self, connection: WatchedConnection, time_limit: float) -> datetime:
        connection.backend = sessions.limit(connection, time_limit, of_statements=True)
        connection.time_limit = time_limit
        return self.now(connection)

    def admit(
        self, connection: WatchedConnection, rows: Sequence[QueuedMessage], time_limit: float, preload: Preload | None
    ) -> Admitted:
        if len(rows) == 1 or any(row.seq is None or row.has_run for row in rows):
            return super().admit(connection, rows, time_limit, preload)
        now = self.limit_time(connection, time_limit)
        admissions = dict.fromkeys(taken := admission.take(connection, rows), Admission.ADMITTED)
        admissions |= dict.fromkeys(admission.record(connection, taken, now, is_done=True), Admission.DUPLICATE)
        return Admitted(now, [admissions.get(row, Admission.LOST) for row in rows])

    def take_changes(self, connection: Connection, session: Session, states: Collection[Any]) -> Sequence[object]:
        return self._fast.save(connection, session, states) or ()

    def can_wait(self, connection: Connection, rows: Sequence[object]) -> bool:
        return self._fast.bind(connection, rows)

    def write(self, connection: Connection, work: WriteSet, now: datetime | None, *, notify: bool = False) -> set[str]:
        if work.rows:
            self._fast.run(connection, work.rows)
        assign_lanes(work.sends, self.lane_rules)
        writes.write(self.tables, connection, work, self.cipher, (now or self.now(connection)).astimezone(UTC))
        return work.due()

    def prepare_claim(self, connection: Connection) -> datetime:
        self.bound(connection, write=True)
        return self.now(connection)

    def lock_names(self, connection: Connection, names: Collection[str]) -> None:
        numbers = sorted({int(digest(name)[:15], 16) for name in names})
        if numbers:
            connection.exec_driver_sql(_LOCK, [(each,) for each in numbers])

    def forget_names(self, connection: Connection, limit: int) -> int:
        free = connection.exec_driver_sql(f"SELECT number FROM relayer_locks LIMIT {limit:d} FOR UPDATE SKIP LOCKED")
        return delete_by_key(connection, "relayer_locks", ["number"], free.all())

    def facts_of(self, connection: Connection, tables: Collection[str]) -> TableFacts:
        return TableFacts.of(self._catalog.facts(connection, tables))

    def explain(self, connection: Connection, mapper: Mapper[Any] | None) -> Iterable[str]:
        return self._fast.explain(connection, mapper)

    def classify(self, error: BaseException | None) -> Fault:
        return _FAULT_OF.get(_code_of(error), Fault.OTHER)

    def is_refusal(self, error: BaseException | None) -> bool:
        return _code_of(error) in _REFUSALS

    def sever(self, driver: Any) -> None:
        if backend := sessions.backend_of(driver):
            self._severed.append(backend)
        shut_down_socket(engines.socket_of(driver))

    def is_working(self, connection: Connection, backend: Backend) -> bool:
        return sessions.is_working(connection, backend)

    def terminate(self, connection: Connection, backend: Backend) -> None:
        sessions.kill(connection, backend)

    def end_silent(self, slot: Transactions) -> int:
        """The server ends those that it waits on. A statement goes on after its client has hung up, with its locks."""
        count = 0
        while self._severed:
            backend = self._severed.pop()
            with slot.transaction(write=False) as connection:
                count += sessions.kill(connection, backend)
        return count

    def contains(self, column: ColumnElement[str], text: str) -> ColumnElement[bool]:
        return self.position(column, text) > 0

    def position(self, column: ColumnElement[str], text: str) -> ColumnElement[int]:
        return func.instr(column, text, type_=Integer)

    def joined(self, part: ColumnElement[str], rows: Select[Any], order: ColumnElement[int]) -> ColumnElement[str]:
        return rows.with_only_columns(_GroupConcat(part, order)).order_by(None).scalar_subquery()

    def _claim(self, slot: Transactions, request: ClaimRequest) -> Claimed:
        if request.skip:
            return super()._claim(slot, request)
        return claims.claim(self.tables, slot, request, self.now, partial(self.bound, write=True))

    def _take_unless_paused(self, connection: Connection, row: QueuedMessage) -> bool:
        return super()._take_unless_paused(connection, row) if row.seq is None else admission.take_one(connection, row)

    def _record_identity(self, connection: Connection, row: QueuedMessage, now: datetime, *, is_done: bool) -> bool:
        return not admission.record(connection, [row], now.astimezone(UTC), is_done=is_done)


class _GroupConcat(FunctionElement[str]):
    type = Text()
    inherit_cache = True


@compiles(_GroupConcat)
def _group_concat(element: _GroupConcat, compiler: Any, **options: Any) -> str:
    part, order = (compiler.process(each, **options) for each in element.clauses)
    return f"GROUP_CONCAT({part} ORDER BY {order})"


def _code_of(error: BaseException | None) -> int:
    code = error.args[0] if error is not None and error.args and not isinstance(error, OSError) else 0
    return code if isinstance(code, int) else 0
