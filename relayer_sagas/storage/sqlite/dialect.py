"""SQLite: one file, one write lock, and the process's own clock."""

import re
import sqlite3
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import URL, ColumnElement, Connection, Engine, Integer, func
from sqlalchemy import text as sql_text
from sqlalchemy.orm import Mapper, Session

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.storage.connection import Fault, Transactions
from relayer_sagas.storage.dialect import Finish
from relayer_sagas.storage.queue import publications
from relayer_sagas.storage.records import Claimed, ClaimRequest, Identity, QueuedMessage, TableFacts
from relayer_sagas.storage.sql import as_json
from relayer_sagas.storage.sqlite import claims, engines
from relayer_sagas.storage.upserts import UpsertingDialect

_OUTAGE_CODES = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
_UNIQUE_CODES = (sqlite3.SQLITE_CONSTRAINT_PRIMARYKEY, sqlite3.SQLITE_CONSTRAINT_UNIQUE)
_OLDEST = (3, 35)  # for RETURNING
_LONGEST_GLOB = 10_000  # characters; SQLite refuses a pattern of over 50,000 bytes
_FACTS = sql_text("""SELECT
    EXISTS (SELECT 1 FROM sqlite_master, json_each(:names) AS given
        WHERE sqlite_master.type = 'trigger' AND lower(tbl_name) = lower(given.value)) AS has_triggers,
    EXISTS (SELECT 1 FROM json_each(:names) AS given, pragma_index_list(given.value)
        WHERE "unique" AND origin <> 'pk') AS has_unique_columns""")


class SqliteDialect(UpsertingDialect):
    has_schemas = False
    is_remote = False
    max_writers = 1

    def make_engine(self, url: URL, *, is_async: bool) -> Engine:
        return engines.make_engine(url, is_async=is_async)

    def prepare_connection(self, connection: Connection) -> None:
        """Its one level of isolation is serial."""

    def check_server(self, connection: Connection) -> None:
        version = connection.dialect.server_version_info or _OLDEST
        if version < _OLDEST:
            raise ConfigurationError(
                f"This Python has SQLite {'.'.join(map(str, version))}, and delivering needs 3.35 or later. "
                "Upgrade SQLite or Python, or use PostgreSQL."
            )

    def is_refusal(self, error: BaseException | None) -> bool:
        return self.classify(error) is not Fault.OUTAGE

    def begin_writing(self, connection: Connection) -> None:
        engines.begin_immediate(connection)

    def begin_snapshot(self, connection: Connection) -> None:
        connection.exec_driver_sql("SAVEPOINT s")

    def given_time(self) -> datetime:
        """`CURRENT_TIMESTAMP` moves in whole seconds."""
        return self.clock() if self.clock else datetime.now(UTC)

    @contextmanager
    def hold_for_publish(
        self, slot: Transactions, rows: Sequence[QueuedMessage], lease: float, time_limit: float
    ) -> Iterator[tuple[list[QueuedMessage], Finish]]:
        """The application needs the one lock too, so the claims are renewed instead."""
        with slot.transaction() as connection:
            until = self.given_time() + timedelta(seconds=lease)
            mine = publications.lock(self.tables, connection, rows)
            publications.renew(self.tables, connection, mine, until)
        yield mine, slot.transaction

    def lock_states(self, session: Session, mapper: Mapper[Any], identities: Sequence[Identity]) -> None:
        """`begin_writing` has locked everything."""

    def lock_names(self, connection: Connection, names: Collection[str]) -> None:
        """Likewise."""

    def facts_of(self, connection: Connection, tables: Collection[str]) -> TableFacts:
        record = connection.execute(_FACTS, {"names": as_json(list(tables))}).one()
        return TableFacts(bool(record.has_triggers), bool(record.has_unique_columns))

    def classify(self, error: BaseException | None) -> Fault:
        code = getattr(error, "sqlite_errorcode", 0)
        return Fault.OUTAGE if code & 0xFF in _OUTAGE_CODES else Fault.UNIQUE if code in _UNIQUE_CODES else Fault.OTHER

    def sever(self, driver: Any) -> None:
        if isinstance(driver, sqlite3.Connection):  # aiosqlite's is ended by cancelling its task
            driver.interrupt()
            driver.rollback()

    def contains(self, column: ColumnElement[str], text: str) -> ColumnElement[bool]:
        if len(text) > _LONGEST_GLOB:
            return func.instr(column, text) > 0
        # Over twice as fast as instr(), and unlike LIKE it minds case.
        return column.bool_op("GLOB")("*" + re.sub(r"[*?\[]", r"[\g<0>]", text) + "*")

    def position(self, column: ColumnElement[str], text: str) -> ColumnElement[int]:
        return func.instr(column, text, type_=Integer)

    def _claim(self, slot: Transactions, request: ClaimRequest) -> Claimed:
        if request.skip:
            return super()._claim(slot, request)
        return claims.claim(self.tables, slot, request, self.given_time)
