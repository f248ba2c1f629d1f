"""Throwaway databases for the test kit, and choosing by hand which outbox row runs next."""

import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path
from typing import Any

from sqlalchemy import (
    URL,
    Connection,
    Engine,
    Executable,
    MetaData,
    NullPool,
    bindparam,
    create_engine,
    create_mock_engine,
    event,
    func,
    insert,
    or_,
    select,
    update,
)
from sqlalchemy.exc import CompileError, DBAPIError, OperationalError
from sqlalchemy.orm import Mapper, Session
from sqlalchemy.schema import CreateSchema

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.storage import compat, urls
from relayer_sagas.storage.connection import sqlstate
from relayer_sagas.storage.database import Database
from relayer_sagas.storage.open import dialect_for
from relayer_sagas.storage.queue import order_groups, pauses
from relayer_sagas.storage.queue.outbox import new_claim
from relayer_sagas.storage.records import QueuedMessage, read_queued
from relayer_sagas.storage.slot import ConnectionSlot
from relayer_sagas.storage.sql import columns
from relayer_sagas.storage.tables import COMPATIBLE_FROM, QUEUED_COLUMNS, SCHEMA_VERSION, Tables

_LEASE = timedelta(seconds=10)
_NOT_ALLOWED = "42501"
_SPARE_DIALECTS: dict[bool, list[tuple[Any, Any]]] = {False: [], True: []}


@dataclass(frozen=True, slots=True)
class Waiting:
    row: QueuedMessage
    created_at: datetime
    due_at: datetime | None


@contextmanager
def throwaway(url: URL | None, *, is_async: bool) -> Iterator[Engine]:
    """An engine on a new, empty database, which is gone afterwards: SQLite, or one on the server of `url`."""
    with ExitStack() as stack:
        if url is None:
            engine = _engine(urls.parse_url("sqlite://", is_async=is_async), is_async)
            stack.callback(shutil.rmtree, Path(engine.url.database or "").parent, ignore_errors=True)
            stack.enter_context(_with_compiled_statements(engine))
        else:
            # A whole database, since a schema would not contain a table or a query that names another schema.
            name = f"relayer_test_{secrets.token_hex(8)}"
            is_mysql = urls.kind_of(url) == "mysql"
            _administer(url, f"CREATE DATABASE {name}", is_async)
            stack.callback(_administer, url, f"DROP DATABASE {name}{'' if is_mysql else ' WITH (FORCE)'}", is_async)
            if is_mysql:
                stack.callback(_end_mysql_sessions, url, name, is_async)
            else:
                _administer(url, f"ALTER DATABASE {name} SET synchronous_commit = off", is_async)
                _administer(url, f"ALTER DATABASE {name} SET datestyle = ISO", is_async)
            engine = _server_engine(url.set(database=name), is_async)
        stack.callback(engine.dispose)
        yield engine


@contextmanager
def _with_compiled_statements(engine: Engine) -> Iterator[None]:
    """Compiling is most of a short test's time, and what is compiled belongs to a dialect, so those are handed on."""
    spares = _SPARE_DIALECTS[engine.dialect.is_async]
    with suppress(IndexError):
        compat.give_compiled(engine, spares.pop())
    yield
    if engine.dialect.server_version_info:  # else it never connected, and is not ready for use
        spares.append(compat.take_compiled(engine))


def sync_twin(engine: Engine) -> Engine:
    """A blocking engine on the database of an async one."""
    url = urls.parse_url(engine.url.set(drivername=engine.dialect.name), is_async=False)
    twin = _engine(url, False)
    twin.update_execution_options(**engine.get_execution_options())
    if twin.dialect.name == "sqlite":
        event.listen(twin, "connect", lambda connection, record: connection.execute("PRAGMA synchronous = OFF"))
    return twin


def _engine(url: URL, is_async: bool) -> Engine:
    return dialect_for(url)(None).make_engine(url, is_async=is_async)


def _server_engine(url: URL, is_async: bool) -> Engine:
    if not is_async:
        return _engine(url, False)
    from sqlalchemy.ext.asyncio import create_async_engine

    # Unpooled: a connection belongs to one event loop, and the test's is not the harness's.
    options = {"isolation_level": "READ COMMITTED"} if urls.kind_of(url) == "mysql" else {}
    return create_async_engine(url, poolclass=NullPool, **options).sync_engine


def _administer(url: URL, sql: str, is_async: bool) -> Sequence[Any]:
    engine = _server_engine(url, True) if is_async else create_engine(url, poolclass=NullPool)
    with ConnectionSlot(Database(engine, is_async=is_async)) as slot:
        try:
            result = slot.connect().execution_options(isolation_level="AUTOCOMMIT").exec_driver_sql(sql)
        except DBAPIError as error:
            is_mysql = urls.kind_of(url) == "mysql"
            if not (slot.database.dialect.is_refusal(error.orig) if is_mysql else sqlstate(error.orig) == _NOT_ALLOWED):
                raise
            grant = "GRANT ALL ON `relayer\\_test\\_%`.* TO ..." if is_mysql else "ALTER ROLE ... CREATEDB"
            raise ConfigurationError(
                f"The test kit works in a database of its own, which the role of {urls.label_of(url)} may not create. "
                f"Allow it with {grant}."
            ) from None
        return result.scalars().all() if result.returns_rows else ()


def _end_mysql_sessions(url: URL, name: str, is_async: bool) -> None:
    """One that a test left open would keep the database from being dropped."""
    asking = f"SELECT id FROM information_schema.processlist WHERE db = '{name}'"
    for id in _administer(url, asking, is_async):
        with suppress(DBAPIError):  # it may have ended since
            _administer(url, f"KILL {id:d}", is_async)


