"""Telling those who wait for sagas when to look again, for a whole process on two connections.

A commit in this process wakes them at once, and one in another by a notification. A poll finds what those miss, and
which sagas have a dead letter.
"""

import logging
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from time import monotonic, sleep
from typing import Any, Protocol

from sqlalchemy.orm import Mapper

from relayer_sagas.base.runtime import Event, Job
from relayer_sagas.delivery.effects import Changed, Effect
from relayer_sagas.delivery.environment import Environment
from relayer_sagas.storage.records import Identity
from relayer_sagas.storage.reports import blockage
from relayer_sagas.storage.slot import ConnectionSlot
from relayer_sagas.storage.state import waiters

logger = logging.getLogger("relayer_sagas")

POLL_SECONDS = 0.05  # where nothing notifies
_CHECK_SECONDS = 0.5  # for dead letters, and beside notifications
_FIRST_RECHECK_SECONDS = 0.004  # a commit that was under way as a request was written notifies nobody
_REQUEST_SECONDS = 60.0
_LINGER_SECONDS = 10.0
_PAGE = 1000


@dataclass(eq=False)
class Waiter:
    saga_id: str
    mapper: Mapper[Any]
    identity: Identity
    woken: Event
    version: object = None  # as it last saw it
    is_suspect: bool = False  # its family has a dead letter


class StandIn(Protocol):
    """The test kit's way to wait. It does some work, and says whether there was any within so many seconds."""

    def __call__(self, seconds: float, *, stepwise: bool) -> bool: ...


class Watcher:
    stand_in: StandIn | None = None

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._lock = threading.Lock()
        self._waiters: dict[str, set[Waiter]] = {}
        self._watch: _Watch | None = None

    @contextmanager
    def watching(self, waiter: Waiter) -> Iterator[None]:
        with self._lock:
            self._waiters.setdefault(waiter.saga_id, set()).add(waiter)
            self._environment.signals.on_commit = self._committed
            if not self._environment.database.has_one_connection:
                if self._watch is None or not self._watch.job.is_alive():  # as after a fork
                    self._watch = _Watch(self._environment, self)
                self._watch.news.set()
        try:
            yield
        finally:
            with self._lock:
                self._waiters[waiter.saga_id].discard(waiter)
                if not self._waiters[waiter.saga_id]:
                    del self._waiters[waiter.saga_id]

    def current(self) -> list[Waiter]:
        with self._lock:
            return [waiter for each in self._waiters.values() for waiter in each]

    def wake(self, saga_id: str) -> None:
        with self._lock:
            for waiter in self._waiters.get(saga_id, ()):
                waiter.woken.set()

    def let_go(self, watch: "_Watch") -> bool:
        """Whether it may end, which it may unless someone waits."""
        with self._lock:
            if self._watch is watch and not self._waiters:
                self._watch, self._environment.signals.on_commit = None, None
            return self._watch is not watch

    def rest(self) -> None:
        """Give up the connections now, unless someone waits."""
        if (watch := self._watch) and self.let_go(watch):
            watch.end()

    def _committed(self, effects: Sequence[Effect]) -> None:
        for effect in effects:
            if type(effect) is Changed and effect.saga_id in self._waiters:
                self.wake(effect.saga_id)


