"""The transaction of one attempt: its session and connection, and whatever rules out its commit."""

import logging
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from enum import Enum, auto
from functools import partial
from typing import Any, NoReturn, TypeVar

from sqlalchemy.exc import IntegrityError, SAWarning
from sqlalchemy.orm import InstanceState, Session, SessionTransaction
from sqlalchemy.orm.exc import StaleDataError

from relayer_sagas.base.errors import DeliveryError
from relayer_sagas.base.runtime import Runtime, Scope
from relayer_sagas.delivery.conflicts import LostCreationError, is_conflict
from relayer_sagas.delivery.deadline import Deadline
from relayer_sagas.delivery.diagnosis import AttemptFailed, caused, diagnose, settle_doubt
from relayer_sagas.delivery.effects import AfterWrite, Effect, EffectBuffer
from relayer_sagas.delivery.savepoints import Savepoints
from relayer_sagas.delivery.session import (
    DeliverySession,
    close_session,
    is_as_opened,
    keeps_to_one_transaction,
    open_session,
)
from relayer_sagas.delivery.tracked_states import TrackedStates
from relayer_sagas.delivery.writer import Committed, EffectWriter
from relayer_sagas.storage import compat
from relayer_sagas.storage.connection import Fault, WatchedConnection, out_of_time
from relayer_sagas.storage.database import Database
from relayer_sagas.storage.records import Admission, Preload, QueuedMessage
from relayer_sagas.storage.slot import ConnectionSlot
from relayer_sagas.storage.state import observers

logger = logging.getLogger("relayer_sagas")

_TRANSACTION_OPTIONS = {"isolation_level", "postgresql_readonly", "postgresql_deferrable"}

T = TypeVar("T")
MayWait = Callable[[InstanceState[Any]], bool]


class Phase(Enum):
    OPEN = auto()
    COMMITTING = auto()
    CLOSED = auto()


