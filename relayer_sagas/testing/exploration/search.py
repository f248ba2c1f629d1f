"""Searching the graph: breadth first, so that the first failure is a shortest one, and by random walks."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf

from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.testing.exploration.situation import Situation
from relayer_sagas.testing.exploration.wording import Step
from relayer_sagas.testing.exploration.world import Move, Problem, World

# Where messages pile up, each state costs a delivery for every one of them, so states alone would be no budget.
DELIVERIES_PER_STATE = 10


@dataclass(frozen=True, slots=True)
class Path:
    step: Step
    before: "Path | None"


@dataclass(frozen=True)
class Failure:
    problem: Problem
    steps: list[Step]
    is_dead_letter: bool = False


@dataclass
class Result:
    states: int = 0
    rests: int = 0  # states in which nothing was left to do
    failure: Failure | None = None
    is_over_budget: bool = False
    lost_patience: bool = False  # whether it stopped early, because no order had come to rest
    is_cut_short: bool = False  # whether some order was still going at the limit of steps
    skipped_orders: bool = False
    deepest: list[Step] = field(default_factory=list)


def steps_of(path: Path | None) -> list[Step]:
    steps = []
    while path:
        steps.append(path.step)
        path = path.before
    return steps[::-1]


def dead_letter(move: Move, steps: list[Step]) -> Failure:
    return Failure(Problem(f"A message became a dead letter: {move.step.error}", move.error), steps, True)


def search(world: World, max_states: int, max_steps: int, *, reduce: bool = True, patience: float = inf) -> Result:
    """Starts again whenever the application or the check turns out to look at something that was being ignored.

    It gives up after `patience` deliveries, unless some order has come to rest by then.
    """
    while True:
        if result := _Search(world, max_states, max_steps, reduce, patience).run():
            return result


class _Search:
    def __init__(self, world: World, max_states: int, max_steps: int, reduce: bool, patience: float) -> None:
        self._world, self._max_states, self._max_steps, self._reduce = world, max_states, max_steps, reduce
        self._patience, self._deliveries = patience, 0
        self._result = Result()
        start = world.refocus()
        self._queue: deque[tuple[Situation, bytes, int] | Failure] = deque([(world.start, start, 0)])
        self._paths: dict[bytes, Path | None] = {start: None}
        self._edges: dict[bytes, list[tuple[bytes, Step]]] = {}

    def run(self) -> Result | None:
        result, focus, size = self._result, self._world.focus, self._world.focus.size
        while self._queue and not result.failure:
            item = self._queue.popleft()
            if isinstance(item, Failure):
                result.failure = item
            elif not (result.is_over_budget and item[0].waiting):
                self._visit(*item)
            if focus.size != size:
                return None
        result.states = len(self._paths)
        result.deepest = steps_of(next(reversed(self._paths.values())))
        if not (result.failure or result.is_over_budget or result.is_cut_short):
            result.failure = self._endless_loop()
        return result

    def _visit(self, situation: Situation, key: bytes, depth: int) -> None:
        result, path = self._result, self._paths[key]
        if not situation.waiting:
            result.rests += 1
            self._edges[key] = []
            if problem := self._world.judge(situation):
                result.failure = Failure(problem, steps_of(path))
            return
        if depth >= self._max_steps:
            result.is_cut_short = True
            return
        result.lost_patience = self._deliveries >= self._patience and not result.rests
        if result.lost_patience or self._deliveries >= DELIVERIES_PER_STATE * self._max_states:
            result.is_over_budget = True
            return
        moves = self._world.moves(situation, key, reduce=self._reduce)
        self._deliveries += len(moves)
        result.skipped_orders |= len(situation.waiting) > 1 and all(move.is_local for move in moves)
        self._edges[key] = [(move.key, move.step) for move in moves]
        for move in moves:
            if move.step.outcome is Outcome.DEAD_LETTERED:
                # It waits its turn: a state that is queued already may fail one step sooner.
                self._queue.append(dead_letter(move, [*steps_of(path), move.step]))
            elif move.key in self._paths:
                continue
            elif len(self._paths) >= self._max_states:
                result.is_over_budget = True
            else:
                self._paths[move.key] = Path(move.step, path)
                self._queue.append((move.to, move.key, depth + 1))

    def _endless_loop(self) -> Failure | None:
        """The nearest state from which no order comes to rest, and once round its loop."""
        sources = defaultdict(list)
        for key, edges in self._edges.items():
            for target, _ in edges:
                sources[target].append(key)
        work = [key for key, edges in self._edges.items() if not edges]
        can_rest = set(work)
        while work:
            new = set(sources[work.pop()]) - can_rest
            can_rest |= new
            work += new
        lost = next((key for key in self._paths if key not in can_rest), None)
        if lost is None:
            return None
        steps, visited = steps_of(self._paths[lost]), dict[bytes, int]()
        while lost not in visited:
            visited[lost] = len(steps)
            lost, step = self._edges[lost][0]
            steps.append(step)
        text = (
            f"From step {visited[lost] + 1} on this repeats forever, whatever the order, so the check is never reached."
        )
        return Failure(Problem(text), steps)


def walk(world: World, max_steps: int, choose: Callable[[Situation, bytes], Move]) -> Result:
    """Follow one order from the start until nothing is left to do."""
    situation, key, result = world.start, world.refocus(), Result()
    steps = result.deepest
    while situation.waiting:
        if len(steps) >= max_steps:
            result.is_cut_short = True
            return result
        move = choose(situation, key)
        steps.append(move.step)
        if move.step.outcome is Outcome.DEAD_LETTERED:
            result.failure = dead_letter(move, steps)
            return result
        situation, key = move.to, move.key
    result.rests = 1
    if problem := world.judge(situation):
        result.failure = Failure(problem, steps)
    return result
