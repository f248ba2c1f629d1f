"""A connection that remembers what went wrong on it, and that a worker can watch and cut from outside."""

import os
import re
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from datetime import datetime
from enum import Enum, auto
from functools import partial
from math import inf
from time import monotonic
from typing import Any, NamedTuple, NoReturn, Protocol

from sqlalchemy import Engine, ReleaseSavepointClause, RollbackToSavepointClause, SavepointClause, TextClause, event
from sqlalchemy.engine import CursorResult, ExceptionContext
from sqlalchemy.schema import ExecutableDDLElement

from relayer_sagas.base.errors import DatabaseUnavailableError, DeliveryError, TimeLimitError
from relayer_sagas.storage.compat import InterceptedConnection, driver_of, set_options, values_of_query

SILENCE_SECONDS = 10.0  # a call to a server that has no answer for this long is looked into

_ENDING = re.compile(r"\s*(commit|end|abort|rollback(?!(\s+(work|transaction))?\s+to\b))\b", re.IGNORECASE)
_VERBS = {SavepointClause: "SAVEPOINT", RollbackToSavepointClause: "ROLLBACK TO", ReleaseSavepointClause: "RELEASE"}
_TEXTS = (str, TextClause, *_VERBS)


class Fault(Enum):
    OUTAGE = auto()
    CONFLICT = auto()  # the database ended the transaction for another's sake, and a rerun should succeed
    UNIQUE = auto()
    BAD_VALUE = auto()  # a value does not fit its column
    OTHER = auto()


class Backend(NamedTuple):
    """A transaction, as the server knows it."""

    pid: int
    began: datetime


class FaultRules(Protocol):
    """The part of a `Dialect` that a connection needs."""

    is_remote: bool

    def classify(self, error: BaseException | None) -> Fault: ...
    def ends_transaction(self, statement: object, sql: str) -> bool: ...
    def sever(self, driver: Any) -> None: ...