def flatten_schemas(engine: Engine, metadatas: Iterable[MetaData]) -> None:
    """SQLite has no schemas, and MySQL's are other databases, so there all tables share one. Call it first."""
    tables = [table for metadata in metadatas for table in metadata.tables.values()]
    if engine.dialect.name == "postgresql" or not any(table.schema for table in tables):
        return
    first: dict[str, Any] = {}
    for table in tables:
        if (other := first.setdefault(table.name, table)).schema != table.schema:
            raise _needs_postgres(f"{other.fullname} and {table.fullname} differ only by their schema")
    engine.update_execution_options(schema_translate_map={table.schema: None for table in tables if table.schema})


def create_tables(database: Database, connection: Connection, metadatas: Iterable[MetaData]) -> None:
    """Fill an empty database."""
    tables, metadatas = database.tables, list(metadatas)
    is_sqlite = connection.dialect.name == "sqlite"
    if urls.kind_of(database.url) == "mysql":
        database.dialect.create_tables(connection)
    elif not is_sqlite:
        schemas = {table.schema for metadata in (tables.metadata, *metadatas) for table in metadata.tables.values()}
        for schema in filter(None, schemas):
            connection.execute(CreateSchema(schema, if_not_exists=True))
        tables.metadata.create_all(connection, checkfirst=False)
    else:
        for sql in _sqlite_definitions(tables):
            connection.exec_driver_sql(sql)
    connection.execute(insert(tables.version), {"version": SCHEMA_VERSION, "compatible_from": COMPATIBLE_FROM})
    for index, metadata in enumerate(metadatas):
        try:
            metadata.create_all(connection, checkfirst=index > 0 or not is_sqlite)
        except (CompileError, OperationalError) as error:
            if not is_sqlite:
                raise
            raise _needs_postgres(str(error)) from error


@cache
def _sqlite_definitions(tables: Tables) -> list[str]:
    found: list[str] = []

    def record(ddl: Any, *parameters: Any) -> None:
        found.append(str(ddl.compile(dialect=recorder.dialect)))

    recorder: Any = create_mock_engine("sqlite://", record)
    tables.metadata.create_all(recorder, checkfirst=False)
    return found


def _needs_postgres(why: str) -> ConfigurationError:
    return ConfigurationError(f'These tables cannot be made on SQLite. Pass url="postgresql://...". The cause: {why}')


def waiting(database: Database, connection: Connection) -> list[Waiting]:
    """The whole outbox, in the order of sending."""
    records = connection.execute(_statements(database.tables)["waiting"])
    return [Waiting(read_queued(record._mapping), record.created_at, record.due_at) for record in records]


def with_status(session: Session, mapper: Mapper[Any], status: str) -> Sequence[Any]:
    return session.scalars(select(mapper).where(mapper.c.saga_status == status)).unique().all()


def next_due(database: Database, connection: Connection, after: datetime) -> datetime | None:
    due: datetime | None = connection.scalar(_statements(database.tables)["next_due"], {"now": after})
    return due


def claim_oldest(database: Database, connection: Connection, now: datetime) -> QueuedMessage | None:
    """Of the rows that are due and may run, claim the one of the highest priority that was sent first.

    It passes over the consumers that claim from lanes.
    """
    values = {
        "now": now,
        "others": list(database.dialect.lane_rules),
    }
    while record := connection.execute(_statements(database.tables)["oldest"], values).first():
        row = read_queued(record._mapping)
        row.claim = new_claim()
        claim = {"of": row.seq, "claim": row.claim, "claimed_until": now + _LEASE}
        connection.execute(_statements(database.tables)["claim"], claim)
        if heads := order_groups.keep_heads(database.tables, connection, [row], now):
            return heads[0]
    return None


def readdress(database: Database, connection: Connection, type: str, consumer: str) -> None:
    """Give the waiting messages of one type to another consumer. What a saga sent to itself stays its own."""
    outbox = database.tables.outbox
    chosen = (outbox.c.type == type, outbox.c.timeout.is_(None), outbox.c.undo.is_(None))
    connection.execute(update(outbox).where(*chosen).values(consumer=consumer, subject=None))


@cache
def _statements(tables: Tables) -> dict[str, Executable]:
    outbox, due = tables.outbox, tables.outbox.alias("due")
    row, now = columns(outbox, QUEUED_COLUMNS), bindparam("now", type_=outbox.c.due_at.type)
    is_ready = or_(due.c.due_at <= now, due.c.lane.is_not(None))
    oldest = select(due.c.seq).where(is_ready, or_(due.c.claim.is_(None), due.c.claimed_until <= now))
    oldest = oldest.where(
        due.c.consumer.not_in(bindparam("others", expanding=True)), pauses.lacks(tables, due.c.consumer)
    )
    oldest_seq = oldest.order_by(func.coalesce(due.c.priority, 0).desc(), due.c.seq).limit(1).scalar_subquery()
    out_of_lane = {"lane": None, "due_at": func.coalesce(outbox.c.due_at, outbox.c.ready_at)}
    return {
        "waiting": select(*row, outbox.c.created_at, outbox.c.due_at).order_by(outbox.c.seq),
        "next_due": select(func.min(outbox.c.due_at)).where(outbox.c.due_at > now),
        "oldest": select(*row).where(outbox.c.seq == oldest_seq),
        "claim": update(outbox).where(outbox.c.seq == bindparam("of")).values(out_of_lane),
    }
