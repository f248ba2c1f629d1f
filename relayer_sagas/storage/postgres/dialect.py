"""PostgreSQL: each step of a delivery as one statement, and notifications between processes."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import UTC, datetime
from functools import partial
from typing import Any

from sqlalchemy import URL, ColumnElement, Connection, Engine, func, select, text, tuple_
from sqlalchemy import Row as Record
from sqlalchemy.orm import Mapper, Session

from relayer_sagas.base.runtime import Runtime
from relayer_sagas.storage.connection import Backend, Fault, Transactions, WatchedConnection, sqlstate
from relayer_sagas.storage.dialect import Clock
from relayer_sagas.storage.postgres import (
    activity,
    admission,
    arrays,
    arrivals,
    claims,
    engines,
    limits,
    merged_write,
    names,
    notifications,
)
from relayer_sagas.storage.postgres.catalog import Catalog
from relayer_sagas.storage.postgres.fast.paths import FastPaths
from relayer_sagas.storage.queue import order_groups, writes
from relayer_sagas.storage.records import (
    Admitted,
    Claimed,
    ClaimRequest,
    Identity,
    Preload,
    QueuedMessage,
    TableFacts,
    WriteSet,
    digest,
)
from relayer_sagas.storage.sql import as_json
from relayer_sagas.storage.tables import Tables, tables_in
from relayer_sagas.storage.types import UtcDateTime
from relayer_sagas.storage.upserts import UpsertingDialect

_SERVER_TIME = select(func.statement_timestamp(type_=UtcDateTime))
_LOCK_EACH = text("SELECT pg_advisory_xact_lock(number) FROM unnest(CAST(:numbers AS bigint[])) AS number")
_CREATION_LOCK = 0x72656C61796572  # any number that other programs are unlikely to use
_OUTAGE_STATES = ("53100", "53300", "57P0")  # disk or connections used up; the server going down or starting
_DEADLOCK = "40P01"
# libpq gives no SQLSTATE for a failure to connect. In another language, a refusal is waited for like an outage.
_REFUSAL = re.compile(
    r'authentication failed|no password supplied|pg_hba\.conf|(database|role) ".*" does not exist'
    r"|no such (database|user)"
    r"|permission denied for database|is not permitted to log in|invalid \w+ value|`sslmode` parameter"
    r"|does not support SSL|rejected SSL upgrade|certificate verify failed|root certificate file"
)


class PostgresDialect(UpsertingDialect):
    has_xmin = True
    can_notify = True
    reports_wakes = True

    def __init__(self, schema: str | None, clock: Clock | None = None) -> None:
        super().__init__(schema, clock)
        self._channel = f"relayer_{digest(schema or '')[:16]}"
        self._catalog = Catalog()
        self._fast = FastPaths(self._catalog)

    def make_engine(self, url: URL, *, is_async: bool) -> Engine:
        return engines.make_engine(url, is_async=is_async)

    def prepare_side_engine(self, engine: Engine) -> None:
        engines.close_without_waiting(engine)

    def lock_schema(self, connection: Connection) -> AbstractContextManager[object]:
        connection.execute(select(func.pg_advisory_xact_lock(_CREATION_LOCK)))
        return nullcontext()

    def locate_tables(self, connection: Connection) -> None:
        if self.tables.schema is None:
            schema = names.find_schema(connection, is_own=isinstance(connection, WatchedConnection))
            self.tables = tables_in(schema) if schema else self.tables

    def bound(self, connection: Connection, *, write: bool) -> None:
        limits.bound(connection, write=write)

    def begin_snapshot(self, connection: Connection) -> None:
        super().begin_snapshot(connection)
        connection.exec_driver_sql("SET LOCAL jit = off")  # compiling a report's subqueries takes seconds

    def now(self, connection: Connection) -> datetime:
        return self.given_time() or connection.execute(_SERVER_TIME).scalar_one()

    def limit_time(self, connection: WatchedConnection, time_limit: float) -> datetime:
        record = connection.execute(admission.LIMIT_TIME, admission.limits(time_limit)).one()
        connection.time_limit = time_limit
        return self._began(connection, Backend(record.pid, record.began), self.given_time())

    def admit(
        self, connection: WatchedConnection, rows: Sequence[QueuedMessage], time_limit: float, preload: Preload | None
    ) -> Admitted:
        given = self.given_time()
        values = admission.values(rows, time_limit, given)
        loaded = preload and self._fast.preload(connection, admission.of_one(self.tables), values, preload)
        if loaded:
            record, state = loaded
        else:
            statement = admission.of_one(self.tables) if len(rows) == 1 else admission.of_many(self.tables)
            [record], state = self._fast.execute(connection, [(statement, values)]), None
        admissions, backend = admission.read(record, rows)
        return Admitted(self._began(connection, backend, given), admissions, bool(loaded), state)

    def take_changes(self, connection: Connection, session: Session, states: Collection[Any]) -> Sequence[object]:
        return self._fast.save(connection, session, states) or ()

    def can_wait(self, connection: Connection, rows: Sequence[object]) -> bool:
        return self._fast.bind(connection, rows)

    def write(self, connection: Connection, work: WriteSet, now: datetime | None, *, notify: bool = False) -> set[str]:
        return self._write(connection, work, now, notify=notify, commit=False)

    def write_last(self, connection: Connection, work: WriteSet, now: datetime) -> set[str]:
        return self._write(connection, work, now, notify=False, commit=True)

    def refresh_plans(self, slot: Transactions) -> None:
        claims.refresh_plans(slot)

    def prefer_indexes(self, connection: Connection) -> None:
        connection.execute(arrivals.SET_UP)

    def prepare_claim(self, connection: Connection) -> datetime:
        return claims.prepare(connection, self.given_time)

    def lock_names(self, connection: Connection, names: Collection[str]) -> None:
        numbers = sorted(int(digest(self._channel, name)[:15], 16) for name in names)
        connection.execute(_LOCK_EACH, {"numbers": numbers})

    def load_states(self, session: Session, mapper: Mapper[Any], identities: Sequence[Identity]) -> Sequence[Any]:
        if (statement := arrays.load_by_keys(mapper)) is None:
            return super().load_states(session, mapper, identities)
        return session.scalars(statement, {"keys": [key for (key,) in identities]}).unique().all()

    def facts_of(self, connection: Connection, tables: Collection[str]) -> TableFacts:
        return TableFacts.of(self._catalog.facts(connection, tables))

    def explain(self, connection: Connection, mapper: Mapper[Any] | None) -> Iterable[str]:
        return self._fast.explain(connection, mapper)

    def notify(self, connection: Connection, consumers: Iterable[str]) -> None:
        connection.execute(select(*(func.pg_notify(self._channel, consumer) for consumer in consumers)))

    def listen(
        self,
        slot: Transactions,
        runtime: Runtime,
        heard: Callable[[str | None], object],
        goes_on: Callable[[], bool],
        channel: str | None = None,
    ) -> None:
        if notifications.can_listen(slot):
            while goes_on():
                notifications.listen(slot, channel or self._channel, runtime, heard)

    def classify(self, error: BaseException | None) -> Fault:
        if sqlstate(error).startswith(_OUTAGE_STATES):
            return Fault.OUTAGE
        return Fault.CONFLICT if sqlstate(error) == _DEADLOCK or _is_outdated_plan(error) else super().classify(error)

    def is_refusal(self, error: BaseException | None) -> bool:
        return super().is_refusal(error) or _REFUSAL.search(str(error)) is not None

    def is_working(self, connection: Connection, backend: Backend) -> bool:
        return activity.is_working(connection, backend)

    def terminate(self, connection: Connection, backend: Backend) -> None:
        activity.terminate(connection, backend)

    def end_silent(self, slot: Transactions) -> int:
        with slot.transaction(write=False) as connection:
            return limits.end_silent(connection)

    def contains(self, column: ColumnElement[str], text: str) -> ColumnElement[bool]:
        return func.strpos(column, text) > 0

    @staticmethod
    def history_before(tables: Tables, saga_id: ColumnElement[str], seq: ColumnElement[int]) -> ColumnElement[bool]:
        # With `subject =`, a planner that expects a short history would read and sort all of a long one.
        history = tables.history
        return tuple_(history.c.subject, history.c.seq) < tuple_(saga_id, seq)

    def oldest_snapshot(self, connection: Connection) -> Record[Any] | None:
        return activity.oldest_snapshot(connection)

    def _claim(self, slot: Transactions, request: ClaimRequest) -> Claimed:
        return claims.claim(self.tables, slot, request, self.given_time)

    def _store_and_reserve(
        self, connection: Connection, rows: Collection[QueuedMessage], now: datetime
    ) -> list[QueuedMessage]:
        if arrivals.fit_one_statement(rows):
            return arrivals.store_and_reserve(self.tables, connection, list(rows), self.cipher, now)
        return super()._store_and_reserve(connection, rows, now)

    def _write(
        self, connection: Connection, work: WriteSet, now: datetime | None, *, notify: bool, commit: bool
    ) -> set[str]:
        writes.assign_lanes(work.sends, self.lane_rules)
        due, parts, tables = work.due(), merged_write.parts_of(work, self.cipher), self.tables
        if notify and due:
            parts["notify"] = [[self._channel, consumer] for consumer in due]
        pieces = list(merged_write.pieces(parts)) if parts else []
        statements = [
            (merged_write.merged(tables, tuple(piece), None), {"relayer_parts": as_json(piece), "relayer_now": now})
            for piece in pieces
        ]
        statements += order_groups.advancing(tables, work.order_groups, now)
        if not (statements or work.rows):
            return due
        merge = partial(merged_write.merged, tables, tuple(pieces[0])) if pieces else None
        records = self._fast.execute(connection, statements, writes=work.rows, merge=merge, commit=commit)
        for _, woken, told, _, handed_off, _ in records[: len(pieces)]:
            if handed_off:
                next(row for row in work.sends if row.claim is not None).seq = handed_off
            due.update(woken or (), told or ())
        return due

    def _began(self, connection: WatchedConnection, backend: Backend, given: datetime | None) -> datetime:
        connection.backend = backend
        return given or backend.began.astimezone(UTC)


def _is_outdated_plan(error: BaseException | None) -> bool:
    """A migration changed a column's type under a prepared statement, which the driver now prepares afresh."""
    routine = getattr(getattr(error, "diag", None), "source_function", None)
    return routine == "RevalidateCachedQuery" or type(error).__name__ == "InvalidCachedStatementError"
