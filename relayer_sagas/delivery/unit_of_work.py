"""The transaction of one attempt: its session, what it has buffered, and whatever dooms it."""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from math import inf
from time import monotonic
from typing import Any, NoReturn, Protocol

from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.orm.attributes import instance_state
from sqlalchemy.orm.exc import StaleDataError

from relayer_sagas.base.errors import DeliveryError
from relayer_sagas.base.interruptions import Duplicate
from relayer_sagas.delivery.effects import Effects
from relayer_sagas.delivery.session import DeliverySession, delivery_session_class
from relayer_sagas.storage.connection import WatchedConnection, out_of_time
from relayer_sagas.storage.engines import begin_immediate
from relayer_sagas.storage.postgres.fast import updates
from relayer_sagas.storage.queue import inbox, order_groups, outbox, writes
from relayer_sagas.storage.records import Row
from relayer_sagas.storage.slot import Link

logger = logging.getLogger("relayer_sagas")


class ConflictError(StaleDataError):
    """Another transaction got there first. The attempt is rerun at once."""


class LostCreationError(ConflictError):
    """The state's INSERT hit a unique constraint. If a rerun hits it again, no race was the cause."""


def is_conflict(error: BaseException) -> bool:
    return isinstance(error, StaleDataError)


class Tracker(Protocol):
    """Watches one versioned row through a transaction's flushes and savepoints."""

    @property
    def row(self) -> Any: ...

    def before_flush(self) -> None: ...
    def after_flush(self) -> None: ...
    def lost_race(self, error: IntegrityError) -> bool: ...
    def take_update(self) -> updates.StateUpdate | None: ...
    def mark(self) -> Any: ...
    def restore(self, mark: Any) -> None: ...


@dataclass(slots=True)
class Then:
    """An effect that runs once those before it are written, and may add more."""

    run: Callable[[], None]


@dataclass(slots=True)
class Spoiled:
    """An effect that stands for half-done work. Unless a savepoint takes it back, the attempt fails."""

    error: BaseException


