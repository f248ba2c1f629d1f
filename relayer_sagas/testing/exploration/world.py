"""The application under exploration, and what could happen to it in each situation."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from itertools import combinations

from sqlalchemy import URL, MetaData

from relayer_sagas.app.relayer import BaseRelayer
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.storage.records import QueuedMessage
from relayer_sagas.testing.database.scratch import Waiting
from relayer_sagas.testing.errors import HarnessError
from relayer_sagas.testing.exploration.choice import Choice, Way
from relayer_sagas.testing.exploration.delays import LONGEST
from relayer_sagas.testing.exploration.description import Describer
from relayer_sagas.testing.exploration.judge import Judge
from relayer_sagas.testing.exploration.lateness import Lateness
from relayer_sagas.testing.exploration.meetings import calls_out, meetings
from relayer_sagas.testing.exploration.move import Move
from relayer_sagas.testing.exploration.replies import Listed, Replies
from relayer_sagas.testing.exploration.situation import Situation, Spent, delay_of, is_plain, is_put_off, ready
from relayer_sagas.testing.exploration.stage import Stage
from relayer_sagas.testing.focus import Detail
from relayer_sagas.testing.harness import ExploringHarness, Harness
from relayer_sagas.testing.loop import Loop
from relayer_sagas.testing.routing import STUB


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
        check = partial(self._call, scenario.check) if scenario.check else None
        self.judge = Judge(sandbox, self._stage, check, scenario.allow_active)
        self.lateness = Lateness(self.move, self.focus, self.start.now)

    def describer(self, without: Detail | None = None) -> Describer:
        details = self.focus.details - {without}
        return Describer(self.sandbox, self._stage.snapshots.columns, self.start.tables, details, self.focus.views)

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
        for move in [each for each in plain if each.run.read_clock]:
            delays = self.lateness.delays_of(move, self.describer(without="time"))
            plain += [self.move(situation, Choice(taken, move.choice.way._replace(delay=each))) for each in delays]
        odd = [self.move(situation, Choice(taken, way)) for move in plain for way in self._faults(move)]
        return [move for move in (*plain, *odd) if not move.is_idle]

    def has_joint_moves(self, situation: Situation) -> bool:
        return self.scenario.overlap or any(
            is_put_off(each) or calls_out(self.sandbox, each) for each in situation.waiting
        )

    def joint_moves(self, situation: Situation, moves: list[Move]) -> list[Move]:
        """Those that depend on what the other messages do, given every message's own moves."""
        pairs = meetings(self.sandbox, self._stage, situation, moves)
        return [*self.expiries(situation, moves), *(self.move(situation, choice) for choice in pairs)]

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

    def _faults(self, move: Move) -> Iterator[Way]:
        taken, way, spent = move.choice.taken, move.choice.way, move.source.spent
        places = range(len(move.run.sends) if taken.row.consumer == STUB else 0)
        for count in range(1, min(self.scenario.duplicates - spent.duplicates, len(places)) + 1):
            yield from (way._replace(repeated=each) for each in combinations(places, count))
        # Any other attempt that dies is rolled back whole.
        if spent.crashes < self.scenario.crashes and (move.run.used_own_connection or calls_out(self.sandbox, taken)):
            yield way._replace(dies=True)
            yield from (way._replace(dies=True, own_commits=count) for count in range(1, move.run.own_commits))

    def _call(self, function: Callable[[Harness], object]) -> object:
        result = function(self._harness)
        if not inspect.isawaitable(result):
            return result
        # Not on the harness's loop, which the function's plain calls to the harness wait for.
        self._loop = self._loop or self._stack.enter_context(Loop())
        return self._loop.run(lambda: result)
