"""The application as a graph: from any situation, run one delivery on the real code and see where it leads."""

import inspect
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any

from sqlalchemy import URL, MetaData

from relayer_sagas.app.relayer import BaseRelayer
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.messages.declare import message_type, message_types
from relayer_sagas.sagas.records import Role
from relayer_sagas.storage.records import Ended, Entry, Purpose, QueuedMessage, digest, saga_id_parts
from relayer_sagas.testing.database.scratch import Waiting
from relayer_sagas.testing.database.snapshots import snapshots_of
from relayer_sagas.testing.errors import HarnessError
from relayer_sagas.testing.exploration.fingerprint import Describer
from relayer_sagas.testing.exploration.situation import Situation, delay_of, is_held, ready
from relayer_sagas.testing.exploration.tokens import Tokens
from relayer_sagas.testing.exploration.watching import Watch
from relayer_sagas.testing.exploration.wording import Step, error_text, shown
from relayer_sagas.testing.harness import ExploringHarness, Harness
from relayer_sagas.testing.loop import Loop
from relayer_sagas.testing.routing import messages_in

# Odd in every unit, so that whatever is read off the clock comes out different.
_CLOCK_SHIFT = timedelta(days=4_000, hours=11, minutes=31, seconds=17, microseconds=1)

Replies = Mapping[Any, Callable[[Any], Iterable[object]] | Sequence[object]]


@dataclass(frozen=True)
class Scenario:
    app: BaseRelayer
    start: list[object]
    check: Callable[[Harness], object] | None
    replies: Replies
    setup: Callable[[Harness], object] | None
    url: str | URL | None
    metadata: MetaData | Iterable[MetaData]
    allow_active: bool


@dataclass(frozen=True, slots=True)
class Move:
    step: Step
    to: Situation
    key: bytes
    error: BaseException | None
    is_local: bool  # whether it commutes with every other move


@dataclass(frozen=True)
class Problem:
    text: str
    error: BaseException | None = None