class WatchedConnection(InterceptedConnection):
    """Errors are judged by what happened here, not by their class: a handler may use other databases, or catch ours."""

    rules: FaultRules
    failure: BaseException | None = None  # the first failed statement that no savepoint has rolled back
    outage: BaseException | None = None
    # Once it is under way, an error that only looks like an outage may be the message's own: a link to another server.
    is_under_way = False
    suspect: BaseException | None = None  # such an error
    on_sql: Callable[[str], None] | None = None  # hears of savepoints, and of other statements written as text
    asked_for: list[object] | None = None  # while it is set, the values of each query's parameters
    waiting_since: float | None = None  # set while a call to the server is unanswered
    used_at = 0.0
    longest_rest = inf  # unused for longer, it may have been closed by a limit that was meant for a transaction
    deadline: float | None = None  # when the running attempt's time is up
    time_limit = 0.0
    backend: Backend | None = None  # the running attempt's
    guarded = False  # set while application code could reach this connection
    broken_rule: DeliveryError | None = None
    commits = 0
    severed = False
    silent = False
    channel: Any = None  # what the fast paths keep for this connection
    own_options: Any = None  # its execution options before any delivery set its own
    _has_committed = False
    _after_failure: tuple[str, ...] = ()  # the savepoints that were made since `failure`

    def execute(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(super().execute, args, kwargs)

    def scalar(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(super().scalar, args, kwargs)

    def exec_driver_sql(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(super().exec_driver_sql, args, kwargs)

    def around_commit(self, commit: Callable[[], None]) -> None:
        if self._has_committed:
            self._has_committed = False
            return
        if self.guarded:
            self._refuse_to_end()
        self.is_under_way &= self.rules.is_remote  # a file's COMMIT reaches nothing else, and may wait for readers
        self.call(commit, (), {})
        self.commits += 1

    def note_commit(self) -> None:
        """A dialect has sent COMMIT behind its last statement, so `commit()` has nothing left to send."""
        self._has_committed = True
        self.commits += 1

    def _refuse_to_end(self) -> NoReturn:
        self.broken_rule = DeliveryError("Only the pipeline may end a delivery. Remove the commit or the rollback.")
        raise self.broken_rule

    def around_rollback(self, roll_back: Callable[[], None]) -> None:
        self.waiting_since, self._has_committed = monotonic(), False
        try:
            roll_back()
        finally:
            self.waiting_since = None

    def reset_options(self) -> None:
        set_options(self, self.own_options)

    def call(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        sql = _text_of(args[0]) if args and type(args[0]) in _TEXTS else ""
        if sql and self.guarded and _ENDING.match(sql):
            self._refuse_to_end()
        if self.guarded and args and (sql or isinstance(args[0], ExecutableDDLElement)):
            self._refuse_implicit_commit(args[0], sql)
        now = self.used_at = monotonic()
        if self.deadline is not None and now > self.deadline:
            raise out_of_time(self.time_limit)
        if self.severed:
            self.outage = DatabaseUnavailableError("The worker closed this connection.")
            raise self.outage
        self.waiting_since = now
        try:
            result = method(*args, **kwargs)
        finally:
            self.waiting_since = None
        if sql and type(args[0]) in _VERBS:
            self._follow_savepoint(args[0])
        if self.asked_for is not None and isinstance(result, CursorResult):
            self.asked_for += values_of_query(result)
        if sql and self.on_sql:
            self.on_sql(sql)
        return result

    def _refuse_implicit_commit(self, statement: object, sql: str) -> None:
        if self.rules.ends_transaction(statement, sql):
            self.broken_rule = DeliveryError(
                "On this database that statement commits, as all DDL does, and only the pipeline may end a delivery. "
                "Run it on a connection of your own, in a handler with transaction=False."
            )
            raise self.broken_rule

    def _follow_savepoint(self, statement: Any) -> None:
        """MySQL goes on after a deadlock, in a new transaction. Rolling back a part of that one mends nothing."""
        if self.failure is None:
            self._after_failure = ()
        elif type(statement) is SavepointClause:
            self._after_failure += (statement.ident,)
        if type(statement) is RollbackToSavepointClause and statement.ident not in self._after_failure:
            self.failure = self.suspect = None

    @property
    def is_usable(self) -> bool:
        return not (self.outage or self.severed or self.invalidated or monotonic() - self.used_at > self.longest_rest)

    @property
    def is_conflicted(self) -> bool:
        return self.rules.classify(self.failure) is Fault.CONFLICT

    def sever(self, *, silent: bool = False) -> None:
        """From another thread: end this connection's transaction, and fail whatever waits on it."""
        self.severed, self.silent = True, silent
        with suppress(Exception):  # the owner may close it at any moment, and then there is nothing left to do
            self.rules.sever(driver_of(self))


class Transactions(Protocol):
    """The part of a `ConnectionSlot` that a `Dialect` needs."""

    def connect(self) -> WatchedConnection: ...
    def transaction(
        self, *, write: bool = True, sets_limits: bool = False
    ) -> AbstractContextManager[WatchedConnection]: ...


class Opening:
    """Getting a connection from a pool, which may talk to the server before there is a `Connection` to watch."""

    driver: Any = None
    waiting_since: float | None = None

    def __init__(self, rules: FaultRules) -> None:
        self._rules = rules

    def open(self, engine: Engine) -> WatchedConnection:
        token = _opening.set(self)
        try:
            connection = WatchedConnection(engine)
            connection.rules = self._rules
            return connection
        finally:
            _opening.reset(token)
            self.driver = self.waiting_since = None

    def sever(self) -> None:
        self.waiting_since = None
        with suppress(Exception):
            self._rules.sever(self.driver)


_opening: ContextVar[Opening | None] = ContextVar("relayer_opening", default=None)


def _note_driver(dbapi_connection: Any, record: object = None) -> None:
    if opening := _opening.get():
        opening.driver = getattr(dbapi_connection, "driver_connection", dbapi_connection)
        opening.waiting_since = monotonic()


def _ping(do_ping: Callable[[Any], bool], dbapi_connection: Any) -> bool:
    _note_driver(dbapi_connection)
    return do_ping(dbapi_connection)


def _text_of(statement: Any) -> str:
    if verb := _VERBS.get(type(statement)):
        return f"{verb} {statement.ident}"
    return str(getattr(statement, "text", statement))


def shut_down_socket(driver: Any) -> None:
    transport = getattr(driver, "_transport", None)  # asyncpg and asyncmy
    descriptor = (transport.get_extra_info("socket") if transport else driver).fileno()
    with socket.socket(fileno=os.dup(descriptor)) as copy:
        copy.shutdown(socket.SHUT_RDWR)


def out_of_time(limit: float) -> TimeLimitError:
    return TimeLimitError(f"The attempt outlasted its time limit of {limit:g} s; raise it with .time_limit().")


def sqlstate(error: BaseException | None) -> str:
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""


def watch_errors(engine: Engine) -> Engine:
    if not event.contains(engine.dialect, "handle_error", _note_error):
        event.listen(engine.dialect, "handle_error", _note_error)
        event.listen(engine, "connect", _note_driver, insert=True)
        # No event comes before the ping of `pool_pre_ping`.
        engine.dialect.do_ping = partial(_ping, engine.dialect.do_ping)  # type: ignore[method-assign]
    return engine


def _note_error(context: ExceptionContext) -> None:
    connection, error = context.connection, context.original_exception
    if not (isinstance(connection, WatchedConnection) and hasattr(connection, "rules")):  # not while it connects
        return
    # A cancellation also costs the connection, but says nothing about the database.
    is_cancellation = not isinstance(error, Exception) or type(error) is TimeoutError
    is_lost = context.is_disconnect or connection.severed
    looks_like_outage = isinstance(error, OSError) or connection.rules.classify(error) is Fault.OUTAGE
    if (is_lost or looks_like_outage) and not is_cancellation:
        if connection.is_under_way and not is_lost:
            connection.suspect = error
        else:
            connection.outage = error
            # The pool's other connections lead to the same server.
            context.is_disconnect = connection.rules.is_remote
    if connection.failure is None and (is_cancellation or isinstance(error, context.dialect.loaded_dbapi.Error)):
        connection.failure = error
