"""All that may differ between databases.

This base class is complete, and is written in portable SQLAlchemy Core: row locks, but no RETURNING and no upserts.
A database's subclass overrides what it does differently or faster. `tests/storage/test_dialects.py` is the contract.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import datetime
from typing import Any

from sqlalchemy import (
    URL,
    ColumnElement,
    Connection,
    Engine,
    Integer,
    Select,
    Table,
    and_,
    delete,
    func,
    literal,
    select,
)
from sqlalchemy import Row as Record
from sqlalchemy.orm import Mapper, Session

from relayer_sagas.base.runtime import Runtime
from relayer_sagas.messages.encryption import Cipher
from relayer_sagas.storage import engines, locking, version_2
from relayer_sagas.storage.connection import Backend, Fault, Transactions, WatchedConnection, shut_down_socket, sqlstate
from relayer_sagas.storage.queue import arrivals, bodies, claims, inbox, lanes, outbox, pauses, publications, writes
from relayer_sagas.storage.records import (
    Admission,
    Admitted,
    Claimed,
    ClaimRequest,
    Identity,
    LaneRule,
    LaneTurns,
    Preload,
    QueuedMessage,
    TableFacts,
    WriteSet,
)
from relayer_sagas.storage.state import states
from relayer_sagas.storage.tables import Tables, tables_in
from relayer_sagas.storage.types import UtcDateTime

Clock = Callable[[], datetime]
Finish = Callable[[], AbstractContextManager[Connection]]

# By the start of the standard SQLSTATE. 25006 is a read-only server, as a standby is after a failover.
_FAULTS = {
    "08": Fault.OUTAGE,
    "25006": Fault.OUTAGE,
    "40001": Fault.CONFLICT,
    "23505": Fault.UNIQUE,
    "22": Fault.BAD_VALUE,
}
_UPGRADES = {2: version_2.upgrade}
_REFUSALS = ("28", "3D", "42501")  # the login, the database's name, the right to connect


class Dialect:
    has_schemas = True
    has_xmin = False
    is_remote = True  # a call may go unanswered, and an outage spoils the pool's other connections
    max_writers: int | None = None  # how many transactions can write at once
    can_notify = False
    reports_wakes = False  # `write` names every consumer that it makes work for, and can hand off a send

    def __init__(self, schema: str | None, clock: Clock | None = None) -> None:
        # Ignoring the schema where there are none lets one set-up serve every database.
        self.tables = tables_in(schema if self.has_schemas else None)
        self.clock = clock  # replaces the database's own, for tests
        self.lane_rules: dict[str, LaneRule] = {}  # by consumer
        self.cipher = Cipher()  # for each body that it writes
        self.largest_message = 0  # in bytes, with its headers

    # Set-up

    def make_engine(self, url: URL, *, is_async: bool) -> Engine:
        """For asyncio, the sync engine inside the async one. It does not connect."""
        return engines.create(url, {}, is_async=is_async)

    def prepare_side_engine(self, engine: Engine) -> None:
        """For an engine that shares only its pool's settings with the application's."""

    def prepare_connection(self, connection: Connection) -> None:
        connection.execution_options(isolation_level="READ COMMITTED")

    def lock_schema(self, connection: Connection) -> AbstractContextManager[object]:
        """In a writing transaction, keep other processes from creating the tables too."""
        return nullcontext()

    def create_tables(self, connection: Connection) -> None:
        """Those that are missing."""
        self.tables.metadata.create_all(connection)

    def upgrade_tables(self, connection: Connection, version: int) -> None:
        """From the version before."""
        for step in _UPGRADES[version](connection.schema_for_object(self.tables.version)):
            connection.execute(step)

    def locate_tables(self, connection: Connection) -> None:
        """Replace `tables` with ones that name their schema, if the application could change what bare names mean."""

    def check_server(self, connection: Connection) -> None:
        """Raise `ConfigurationError` if it cannot run deliveries."""

    def check_connection(self, connection: Connection) -> None:
        """Likewise, if it cannot even store a message."""

    def check_declaration(self, mapper: Mapper[Any], url: URL) -> None:
        """Likewise, for a state's class."""

    def check_state(self, connection: Connection, mapper: Mapper[Any]) -> None:
        """Likewise, for its tables as they are stored."""

    # Transactions

    def bound(self, connection: Connection, *, write: bool) -> None:
        """As a transaction's first statement: have the server end it if the client falls silent, where it can."""

    def unbound(self, connection: WatchedConnection) -> None:
        """Between transactions: take back whatever limits have outlasted theirs."""

    def sees_later_commits(self, connection: Connection) -> bool:
        """For the application's own transaction: False if it may go on with reads that are out of date."""
        return True

    def ends_transaction(self, statement: object, sql: str) -> bool:
        """Whether this DDL or text would commit here, although standard SQL would not."""
        return False

    def begin_writing(self, connection: Connection) -> None:
        """Before a transaction reads what it may then write."""

    def begin_snapshot(self, connection: Connection) -> None:
        """As a transaction's first statement: let all its reads see one moment."""
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")

    def given_time(self) -> datetime | None:
        """The time, unless it is for the server to say."""
        return self.clock() if self.clock else None

    def now(self, connection: Connection) -> datetime:
        return self.given_time() or connection.execute(select(func.current_timestamp(type_=UtcDateTime))).scalar_one()

    def limit_time(self, connection: WatchedConnection, time_limit: float) -> datetime:
        """As a transaction's first statement: have the server end it in time, where it can. Returns the time."""
        return self.now(connection)

    # Deliveries

    def admit(
        self, connection: WatchedConnection, rows: Sequence[QueuedMessage], time_limit: float, preload: Preload | None
    ) -> Admitted:
        """As `limit_time`, then delete each row under its claim and record its identity. The identities must differ."""
        now, admissions = self.limit_time(connection, time_limit), []
        for row in rows:
            if not self._take_unless_paused(connection, row):
                admissions.append(Admission.LOST)
            else:
                is_first = self.finish_identity(connection, row, now)
                admissions.append(Admission.ADMITTED if is_first else Admission.DUPLICATE)
        return Admitted(now, admissions)

    def take_changes(self, connection: Connection, session: Session, states: Collection[Any]) -> Sequence[object]:
        """In place of flushing a session that nothing observes, take all its changes or none, for `WriteSet.rows`."""
        return ()

    def can_wait(self, connection: Connection, rows: Sequence[object]) -> bool:
        """Whether what `take_changes` took will be written the same after more of the application's code has run."""
        return True

    def write(self, connection: Connection, work: WriteSet, now: datetime | None, *, notify: bool = False) -> set[str]:
        """Returns the consumers that have a message due at once. With `now` None, the database's clock is used."""
        writes.assign_lanes(work.sends, self.lane_rules)
        writes.write(self.tables, connection, work, self.cipher, now or self.now(connection))
        return work.due()

    def write_last(self, connection: Connection, work: WriteSet, now: datetime) -> set[str]:
        """As `write`, when only `connection.commit()` follows. It may send COMMIT, if a stale row fails first."""
        return self.write(connection, work, now)

    # The queue

    def claim(self, slot: Transactions, request: ClaimRequest) -> Claimed:
        claimed = self._claim_from_lanes(slot, request, request.turns) if request.turns else self._claim(slot, request)
        return claimed._replace(rows=bodies.load(self.tables, slot, claimed.rows, request.largest_body))

    def prepare_claim(self, connection: Connection) -> datetime:
        """As a claiming transaction's first statement, in place of `bound`. Returns the time."""
        return self.now(connection)

    def refresh_plans(self, slot: Transactions) -> None:
        """Called often while there is a backlog."""

    def prefer_indexes(self, connection: Connection) -> None:
        """For this transaction's statements on the outbox, which swings between empty and huge."""

    def store_arrivals(self, slot: Transactions, rows: Sequence[QueuedMessage]) -> list[QueuedMessage]:
        """Put arrivals in the outbox, in this order, and reserve their identities. Returns the duplicates."""
        with slot.transaction() as connection:
            self.prefer_indexes(connection)
            now = self.now(connection)
            new, duplicates = arrivals.separate_known(self.tables, connection, rows)
            # Another worker may have stored the same message since the look.
            for row in self._store_and_reserve(connection, new, now):
                outbox.drop(self.tables, connection, row)
                duplicates.append(row)
        return duplicates

    def reserve_identity(self, connection: Connection, row: QueuedMessage, now: datetime) -> bool:
        """Record that this stored row is the one to apply its message. False if another has, or will."""
        # A saga's rows to itself have no copies, and may be cancelled, which would leave the record behind for ever.
        return row.self_addressed or self._record_identity(connection, row, now, is_done=False)

    def finish_identity(self, connection: Connection, row: QueuedMessage, now: datetime) -> bool:
        """Record that this row's message is done with. False if it is a duplicate."""
        return self._record_identity(connection, row, now, is_done=True)

    @contextmanager
    def hold_for_publish(
        self, slot: Transactions, rows: Sequence[QueuedMessage], lease: float, time_limit: float
    ) -> Iterator[tuple[list[QueuedMessage], Finish]]:
        """Yield the rows whose claims still stand, and a way into the transaction that records what became of them."""
        with slot.transaction(sets_limits=True) as connection:
            self.limit_time(connection, time_limit)
            yield publications.lock(self.tables, connection, rows), lambda: nullcontext(connection)

    def take(
        self, connection: Connection, table: Table, where: ColumnElement[bool], columns: Sequence[ColumnElement[Any]]
    ) -> Sequence[Record[Any]]:
        """Delete the rows that are chosen by their keys, and return these columns of them."""
        records = locking.lock(connection, select(*columns).where(where))
        locking.change(connection, delete(table).where(where))
        return records

    # States

    def lock_states(self, session: Session, mapper: Mapper[Any], identities: Sequence[Identity]) -> None:
        """In a transaction that has called `begin_writing`."""
        states.lock(session, mapper, identities)

    def lock_names(self, connection: Connection, names: Collection[str]) -> None:
        """Wait for the end of any other transaction that has called this with one of these names."""
        connection.execute(select(self.tables.version).with_for_update())

    def forget_names(self, connection: Connection, limit: int) -> int:
        """Remove up to so many of the rows that `lock_names` has left behind, if it leaves any."""
        return 0

    def load_states(self, session: Session, mapper: Mapper[Any], identities: Sequence[Identity]) -> Sequence[Any]:
        return states.load_many(session, mapper, identities)

    def facts_of(self, connection: Connection, tables: Collection[str]) -> TableFacts:
        return TableFacts()

    def explain(self, connection: Connection, mapper: Mapper[Any] | None) -> Iterable[str]:
        """In sentences, which of its shortcuts this state cannot take; for None, which no delivery can."""
        return ()

    # Waking other processes

    def notify(self, connection: Connection, consumers: Iterable[str]) -> None:
        """When this transaction commits, tell listening workers that these consumers have work."""

    def listen(
        self,
        slot: Transactions,
        runtime: Runtime,
        heard: Callable[[str | None], object],
        goes_on: Callable[[], bool],
        channel: str | None = None,
    ) -> None:
        """While `goes_on`, pass on the consumers named, and None for whatever was missed. It may return at once.

        With `channel`, a plain name, it hears the sagas that change while `tables.waiters` has them under that name.
        """

    # Faults

    def classify(self, error: BaseException | None) -> Fault:
        """Of an error of the driver's."""
        state = sqlstate(error)
        return next((fault for start, fault in _FAULTS.items() if state.startswith(start)), Fault.OTHER)

    def is_refusal(self, error: BaseException | None) -> bool:
        """Of the driver's error on connecting: whether the set-up is wrong, so that waiting would not help."""
        return sqlstate(error).startswith(_REFUSALS)

    def sever(self, driver: Any) -> None:
        """From another thread: end the transaction of this connection of the driver's, and fail what waits on it."""
        shut_down_socket(driver)

    def is_working(self, connection: Connection, backend: Backend) -> bool:
        """Whether the server is running a statement for that transaction. True if it cannot say."""
        return True

    def terminate(self, connection: Connection, backend: Backend) -> None:
        """End a transaction of this worker's that `is_working` has denied, which would hold its locks for long."""

    def end_silent(self, slot: Transactions) -> int:
        """End any worker's transactions that the server has waited on past their limit. Returns how many."""
        return 0

    # Reports

    def contains(self, column: ColumnElement[str], text: str) -> ColumnElement[bool]:
        """Exactly this text, case included."""
        return func.char_length(func.replace(column, text, "")) <= func.char_length(column) - len(text)

    def position(self, column: ColumnElement[str], text: str) -> ColumnElement[int]:
        """Of this text's first character in the column, from 1; 0 if it is not there."""
        return func.position(literal(text).op("IN")(column.self_group()), type_=Integer)

    def joined(self, part: ColumnElement[str], rows: Select[Any], order: ColumnElement[int]) -> ColumnElement[str]:
        """In a snapshot: this text of each row, with a comma between two. They have that order, and may correlate."""
        parts = rows.with_only_columns(part.label("part")).subquery()
        return select(func.aggregate_strings(parts.c.part, ",")).scalar_subquery()

    @staticmethod
    def history_before(tables: Tables, saga_id: ColumnElement[str], seq: ColumnElement[int]) -> ColumnElement[bool]:
        """The entries that come before this one in the index. Other sagas' may be among them."""
        history = tables.history
        return and_(history.c.subject == saga_id, history.c.seq < seq)

    def oldest_snapshot(self, connection: Connection) -> Record[Any] | None:
        """Whatever has kept dead rows from being removed for longest: `holder`, `age` and `transactions`."""
        return None

    def _claim(self, slot: Transactions, request: ClaimRequest) -> Claimed:
        with slot.transaction() as connection:
            return claims.lock_and_claim(self.tables, connection, request, self.now(connection))

    def _claim_from_lanes(self, slot: Transactions, request: ClaimRequest, turns: LaneTurns) -> Claimed:
        [consumer] = request.quotas
        with slot.transaction(write=False, sets_limits=True) as connection:
            if not lanes.has_any(self.tables, connection, consumer, now := self.prepare_claim(connection)):
                return Claimed([], {})
            if self.max_writers is None:
                return lanes.claim(self.tables, connection, request, turns, self.lane_rules[consumer], now)
        with slot.transaction() as connection:  # only now the one lock, which an idle worker must not take
            return lanes.claim(self.tables, connection, request, turns, self.lane_rules[consumer], self.now(connection))

    def _take_unless_paused(self, connection: Connection, row: QueuedMessage) -> bool:
        if row.seq is None:
            return not pauses.has(self.tables, connection, row.consumer)
        return outbox.remove(self.tables, connection, row, unless_paused=not row.has_run)

    def _record_identity(self, connection: Connection, row: QueuedMessage, now: datetime, *, is_done: bool) -> bool:
        return inbox.record(self.tables, connection, row, now, is_done=is_done)

    def _store_and_reserve(
        self, connection: Connection, rows: Collection[QueuedMessage], now: datetime
    ) -> list[QueuedMessage]:
        """Returns the rows that were stored but could not be reserved."""
        for row in rows:
            outbox.store(self.tables, connection, row, self.cipher, now, None)
        return [row for row in rows if not self.reserve_identity(connection, row, now)]
