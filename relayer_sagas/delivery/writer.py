"""Writing a unit of work's effects, and keeping what must be told once it has committed."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import Connection

from relayer_sagas.delivery.effects import AfterWrite, Effect, EffectBuffer, write_set
from relayer_sagas.storage.dialect import Dialect
from relayer_sagas.storage.queue import outbox
from relayer_sagas.storage.records import QueuedMessage, StateWrite
from relayer_sagas.storage.slot import Handoff


@dataclass(frozen=True, slots=True)
class Committed:
    written: Sequence[Effect]
    due: set[str]  # the consumers that have new work


class EffectWriter:
    __slots__ = ("_dialect", "_due", "_handed_off", "_handoff", "_written")

    def __init__(self, dialect: Dialect, handoff: Handoff | None) -> None:
        self._dialect = dialect
        self._handoff = handoff
        self._written: list[Effect] = []
        self._due: set[str] = set()
        self._handed_off: QueuedMessage | None = None

    def write(self, connection: Connection, buffer: EffectBuffer, now: datetime, states: Sequence[StateWrite]) -> None:
        while (effects := buffer.take()) or states:
            self._written += effects
            work = write_set(effects)
            work.states, states = states, ()
            if self._handoff and self._handed_off is None:
                self._claim_one(self._handoff, work.sends)
            self._due |= self._dialect.write(connection, work, now)
            for effect in effects:
                if type(effect) is AfterWrite:
                    effect.run()

    def finish(self) -> Committed:
        """After the commit."""
        if self._handoff and self._handed_off:
            self._handoff.adopt(self._handed_off)
        committed, self._written = Committed(self._written, self._due), []
        return committed

    def _claim_one(self, handoff: Handoff, sends: Sequence[QueuedMessage]) -> None:
        row = next((row for row in sends if not (row.order_group or row.timeout or row.at or row.delay)), None)
        if row and (lease := handoff.lease_for(row.consumer)) is not None:
            row.claim, row.lease, self._handed_off = outbox.new_claim(), lease, row
