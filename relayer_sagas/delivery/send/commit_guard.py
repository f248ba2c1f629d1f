"""Stopping a connection from committing a session's work without that session's sends."""

from collections.abc import Sized
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, event
from sqlalchemy.orm import Session, SessionTransaction

from relayer_sagas.base.errors import MessageError
from relayer_sagas.delivery.effects import Effect
from relayer_sagas.storage.compat import roll_back_driver

_unwritten: WeakKeyDictionary[Connection, dict[int, Sized]] = WeakKeyDictionary()


class CommitGuard:
    """For `Session(connection)`, whose flushed work the connection can commit although the session never does."""

    def __init__(self, session: Session, connection: Connection, sends: list[Effect]) -> None:
        self._connection = connection
        self._sends = sends
        self._left_behind: list[Effect] = []
        if connection not in _unwritten:
            _unwritten[connection] = {}
            event.listen(connection, "commit", _refuse_commit)
            event.listen(connection, "rollback", _forget)
        event.listen(session, "after_transaction_end", self._after_end, insert=True)  # before the sends are dropped
        event.listen(session, "after_soft_rollback", self._after_rollback)

    def arm(self) -> None:
        _unwritten[self._connection][id(self._sends)] = self._sends

    def _after_end(self, session: Session, transaction: SessionTransaction) -> None:
        if transaction.parent is None:
            unwritten = _unwritten[self._connection]
            unwritten.pop(id(self._sends), None)
            self._left_behind = self._sends[:] if _keeps_work(session, self._connection) else []
            if self._left_behind:
                unwritten[id(self._left_behind)] = self._left_behind

    def _after_rollback(self, session: Session, transaction: SessionTransaction) -> None:
        if transaction.parent is None:
            self._left_behind.clear()


def _keeps_work(session: Session, connection: Connection) -> bool:
    """Whether closing the session has left what it flushed in the connection's transaction."""
    mode = session.join_transaction_mode
    joins = mode == "rollback_only" or (mode == "conditional_savepoint" and not connection.in_nested_transaction())
    return joins and connection.in_transaction()


def _refuse_commit(connection: Connection) -> None:
    if any(_unwritten[connection].values()):
        roll_back_driver(connection)  # after an error here SQLAlchemy counts the transaction as over, and sends nothing
        raise MessageError(
            "A session on this connection has sends that only its own commit writes, so the transaction was rolled "
            "back. Call session.commit() before the connection commits."
        )


def _forget(connection: Connection) -> None:
    _unwritten[connection].clear()