class UnitOfWork:
    """A context manager. It rolls back what did not commit, and then raises `AttemptFailed`, or the cancellation."""

    now: datetime
    scope: Scope | None = None  # the context variables of the delivery whose turn it is
    has_changed_other_states = False  # than those of its deliveries, as a parent's rejection does

    def __init__(
        self, slot: ConnectionSlot, runtime: Runtime, time_limit: float, *, lock: bool = False, is_plain: bool = False
    ) -> None:
        """`lock`: a state is locked before it is read. `is_plain`: the session is not of the application's kind."""
        slot.outage = None
        self.slot = slot
        self.database = slot.database
        self.locks_states = lock
        self.phase = Phase.OPEN
        self.connection: WatchedConnection | None = None
        self.fatal_error: BaseException | None = None  # ends the attempt even if application code caught it
        self.deadline = Deadline(slot, time_limit)
        self.effects = EffectBuffer()
        self.states = TrackedStates()
        self.used_sql = False  # whether the session has asked for the connection
        self.upcoming: deque[QueuedMessage] | tuple[()] = ()  # a batch's rows that have left the outbox, and yet to run
        self.session = open_session(self, is_plain=is_plain)
        self._runtime = runtime
        self._endings: list[Callable[[], object]] = []
        self._writer = EffectWriter(slot.database.dialect, slot.handoff, tells_waiters=not self.session.twophase)
        self._root: object = None  # the connection's transaction
        self._session_root: object = None
        # Flushed sessions whose listeners are yet to hear of the commit, each with its delivery's context variables.
        self._watched: dict[DeliverySession, Scope] = {}
        self._session_commits = not (is_plain or keeps_to_one_transaction(self.database))

    def __enter__(self) -> "UnitOfWork":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        failure = None if error is None else self._diagnose(error)
        self.phase = Phase.CLOSED
        self.deadline.stop()
        self.states.clear()
        if self.connection is not None:
            self.connection.guarded = self.connection.is_under_way = False
            self.connection.backend = self.connection.on_sql = None
        try:
            for session in dict.fromkeys((*self._watched, self.session)):
                close_session(session, rolls_back=failure is not None and observers.of_session(session) is not None)
        finally:
            if self.connection is not None:
                self.connection.reset_options()
            if failure is not None:
                self.slot.roll_back()
            while self._endings:
                self._endings.pop()()
        if error is None or failure is None:
            return
        if not self._runtime.is_cancellation(error):
            raise settle_doubt(failure, self.slot, self.connection) from None

    @property
    def is_open(self) -> bool:
        return self.phase is not Phase.CLOSED

    @property
    def is_observed(self) -> bool:
        return observers.of_session(self.session) is not None

    @property
    def has_watched_sessions(self) -> bool:
        return bool(self._watched)

    def at_end(self, act: Callable[[], object]) -> None:
        """Once its sessions are closed, with this delivery's context variables."""
        self._endings.append(partial(self.scope, act) if self.scope else act)

    def begin(self) -> WatchedConnection:
        connection = self.connection = self.slot.connect()
        if not self._session_commits:
            connection.begin()
        if self._session_commits or self.session.dispatch.after_begin:  # a listener may have to come first
            self.session.connection()
        connection.guarded, self.used_sql = True, False
        connection.on_sql = partial(self.effects.follow_sql, Savepoints())
        self._root, self._session_root = connection.get_transaction(), compat.autobegin(self.session)
        self.database.dialect.begin_writing(connection)
        return connection

    def admit(self, rows: Sequence[QueuedMessage], preload: Preload | None = None) -> list[Admission]:
        """Begin, and start the clock. `preload` is the state of the only row."""
        admitted = self.database.dialect.admit(self.begin(), rows, self.deadline.time_limit, preload)
        self.now = admitted.now
        self.start()
        if admitted.has_preloaded:
            self.states.preloaded[rows[0].saga_id or ""] = admitted.preloaded
        for row, admission in zip(rows, admitted.admissions, strict=True):
            if row.order_group and admission is not Admission.LOST:
                self.effects.order_groups.add(row.order_group)
        return admitted.admissions

    @contextmanager
    def before_admission(self) -> Iterator["UnitOfWork"]:
        """For a delivery that runs outside a transaction: a short one, which has committed when the block ends."""
        try:
            with UnitOfWork(self.slot, self._runtime, self.deadline.time_limit, lock=True) as inner:
                inner.session.info.update(self.session.info)  # which a listener may filter by
                inner.now = self.database.dialect.limit_time(inner.begin(), inner.deadline.time_limit)
                inner.start()
                yield inner
                committed = inner.commit()
        except AttemptFailed as failed:
            self.fail(failed.cause)
        finally:
            self.slot.overdue_at = self.deadline.at
        self._writer.include(committed)
        self.slot.release()

    def start(self) -> None:
        """The library's own first statements have worked, and the application's code comes next."""
        self.require_connection().is_under_way = True
        self.deadline.start()

    def require_open(self) -> None:
        if self.phase is Phase.CLOSED:
            raise DeliveryError("This session belongs to a delivery that has ended. Open a Session of your own.")

    def require_connection(self) -> WatchedConnection:
        self.require_open()
        if self.connection is None:
            raise DeliveryError(
                "No transaction is open while a handler with transaction=False runs, or such a step. Objects given to "
                "session.add() are saved after it returns; for queries, open a Session of your own. "
                "A state's relationships must be loaded eagerly, as by lazy='selectin'."
            )
        return self.connection

    def lend_connection(self) -> WatchedConnection:
        """For the session, whose next statement may read anything."""
        connection, self.used_sql = self.require_connection(), True
        self.catch_up()
        return connection

    def set_options(self, options: Mapping[str, Any]) -> None:
        """For the rest of this delivery. As in any session, it is too late once something was read."""
        is_late, connection = self.used_sql or bool(self.states.loaded), self.lend_connection()
        if is_late or options.keys() & _TRANSACTION_OPTIONS:
            warnings.warn("The delivery's transaction has begun; execution_options are ignored.", SAWarning, 3)
        else:
            connection.execution_options(**options)

    def catch_up(self) -> None:
        """In a batch, send what earlier deliveries left waiting."""
        if self._writer.has_waiting:
            try:
                self._writer.write(self.require_connection(), self.now)
            except Exception as error:
                self.fail(caused(DeliveryError("The writes of an earlier delivery of this batch failed."), error))

    def take_preloaded(self, saga_id: str) -> tuple[bool, Any]:
        """Whether the state was loaded ahead and a query would still find the same; and if so, its row or None."""
        if saga_id not in self.states.preloaded or self.used_sql or any(compat.changes_of(self.session)):
            return False, None
        if (row := self.states.preloaded.pop(saga_id)) is not None:
            compat.attach(self.session, row)
        return True, row

    def add(self, effects: Iterable[Effect]) -> None:
        """For code that has only the session, such as one of its event listeners."""
        self.require_open()
        is_committing = self.phase is Phase.COMMITTING
        if is_committing and self.require_connection().get_transaction() is not self._root:
            raise DeliveryError("This delivery has already committed, so it can send no more. Send from before_commit.")
        self.effects.extend(effects)
        if is_committing:
            self._write_effects(())

    def fail(self, error: BaseException) -> NoReturn:
        """Raise an error that ends the attempt even if it is caught."""
        if self.fatal_error is None and self.is_open:
            self.fatal_error = error
        raise error

    def check(self) -> None:
        """Raise if anything so far rules out a commit."""
        if self.fatal_error is not None:
            raise self.fatal_error
        if self.deadline.has_passed:
            raise out_of_time(self.deadline.time_limit)
        connection = self.connection
        if connection is None:
            return
        if connection.broken_rule:
            raise connection.broken_rule
        if connection.failure is not None:
            raise DeliveryError(
                "A SQL statement failed and its error was caught, which leaves the transaction unusable. "
                f"Wrap the statement in session.begin_nested(). It failed with: {connection.failure}"
            ) from connection.failure
        is_ours = connection.get_transaction() is self._root and self.session.get_transaction() is self._session_root
        if not (is_ours and (self.session.is_active or self._is_prepared)):
            raise DeliveryError("The delivery's transaction was ended or broken by application code.")

    def begin_savepoint(self, begin: Callable[[bool], SessionTransaction]) -> SessionTransaction:
        self.effects.follow(self.session, self.states.restore)
        savepoint = begin(True)
        self.states.mark(savepoint)
        return savepoint

    def flush_with(self, flush: Callable[[], T], *, is_last: bool = False) -> T:
        """Every flush of the session, an autoflush too, passes through here."""
        if self.connection is None and any(compat.changes_of(self.session)):
            self.require_connection()  # a flush that failed on it would take back what is waiting to be saved
        if not self.states.watches_flush:
            return flush()
        try:
            return self.states.flush(flush, is_last=is_last)
        except IntegrityError as error:
            self._note_lost_race(error)
            raise
        except StaleDataError as error:
            if not self.session.in_nested_transaction():
                self.fatal_error = self.fatal_error or error
            raise

    def flush(self) -> None:
        self.check()
        self.effects.raise_if_aborted()
        self.session.flush()

    def pass_on(self, may_flush_later: MayWait | None) -> None:
        """In a batch, end a delivery's work as its commit would. Its writes may wait until anything could read them."""
        rows = self._finish_session(may_flush_later)
        if self._must_write_now() or not self.database.dialect.can_wait(self.require_connection(), rows):
            self._write_effects(rows)
        else:
            self._writer.add(rows, self.effects.take())
        self.states.clear()
        self.used_sql = False
        if self.session not in self._watched:
            self.session.expunge_all()
            if is_as_opened(self.session):
                return
        self.session = open_session(self, is_plain=False)
        self._session_root = compat.autobegin(self.session)

    def commit(self) -> Committed:
        """Flush the states, which locks them, then write what was buffered, and commit."""
        connection, rows = self.require_connection(), self._finish_session()
        if self._must_write_now():
            self._write_effects(rows)
            rows = ()
        self._writer.add(rows, self.effects.take())
        self.check()
        self.phase, connection.guarded, commits = Phase.COMMITTING, False, connection.commits
        with self._noting_lost_race():
            if self._session_commits:
                self._writer.write(connection, self.now, self.effects.order_groups)
            else:
                self._writer.write_last(connection, self.now, self.effects.order_groups)
                connection.commit()
        for session, scope in self._watched.items():
            try:
                scope(compat.autobegin(session).commit)
            except Exception:
                if connection.commits == commits:
                    raise
                logger.exception("A listener of the session failed after the delivery had committed, which stands.")
        return self._writer.finish()

    @property
    def _is_prepared(self) -> bool:
        return self.session in self._watched and not self.session.twophase

    def _finish_session(self, may_flush_later: MayWait | None = None) -> Sequence[object]:
        """Flush it for the last time. Returns the rows that the dialect took instead, to write with the effects."""
        self.check()
        self.effects.raise_if_aborted()
        session, connection = self.session, self.require_connection()
        while savepoint := session.get_nested_transaction():
            savepoint.commit()
        has_options = connection.get_execution_options() is not connection.own_options
        if not (self._session_commits or has_options or self.is_observed):
            return self.flush_with(partial(self._take_or_flush, connection, may_flush_later), is_last=True)
        if session.twophase:  # preparing would end the transaction before the effects are written
            session.flush()
        else:
            self.states.before_flush()  # marks what was edited in place, for before_commit to see
            compat.prepare_to_commit(session)
        connection.reset_options()
        self._watched[session] = self._runtime.scope()
        self.check()
        return ()

    def _take_or_flush(self, connection: WatchedConnection, may_flush_later: MayWait | None) -> Sequence[object]:
        session = self.session
        if rows := self.database.dialect.take_changes(connection, session, [each.row for each in self.states.loaded]):
            return rows
        new, changed, _ = compat.changes_of(session)
        if may_flush_later and len(instances := {*new, *changed}) == 1 and may_flush_later(only := instances.pop()):
            self._writer.add_state(connection, self.now, only.obj())
            session.expunge_all()
        else:
            session.flush()
        return ()

    def _must_write_now(self) -> bool:
        return any(type(effect) is AfterWrite for effect in self.effects)

    def _write_effects(self, rows: Sequence[object]) -> None:
        while (effects := self.effects.take()) or rows:
            self._writer.add(rows, effects)
            rows = ()
            with self._noting_lost_race():
                self._writer.write(self.require_connection(), self.now)
            for effect in effects:
                if type(effect) is AfterWrite:
                    effect.run()

    @contextmanager
    def _noting_lost_race(self) -> Iterator[None]:
        try:
            yield
        except IntegrityError as error:
            self._note_lost_race(error)
            raise

    def _note_lost_race(self, error: IntegrityError) -> None:
        is_unique = self.database.dialect.classify(error.orig) is Fault.UNIQUE
        if is_unique and self.states.was_inserting(error, self.database.engine.dialect):
            self.fatal_error = self.fatal_error or caused(LostCreationError("Another created this saga first."), error)

    def _diagnose(self, error: BaseException) -> AttemptFailed:
        connection = self.connection
        failure = diagnose(error, self.fatal_error, self.slot, connection, self.deadline)
        failure.is_in_doubt = self.phase is Phase.COMMITTING and not is_conflict(failure.cause)
        if connection is not None:
            is_usable = self.session.is_active or self._is_prepared
            failure.has_failed_statement = connection.failure is not None or not is_usable
        return failure


def unit_of(session: Session, database: Database) -> UnitOfWork | None:
    """The unit of work of a delivery's session, if that is on this database."""
    unit = session.relayer_unit if isinstance(session, DeliverySession) else None
    return unit if isinstance(unit, UnitOfWork) and unit.database is database else None
