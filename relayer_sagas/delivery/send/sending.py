"""Sending inside the application's own transaction."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from sqlalchemy import URL, Connection, event
from sqlalchemy.orm import Session, SessionTransaction, scoped_session

from relayer_sagas.base.errors import ConfigurationError, MessageError
from relayer_sagas.delivery.effects import Effects
from relayer_sagas.delivery.send.commit_guard import CommitGuard
from relayer_sagas.delivery.session import DeliverySession
from relayer_sagas.storage import schema
from relayer_sagas.storage.database import Database, label_of
from relayer_sagas.storage.queue import writes

if TYPE_CHECKING:
    from relayer_sagas.app.relayer import BaseRelayer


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
    if connection._is_autocommit_isolation():
        raise ConfigurationError("This session is in autocommit mode, so a send could not commit with its work.")
    return connection


def buffer(app: "BaseRelayer", session: Session, effects: list[object]) -> None:
    if isinstance(session, DeliverySession) and session.relayer_transaction.database is app._database:
        transaction = session.relayer_transaction
        if not transaction.is_open:
            transaction.require_connection()
        transaction.add(effects)
        return
    sends = session.info.get(app)
    if sends is None:
        _bind_arguments(session, app._database)
        sends = session.info[app] = _Sends(app)
    sends.add(session, effects)


class _Sends:
    """One application's unwritten sends in one session."""

    def __init__(self, app: "BaseRelayer") -> None:
        self._app = app
        self._effects = Effects()
        self._written: list[object] = []
        self._due: set[str] = set()
        self._is_listening = False
        self._guard: CommitGuard | None = None

    def add(self, session: Session, effects: list[object]) -> None:
        # As session.add() does; without a transaction, rollback() and close() would pass unnoticed.
        session._autobegin_t()
        root = session.get_transaction()
        if root is not None and root._state.name == "COMMITTED":
            raise MessageError("This session has just committed, so a send cannot join it. Send from before_commit.")
        if _is_committing(root) or (not self._is_listening and _is_committing(session.get_nested_transaction())):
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
        self._effects.extend(effects)

    def _before_commit(self, session: Session) -> None:
        if self._effects and _is_committing(session.get_transaction()):  # it is also called for a savepoint
            session.flush()
            self._write(session)

    def _write(self, session: Session) -> None:
        database, effects = self._app._database, self._effects[:]
        connection = connection_of(session, database)
        if not database.has_outbox:
            schema.check(database, connection)
            database.has_outbox = True
        # PostgreSQL cannot prepare a transaction that has notified.
        self._due |= writes.write(database, connection, effects, database.given_time(), notify=not session.twophase)
        # Only now: after an error here the session may be committed again, and must not be without them.
        del self._effects[: len(effects)]
        if self._is_listening:
            self._written += effects

    def _after_commit(self, session: Session) -> None:
        if self._written and not session.in_nested_transaction():
            self._app._committed(self._written, self._due)

    def _after_end(self, session: Session, transaction: SessionTransaction) -> None:
        if transaction.parent is None:
            self._written, self._due = [], set()


def _is_committing(transaction: SessionTransaction | None) -> bool:
    return transaction is not None and getattr(transaction._current_fn, "__name__", "") in ("commit", "_prepare_impl")


def _bind_arguments(session: Session, database: Database) -> dict[str, Any]:
    """Where the session has one database, use it: it may be another engine to the same, or a test's connection."""
    bind = session.bind
    binds = session.binds if hasattr(session, "binds") else vars(session)["_Session__binds"]  # private before 2.1
    if bind is None or database.engine in binds.values():
        return {"bind": database.engine}
    if bind.engine is not database.engine and not _is_same_database(bind.engine.url, database.engine.url):
        raise ConfigurationError(
            f"This session is bound to {label_of(bind.engine.url)}, but the outbox is in {database.label}. "
            "Use a session on the application's database, such as Session(app.engine)."
        )
    return {"bind": bind}


def _is_same_database(one: URL, other: URL) -> bool:
    """False only where they surely differ: one server has many addresses, and a pooler may rename its databases."""
    if one.get_backend_name() != other.get_backend_name():
        return False
    if one.get_backend_name() == "sqlite":
        return Path(one.database or "").resolve() == Path(other.database or "").resolve()
    return one.database == other.database or (one.host, one.port) != (other.host, other.port)
