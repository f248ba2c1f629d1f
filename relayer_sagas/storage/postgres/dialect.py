"""PostgreSQL: each step of a delivery as one statement, and notifications between processes."""

from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import URL, ColumnElement, Connection, Engine, Executable, func, select, tuple_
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
    merged_write,
    notifications,
)
from relayer_sagas.storage.postgres.fast.paths import FastPaths
from relayer_sagas.storage.records import (
    Admitted,
    Claimed,
    ClaimRequest,
    Identity,
    Preload,
    QueuedMessage,
    StateWrite,
    WriteSet,
    digest,
)
from relayer_sagas.storage.sql import as_json
from relayer_sagas.storage.types import UtcDateTime
from relayer_sagas.storage.upserts import UpsertingDialect

_SERVER_TIME = select(func.statement_timestamp(type_=UtcDateTime))
_CREATION_LOCK = 0x72656C61796572  # any number that other programs are unlikely to use
_OUTAGE_STATES = ("53100", "53300", "57P0")  # disk or connections used up; the server going down or starting
_DEADLOCK = "40P01"
_KEPT_BYTES = 2**16  # a fast path's cursor holds on to its last parameters


class PostgresDialect(UpsertingDialect):
    has_xmin = True
    can_notify = True
    reports_wakes = True

    def __init__(self, schema: str | None, clock: Clock | None = None) -> None:
        super().__init__(schema, clock)
        self._channel = f"relayer_{digest(schema or '')[:16]}"
        self._fast = FastPaths()

    def make_engine(self, url: URL, *, is_async: bool) -> Engine:
        return engines.make_engine(url, is_async=is_async)

    def prepare_side_engine(self, engine: Engine) -> None:
        engines.close_without_waiting(engine)

    def lock_schema(self, connection: Connection) -> None:
        connection.execute(select(func.pg_advisory_xact_lock(_CREATION_LOCK)))

    def now(self, connection: Connection) -> datetime:
        return self.given_time() or connection.execute(_SERVER_TIME).scalar_one()

    def limit_time(self, connection: WatchedConnection, time_limit: float) -> datetime:
        record = connection.execute(admission.LIMIT_TIME, admission.limits(time_limit)).one()
        return self._began(connection, Backend(record.pid, record.began), self.given_time())

    def admit(
        self, connection: WatchedConnection, rows: Sequence[QueuedMessage], time_limit: float, preload: Preload | None
    ) -> Admitted:
        given = self.given_time()
        values = admission.values(rows, time_limit, given)
        loaded = None
        if len(rows) > 1:
            record: Sequence[Any] = connection.execute(admission.of_many(self.tables), values).one()
        elif preload and (loaded := self._fast.preload(connection, admission.of_one(self.tables), values, preload)):
            record = loaded.record
        else:
            record = self._one(connection, admission.of_one(self.tables), values)
        admissions, backend = admission.read(record, rows)
        return Admitted(self._began(connection, backend, given), admissions, bool(loaded), loaded and loaded.state)

    def flush(self, session: Session, versioned: Iterable[tuple[Any, str]]) -> Sequence[StateWrite]:
        taken = self._fast.save(session, versioned)
        session.flush()
        return taken

    def write(self, connection: Connection, work: WriteSet, now: datetime | None, *, notify: bool = False) -> set[str]:
        due, parts = work.due(), merged_write.parts_of(work)
        if notify and due:
            parts["notify"] = [[self._channel, consumer] for consumer in due]
        state = self._fast.write_or_merge(connection, work.states) if work.states else None
        for piece in merged_write.pieces(parts) if parts or state else ():
            text = as_json(piece)
            values = {"relayer_parts": text, "relayer_now": now, **(state.values if state else {})}
            statement = merged_write.merged(self.tables, tuple(piece), state.statement if state else None)
            is_small = len(text) < _KEPT_BYTES
            record = (
                self._one(connection, statement, values) if is_small else connection.execute(statement, values).one()
            )
            saved, woken, handed_off, _ = record
            if state:
                state.require_saved(saved)
                state = None
            if handed_off:
                next(row for row in work.sends if row.claim is not None).seq = handed_off
            due.update(woken or ())
        return due

    def claim(self, slot: Transactions, request: ClaimRequest) -> Claimed:
        return claims.claim(self.tables, slot, request, self.given_time)

    def refresh_plans(self, slot: Transactions) -> None:
        claims.refresh_plans(slot)

    def prefer_indexes(self, connection: Connection) -> None:
        connection.execute(arrivals.SET_UP)

    def load_states(self, session: Session, mapper: Mapper[Any], identities: Sequence[Identity]) -> Sequence[Any]:
        if (statement := arrays.load_by_keys(mapper)) is None:
            return super().load_states(session, mapper, identities)
        return session.scalars(statement, {"keys": [key for (key,) in identities]}).unique().all()

    def notify(self, connection: Connection, consumers: Iterable[str]) -> None:
        connection.execute(select(*(func.pg_notify(self._channel, consumer) for consumer in consumers)))

    def listen(
        self, slot: Transactions, runtime: Runtime, heard: Callable[[str | None], object], goes_on: Callable[[], bool]
    ) -> None:
        if notifications.can_listen(slot):
            while goes_on():
                notifications.listen(slot, self._channel, runtime, heard)

    def classify(self, error: BaseException | None) -> Fault:
        if sqlstate(error).startswith(_OUTAGE_STATES):
            return Fault.OUTAGE
        return Fault.CONFLICT if sqlstate(error) == _DEADLOCK or _is_outdated_plan(error) else super().classify(error)

    def is_working(self, connection: Connection, backend: Backend) -> bool:
        return activity.is_working(connection, backend)

    def terminate(self, connection: Connection, backend: Backend) -> None:
        activity.terminate(connection, backend)

    def contains(self, column: ColumnElement[str], text: str) -> ColumnElement[bool]:
        return func.strpos(column, text) > 0

    def history_before(self, saga_id: str, seq: int) -> ColumnElement[bool]:
        # With `subject =`, a planner that expects a short history would read and sort all of a long one.
        history = self.tables.history
        return tuple_(history.c.subject, history.c.seq) < (saga_id, seq)

    def oldest_snapshot(self, connection: Connection) -> Record[Any] | None:
        return activity.oldest_snapshot(connection)

    def _store_and_reserve(
        self, connection: Connection, rows: Collection[QueuedMessage], now: datetime
    ) -> list[QueuedMessage]:
        if arrivals.fit_one_statement(rows):
            return arrivals.store_and_reserve(self.tables, connection, list(rows), now)
        return super()._store_and_reserve(connection, rows, now)

    def _one(self, connection: Connection, statement: Executable, values: dict[str, Any]) -> Sequence[Any]:
        return self._fast.execute(connection, statement, values) or connection.execute(statement, values).one()

    def _began(self, connection: WatchedConnection, backend: Backend, given: datetime | None) -> datetime:
        connection.backend = backend
        return given or backend.began.astimezone(UTC)


def _is_outdated_plan(error: BaseException | None) -> bool:
    """A migration changed a column's type under a prepared statement, which the driver now prepares afresh."""
    routine = getattr(getattr(error, "diag", None), "source_function", None)
    return routine == "RevalidateCachedQuery" or type(error).__name__ == "InvalidCachedStatementError"
