"""Writing a unit of work's effects, and keeping what must be told once it has committed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import Connection
from sqlalchemy.orm import Session

from relayer_sagas.delivery.effects import Effect, write_set
from relayer_sagas.storage.dialect import Dialect
from relayer_sagas.storage.queue import outbox
from relayer_sagas.storage.records import QueuedMessage, WriteSet
from relayer_sagas.storage.slot import Handoff


@dataclass(frozen=True, slots=True)
class Committed:
    written: Sequence[Effect]
    due: set[str]  # the consumers that have new work


class EffectWriter:
    """What it is given waits, in order, until `write` is called."""

    __slots__ = (
        "_dialect",
        "_due",
        "_effects",
        "_handed_off",
        "_handoff",
        "_rows",
        "_states",
        "_tells_waiters",
        "_written",
    )

    def __init__(self, dialect: Dialect, handoff: Handoff | None, *, tells_waiters: bool) -> None:
        self._tells_waiters = tells_waiters
        self._dialect = dialect
        self._handoff = handoff
        self._states: list[object] = []  # changed, and in no session
        self._rows: list[object] = []
        self._effects: list[Effect] = []
        self._written: list[Effect] = []
        self._due: set[str] = set()
        self._handed_off: QueuedMessage | None = None

    @property
    def has_waiting(self) -> bool:
        return bool(self._effects or self._rows or self._states)

    def add(self, rows: Sequence[object], effects: Sequence[Effect]) -> None:
        self._rows += rows
        self._effects += effects

    def add_state(self, connection: Connection, now: datetime, state: object) -> None:
        """For one flush that it shares with others."""
        if self._rows:
            self.write(connection, now)
        self._states.append(state)

    def write(self, connection: Connection, now: datetime, order_groups: Collection[str] = ()) -> None:
        self._due |= self._dialect.write(connection, self._take(connection, order_groups), now)

    def write_last(self, connection: Connection, now: datetime, order_groups: Collection[str]) -> None:
        self._due |= self._dialect.write_last(connection, self._take(connection, order_groups), now)

    def include(self, earlier: Committed) -> None:
        """Have what another transaction wrote told with this one's."""
        self._written += earlier.written
        self._due |= earlier.due

    def finish(self) -> Committed:
        """After the commit."""
        if self._handoff and self._handed_off:
            self._handoff.adopt(self._handed_off)
        committed, self._written = Committed(self._written, self._due), []
        return committed

    def _take(self, connection: Connection, order_groups: Collection[str]) -> WriteSet:
        if self._states:
            states, self._states = self._states, []
            with Session(connection, join_transaction_mode="rollback_only") as session:
                session.add_all(states)
                session.flush()
        effects, self._effects = self._effects, []
        self._written += effects
        work = write_set(effects)
        work.tells_waiters = self._tells_waiters
        work.rows, work.order_groups, self._rows = self._rows, order_groups, []
        if self._handoff and self._handed_off is None:
            self._claim_one(self._handoff, work.sends)
        return work

    def _claim_one(self, handoff: Handoff, sends: Sequence[QueuedMessage]) -> None:
        row = next((row for row in sends if not (row.order_group or row.timeout or row.at or row.delay)), None)
        if row and (lease := handoff.lease_for(row.consumer)) is not None:
            row.claim, row.lease, self._handed_off = outbox.new_claim(), lease, row
