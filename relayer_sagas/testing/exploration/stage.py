"""Carrying out one choice on the real code, from a given situation."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

from sqlalchemy import Engine

from relayer_sagas.base.interruptions import ClaimLost
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.effects import AfterWrite, Effect
from relayer_sagas.storage.records import QueuedMessage
from relayer_sagas.testing.database.scratch import Waiting
from relayer_sagas.testing.database.snapshots import Snapshot, snapshots_of
from relayer_sagas.testing.errors import HarnessError
from relayer_sagas.testing.exploration.choice import Choice, Meeting, Way
from relayer_sagas.testing.exploration.overlap import (
    Footprint,
    Kind,
    Recorder,
    Statement,
    before_waiting,
    holds_state,
    is_write,
)
from relayer_sagas.testing.exploration.replies import Replies
from relayer_sagas.testing.exploration.situation import Situation, Spent, is_deferred, is_held
from relayer_sagas.testing.exploration.watching import Watch
from relayer_sagas.testing.focus import Focus
from relayer_sagas.testing.sandbox import Sandbox, Send


@dataclass(frozen=True, slots=True)
class Run:
    """What one choice led to. If it changed nothing, `after` is the very situation that it began in."""

    after: Situation
    outcome: Outcome
    error: BaseException | None
    effects: Sequence[Effect]
    sends: tuple[Send, ...]
    replies: int  # how many were listed
    read_clock: bool
    kept_to_itself: bool
    used_own_connection: bool
    own_commits: int
    statements: Sequence[Statement] = ()
    other: "Run | None" = None
    stale: Sequence[str] = ()  # the tables that it read before the other changed them


class Stage:
    """Its methods are blocking code, to be reached through the sandbox's `call`."""

    def __init__(self, sandbox: Sandbox, focus: Focus, replies: Replies, stack: ExitStack) -> None:
        self.records_statements = False
        self._sandbox, self._replies = sandbox, replies
        self._misuse: BaseException | None = None
        self._watch = Watch(sandbox, focus, stack)
        self.snapshots = snapshots_of(sandbox.slot)
        stack.callback(self.snapshots.close)
        self._recorder = Recorder(
            self.snapshots.columns,
            lambda connection: connection is sandbox.slot.connection,
            lambda: not any(each.used_session for each in self._watch.deliveries),
        )
        sandbox.on_each_engine(self._listen)

    def look(self, spent: Spent) -> Situation:
        sandbox, tables = self._sandbox, self.snapshots.take()
        return Situation(tables, self.snapshots.waiting(tables), tuple(sandbox.sends), sandbox.now, spent)

    def enter(self, situation: Situation) -> None:
        self.snapshots.restore(situation.tables)
        self._sandbox.now, self._sandbox.sends = situation.now, list(situation.sends)

    def run(self, situation: Situation, choice: Choice) -> Run:
        if choice.other is None:
            return self._deliver(situation, choice, is_recorded=self.records_statements)
        if choice.meeting is Meeting.OVERLAP:
            return self._overlap(situation, choice, choice.other)
        return self._run_during(situation, choice, choice.other)

    def hold_limit(self, row: QueuedMessage) -> timedelta:
        return timedelta(seconds=self._sandbox.runner(row.consumer).consumer.settings.policy.hold_limit)

    def would_conflict(self, one: Choice, mine: Footprint, other: Choice, theirs: Footprint) -> bool:
        """Whether both change one saga in their transactions, so that its version would make the second run again."""
        rows = one.taken.row, other.taken.row
        if rows[0].saga_id != rows[1].saga_id or any(
            self._sandbox.runner(row.consumer).runs_beside(row) for row in rows
        ):
            return False
        return rows[0].saga_id is not None and mine.shares_rows(theirs, self._recorder.states)

    def _listen(self, engine: Engine) -> None:
        self._watch.listen(engine)
        self._recorder.listen(engine)

    def _overlap(self, situation: Situation, choice: Choice, other: Choice) -> Run:
        alone, first = (self._deliver(situation, each, is_recorded=True) for each in (choice, other))
        mine, theirs = (Footprint.of(each.statements, situation.tables, each.after.tables) for each in (alone, first))
        early = [] if self.would_conflict(choice, mine, other, theirs) else before_waiting(mine, theirs)
        stale = {name for each in early if each.kind is Kind.READ for name in each.tables} & theirs.changed
        self._recorder.earlier = deque(early)
        try:
            return replace(self._after(first, choice), stale=sorted(stale))
        finally:
            self._recorder.earlier.clear()

    def _run_during(self, situation: Situation, choice: Choice, other: Choice) -> Run:
        inner: list[Run] = []

        def meanwhile() -> None:
            if not inner and find(other.taken, middle := self.look(situation.spent)):
                with self._watch.aside():
                    inner.append(self._deliver(middle, other))
                self.enter(inner[0].after)

        run = self._deliver(situation, choice, at_outside_call=meanwhile)
        if not inner:  # in a replay, the step may no longer make such a call
            return self._after(self._deliver(situation, other), choice)
        [first] = inner
        sends = run.sends[len(first.sends) :]
        return replace(run, other=first, sends=sends, read_clock=run.read_clock or first.read_clock)

    def _after(self, first: Run, choice: Choice) -> Run:
        if taken := find(choice.taken, first.after):
            run = self._deliver(first.after, replace(choice, taken=taken), is_recorded=True)
        else:  # the other has taken it back
            run = replace(first, outcome=Outcome.DISCARDED, error=None, effects=(), sends=(), replies=1)
        return replace(run, other=first, read_clock=run.read_clock or first.read_clock)

    def _deliver(
        self,
        situation: Situation,
        choice: Choice,
        *,
        is_recorded: bool = False,
        at_outside_call: Callable[[], None] | None = None,
    ) -> Run:
        sandbox, watch, stubs, way = self._sandbox, self._watch, self._sandbox.router.stubs, choice.way
        row = self.snapshots.restore_claiming(situation.tables, choice.taken.row)
        sandbox.sends = list(situation.sends)
        self._set_clock(situation, choice.taken, row, way)
        effects: list[Effect] = []
        statements: list[Statement] = []
        outer = sandbox.on_commit
        sandbox.on_commit, self._recorder.statements = effects.extend, statements if is_recorded else None
        stubs.repeated, stubs.copy_ids = way.repeated, []
        self._replies.choose(way.reply)
        watch.reset()
        watch.on_delivery = partial(self._interfere, choice, at_outside_call)
        watch.on_own_statement = partial(self._before_own_statement, way)
        try:
            attempt = sandbox.deliver(row)
        finally:
            sandbox.on_commit, self._recorder.statements, stubs.repeated = outer, None, ()
        if misuse := self._misuse or self._replies.misuse:
            raise misuse
        sandbox.sends = [send for send in sandbox.sends if send.envelope.id not in stubs.copy_ids]
        crashes, duplicates, long_delays = situation.spent
        after = self.look(Spent(crashes + way.dies, duplicates + len(way.repeated), long_delays))
        if at_outside_call is None and _is_in_vain(situation, after, choice, attempt.outcome):
            after = situation
        seen = (watch.read_clock, watch.kept_to_itself, watch.used_own_connection, watch.own_commits)
        sends = after.sends[len(situation.sends) :]
        return Run(after, attempt.outcome, attempt.error, effects, sends, self._replies.count, *seen, statements)

    def _set_clock(self, situation: Situation, taken: Waiting, row: QueuedMessage, way: Way) -> None:
        now, since = situation.now, row.held_since or row.deferred_since
        if way.is_expiry and since:
            now = max(now, since + self.hold_limit(row))
        elif not is_held(taken):
            now = max(now, taken.due_at or now)
        now = self._sandbox.now = now + way.delay
        if not way.is_expiry:  # that is a move of its own, wherever timers have taken the clock
            row.held_since, row.deferred_since = row.held_since and now, row.deferred_since and now

    def _before_own_statement(self, way: Way, sql: str) -> None:
        if way.own_commits and self._watch.own_commits >= way.own_commits:
            raise ClaimLost
        holders = [each for each in self._watch.deliveries if each.unit.is_open and each.unit.connection]
        if holders and self._sandbox.database.dialect.max_writers == 1 and is_write(sql):
            self._misuse = HarnessError(
                f"The consumer {holders[0].row.consumer!r} writes through a session of its own inside its delivery's "
                "transaction, and SQLite would make it wait for itself. Use ctx.session, or transaction=False, or "
                'explore with url="postgresql://...".'
            )
            raise self._misuse

    def _interfere(self, choice: Choice, at_outside_call: Callable[[], None] | None, delivery: Delivery) -> None:
        if not ((dies := choice.way.dies) or at_outside_call):
            return
        call, unit = delivery.call, delivery.unit

        def die() -> NoReturn:
            """As a worker that has lost its claim, it records nothing and tells no hook."""
            self._sandbox.settled(delivery.row, Outcome.RETRYING, None)
            delivery.has_begun_hooks, unit.fatal_error = False, ClaimLost()
            raise unit.fatal_error

        def call_and_interfere(function: Callable[..., Any], *args: Any) -> Any:
            if at_outside_call and unit.connection is None and choice.meeting is Meeting.BEFORE_CALL:
                at_outside_call()
            try:
                return call(function, *args)
            except BaseException as error:
                if dies and not isinstance(error, KeyboardInterrupt):
                    die()
                raise
            finally:
                if at_outside_call and unit.connection is None:
                    at_outside_call()

        delivery.call = call_and_interfere  # type: ignore[method-assign]
        if dies:
            delivery.add([AfterWrite(die)])


def find(taken: Waiting, situation: Situation) -> Waiting | None:
    return next((each for each in situation.waiting if each.row.seq == taken.row.seq), None)


def _is_in_vain(before: Situation, after: Situation, choice: Choice, outcome: Outcome) -> bool:
    """Whether a message was only put off again, or a crash left no trace."""
    taken = choice.taken
    if outcome is Outcome.POSTPONED and is_held(taken):
        return True
    if not (choice.way.dies or (outcome is Outcome.POSTPONED and is_deferred(taken))):
        return False
    left = find(taken, after)
    is_same_row = left is not None and (left.row.step, is_held(left)) == (taken.row.step, is_held(taken))
    return is_same_row and _has_same_states(before.tables, after.tables)


def _has_same_states(one: Snapshot, other: Snapshot) -> bool:
    return all(rows == other[name] for name, rows in one.items() if holds_state(name))
