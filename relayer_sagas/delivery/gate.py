"""The one place where a consumer's limits are asked, before each attempt and however its message came.

The database decides. What a process remembers of refusals only saves it from claiming in vain.
"""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from time import monotonic
from typing import Any

from sqlalchemy import Connection

from relayer_sagas.base.interruptions import Tardy
from relayer_sagas.delivery.limits import Limit
from relayer_sagas.delivery.signals import Signals
from relayer_sagas.storage.database import Database
from relayer_sagas.storage.queue import outbox, usage
from relayer_sagas.storage.records import LaneRule, LaneTurns, QueuedMessage, lane_of, lane_parts
from relayer_sagas.storage.slot import ConnectionSlot

_ASK_AGAIN = timedelta(seconds=0.25)  # for a share that another process holds
_LEAST_MARGIN, _MARGIN_OF_WINDOW, _LARGEST_USUAL_MARGIN = 0.02, 0.04, 1.0
_EPOCH = datetime(2000, 1, 1, tzinfo=UTC)

_Use = tuple[Limit, str]  # a limit, and `Limit.owner`


class Gate:
    def __init__(
        self,
        consumer: str,
        limits: Sequence[Limit],
        steps: Mapping[str, str],
        database: Database,
        signals: Signals,
        *,
        is_fair: bool,
        time_limit: float,
    ) -> None:
        """`steps` has the name of the limited step for each type of row that runs one."""
        self.limits = tuple(limits)
        self.rule = LaneRule(is_fair or any(limit.by_tenant for limit in limits), steps)
        self.appetite = 1  # how many rows are worth claiming at once
        self._consumer, self._database, self._signals = consumer, database, signals
        self._shared_by_all = [(limit, "") for limit in limits if limit.step is None and not limit.by_tenant]
        self._closed: dict[_Use, datetime] = {}  # until when, by `_clock`
        self._prune_at = 1000
        self._turns = LaneTurns(self._is_open)
        self._last_let_in: dict[Limit, str] = {}  # the lane, for each limit that tenants share
        self._have_refused: set[Limit] = set()
        self._longest_run = timedelta(seconds=time_limit)
        self._lateness = 0.0  # how long an attempt has lately taken from here to the application's code

    @property
    def is_closed(self) -> bool:
        return self._is_any_closed(self._shared_by_all)

    @property
    def reopens_at(self) -> datetime | None:
        now = self._clock()
        return min((until for until in tuple(self._closed.values()) if until > now), default=None)

    def limits_of(self, type: str) -> list[Limit]:
        return [limit for limit in self.limits if limit.covers(self.rule.steps.get(type))]

    def turns(self) -> LaneTurns:
        """For a claim. A tenant that a shared limit has refused has not had its turn, so the turns go back to it."""
        for limit in tuple(self._have_refused):
            if not self._is_any_closed([(limit, "")]):
                self._have_refused.discard(limit)
                if lane := self._last_let_in.get(limit):
                    self._turns.cursors[lane.partition("\t")[0]] = lane
        return self._turns

    def enter(self, slot: ConnectionSlot, row: QueuedMessage, lease: float) -> bool:
        """Whether a claimed row may start now. If not, it is no longer the caller's."""
        envelope, dialect, tables = row.envelope, self._database.dialect, self._database.tables
        uses = [(limit, limit.owner(envelope.tenant)) for limit in self.limits_of(envelope.type)]
        if not uses:
            return True
        lane = lane_of(self.rule, row.priority, envelope.type, envelope.tenant)
        shared = [limit for limit, _ in uses if not limit.by_tenant]
        with slot.transaction() as connection:
            until = dialect.now(connection) + timedelta(seconds=lease)
            if not self._is_any_closed(uses):
                if not outbox.extend(tables, connection, row, until, unless_paused=True, is_running=True):
                    return False
                dialect.lock_names(connection, [f"limits\t{self._consumer}"])
                if self._take(connection, row, uses):
                    self.appetite += 1
                    self._last_let_in.update(dict.fromkeys(shared, lane))
                    return True
            outbox.set_aside(tables, connection, row, lane)
        self._have_refused.update(limit for limit in shared if self._is_any_closed([(limit, "")]))
        row.claim, self.appetite = None, 1
        return False

    def leave(self, row: QueuedMessage) -> None:
        """Its attempt has ended, and with that its shares."""
        for limit in self.limits:
            if limit.per is None:
                self._closed.pop((limit, limit.owner(row.envelope.tenant)), None)

    def note_tardy(self, tardy: Tardy) -> None:
        self._lateness = 2 * (max(self._lateness, _LEAST_MARGIN) + tardy.seconds)

    def in_use(self, connection: Connection, step: str | None, tenant: str | None, now: datetime) -> list[Limit]:
        """For operators: the limits that such a message is kept waiting by. A busy one is seldom full to the last."""
        tables, found = self._database.tables, []
        for limit in (each for each in self.limits if each.covers(step)):
            if limit.per is None:
                marked = usage.marked(tables, connection, self._consumer)
                alive = [each for each in marked if now - each.claimed_until < self._longest_run]
                used = self._count(limit, limit.owner(tenant), alive)
            else:
                used = usage.count_starts(tables, connection, limit.stored_name(self._consumer, tenant), now)
            if used > limit.count // 2:
                found.append(limit)
        return found

    def _take(self, connection: Connection, row: QueuedMessage, uses: Sequence[_Use]) -> bool:
        """A start counts from the last moment at which it may be made. An attempt that misses that asks again."""
        database, tables, asked_at = self._database, self._database.tables, monotonic()
        now, waits, starts = database.now(connection), dict[_Use, timedelta](), []
        if shares := [use for use in uses if use[0].per is None]:
            others = [each for each in usage.running(tables, connection, self._consumer, now) if each.seq != row.seq]
            waits |= {use: _ASK_AGAIN for use in shares if self._count(*use, others) >= use[0].count}
        for limit, owner in uses:
            if limit.per is not None:
                name = limit.stored_name(self._consumer, owner)
                number, free_at = usage.next_start(tables, connection, name, limit.count)
                starts.append((name, limit.count, number, limit.per))
                waits |= {(limit, owner): free_at - now} if free_at and free_at > now else {}
        if waits:
            self._close(waits)
            return False
        if starts:
            margin = self._margin(min(per for *_, per in starts))
            row.start_by = asked_at + margin if margin else None
            for name, count, number, per in starts:
                usage.record_start(tables, connection, name, count, number, now + timedelta(seconds=margin + per))
        return True

    def _count(self, limit: Limit, owner: str, running: Sequence[Any]) -> int:
        return sum(
            limit.covers(self.rule.steps.get(each.type)) and limit.owner(each.tenant) == owner for each in running
        )

    def _margin(self, per: float) -> float:
        if self._database.dialect.clock:
            return 0.0
        self._lateness *= 0.9
        return max(_LEAST_MARGIN, min(per * _MARGIN_OF_WINDOW, _LARGEST_USUAL_MARGIN), self._lateness)

    def _close(self, waits: Mapping[_Use, timedelta]) -> None:
        now = self._clock()
        if len(self._closed) > self._prune_at:
            self._closed = {use: until for use, until in tuple(self._closed.items()) if until > now}
            self._prune_at = 2 * len(self._closed) + 1000
        for use, wait in waits.items():
            self._closed[use] = now + wait
            if use[0].per is not None:
                self._signals.due_in(wait.total_seconds())

    def _is_open(self, lane: str) -> bool:
        step, tenant = lane_parts(lane)
        return not self._is_any_closed([(limit, limit.owner(tenant)) for limit in self.limits if limit.covers(step)])

    def _is_any_closed(self, uses: Sequence[_Use]) -> bool:
        return any(until > self._clock() for until in filter(None, map(self._closed.get, uses)))

    def _clock(self) -> datetime:
        clock = self._database.dialect.clock
        return clock() if clock else _EPOCH + timedelta(seconds=monotonic())
