"""Sending inside the application's own transaction."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, event
from sqlalchemy.orm import Session, SessionTransaction, scoped_session

from relayer_sagas.base.errors import ConfigurationError, MessageError
from relayer_sagas.delivery.effects import Effect, EffectBuffer, write_set
from relayer_sagas.delivery.savepoints import Savepoints
from relayer_sagas.delivery.send.commit_guard import CommitGuard
from relayer_sagas.delivery.signals import Signals
from relayer_sagas.delivery.unit_of_work import unit_of
from relayer_sagas.storage import compat, schema
from relayer_sagas.storage.compat import is_committing
from relayer_sagas.storage.database import Database
from relayer_sagas.storage.urls import is_same_address, kind_of, label_of


def sync_session_of(session: Any) -> Session:
    """The `Session` behind a scoped or an async one."""
    if isinstance(session, scoped_session) or type(session).__name__ == "async_scoped_session":
        session = session()
    session = getattr(session, "sync_session", session)
    if not isinstance(session, Session):
        raise ConfigurationError(f"Expected a Session or an AsyncSession, not {type(session).__name__}.")
    return session


def connection_of(session: Session, database: Database) -> Connection:
    """The session's connection to the outbox's database."""
    connection = session.connection(bind_arguments=_bind_arguments(session, database))
    if compat.is_autocommit(connection):
        raise ConfigurationError("This session is in autocommit mode, so a send could not commit with its work.")
    return connection


def require_outbox(database: Database, connection: Connection) -> None:
    if not (database.has_outbox or database.is_checked):
        schema.check(database, connection)
        database.has_outbox = True


def buffer(database: Database, signals: Signals, session: Session, effects: list[Effect]) -> None:
    if unit := unit_of(session, database):
        unit.add(effects)
        return
    sends = session.info.get(database)
    if sends is None:
        _bind_arguments(session, database)
        sends = session.info[database] = _Sends(database, signals)
    sends.add(session, effects)


def buffered(database: Database, session: Session) -> Sequence[Effect]:
    """What the session has yet to write."""
    if unit := unit_of(session, database):
        return unit.effects
    sends = session.info.get(database)
    return sends.unwritten if sends else ()


class _Sends:
    """One application's unwritten sends in one session."""

    def __init__(self, database: Database, signals: Signals) -> None:
        self._database = database
        self._signals = signals
        self._effects = EffectBuffer()
        self._written: list[Effect] = []
        self._due: set[str] = set()
        self._is_listening = False
        self._guard: CommitGuard | None = None
        self._followed: dict[Connection, Callable[..., None]] = {}

    @property
    def unwritten(self) -> Sequence[Effect]:
        return self._effects

    def add(self, session: Session, effects: list[Effect]) -> None:
        # As session.add() does; without a transaction, rollback() and close() would pass unnoticed.
        compat.autobegin(session)
        root = session.get_transaction()
        if root is not None and compat.has_committed(root):
            raise MessageError("This session has just committed, so a send cannot join it. Send from before_commit.")
        if is_committing(root) or (not self._is_listening and is_committing(session.get_nested_transaction())):
            # From one of the session's own listeners: ours may have run already, and none can be added just now.
            self._effects.extend(effects)
            try:
                self._write(session)
            except BaseException:
                del self._effects[-len(effects) :]
                raise
            return
        if not self._is_listening:
            self._is_listening = True
            self._effects.follow(session)
            event.listen(session, "before_commit", self._before_commit)
            event.listen(session, "after_commit", self._after_commit)
            event.listen(session, "after_transaction_end", self._after_end)
            if isinstance(session.bind, Connection):
                self._guard = CommitGuard(session, session.bind, self._effects)
        if self._guard:
            self._guard.arm()
        for connection in compat.connections_of(session) - self._followed.keys():
            if connection.engine is _bind_arguments(session, self._database)["bind"].engine:
                listener = self._followed[connection] = partial(self._before_statement, Savepoints(len(self._effects)))
                event.listen(connection, "before_cursor_execute", listener)
        self._effects.extend(effects)

    def _before_statement(
        self, savepoints: Savepoints, connection: object, cursor: object, sql: str, *_: object
    ) -> None:
        self._effects.follow_sql(savepoints, sql)

    def _before_commit(self, session: Session) -> None:
        if self._effects and is_committing(session.get_transaction()):  # it is also called for a savepoint
            session.flush()
            self._write(session)

    def _write(self, session: Session) -> None:
        database, effects = self._database, self._effects[:]
        connection, dialect = connection_of(session, database), database.dialect
        require_outbox(database, connection)
        work = write_set(effects)
        work.tells_waiters = not session.twophase  # PostgreSQL cannot prepare a transaction that has notified
        self._due |= dialect.write(connection, work, dialect.given_time(), notify=work.tells_waiters)
        # Only now: after an error here the session may be committed again, and must not be without them.
        del self._effects[: len(effects)]
        if self._is_listening:
            self._written += effects

    def _after_commit(self, session: Session) -> None:
        if self._written and not session.in_nested_transaction():
            self._signals.committed(self._written, self._due)

    def _after_end(self, session: Session, transaction: SessionTransaction) -> None:
        if transaction.parent is None:
            self._written, self._due = [], set()
            while self._followed:
                connection, listener = self._followed.popitem()
                event.remove(connection, "before_cursor_execute", listener)


def _bind_arguments(session: Session, database: Database) -> dict[str, Any]:
    """Where the session has one database, use it: it may be another engine to the same, or a test's connection."""
    bind = session.bind or _chosen_bind(session, database)
    if bind is None or database.engine in compat.binds_of(session):
        return {"bind": database.engine}
    if bind.engine is not database.engine and not _is_same_database(bind.engine.url, database.engine.url):
        raise ConfigurationError(
            f"This session is bound to {label_of(bind.engine.url)}, but the outbox is in {database.label}. "
            "Use a session on the application's database, such as Session(app.engine)."
        )
    return {"bind": bind}


def _chosen_bind(session: Session, database: Database) -> Engine | Connection | None:
    """Of a session that picks its engine, as Flask-SQLAlchemy's does. A second connection would commit apart."""
    if type(session).get_bind is not Session.get_bind:
        with suppress(Exception):  # it may be unable to pick without a model
            bind = session.get_bind()
            return bind if is_same_address(bind.engine.url, database.url) else None
    return None


def _is_same_database(one: URL, other: URL) -> bool:
    """False only where they surely differ: one server has many addresses, and a pooler may rename its databases."""
    if kind_of(one) != kind_of(other):
        return False
    if one.get_backend_name() == "sqlite":
        return Path(one.database or "").resolve() == Path(other.database or "").resolve()
    return one.database == other.database or (one.host, one.port) != (other.host, other.port)
