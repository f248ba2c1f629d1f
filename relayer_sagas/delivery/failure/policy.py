"""The failure policy: what a failed attempt means for its message. Deciding only; `recording` carries it out."""

import random
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from relayer_sagas.base import interruptions
from relayer_sagas.base.errors import DecodeError, GivenUpError, MissingKeyError, SagaNotFoundError, UnknownStepError
from relayer_sagas.base.outcomes import Action, Outcome
from relayer_sagas.delivery.failure.text import summary
from relayer_sagas.storage.records import QueuedMessage

CONFLICT_BUDGET = 10
DEATHS_ALLOWED = 3

# A held message is rechecked after as long as it has waited, within these bounds, so there is no counter to overflow.
_RECHECK_SECONDS = (1.0, 60.0)
LEFT_SECONDS = (1.0, 3.0)  # for a worker that has the key; at random, so that no one worker's polls always come first

_OUTCOMES = {
    Action.DEAD_LETTER: Outcome.DEAD_LETTERED,
    Action.DISCARD: Outcome.DISCARDED,
    Action.REJECT: Outcome.REJECTED,
}


@dataclass(frozen=True, slots=True)
class Verdict:
    outcome: Outcome
    error: BaseException
    at: datetime | None = None  # when a retried or held message is due again
    is_by_rule: bool = False  # `on_error` names this error

    @property
    def is_final(self) -> bool:
        """Whether the message goes for good, unapplied."""
        return self.outcome in (Outcome.DISCARDED, Outcome.REJECTED)


@dataclass(frozen=True)
class FailurePolicy:
    delays: tuple[float, ...] = (0.1, 1.0, 10.0, 60.0, 600.0)
    jitter: float = 0.0
    rules: tuple[tuple[tuple[type[BaseException], ...], Action], ...] = ()
    exhausted: Action = Action.DEAD_LETTER
    holds_early: bool = False
    hold_limit: float = 86_400.0
    after_hold: Action = Action.DEAD_LETTER
    longest_early_wait: float = _RECHECK_SECONDS[1]  # between rechecks of a message that is held without a limit

    @property
    def actions(self) -> set[Action]:
        return {self.exhausted, self.after_hold, *(action for _, action in self.rules)}

    def judge(self, error: BaseException, row: QueuedMessage, now: datetime) -> Verdict:
        match error:
            case interruptions.Duplicate():
                return Verdict(Outcome.DUPLICATE, error)
            case interruptions.Discard():
                return Verdict(Outcome.DISCARDED, error)
            case interruptions.DeadLetterRequested():
                return Verdict(Outcome.DEAD_LETTERED, error.__cause__ or _given_up(summary(error), error))
            case interruptions.Retry():
                return self._retry(_given_up(summary(error), error), row, now, error.after)
            case interruptions.Defer():
                return self._defer(error, row, now)
            case interruptions.Early():
                # A flow that has just moved may move again as this is recorded, and miss it.
                quiet = (now - max(row.held_since or now, error.changed_at)).total_seconds()
                wait = min(max(quiet, _RECHECK_SECONDS[0]), self.longest_early_wait)
                return Verdict(Outcome.POSTPONED, error, now + timedelta(seconds=wait))
            case MissingKeyError():
                return Verdict(Outcome.POSTPONED, error, now + timedelta(seconds=random.uniform(*LEFT_SECONDS)))
            case UnknownStepError():
                retried = self._retry(error, row, now, None)
                return retried if error.may_come and retried.at else Verdict(Outcome.DEAD_LETTERED, error)
            case interruptions.Postpone():
                return self._hold(error, row, now)
            case SagaNotFoundError() if self.holds_early and not self._has_own_rule(SagaNotFoundError):
                return self._hold(error, row, now)
            case DecodeError():
                return Verdict(Outcome.DEAD_LETTERED, error)
        action = self._action_for(error) or Action.RETRY
        return replace(self._act(action, error, row, now), is_by_rule=action is not Action.RETRY)

    def _action_for(self, error: BaseException) -> Action | None:
        action = next((action for kinds, action in self.rules if _matches(error, kinds)), None)
        if action is None and isinstance(error, BaseExceptionGroup):
            actions = set(map(self._action_for, error.exceptions))  # its members may match different rules that agree
            return actions.pop() if len(actions) == 1 else None
        return action

    def _has_own_rule(self, kind: type[BaseException]) -> bool:
        return any(kind in kinds for kinds, _ in self.rules)

    def _act(self, action: Action, error: BaseException, row: QueuedMessage, now: datetime) -> Verdict:
        return self._retry(error, row, now, None) if action is Action.RETRY else Verdict(_OUTCOMES[action], error)

    def _retry(self, error: BaseException, row: QueuedMessage, now: datetime, delay: float | None) -> Verdict:
        if row.attempts >= len(self.delays):
            return Verdict(_OUTCOMES[self.exhausted], error)
        if delay is None:
            delay = self.delays[row.attempts] * (1 + random.uniform(-self.jitter, self.jitter) if self.jitter else 1)
        return Verdict(Outcome.RETRYING, error, now + timedelta(seconds=delay))

    def _defer(self, error: interruptions.Defer, row: QueuedMessage, now: datetime) -> Verdict:
        limit = timedelta(seconds=self.hold_limit)
        if now < (until := (row.deferred_since or now) + limit):
            return Verdict(Outcome.POSTPONED, error, min(now + timedelta(seconds=error.after), until))
        return self._act(
            self.after_hold, _given_up(f"It was deferred for longer than its limit, {limit}.", error), row, now
        )

    def _hold(self, error: BaseException, row: QueuedMessage, now: datetime) -> Verdict:
        since = row.held_since or now
        until = since + timedelta(seconds=self.hold_limit)
        if now < until:
            wait = min(max((now - since).total_seconds(), _RECHECK_SECONDS[0]), _RECHECK_SECONDS[1])
            return Verdict(Outcome.POSTPONED, error, min(now + timedelta(seconds=wait), until))
        if isinstance(error, interruptions.Postpone):
            error = _given_up(f"It was postponed for longer than its limit, {until - since}.", error)
        return self._act(self.after_hold, error, row, now)


def too_many_deaths(row: QueuedMessage, doing: str) -> interruptions.DeadLetterRequested | None:
    """What to fail a row with, instead of starting it, if it has been with too many workers that died."""
    if (row.starts or 0) < DEATHS_ALLOWED:
        return None
    return interruptions.DeadLetterRequested(f"Its worker died or stalled {row.starts} times while {doing} it.")


def _matches(error: BaseException, kinds: tuple[type[BaseException], ...]) -> bool:
    if isinstance(error, kinds):
        return True
    return isinstance(error, BaseExceptionGroup) and all(_matches(each, kinds) for each in error.exceptions)


def _given_up(text: str, interruption: BaseException) -> GivenUpError:
    return GivenUpError(text).with_traceback(interruption.__traceback__)
