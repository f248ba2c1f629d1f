"""Everything that a transaction can buffer until it writes, and the buffer, which follows a session's savepoints."""

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from sqlalchemy import event
from sqlalchemy.orm import Session, SessionTransaction

from relayer_sagas.base.errors import DeliveryError
from relayer_sagas.delivery.savepoints import Savepoints
from relayer_sagas.messages.declare import MessageType
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.storage.records import Ended, Entry, QueuedMessage, WriteSet
from relayer_sagas.storage.state.observers import passive

_SAGA_IN_SAVEPOINT = (
    "A savepoint that was made on the connection, or in SQL, was rolled back around a saga, whose state it cannot "
    "restore. Use ctx.session.begin_nested()."
)


@dataclass(slots=True)
class Outgoing:
    """One send. It is buffered with its rows, so that history and tests see it even if it has none."""

    envelope: Envelope
    kind: MessageType
    rows: list[QueuedMessage]

    def effects(self) -> "list[Effect]":
        return [self, *self.rows]


@dataclass(slots=True)
class Started:
    """A saga was created, which removes whatever an earlier one of its key left."""

    saga_id: str


@dataclass(slots=True)
class Changed:
    """A saga changed, which wakes the messages held for it. Once it is not active, its timeouts are cancelled."""

    saga_id: str
    is_active: bool


@dataclass(slots=True)
class Unsent:
    """A send that is still in the buffer was cancelled."""

    send: Outgoing


@dataclass(slots=True)
class Woken:
    """A statement of this transaction has given these consumers work."""

    consumers: Collection[str]


@dataclass(slots=True)
class Cancelled:
    """A saga's timeout no longer counts."""

    saga_id: str
    name: str


@dataclass(slots=True)
class AfterWrite:
    """Runs once the effects before it are written, and may add more."""

    run: Callable[[], None]


@dataclass(slots=True)
class AbortedStep:
    """Stands for half-done work. Unless a savepoint takes it back, the attempt fails."""

    error: BaseException


class Decision:
    """What application code decided, for its dispatcher to read back. It is here for a savepoint to take back."""

    __slots__ = ()


Written = QueuedMessage | Entry | Started | Changed | Ended | Cancelled | Woken
Effect = Written | Outgoing | Unsent | AfterWrite | AbortedStep | Decision


def without_unsent(effects: Sequence[Effect]) -> Sequence[Effect]:
    unsent = {id(each) for effect in effects if type(effect) is Unsent for each in (effect, *effect.send.effects())}
    return [effect for effect in effects if id(effect) not in unsent] if unsent else effects


def write_set(effects: Sequence[Effect]) -> WriteSet:
    work = WriteSet()
    timers: dict[tuple[str, str], QueuedMessage | None] = {}  # the last word on each
    for effect in effects:
        if type(effect) is QueuedMessage:
            if effect.timeout is None:
                work.sends.append(effect)
            else:
                timers[effect.saga_id or "", effect.timeout] = effect
        elif type(effect) is Entry:
            work.history.append(effect)
        elif type(effect) is Changed:
            work.changed.append(effect.saga_id)
            if not effect.is_active:
                work.ended.append(effect.saga_id)
        elif type(effect) is Started:
            work.started.append(effect.saga_id)
        elif type(effect) is Cancelled:
            timers[effect.saga_id, effect.name] = None
        elif type(effect) is Ended:
            work.endings.append(effect)
        elif type(effect) is Woken:
            work.woken.update(effect.consumers)
        elif type(effect) is Unsent:
            return write_set(without_unsent(effects))
        elif type(effect) is AbortedStep:
            raise effect.error
        elif not isinstance(effect, Outgoing | AfterWrite | Decision):
            raise TypeError(f"{type(effect).__name__} is not an effect, so nothing would write it.")
    ended = set(work.ended)
    for (saga_id, name), timer in timers.items():
        if saga_id not in ended:
            work.timeouts[saga_id, name] = timer.envelope.id if timer else None
            if timer:
                work.sends.append(timer)
    return work


class EffectBuffer(list[Effect]):
    """A savepoint that rolls back takes with it whatever was added since it began."""

    _followed: Session | None = None

    def __init__(self) -> None:
        self.mutex = threading.Lock()  # under it, a send from another thread is either written or refused
        self.order_groups: set[str] = set()  # those that a row has left, which advance at the commit

    def follow(self, session: Session, rolled_back: Callable[[SessionTransaction], None] | None = None) -> None:
        """Start before anything is added, or before the first savepoint begins."""
        if self._followed is session:
            return
        self._followed = session
        marks: dict[SessionTransaction, int] = {}
        released: set[SessionTransaction | None] = set()

        @event.listens_for(session, "after_transaction_create")
        @passive
        def mark(session: Session, transaction: SessionTransaction) -> None:
            if transaction.nested:
                marks[transaction] = len(self)

        @event.listens_for(session, "after_commit")
        @passive
        def keep(session: Session) -> None:
            released.add(session.get_nested_transaction())

        # A savepoint whose flush failed is closed with no call to rollback(), so only its end can be relied on.
        @event.listens_for(session, "after_transaction_end")
        @passive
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

    def follow_sql(self, savepoints: Savepoints, sql: str) -> None:
        if (start := savepoints.follow(sql, len(self))) is None:
            return
        ran_saga = any(type(effect) in (Changed, AbortedStep) for effect in self[start:])
        del self[start:]
        if ran_saga:  # a savepoint of the session's own takes this back too
            self.append(AbortedStep(DeliveryError(_SAGA_IN_SAVEPOINT)))

    def take(self) -> list[Effect]:
        taken = self[:]
        self.clear()
        return taken

    def raise_if_aborted(self) -> None:
        for effect in self:
            if type(effect) is AbortedStep:
                raise effect.error
