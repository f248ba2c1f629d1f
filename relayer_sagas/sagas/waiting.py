"""`app.sagas.wait`: looking at a saga whenever it may have changed, and telling a stuck one from a slow one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from time import monotonic
from typing import Any

from sqlalchemy import Connection
from sqlalchemy import Row as Record
from sqlalchemy.orm import Session

from relayer_sagas.base.errors import ConfigurationError, DatabaseUnavailableError, SagaStuckError
from relayer_sagas.base.runtime import is_async_function
from relayer_sagas.sagas.catalog import SagaCatalog
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.stores import StateStore
from relayer_sagas.sagas.watcher import POLL_SECONDS, Waiter
from relayer_sagas.storage.records import STARTS_CHILD, Identity, holds_saga_up, saga_id_parts
from relayer_sagas.storage.reports import blockage
from relayer_sagas.storage.slot import ConnectionSlot
from relayer_sagas.storage.state import states

_READERS = 2  # how many of the application's connections all waiters use at once
_PATIENCE_SECONDS = 5.0
_LONGEST_SLEEP = 3600.0


class Wait:
    def __init__(
        self,
        catalog: SagaCatalog,
        store: StateStore,
        saga_id: str,
        identity: Identity,
        until: Callable[[Any], object] | None,
    ) -> None:
        if until is not None and (not callable(until) or is_async_function(until)):
            raise ConfigurationError(f"until= must be a plain function of the state, not {until!r}.")
        self._environment, self._watcher = catalog.environment, catalog.watcher
        self._store, self._saga_id, self._identity, self._until = store, saga_id, identity, until
        self._is_flow = bool(catalog.steps_of(store))
        self._version: object = None
        self._standing = ""  # as last seen, for an error's text

    def run(self, seconds: float) -> Any:
        database = self._environment.database
        if (stand_in := self._watcher.stand_in) and (clock := database.dialect.clock):
            deadline = clock() + timedelta(seconds=seconds)
            while (state := self._look(left := (deadline - clock()).total_seconds(), is_suspect=True)) is None:
                if not stand_in(left, stepwise=self._until is not None):
                    raise self._timed_out(seconds)
            return state
        ends_at, polls = monotonic() + seconds, database.has_one_connection
        waiter = Waiter(self._saga_id, self._store.mapper(database), self._identity, self._environment.runtime.event())
        with self._watcher.watching(waiter):
            while True:
                try:
                    with self._turn():
                        waiter.woken.clear()
                        left, is_suspect, waiter.is_suspect = ends_at - monotonic(), waiter.is_suspect, False
                        state = self._look(left, is_suspect=is_suspect or polls or left <= 0)
                    if state is not None:
                        return state
                except DatabaseUnavailableError:
                    if left <= 0:
                        raise
                if left <= 0:
                    raise self._timed_out(seconds)
                waiter.version = self._version
                waiter.woken.wait(max(0.0, min(ends_at - monotonic(), POLL_SECONDS if polls else _LONGEST_SLEEP)))

    @contextmanager
    def _turn(self) -> Iterator[None]:
        locks = self._environment.key_locks
        turns = locks.enter([f"waiters {hash(self._saga_id) % _READERS}"], _PATIENCE_SECONDS)
        try:
            yield
        finally:
            locks.leave(turns, _PATIENCE_SECONDS)

    def _look(self, left: float, *, is_suspect: bool) -> Any:
        """The state, if the wait is over."""
        database, store = self._environment.database, self._store
        with ConnectionSlot(database) as slot:
            slot.ensure_schema()
            with slot.transaction(write=False, sets_limits=is_suspect) as connection, Session(connection) as session:
                if is_suspect:
                    database.dialect.begin_snapshot(connection)
                row = states.load(session, store.mapper(database), self._identity)
                self._note(row)
                state = None if row is None else store.state_of(row)
                if row is not None and self._is_over(row, state):
                    return state
                if is_suspect:
                    self._refuse_stuck(connection, row, left)
                return None

    def _note(self, row: Any) -> None:
        self._version = None if row is None else getattr(row, self._store.version_attribute)
        step = row.saga_step if row is not None and self._store.has_step else None
        self._standing = "has not started" if row is None else f"is {row.saga_status}"
        self._standing += f" at the step {step!r}" if step else ""

    def _is_over(self, row: Any, state: Any) -> bool:
        has_ended = row.saga_status in (SagaStatus.COMPLETED, SagaStatus.REJECTED)
        return has_ended or (self._until is not None and bool(self._until(state)))

    def _refuse_stuck(self, connection: Connection, row: Any, left: float) -> None:
        """It is stuck if a dead letter is in its way, and nothing that could move it falls due in time."""
        database = self._environment.database
        saga_id = self._saga_id if row is None else self._store.saga_id_of(row)
        letters = blockage.dead_letters_of(database.tables, connection, saga_id)
        certain = next((each for each in letters if _is_in_the_way(each)), None)
        letter = certain or next((each for each in letters if not _has_moved_on(row, each.failed_at)), None)
        if letter is None:
            self._standing += f", and has the dead letter {letters[0].seq}" if letters else ""
            return
        now, cannot_end = database.now(connection), certain is not None and self._until is None
        cannot_end &= letter.subject == saga_id or self._is_flow  # only a flow is sure to wait for its children
        by = now + timedelta(seconds=max(left, 0.0))
        if not blockage.has_work(database.tables, connection, saga_id, now, by, only_messages=cannot_end):
            error = SagaStuckError(
                f"{self._title} {self._standing}, and is blocked by dead letter {letter.seq}: {letter.type!r} failed "
                f"in {letter.consumer!r} with {letter.error_type}. Replay or discard it."
            )
            error.dead_letter_id = letter.seq
            raise error

    @property
    def _title(self) -> str:
        return f"The {self._store.cls.__name__} saga {saga_id_parts(self._saga_id)[2]!r}"

    def _timed_out(self, seconds: float) -> TimeoutError:
        return TimeoutError(f"{self._title} {self._standing} after {seconds:g} s of waiting.")


def _is_in_the_way(letter: Record[Any]) -> bool:
    """Whether its saga cannot end without it, whatever the saga's code."""
    return holds_saga_up(letter) or letter.link in STARTS_CHILD or None not in (letter.line, letter.subject)


def _has_moved_on(row: Any, failed_at: datetime) -> bool:
    return row is not None and bool(row.saga_updated_at > failed_at)