class World:
    def __init__(self, scenario: Scenario, stack: ExitStack) -> None:
        self._scenario, self._stack = scenario, stack
        harness = self._harness = stack.enter_context(
            ExploringHarness(scenario.app, scenario.url, metadata=scenario.metadata)
        )
        sandbox = self.sandbox = harness.sandbox
        sandbox.lift_limits()  # which only choose among the orders that are all tried here
        self._loop: Loop | None = None
        if scenario.setup:
            self._call(scenario.setup)
        if harness.has_waiting_fault:
            raise HarnessError("setup left a fault waiting, which would strike in one order only. Use it in a Harness.")
        if harness.dead_letters():
            raise HarnessError("setup left a dead letter. Discard it there, or start from a state without one.")
        self.unasked = {kind for annotation in scenario.replies for kind in message_types(annotation)}
        for annotation, replies in scenario.replies.items():
            harness.stub(annotation, partial(self._reply, replies))
        for message in scenario.start:
            harness.send(message, run=False)
        if not harness.pending():
            raise HarnessError(
                "There is nothing to explore: no message is waiting. Give start= a message that a consumer handles."
            )

        self.focus = harness.new_focus()
        self._watch = Watch(sandbox, self.focus, stack)
        self._effects: list[object] = []
        sandbox.on_commit = self._effects.extend
        self._snapshots = sandbox.call(snapshots_of, sandbox.slot)
        stack.callback(self._snapshots.close)
        self.start = sandbox.call(self._look)
        self._choice, self._choices = 0, 1
        self._misuse: BaseException | None = None
        self.refocus()

    def refocus(self) -> bytes:
        """Forget what was learnt under a narrower focus. Returns the key of the start."""
        self._describer = Describer(self.sandbox, self._snapshots.columns, self.start.tables, self.focus)
        tokens = self._tokens = Tokens()
        tokens.add_data(tokens.found_in(repr(row) for rows in self.start.tables.values() for row in rows))
        self.sandbox.router.made_id = tokens.add_generated
        return tokens.digest(self._describer.lines(self.start), self._describer.inbox(self.start))

    def moves(self, situation: Situation, key: bytes, *, reduce: bool) -> list[Move]:
        """Every move; or with `reduce`, only those of one message, if they commute with all the others.

        That loses no final state: the message cannot be taken away, so every order has it somewhere, and it
        could as well have come first.
        """
        candidates = ready(situation.waiting, self.sandbox.dated)
        reduce = reduce and "duplicates" not in self.focus.details
        found: list[Move] = []
        for each in sorted(candidates, key=lambda each: not self._may_be_local(each)):
            moves = self.moves_of(situation, key, each)
            if reduce and moves and all(move.is_local for move in moves):
                return moves
            found += moves
        return found + list(self._expiries(situation, found))

    def first_moves(self, situation: Situation, key: bytes, arrange: Callable[[list[Waiting]], None]) -> list[Move]:
        """The moves of the first message that has any, once `arrange` has put them in order."""
        candidates = ready(situation.waiting, self.sandbox.dated)
        if all(is_held(each) or delay_of(each) for each in candidates) and any(map(is_held, candidates)):
            return self.moves(situation, key, reduce=False)
        arrange(candidates)
        return next(filter(None, (self.moves_of(situation, key, each) for each in candidates)), [])

    def moves_of(self, situation: Situation, key: bytes, taken: Waiting) -> list[Move]:
        """One for each listed reply. None for a held message that is only held again."""
        moves = [self.sandbox.call(self._move, situation, taken, 0, False)]
        moves += [self.sandbox.call(self._move, situation, taken, reply, False) for reply in range(1, self._choices)]
        return [move for move in moves if not (is_held(taken) and move.key == key)]

    def judge(self, situation: Situation) -> Problem | None:
        """Call the check where nothing is left to do."""
        self.sandbox.call(self._enter, situation)
        active = [] if self._scenario.allow_active else list(self._active())
        stuck = f"{', '.join(active)} {'is' if len(active) == 1 else 'are'} still active, and nothing is left to wake"
        stuck += f" {'it' if len(active) == 1 else 'them'}. Set a timeout, or pass allow_active=True if that is meant."
        try:
            if self._scenario.check and self._call(self._scenario.check) is False:
                raise AssertionError("it returned False")
        except (KeyboardInterrupt, SystemExit, HarnessError):
            raise
        except BaseException as error:  # pytest.fail() raises no Exception
            text = "\n".join(shown(line) for line in f"{type(error).__name__}: {error}".removesuffix(": ").splitlines())
            return Problem(f"The check failed: {text}" + (f"\nAlso, {stuck}" if active else ""), error)
        finally:
            self.sandbox.call(self._snapshots.take)
        return Problem(stuck) if active else None

    def _call(self, function: Callable[[Harness], object]) -> object:
        result = function(self._harness)
        if not inspect.isawaitable(result):
            return result
        # Not on the harness's loop, which the function's plain calls to the harness wait for.
        self._loop = self._loop or self._stack.enter_context(Loop())
        return self._loop.run(lambda: result)

    def _reply(self, replies: Any, command: object) -> object:
        try:
            self.unasked.discard(message_type(type(command)))
            listed = self.sandbox.runtime.call(replies, command) if callable(replies) else replies
            listed = list(listed) if isinstance(listed, Iterator) else listed
            if not isinstance(listed, list | tuple) or not listed:
                raise HarnessError(
                    f"The replies to {type(command).__name__} must be a list of what could happen, such as "
                    f"[Accepted(...), Refused(...), None], not {shown(repr(listed))}."
                )
            self._choices = len(listed)
            for each in messages_in(listed[self._choice]):
                message_type(type(each))
            return listed[self._choice]
        except Exception as error:
            self._misuse = error  # the test's own mistake, which no failure policy should see
            raise

    def _may_be_local(self, each: Waiting) -> bool:
        row = each.row
        is_plain = not (row.self_addressed or row.link or row.attempts or is_held(each) or delay_of(each))
        return is_plain and self.sandbox.runner(row.consumer).consumer.stateful_for(row.envelope) is None

    def _expiries(self, situation: Situation, moves: list[Move]) -> Iterator[Move]:
        """A hold outlasts every message in flight, and every timer that is shorter than its limit."""
        delays = [delay_of(move.step.taken) for move in moves]
        for each in filter(is_held, situation.waiting):
            if all(delay is not None and delay >= self._hold_limit(each.row) for delay in delays):
                move = self.sandbox.call(self._move, situation, each, 0, True)
                if move.step.outcome is not Outcome.POSTPONED:  # a flow holds an early message without a limit
                    yield move

    def _hold_limit(self, row: QueuedMessage) -> timedelta:
        return timedelta(seconds=self.sandbox.runner(row.consumer).consumer.settings.policy.hold_limit)

    def _move(self, situation: Situation, taken: Waiting, reply: int, is_expiry: bool) -> Move:
        tokens, describer, focus, row = self._tokens, self._describer, self.focus, taken.row
        tokens.add_derived(digest(row.scope, row.envelope.id), row.envelope.id, row.scope)
        outcome, error, after = self._deliver(situation, taken, reply, is_expiry, timedelta(0))
        effects, read_clock, sends = self._effects[:], self._watch.read_clock, after.sends[len(situation.sends) :]
        written = [effect for effect in effects if type(effect) is QueuedMessage]
        is_local = (
            outcome is Outcome.APPLIED
            and self._may_be_local(taken)
            and self._watch.kept_to_itself
            and not any(new.order_group or new.at or new.delay for new in written)
            and not any(focus.orders(send) for send in sends)
        )
        if outcome is Outcome.DUPLICATE and self._may_be_local(taken):
            focus.on("duplicates")  # of two messages with one id, it matters which comes first
        timeouts = tuple(new.timeout for new in written if new.timeout)
        named = next((effect.step for effect in effects if type(effect) is Entry and effect.role == Role.STEP), None)
        described = (outcome, error_text(outcome, error), sends, timeouts, _ending(effects, row, outcome), named)
        step = Step(taken, situation.waiting, reply if self._choices > 1 else None, is_expiry, *described)

        lines, inbox = describer.lines(after), describer.inbox(after)
        tokens.add_data([row.scope])
        unknown, doubts_clock = tokens.unknown_in(lines + inbox), read_clock and "time" not in focus.details
        if unknown or doubts_clock:
            # What differs in a second run was generated. If more than tokens differ, the step decides by the clock.
            second = self._deliver(situation, taken, reply, is_expiry, _CLOCK_SHIFT * doubts_clock)[2]
            second_lines = describer.lines(second)
            tokens.classify(unknown, tokens.found_in(second_lines + describer.inbox(second)))
            if doubts_clock and tokens.skeleton(lines) != tokens.skeleton(second_lines):
                focus.on("time")
        return Move(step, after, tokens.digest(lines, inbox), error, is_local)

    def _deliver(
        self, situation: Situation, taken: Waiting, reply: int, is_expiry: bool, shift: timedelta
    ) -> tuple[Outcome, BaseException | None, Situation]:
        sandbox, held_since = self.sandbox, taken.row.held_since
        row = self._snapshots.restore_claiming(situation.tables, taken.row)
        sandbox.now, sandbox.sends = situation.now, list(situation.sends)
        if held_since is None:
            sandbox.now = max(sandbox.now, taken.due_at or sandbox.now)
        elif is_expiry:
            sandbox.now = max(sandbox.now, held_since + self._hold_limit(taken.row))
        sandbox.now += shift
        if held_since and not is_expiry:
            row.held_since = sandbox.now  # expiry is a move of its own, wherever timers have taken the clock
        self._choice, self._choices = reply, 1
        self._effects.clear()
        self._watch.reset()
        attempt = sandbox.deliver(row)
        if self._misuse:
            raise self._misuse
        for effect in self._effects:
            if type(effect) is QueuedMessage and effect.self_addressed:
                self._tokens.add_generated(effect.envelope.id)
        after = self._look()
        if held_since and attempt.outcome is Outcome.POSTPONED:
            after = replace(after, tables=situation.tables, waiting=situation.waiting, now=situation.now)
        return attempt.outcome, attempt.error, after

    def _enter(self, situation: Situation) -> None:
        self._snapshots.restore(situation.tables)
        self.sandbox.now, self.sandbox.sends = situation.now, list(situation.sends)

    def _look(self) -> Situation:
        sandbox, tables = self.sandbox, self._snapshots.take()
        return Situation(tables, self._snapshots.waiting(tables), tuple(sandbox.sends), sandbox.now)

    def _active(self) -> Iterator[str]:
        for saga_id in self.sandbox.call(self.sandbox.active_saga_ids):
            name, tenant, key = saga_id_parts(saga_id)
            store = self.sandbox.wiring.catalog.named(name)
            yield shown(f"{store.cls.__name__ if store else name} {key}" + (f" of {tenant}" if tenant else ""))


def _ending(effects: list[object], row: QueuedMessage, outcome: Outcome) -> str:
    if row.purpose is Purpose.COMPENSATION or outcome is not Outcome.APPLIED:
        return ""
    for effect in effects:
        if type(effect) is Entry and effect.reason is not None:
            return f"rejects the saga ({effect.reason})"
        if type(effect) is QueuedMessage and effect.undo and row.purpose not in (Purpose.STEP, Purpose.NOTICE):
            return f"rejects the saga ({json.loads(effect.undo)['reason']})"
    return "completes the saga" if any(type(effect) is Ended for effect in effects) else ""
