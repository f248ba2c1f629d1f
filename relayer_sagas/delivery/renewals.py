"""Keeping the claims of handlers that run outside a transaction, and so hold no lock that would keep others away."""

import logging
import threading
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from time import monotonic, sleep

from relayer_sagas.base.runtime import Job, Runtime
from relayer_sagas.storage.database import Database
from relayer_sagas.storage.queue import outbox
from relayer_sagas.storage.records import QueuedMessage
from relayer_sagas.storage.slot import ConnectionSlot

logger = logging.getLogger("relayer_sagas")

_RENEWALS_IN_A_LEASE = 4
_TICK_SECONDS = 0.1


@dataclass(slots=True)
class _Claim:
    seq: int | None
    token: int | None
    lease: float
    ends_at: float  # by `monotonic`; a handler that hangs is not renewed past it
    renew_at: float


def can_renew(database: Database) -> bool:
    return database.dialect.clock is None and not database.has_one_connection


class Renewals:
    """It has a thread while there are claims, under asyncio too, where a handler may block the event loop."""

    slot: ConnectionSlot | None = None  # for a worker to watch

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._claims: dict[QueuedMessage, _Claim] = {}
        self._job: Job | None = None
        self._is_failing = False

    def keep(self, runtime: Runtime, database: Database, row: QueuedMessage, lease: float, seconds: float) -> None:
        """Renew a claim that was just made, for up to so many seconds."""
        now = monotonic()
        with self._lock:
            self._claims[row] = _Claim(row.seq, row.claim, lease, now + seconds, now + lease / _RENEWALS_IN_A_LEASE)
            if self._job is None or not self._job.is_alive():
                self._job = runtime.spawn_thread(partial(self._run, database), "relayer-renewals")

    def is_running(self, row: QueuedMessage) -> bool:
        with self._lock:
            return any((claim.seq, claim.token) == (row.seq, row.claim) for claim in self._claims.values())

    def drop(self, row: QueuedMessage) -> None:
        with self._lock:
            self._claims.pop(row, None)

    def _run(self, database: Database) -> None:
        engine = database.side_engine()
        try:
            with ConnectionSlot(database, engine) as self.slot:
                while (due := self._wait()) is not None:
                    if due:
                        self._renew(self.slot, due)
        finally:
            engine.dispose()

    def _wait(self) -> list[_Claim] | None:
        """The claims to renew now; None once there are none left at all."""
        sleep(_TICK_SECONDS)
        with self._lock:
            now = monotonic()
            self._claims = {row: claim for row, claim in self._claims.items() if claim.ends_at > now}
            if not self._claims:
                self._job = None
                return None
            return [claim for claim in self._claims.values() if claim.renew_at <= now]

    def _renew(self, slot: ConnectionSlot, claims: list[_Claim]) -> None:
        """After a failure it tries at each tick, so as to be back before a worker that takes over has started."""
        started = monotonic()
        try:
            with slot.transaction() as connection:
                now = slot.database.now(connection)
                for claim in claims:
                    until = now + timedelta(seconds=min(claim.lease, claim.ends_at - started))
                    outbox.prolong(slot.database.tables, connection, claim.seq, claim.token, until)
        except Exception as error:
            if not self._is_failing:
                logger.warning("The claims of running handlers are not being renewed, and may pass on. %s", error)
            self._is_failing = True
            slot.release()
            return
        self._is_failing = False
        for claim in claims:
            claim.renew_at = started + claim.lease / _RENEWALS_IN_A_LEASE
