"""Telling workers, observers and metrics what has happened in the database."""

import logging
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Protocol

from relayer_sagas.base.errors import DatabaseUnavailableError
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery import telemetry
from relayer_sagas.delivery.effects import Effect
from relayer_sagas.storage.records import QueuedMessage
from relayer_sagas.storage.slot import ConnectionSlot

logger = logging.getLogger("relayer_sagas")


class Observer(Protocol):
    def committed(self, effects: Sequence[Effect]) -> None: ...
    def settled(self, row: QueuedMessage, outcome: Outcome, error: BaseException | None) -> None: ...


class Subscriber(Protocol):
    """A worker that is running in this process."""

    def hear(self, consumer: str) -> bool:
        """There is work for this consumer. Returns whether it serves it."""

    def announce(self, consumers: Iterable[str]) -> None:
        """Tell other processes of work for these."""

    def expect(self, delay: float) -> None: ...


class Signals:
    def __init__(self, observers: Sequence[Observer] = ()) -> None:
        self.workers: tuple[Subscriber, ...] = ()
        self.on_commit: Callable[[Sequence[Effect]], None] | None = None  # while someone here waits for a saga
        self._observers = tuple(observers)
        self._lock = threading.Lock()

    def subscribe(self, worker: Subscriber) -> None:
        with self._lock:
            self.workers += (worker,)

    def unsubscribe(self, worker: Subscriber) -> None:
        with self._lock:
            self.workers = tuple(each for each in self.workers if each is not worker)

    def committed(self, effects: Sequence[Effect], due: Collection[str], slot: ConnectionSlot | None = None) -> None:
        """After a commit. `slot` is given where the transaction itself did not notify other processes."""
        for observer in self._observers:
            observer.committed(effects)
        if on_commit := self.on_commit:
            on_commit(effects)
        if due:
            self.wake(due, slot)

    def wake(self, due: Collection[str], slot: ConnectionSlot | None = None) -> None:
        """These consumers have work. With `slot`, other processes are told of those that no worker here serves."""
        workers = self.workers
        unserved = [name for name in due if not [worker for worker in workers if worker.hear(name)]]
        if slot is None or not unserved or not slot.database.dialect.can_notify:
            return
        if workers:
            workers[0].announce(unserved)
        elif slot.notifies:
            try:
                with slot.transaction() as connection:
                    slot.database.dialect.notify(connection, unserved)
            except DatabaseUnavailableError as error:
                logger.debug("Workers were not notified, and will find the message when they poll. %s", error)

    def due_in(self, delay: float) -> None:
        """A row falls due this many seconds from now."""
        for worker in self.workers:
            worker.expect(delay)

    def settled(self, row: QueuedMessage, outcome: Outcome, error: BaseException | None = None) -> None:
        telemetry.count_outcome(row, outcome, error)
        for observer in self._observers:
            observer.settled(row, outcome, error)