class Transaction:
    """As a context manager it rolls back what did not commit."""

    now: datetime
    face: object = None  # the AsyncSession, once async code has asked for it
    cause: BaseException  # after a failure, its true cause, whatever application code made of it

    def __init__(self, link: Link, time_limit: float, *, lock: bool = False) -> None:
        self.link = link
        link.outage = None
        self.database = database = link.database
        self.time_limit = time_limit
        self.deadline = inf
        self._began = monotonic()
        self.lock = lock  # whether to lock a state before reading it
        self.connection: WatchedConnection | None = None
        self.effects = Effects()
        self.trackers: list[Tracker] = []
        self.lines: set[str] = set()  # lines that a row has left
        self.written: list[object] = []
        self.due: set[str] = set()  # consumers that were sent something
        self.memo: dict[object, Any] = {}  # for dispatchers
        self.doom: BaseException | None = None
        self.mutex = threading.Lock()
        self.is_open = True
        self.is_committing = False
        self.is_in_doubt = False  # COMMIT was sent and not answered
        self.is_unreachable = False  # it failed because the database is out
        self.has_failed_statement = False
        self._root: object = None
        self._kept: Row | None = None
        self._is_flushing = False
        self._marks: dict[SessionTransaction, list[tuple[Tracker, Any]]] = {}
        options = database.session_options
        if options:
            options = options | {"bind": database.engine, "expire_on_commit": False, "autobegin": True}
        base: type = database.session_class
        session_class = delivery_session_class(base, bool(options.get("binds")))
        self.session: DeliverySession = session_class(
            **(options or {"bind": database.engine, "expire_on_commit": False})
        )
        self.session.relayer_transaction = self

    def __enter__(self) -> "Transaction":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.is_open = False
        self.link.overdue_at = None
        connection = self.connection
        is_overdue = self.is_overdue
        if connection is not None:
            connection.guarded, connection.deadline, connection.backend = False, None, None
        if error is None:
            Session.close(self.session)
            return
        self.cause = self._diagnose(error, is_overdue)
        try:
            with suppress(Exception):
                Session.close(self.session)
        finally:
            self.link.roll_back()

    @property
    def age(self) -> float:
        return monotonic() - self._began

    @property
    def is_overdue(self) -> bool:
        return monotonic() > self.deadline

    def start_clock(self) -> None:
        if self.deadline == inf:
            self.link.overdue_at = self.deadline = monotonic() + self.time_limit
        if self.connection is not None:
            self.connection.deadline, self.connection.time_limit = self.deadline, self.time_limit

    def begin(self) -> WatchedConnection:
        connection = self.connection = self.link.connect()
        self.session.connection()
        connection.guarded = True
        self._root = connection.get_transaction()
        if not self.database.is_postgres:
            begin_immediate(connection)
        return connection

    def admit(self, rows: Sequence[Row], rider: inbox.Rider | None = None) -> list[inbox.Admission]:
        self.now, admissions = inbox.admit(self.database, self.begin(), rows, self.time_limit, rider)
        self.start_clock()
        for row, admission in zip(rows, admissions, strict=True):
            if row.line and admission is not inbox.Admission.LOST:
                self.lines.add(row.line)
        return admissions

    def require_connection(self) -> WatchedConnection:
        if not self.is_open:
            raise DeliveryError("This session belongs to a delivery that has ended. Open a Session of your own.")
        if self.connection is None:
            raise DeliveryError(
                "No transaction is open while a handler with transaction=False runs. Objects given to session.add() "
                "are saved after it returns; for queries, open a Session of your own."
            )
        return self.connection

    def is_waiting_on_database(self) -> bool:
        return self.connection is not None and self.connection.waiting_since is not None

    def add(self, effects: Iterable[object]) -> None:
        if self.is_committing and self.require_connection().get_transaction() is not self._root:
            raise DeliveryError("This delivery has already committed, so it can send no more. Send from before_commit.")
        self.effects.extend(effects)
        if self.is_committing:  # from one of the session's event listeners
            self._write_effects()

    def fail(self, error: BaseException) -> NoReturn:
        """Raise an error that ends the attempt even if it is caught."""
        if self.doom is None and self.is_open:
            self.doom = error
        raise error

    def check(self) -> None:
        """Raise if anything so far rules out a commit."""
        if self.doom is not None:
            raise self.doom
        if self.is_overdue:
            raise out_of_time(self.time_limit)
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
        if connection.get_transaction() is not self._root or not self.session.is_active:
            raise DeliveryError("The delivery's transaction was ended or broken by application code.")

    def begin_savepoint(self, begin: Callable[[bool], SessionTransaction]) -> SessionTransaction:
        self.effects.follow(self.session, self._restore)
        savepoint = begin(True)
        self._marks[savepoint] = [(tracker, tracker.mark()) for tracker in self.trackers]
        return savepoint

    def flush_with(self, flush: Callable[[], None]) -> None:
        """Every flush of the session, an autoflush too, passes through here."""
        if self._is_flushing or not self.trackers:
            return flush()
        self._is_flushing = True
        try:
            for tracker in self.trackers:
                tracker.before_flush()
            flush()
            for tracker in self.trackers:
                tracker.after_flush()
        except IntegrityError as error:
            self._note_lost_race(error)
            raise
        except StaleDataError as error:
            if not self.session.in_nested_transaction():
                self.doom = self.doom or error
            raise
        finally:
            self._is_flushing = False

    def flush(self) -> None:
        self._check_effects()
        self.session.flush()

    def write(self) -> None:
        """Flush the states, which locks them, and only then write what was buffered."""
        self._check_effects()
        while savepoint := self.session.get_nested_transaction():
            savepoint.commit()
        taken = self._take_updates()
        self.session.flush()
        try:
            if len(taken) > 1:
                updates.update_all(self.require_connection(), taken)
            self._write_effects(taken[0] if len(taken) == 1 else None)
        except IntegrityError as error:
            if any(each.shape.is_insert for each in taken):
                self._note_lost_race(error)
            raise

    def pass_on(self) -> None:
        """In a batch, after a delivery that used the session: let the next see its work as if it had committed."""
        self.write()
        self.forget()

    def forget(self) -> None:
        """In a batch, once everything is written: start again with an empty session."""
        self.trackers.clear()
        self.memo.clear()
        self.session.expunge_all()

    def commit(self) -> None:
        connection = self.require_connection()
        order_groups.advance(self.database, connection, self.lines, self.now)
        self.check()
        root = self.session.get_transaction()
        assert root is not None
        self.is_committing = self.is_in_doubt = True
        connection.guarded = False
        commits = connection.commits
        try:
            root.commit()
        except Exception:
            if connection.commits == commits:
                raise
            logger.exception("A listener of the session failed after the delivery had committed, which stands.")
        self.is_in_doubt = False
        if self._kept and self.link.successor:
            self.link.successor.adopt(self._kept)

    def _note_lost_race(self, error: IntegrityError) -> None:
        if any(tracker.lost_race(error) for tracker in self.trackers):
            self.doom = self.doom or _caused(LostCreationError("Another created this saga first."), error)

    def _check_effects(self) -> None:
        self.check()
        for effect in self.effects:
            if type(effect) is Spoiled:
                raise effect.error

    def _take_updates(self) -> list[updates.StateUpdate]:
        """Where nothing changed but states, save those that allow it directly: a flush costs more than its SQL."""
        session = self.session
        if not (self.trackers and self.database.is_postgres and updates.has_plain_flush(session)):
            return []
        tracked = {instance_state(tracker.row) for tracker in self.trackers if tracker.row is not None}
        if session._deleted or not tracked.issuperset(session._new) or not tracked >= session.identity_map._modified:
            return []
        return [update for tracker in self.trackers if (update := tracker.take_update())]

    def _write_effects(self, state: updates.StateUpdate | None = None) -> None:
        while (effects := self.effects.take()) or state:
            self.written += effects
            connection, kept = self.require_connection(), self._keep_one(effects)
            self.due |= writes.write(self.database, connection, effects, self.now, state=state, kept=kept)
            state = None
            for effect in effects:
                if type(effect) is Then:
                    effect.run()

    def _keep_one(self, effects: list[object]) -> Row | None:
        successor = self.link.successor
        for row in effects if successor and self._kept is None else ():
            if type(row) is Row and successor and not (row.line or row.timeout or row.at or row.delay):
                if (lease := successor.lease_for(row.consumer)) is None:
                    return None
                row.claim, row.lease, self._kept = outbox.new_claim(), lease, row
                return row
        return None

    def _restore(self, savepoint: SessionTransaction) -> None:
        marked = self._marks.pop(savepoint, [])
        if self.is_open:
            self.trackers[:] = [tracker for tracker, _ in marked]
            for tracker, mark in marked:
                tracker.restore(mark)

    def _diagnose(self, error: BaseException, is_overdue: bool) -> BaseException:
        connection = self.connection
        if connection is None:
            if self.link.outage is not None:
                self.is_unreachable = True
                return self.link.outage
        else:
            self.has_failed_statement = connection.failure is not None or not self.session.is_active
            if connection.outage and (connection.silent or not is_overdue):
                self.is_unreachable = True
                return _caused(self.link.unavailable(connection.outage), error)
        if is_overdue and not isinstance(self.doom, Duplicate):
            return _caused(out_of_time(self.time_limit), error)
        if self.doom is not None:
            return self.doom
        if connection is not None and connection.is_conflicted:
            return _caused(ConflictError(f"The database reported: {connection.failure}"), error)
        return error


def _caused(error: BaseException, cause: BaseException) -> BaseException:
    if type(cause) is type(error):
        return cause
    error.__cause__ = cause
    return error
