"""An edge of the graph, as it was really run."""

from dataclasses import dataclass, replace

from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery.effects import Outgoing
from relayer_sagas.storage.records import Entry, QueuedMessage
from relayer_sagas.testing.exploration.choice import Choice
from relayer_sagas.testing.exploration.situation import Situation
from relayer_sagas.testing.exploration.stage import Run
from relayer_sagas.testing.exploration.wording import Step, step_of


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
    def is_only_late(self) -> bool:
        """Whether it came late, read nothing but its message and its saga, and did nothing but send."""
        run = self.run
        only_sent = all(type(effect) in (Outgoing, QueuedMessage, Entry) for effect in run.effects)
        return run.outcome is Outcome.LATE and run.kept_to_itself and only_sent

    @property
    def step(self) -> Step:
        return _step(self.source, self.choice, self.run)

    @property
    def dead_letter(self) -> BaseException | None:
        runs = filter(None, (self.run.other, self.run))
        return next((each.error for each in runs if each.outcome is Outcome.DEAD_LETTERED), None)


def _step(source: Situation, choice: Choice, run: Run) -> Step:
    step = step_of(choice, source.waiting, run.replies > 1, run.outcome, run.error, run.effects, run.sends)
    if choice.other and run.other:
        return replace(step, other=_step(source, choice.other, run.other), stale=run.stale)
    return step
