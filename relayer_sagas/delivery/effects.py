"""A buffer of things to write at the commit, which follows a session's savepoints."""

from collections.abc import Callable

from sqlalchemy import event
from sqlalchemy.orm import Session, SessionTransaction


class Effects(list[object]):
    """A savepoint that rolls back takes with it whatever was added since it began."""

    _marks: dict[SessionTransaction, int] | None = None

    def follow(self, session: Session, rolled_back: Callable[[SessionTransaction], None] | None = None) -> None:
        """Start before anything is added, or before the first savepoint begins."""
        if self._marks is not None:
            return
        marks = self._marks = {}
        released: set[SessionTransaction | None] = set()

        @event.listens_for(session, "after_transaction_create")
        def mark(session: Session, transaction: SessionTransaction) -> None:
            if transaction.nested:
                marks[transaction] = len(self)

        @event.listens_for(session, "after_commit")
        def keep(session: Session) -> None:
            released.add(session.get_nested_transaction())

        # A savepoint whose flush failed is closed with no call to rollback(), so only its end can be relied on.
        @event.listens_for(session, "after_transaction_end")
        def cut(session: Session, transaction: SessionTransaction) -> None:
            if transaction.nested:
                start = marks.pop(transaction, 0)
                if transaction not in released:
                    del self[start:]
                    if rolled_back:
                        rolled_back(transaction)
                released.discard(transaction)
            elif transaction.parent is None:
                self.clear()

    def take(self) -> list[object]:
        taken = self[:]
        self.clear()
        return taken