class _Watch:
    """Threads of its own, under asyncio too, since its waiters may be on any event loop."""

    def __init__(self, environment: Environment, watcher: Watcher) -> None:
        self.news = threading.Event()
        self._environment, self._database, self._watcher = environment, environment.database, watcher
        self._channel = f"relayer_waiters_{secrets.token_hex(8)}"
        self._requested: set[str] = set()
        self._renew_at = self._check_at = 0.0
        self._is_listening = self._is_ending = False
        self._listener: ConnectionSlot | None = None
        self.job = self._spawn(self._poll, "relayer-watcher")

    def end(self) -> None:
        self._is_ending = True
        self.news.set()
        self.job.join(2.0)

    def _spawn(self, run: Callable[[ConnectionSlot], None], name: str) -> Job:
        return self._environment.runtime.spawn_thread(partial(self._on_own_connection, run), name)

    def _on_own_connection(self, run: Callable[[ConnectionSlot], None]) -> None:
        engine = self._database.side_engine()
        try:
            with ConnectionSlot(self._database, engine) as slot:
                run(slot)
        finally:
            engine.dispose()

    def _poll(self, slot: ConnectionSlot) -> None:
        listener = self._spawn(self._listen, "relayer-watcher-listener") if self._database.dialect.can_notify else None
        pause, needed_at = POLL_SECONDS, monotonic()
        while not (self._is_ending or (monotonic() - needed_at > _LINGER_SECONDS and self._watcher.let_go(self))):
            self.news.clear()
            current = self._watcher.current()
            needed_at = monotonic() if current else needed_at
            try:
                is_new = self._request(slot, {each.saga_id for each in current})
                self._look(slot, current)
                longest = _CHECK_SECONDS if self._is_listening or not current else POLL_SECONDS
                pause = _FIRST_RECHECK_SECONDS if is_new else min(pause * 4, longest)
            except Exception as error:
                logger.debug("Watching for those who wait for sagas failed, and is tried again. %r", error)
                slot.release()
                pause, self._renew_at = _CHECK_SECONDS, 0.0
                for waiter in current:
                    waiter.woken.set()
            sleep(_FIRST_RECHECK_SECONDS)  # so that many who arrive together are served together
            self.news.wait(pause - _FIRST_RECHECK_SECONDS)
        self._is_ending = True
        if listener and self._listener:
            self._listener.is_retired = True
            if connection := self._listener.connection:
                connection.sever(silent=True)
            listener.join(1.0)
        with suppress(Exception):
            self._request(slot, set())

    def _request(self, slot: ConnectionSlot, saga_ids: set[str]) -> bool:
        """Returns whether any request is new."""
        is_due = bool(saga_ids) and monotonic() >= self._renew_at
        if (saga_ids and not self._is_listening) or (saga_ids == self._requested and not is_due):
            return False
        tables = self._database.tables
        with slot.transaction() as connection:
            now, kept = self._database.now(connection), set[str]() if is_due else self._requested
            if is_due:
                waiters.clear(tables, connection, self._channel, now)
            waiters.remove(tables, connection, self._channel, kept - saga_ids)
            waiters.add(tables, connection, self._channel, saga_ids - kept, now + timedelta(seconds=_REQUEST_SECONDS))
        is_new, self._requested = not saga_ids <= self._requested, saga_ids
        if is_due:
            self._renew_at = monotonic() + _REQUEST_SECONDS / 3
        return is_new

    def _look(self, slot: ConnectionSlot, current: list[Waiter]) -> None:
        checks = bool(current) and monotonic() >= self._check_at
        for start in range(0, len(current), _PAGE):
            page = current[start : start + _PAGE]
            with slot.transaction(write=False) as connection:
                for mapper in {each.mapper for each in page}:
                    alike = [each for each in page if each.mapper is mapper]
                    identities = {each.identity for each in alike}
                    versions = waiters.versions(connection, mapper, list(identities))
                    is_loose = not versions.keys() <= identities  # the key's column has its own idea of equality
                    for waiter in alike:
                        if versions.get(waiter.identity, is_loose or None) != waiter.version:
                            waiter.woken.set()
                saga_ids = {each.saga_id for each in page}
                suspects = blockage.with_dead_letters(self._database.tables, connection, saga_ids) if checks else ()
            for waiter in page:
                if waiter.saga_id in suspects:
                    waiter.is_suspect = True
                    waiter.woken.set()
        if checks:
            self._check_at = monotonic() + _CHECK_SECONDS

    def _listen(self, slot: ConnectionSlot) -> None:
        self._listener, runtime = slot, self._environment.runtime
        while not self._is_ending:
            try:
                return self._database.dialect.listen(
                    slot, runtime, self._hear, lambda: not self._is_ending, self._channel
                )
            except Exception as error:
                logger.debug("Not listening for changes to sagas for now; polling goes on. %r", error)
            finally:
                self._is_listening = False
                slot.release()
            if not self._is_ending:
                runtime.sleep(_CHECK_SECONDS)

    def _hear(self, saga_id: str | None) -> None:
        if saga_id is not None:
            self._watcher.wake(saga_id)
        elif not self._is_listening:
            self._is_listening = True
            self.news.set()
