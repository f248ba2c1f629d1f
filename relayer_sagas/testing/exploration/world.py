"""The application under exploration: what could happen in a situation, and whether an ending is right."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cache
from itertools import combinations, permutations

from sqlalchemy import URL, MetaData

from relayer_sagas.app.relayer import BaseRelayer
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.messages.steps import step_in
from relayer_sagas.storage.records import QueuedMessage, saga_id_parts
from relayer_sagas.testing.database.scratch import Waiting
from relayer_sagas.testing.errors import HarnessError
from relayer_sagas.testing.exploration.choice import Choice, Meeting, Way
from relayer_sagas.testing.exploration.delays import LONGEST, delays_that_matter
from relayer_sagas.testing.exploration.description import Describer
from relayer_sagas.testing.exploration.overlap import Footprint, Kind, before_waiting
from relayer_sagas.testing.exploration.replies import Listed, Replies
from relayer_sagas.testing.exploration.situation import Situation, Spent, delay_of, is_plain, is_put_off, ready
from relayer_sagas.testing.exploration.stage import Run, Stage
from relayer_sagas.testing.exploration.tokens import holds_time_after, skeleton
from relayer_sagas.testing.exploration.wording import Step, shown, step_of
from relayer_sagas.testing.focus import Detail
from relayer_sagas.testing.harness import ExploringHarness, Harness
from relayer_sagas.testing.loop import Loop
from relayer_sagas.testing.routing import STUB

_THOROUGH_LOOKS = 3  # at each kind of delivery that reads the clock, before one long delay stands for all


@dataclass(frozen=True)
class Scenario:
    app: BaseRelayer
    start: list[object]
    check: Callable[[Harness], object] | None
    replies: Listed
    setup: Callable[[Harness], object] | None
    url: str | URL | None
    metadata: MetaData | Iterable[MetaData]
    allow_active: bool
    crashes: int
    duplicates: int
    overlap: bool
    now: datetime | None = None


@dataclass(frozen=True, slots=True)
class Move:
    source: Situation
    choice: Choice
    run: Run
    is_local: bool  # whether it commutes with every other move

    @property
    def is_idle(self) -> bool:
        return self.run.after is self.source

    @property
    def step(self) -> Step:
        return _step(self.source, self.choice, self.run)

    @property
    def dead_letter(self) -> BaseException | None:
        runs = filter(None, (self.run.other, self.run))
        return next((each.error for each in runs if each.outcome is Outcome.DEAD_LETTERED), None)


@dataclass(frozen=True)
class Problem:
    text: str
    error: BaseException | None = None


class World:
    def __init__(self, scenario: Scenario, stack: ExitStack) -> None:
        self.scenario, self._stack = scenario, stack
        harness = self._harness = stack.enter_context(
            ExploringHarness(scenario.app, scenario.url, metadata=scenario.metadata, now=scenario.now)
        )
        sandbox = self.sandbox = harness.sandbox
        sandbox.lift_limits()  # which only choose among the orders that are all tried here
        self.began = sandbox.now
        self._loop: Loop | None = None
        if scenario.setup:
            self._call(scenario.setup)
        if harness.has_waiting_fault:
            raise HarnessError("setup left a fault waiting, which would strike in one order only. Use it in a Harness.")
        if harness.dead_letters():
            raise HarnessError("setup left a dead letter. Discard it there, or start from a state without one.")
        self.replies = Replies(harness, scenario.replies)
        for message in scenario.start:
            harness.send(message, run=False)
        if not harness.pending():
            raise HarnessError(
                "There is nothing to explore: no message is waiting. Give start= a message that a consumer handles."
            )

        self.focus = harness.new_focus()
        self.has_spared_holds = False  # whether a limit was taken to outlast a message in flight
        self._stage = sandbox.call(Stage, sandbox, self.focus, self.replies, stack)
        self._stage.records_statements = scenario.overlap
        self.start = sandbox.call(self._stage.look, Spent())
        self._clock_looks = Counter[object]()
        self._deciders: set[object] = set()

    @property
    def has_read_clock(self) -> bool:
        return bool(self._clock_looks)

    def describer(self, without: Detail | None = None) -> Describer:
        details = self.focus.details - {without}
        return Describer(self.sandbox, self._stage.snapshots.columns, self.start.tables, details, self.focus.views)

    # Moves

    def move(self, situation: Situation, choice: Choice) -> Move:
        run, taken = self.sandbox.call(self._stage.run, situation, choice), choice.taken
        if choice.way.delay == LONGEST and run.after is not situation:
            run = replace(run, after=replace(run.after, spent=run.after.spent._replace(long_delays=1)))
        written = [effect for effect in run.effects if type(effect) is QueuedMessage]
        is_local = (
            run.outcome is Outcome.APPLIED
            and run.kept_to_itself
            and choice.other is None
            and self.may_be_local(taken)
            and not any(new.order_group or new.at or new.delay for new in written)
            and not any(self.focus.orders(send) for send in run.sends)
        )
        if run.outcome is Outcome.DUPLICATE and self.may_be_local(taken):
            self.focus.on("duplicates")  # of two messages with one id, it matters which comes first
        return Move(situation, choice, run, is_local)

    def plain_moves(self, situation: Situation, taken: Waiting) -> list[Move]:
        """One for each listed reply."""
        first = self.move(situation, Choice(taken))
        return [first, *(self.move(situation, Choice(taken, Way(reply))) for reply in range(1, first.run.replies))]

    def moves_of(self, situation: Situation, taken: Waiting) -> list[Move]:
        """All that involve no other message, and change anything."""
        plain = self.plain_moves(situation, taken)
        late = [Choice(taken, move.choice.way._replace(delay=each)) for move in plain for each in self._delays(move)]
        plain += [self.move(situation, choice) for choice in late]
        odd = [self.move(situation, Choice(taken, way)) for move in plain for way in self._faults(move)]
        return [move for move in (*plain, *odd) if not move.is_idle]

    def has_joint_moves(self, situation: Situation) -> bool:
        return self.scenario.overlap or any(is_put_off(each) or self._calls_out(each) for each in situation.waiting)

    def joint_moves(self, situation: Situation, moves: list[Move]) -> list[Move]:
        """Those that depend on what the other messages do, given every message's own moves."""
        return [*self.expiries(situation, moves), *self._meetings(situation, moves)]

    def all_moves(self, situation: Situation) -> list[Move]:
        moves = [move for each in ready(situation.waiting) for move in self.moves_of(situation, each)]
        return moves + self.joint_moves(situation, moves)

    def expiries(self, situation: Situation, moves: list[Move]) -> Iterator[Move]:
        """A hold or a deferral outlasts every message in flight, and every timer that is shorter than its limit."""
        delays = [(delay_of(move.choice.taken) or timedelta(0)) + move.choice.way.delay for move in moves]
        for each in filter(is_put_off, situation.waiting):
            if all(delay >= self._stage.hold_limit(each.row) for delay in delays):
                move = self.move(situation, Choice(each, Way(is_expiry=True)))
                if move.run.outcome is not Outcome.POSTPONED:  # a flow holds an early message without a limit
                    yield move
            else:
                self.has_spared_holds = True

    def may_be_local(self, each: Waiting) -> bool:
        return (
            is_plain(each) and self.sandbox.runner(each.row.consumer).consumer.stateful_for(each.row.envelope) is None
        )

    def _calls_out(self, each: Waiting) -> bool:
        return self.sandbox.runner(each.row.consumer).runs_beside(each.row)

    def _faults(self, move: Move) -> Iterator[Way]:
        taken, way, spent = move.choice.taken, move.choice.way, move.source.spent
        places = range(len(move.run.sends) if taken.row.consumer == STUB else 0)
        for count in range(1, min(self.scenario.duplicates - spent.duplicates, len(places)) + 1):
            yield from (way._replace(repeated=each) for each in combinations(places, count))
        # Any other attempt that dies is rolled back whole.
        if spent.crashes < self.scenario.crashes and (move.run.used_own_connection or self._calls_out(taken)):
            yield way._replace(dies=True)
            yield from (way._replace(dies=True, own_commits=count) for count in range(1, move.run.own_commits))

    def _delays(self, move: Move) -> list[timedelta]:
        if not move.run.read_clock:
            return []
        row, describer = move.choice.taken.row, self.describer(without="time")
        kind = (row.consumer, row.envelope.type, move.run.outcome, tuple(send.kind for send in move.run.sends))

        @cache
        def lines_after(delay: timedelta) -> list[str]:
            late = replace(move.choice, way=move.choice.way._replace(delay=delay))
            run = self.move(move.source, late).run if delay else move.run
            return [run.outcome, *describer.lines(run.after), *map(describer.send, run.sends)]

        def result_after(delay: timedelta) -> str:
            return repr(skeleton(lines_after(delay)))

        self._clock_looks[kind] += 1
        delays: list[timedelta] | None = []
        is_thorough = kind in self._deciders or self._clock_looks[kind] <= _THOROUGH_LOOKS
        if is_thorough or result_after(LONGEST) != result_after(timedelta(0)):
            delays = delays_that_matter(result_after)
        if delays != []:
            self._deciders.add(kind)
            self.focus.on("time")
        elif "time" not in self.focus.details and self._differs_earlier(move, result_after, is_thorough=is_thorough):
            self.focus.on("time")
        if delays or move.source.spent.long_delays:
            return delays or []
        # One that only keeps the time may be late too, which a later delivery could tell.
        is_kept = delays is None or holds_time_after(lines_after(LONGEST), move.source.now + LONGEST / 2)
        return [LONGEST] if is_kept else []

    def _differs_earlier(self, move: Move, result_after: Callable[[timedelta], str], *, is_thorough: bool) -> bool:
        """Another order may reach the same tables with no timer, and so at an earlier time."""
        if not (back := self.start.now - move.source.now):
            return False
        if result_after(back) != result_after(timedelta(0)):
            return True
        return is_thorough and delays_that_matter(lambda delay: result_after(back + delay)) != []

    def _meetings(self, situation: Situation, moves: list[Move]) -> Iterator[Move]:
        if not (self.scenario.overlap or any(self._calls_out(move.choice.taken) for move in moves)):
            return
        plain = [
            (move, Footprint.of(move.run.statements, situation.tables, move.run.after.tables))
            for move in moves
            if not (move.choice.way.dies or move.choice.way.repeated)
        ]
        for (first, mine), (second, theirs) in permutations(plain, 2):
            one, other = first.choice, second.choice
            if one.taken is other.taken or self._take_turns(one.taken.row, other.taken.row):
                continue
            if self._calls_out(one.taken) and mine.shares_rows(theirs, mine.changed):
                yield self.move(situation, replace(one, other=other, meeting=Meeting.DURING))
                if first.run.used_own_connection and not second.run.kept_to_itself:
                    yield self.move(situation, replace(one, other=other, meeting=Meeting.BEFORE_CALL))
            if self._stage.would_conflict(one, mine, other, theirs):
                continue
            reads = [each for each in before_waiting(mine, theirs) if each.kind is Kind.READ]
            if any(each.tables & theirs.changed and not each.loads_state for each in reads):
                yield self.move(situation, replace(one, other=other, meeting=Meeting.OVERLAP))

    def _take_turns(self, one: QueuedMessage, other: QueuedMessage) -> bool:
        """Whether a limit lets only one of them run at a time."""
        steps = [
            own.name if (own := step_in(row.envelope.type)) and own.action == "step" else None for row in (one, other)
        ]
        return one.consumer == other.consumer and any(
            (limit.count, limit.per) == (1, None)
            and all(map(limit.covers, steps))
            and limit.owner(one.envelope.tenant) == limit.owner(other.envelope.tenant)
            for limit in self.sandbox.runner(one.consumer).consumer.settings.limits
        )

    # Endings

    def judge(self, situation: Situation, active: Sequence[str]) -> Problem | None:
        """Call the check where nothing is left to do. `active` is what `left_active` says of the same tables."""
        self.sandbox.call(self._stage.enter, situation)
        stuck = f"{', '.join(active)} {'is' if len(active) == 1 else 'are'} still active, and nothing is left to wake"
        stuck += f" {'it' if len(active) == 1 else 'them'}. Set a timeout, or pass allow_active=True if that is meant."
        try:
            if self.scenario.check and self._call(self.scenario.check) is False:
                raise AssertionError("it returned False")
        except (KeyboardInterrupt, SystemExit, HarnessError):
            raise
        except BaseException as error:  # pytest.fail() raises no Exception
            text = "\n".join(shown(line) for line in f"{type(error).__name__}: {error}".removesuffix(": ").splitlines())
            return Problem(f"The check failed: {text}" + (f"\nAlso, {stuck}" if active else ""), error)
        finally:
            self.sandbox.call(self._stage.snapshots.take)
        return Problem(stuck) if active else None

    def left_active(self, situation: Situation) -> list[str]:
        if self.scenario.allow_active:
            return []
        self.sandbox.call(self._stage.enter, situation)
        found = []
        for saga_id in self.sandbox.call(self.sandbox.active_saga_ids):
            name, tenant, key = saga_id_parts(saga_id)
            store = self.sandbox.wiring.catalog.named(name)
            found.append(shown(f"{store.cls.__name__ if store else name} {key}" + (f" of {tenant}" if tenant else "")))
        return found

    def _call(self, function: Callable[[Harness], object]) -> object:
        result = function(self._harness)
        if not inspect.isawaitable(result):
            return result
        # Not on the harness's loop, which the function's plain calls to the harness wait for.
        self._loop = self._loop or self._stack.enter_context(Loop())
        return self._loop.run(lambda: result)


def _step(source: Situation, choice: Choice, run: Run) -> Step:
    step = step_of(choice, source.waiting, run.replies > 1, run.outcome, run.error, run.effects, run.sends)
    if choice.other and run.other:
        return replace(step, other=_step(source, choice.other, run.other), stale=run.stale)
    return step
