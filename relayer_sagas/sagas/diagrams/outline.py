"""A flow's process. Its declaration is its code, so history adds counts and the ways that `goto` took, but no drift."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from relayer_sagas.sagas.diagrams.graph import SagaGraph
from relayer_sagas.sagas.diagrams.process import FIXED_STEPS, NOT_ALL_UNDONE, START, Cause, Move, Send, Step, steps_of
from relayer_sagas.sagas.records import Role
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.storage.reports.history_sample import Mark, Sample, leaves_undone

_COMPLETED, _COMPENSATING, _REJECTED = FIXED_STEPS[1:]

Standing = Mapping[tuple[str, str | None], int]  # how many flows have each status and step
_Hop = tuple[str, str, str, Cause]


class OutlinedStep(NamedTuple):
    name: str
    awaits: tuple[str, ...]
    may_be_skipped: bool
    rejects_on_timeout: bool
    has_undo: bool


@dataclass(frozen=True)
class Outline:
    starts: tuple[str, ...]
    groups: tuple[tuple[OutlinedStep, ...], ...]  # of steps that run side by side

    def graph(self, name: str) -> SagaGraph:
        moves = tuple(Move(*hop) for hop in self._declared())
        return SagaGraph(name, tuple(map(Step, steps_of(moves))), moves, is_declared=True)

    def observed(self, name: str, sample: Sample, standing: Standing, *, with_unseen: bool = True) -> SagaGraph:
        counts, resting = Counter[_Hop](dict.fromkeys(self._declared() if with_unseen else (), 0)), Counter[str]()
        sent: dict[_Hop, dict[str, None]] = {}
        for trail, flows in Counter(sample.trails).items():
            for hop, types in self._walk(trail):
                counts[hop] += flows
                sent.setdefault(hop, {}).update(dict.fromkeys(types))
        for (status, step), flows in standing.items():
            node = START if step is None else _node(step)
            resting[node if status == SagaStatus.ACTIVE else status] += flows
            if status in (_COMPENSATING, _REJECTED):
                counts[node, self._rejection(step), _COMPENSATING, Cause.TRANSITION] += flows
        moves = tuple(Move(*hop, tuple(map(Send, sent.get(hop, ()))), count or None) for hop, count in counts.items())
        steps = tuple(Step(each, resting[each]) for each in dict.fromkeys([*steps_of(moves), *resting]))
        return SagaGraph(name, steps, moves, with_unseen, len(sample.trails), not sample.is_whole, rests_exactly=True)

    @property
    def _steps(self) -> dict[str, OutlinedStep]:
        return {step.name: step for group in self.groups for step in group}

    def _exit(self, name: str) -> tuple[str, str]:
        """A step's node, and what leads on from it."""
        step = self._steps.get(name)
        return _node(name), " or ".join(step.awaits if step else ()) or "done"

    def _rejection(self, name: str | None) -> str:
        step = self._steps.get(name or "")
        return "rejected or timed out" if step and step.rejects_on_timeout else "rejected"

    def _declared(self) -> Iterator[_Hop]:
        exits = [(START, each) for each in self.starts]
        for group in self.groups:
            yield from ((*each, _node(step.name), Cause.TRANSITION) for each in exits for step in group)
            may_be_skipped = all(step.may_be_skipped for step in group)
            exits = [*(self._exit(step.name) for step in group), *(exits if may_be_skipped else ())]
        yield from ((*each, _COMPLETED, Cause.TRANSITION) for each in exits)
        steps = self._steps.values()
        for step in steps:
            if step.rejects_on_timeout:
                yield _node(step.name), self._rejection(step.name), _COMPENSATING, Cause.TRANSITION
        yield from (
            (_COMPENSATING, each.name, _COMPENSATING, Cause.COMPENSATE) for each in reversed(steps) if each.has_undo
        )
        if any(step.has_undo or step.rejects_on_timeout for step in steps):
            yield _COMPENSATING, "", _REJECTED, Cause.ON_REJECTED

    def _walk(self, trail: tuple[Mark, ...]) -> Iterator[tuple[_Hop, tuple[str, ...]]]:
        """Each hop, with what the step that it leaves has sent."""
        before: list[tuple[tuple[str, str], tuple[str, ...]]] = []
        latest = [((START, trail[0].type), trail[0].sent)]
        group: set[str] = set()  # the steps that may yet run beside the latest
        for mark in trail:
            if mark.role == Role.STEP and mark.step is not None:
                if mark.step not in group:
                    before, latest = latest, []
                    group = next(
                        (names for each in self.groups if mark.step in (names := {s.name for s in each})), set()
                    )
                group.discard(mark.step)
                yield from (((*each, _node(mark.step), Cause.TRANSITION), sent) for each, sent in before)
                latest.append((self._exit(mark.step), mark.sent))
            elif mark.role == Role.COMPENSATION:
                yield (_COMPENSATING, mark.step or mark.type, _COMPENSATING, Cause.COMPENSATE), mark.sent
            elif mark.role == Role.REJECTION:
                how = NOT_ALL_UNDONE if leaves_undone(trail) else ""
                yield (_COMPENSATING, how, _REJECTED, Cause.ON_REJECTED), mark.sent
            elif mark.role == Role.REPAIR:
                yield from (((node, "", _COMPLETED, Cause.OUTSIDE), sent) for (node, _), sent in latest)
                return
        if trail[-1].status == SagaStatus.COMPLETED:
            yield from (((*each, _COMPLETED, Cause.TRANSITION), sent) for each, sent in latest)


def _node(step: str) -> str:
    return f"step {step}" if step in FIXED_STEPS else step
