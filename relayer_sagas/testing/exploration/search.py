"""Searching the graph breadth first, so that the first failure is a shortest one."""

from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf

from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.testing.exploration.budget import DELIVERIES_PER_STATE, Timer
from relayer_sagas.testing.exploration.graph import Graph, Key, Node, Refocused
from relayer_sagas.testing.exploration.judge import Problem
from relayer_sagas.testing.exploration.wording import Step, error_text
from relayer_sagas.testing.exploration.world import World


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
    is_out_of_time: bool = False  # whether that was the budget
    lost_patience: bool = False  # whether it stopped early, because no order had come to rest
    is_cut_short: bool = False  # whether some order was still going at the limit of steps
    skipped_orders: bool = False
    deepest: list[Step] = field(default_factory=list)  # if no order came to rest


@dataclass(frozen=True)
class Limits:
    max_states: int
    max_steps: int
    timer: Timer
    patience: float = inf  # the deliveries after which it gives up, unless some order has come to rest


def dead_letter(error: BaseException | None, steps: list[Step]) -> Failure:
    text = f"A message became a dead letter: {error_text(Outcome.DEAD_LETTERED, error)}"
    return Failure(Problem(text, error), steps, True)


def search(world: World, limits: Limits, *, skips: bool = True, remembers: bool = True) -> Result:
    """Starts again whenever the application or the check turns out to look at something that was being ignored."""
    while True:
        with suppress(Refocused):
            return _Search(Graph(world, skips=skips, remembers=remembers), limits).run()


@dataclass(frozen=True, slots=True)
class _Later:
    """The end of an edge of two deliveries, which must not come before the states that one delivery leads to."""

    node: Node


class _Search:
    def __init__(self, graph: Graph, limits: Limits) -> None:
        self._graph, self._limits, self._deliveries = graph, limits, 0
        self._result = Result()
        self._queue: deque[Node | _Later] = deque([graph.start])
        self._nodes: dict[Key, Node] = {graph.start.key: graph.start}
        self._sources: dict[Key, list[Key]] = defaultdict(list)
        self._ends: list[Key] = []

    def run(self) -> Result:
        result, graph, timer = self._result, self._graph, self._limits.timer
        while self._queue and not result.failure:
            node = self._queue.popleft()
            if isinstance(node, _Later):
                self._add(node.node)
                continue
            if node.edge and node.edge.is_dead_letter:
                result.failure = dead_letter(graph.dead_letter(node), graph.steps(node))
            elif result.is_out_of_time or (result.is_over_budget and node.waiting):
                continue
            elif timer.ends_search:
                result.is_over_budget = result.is_out_of_time = True
            else:
                self._visit(node)
            graph.require_same_focus()
            timer.note(len(self._nodes), len(self._queue), result.rests, node.depth)
        result.states = len(self._nodes)
        if not (result.failure or result.is_over_budget or result.is_cut_short):
            result.failure = self._endless_loop()
        if not (result.failure or result.rests):
            result.deepest = graph.steps(next(reversed(self._nodes.values())))
        return result

    def _visit(self, node: Node) -> None:
        result, limits = self._result, self._limits
        if not node.waiting:
            return self._judge(node)
        if node.depth >= limits.max_steps:
            result.is_cut_short = True
            return
        result.lost_patience = self._deliveries >= limits.patience and not result.rests
        if result.lost_patience or self._deliveries >= DELIVERIES_PER_STATE * limits.max_states:
            result.is_over_budget = True
            return
        children = self._graph.children(node)
        self._deliveries += len(children)
        if not children:  # all that waits is held by a flow, for a step that it does not reach
            return self._judge(node)
        result.skipped_orders |= node.waiting > 1 and all(each.edge and each.edge.is_local for each in children)
        for child in children:
            self._sources[self._nodes.get(child.key, child).key].append(node.key)
            if child.edge and child.edge.is_double:
                self._queue.append(_Later(child))
            else:
                self._add(child)

    def _judge(self, node: Node) -> None:
        self._result.rests += 1
        self._ends.append(node.key)
        if problem := self._graph.judge(node):
            self._result.failure = Failure(problem, self._graph.steps(node))

    def _add(self, node: Node) -> None:
        if node.edge and node.edge.is_dead_letter:
            self._queue.append(node)  # it waits its turn: a state that is queued already may fail one step sooner
        elif node.key in self._nodes:
            pass
        elif len(self._nodes) >= self._limits.max_states:
            self._result.is_over_budget = True
        else:
            self._nodes[node.key] = node
            self._queue.append(node)

    def _endless_loop(self) -> Failure | None:
        """The nearest state from which no order comes to rest, and once round its loop."""
        work, can_rest = self._ends, set(self._ends)
        while work:
            new = set(self._sources[work.pop()]) - can_rest
            can_rest |= new
            work += new
        lost = next((node for key, node in self._nodes.items() if key not in can_rest), None)
        if lost is None:
            return None
        visited = dict[Key, Node]()
        while lost.key not in visited:
            visited[lost.key] = lost
            lost = self._graph.children(lost)[0]
        first = len(self._graph.steps(visited[lost.key])) + 1
        text = f"From step {first} on this repeats forever, whatever the order, so the check is never reached."
        return Failure(Problem(text), self._graph.steps(lost))
