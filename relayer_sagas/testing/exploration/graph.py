"""The graph of states, most of whose edges are worked out and never run.

A state has three parts: its core, its loose messages, and its sends so far. What a delivery does depends only on the
core and on its own message. So it is run once for each such pair, and holds for every state that has the pair. A state
that is known only that way is made real when something new must be run from it, or a report must tell of it.

A late message sees less still: neither the history nor the other messages. If it leaves the core as it was, its one run
holds for every core with the same rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from relayer_sagas.testing.exploration.choice import Choice, Way
from relayer_sagas.testing.exploration.fingerprint import Fingerprint, Fingerprinter
from relayer_sagas.testing.exploration.judge import Problem
from relayer_sagas.testing.exploration.move import Move
from relayer_sagas.testing.exploration.situation import Situation, is_for_later, ready
from relayer_sagas.testing.exploration.wording import Step
from relayer_sagas.testing.exploration.world import World
from relayer_sagas.testing.sandbox import Send


class Refocused(Exception):
    """The focus has grown, so this graph may have merged states that differ."""


class _Candidate(NamedTuple):
    name: str
    may_be_local: bool
    is_for_later: bool


@dataclass(eq=False, slots=True)
class _Core:
    candidates: list[_Candidate]
    has_joint_moves: bool
    late: "dict[str, list[Edge]]"  # shared by the cores that a late message cannot tell apart
    edges: "dict[str, list[Edge]]" = field(default_factory=dict)  # by the message's name
    ending: tuple[Situation, list[str]] | None = None  # with no loose message, and the sagas that are left active


@dataclass(eq=False, slots=True)
class _Sends:
    example: tuple[Send, ...]
    after: "dict[str, _Sends]" = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class _Real:
    situation: Situation
    names: list[str]
    step: Step | None
    dead_letter: BaseException | None


@dataclass(frozen=True, eq=False, slots=True)
class Edge:
    name: str
    way: Way
    core: _Core
    loosened: tuple[str, ...]  # messages that are new, or newly loose
    sends: tuple[Send, ...]
    sends_text: str
    is_local: bool
    is_dead_letter: bool
    is_double: bool  # two deliveries
    source: "Node"  # where it was run
    real: _Real


Key = tuple[_Core, tuple[str, ...], _Sends]


@dataclass(eq=False, slots=True)
class Node:
    key: Key
    loose: tuple[str, ...]  # in the order of their coming
    depth: int = 0
    parent: "Node | None" = None
    edge: Edge | None = None
    real: _Real | None = None

    @property
    def waiting(self) -> int:
        """How many messages could come next."""
        return len(self.loose) + len(self.key[0].candidates)


class Graph:
    """For one search. With `skips`, orders that cannot differ are left out; with `remembers`, edges are reused."""

    def __init__(self, world: World, *, skips: bool, remembers: bool) -> None:
        self._world, self._size = world, world.focus.size
        self._skips = skips and not world.focus.details & {"duplicates", "cancelling"}
        self._remembers = remembers and not world.focus.details & {"dependence", "cancelling"}
        self._printer = Fingerprinter(world)
        self._cores: dict[bytes, _Core] = {}
        self._late: dict[bytes, dict[str, list[Edge]]] = {}
        self._sends: dict[tuple[str, ...], _Sends] = {}
        self._local: set[str] = set()  # the loose messages that may be
        printed = self._printer.of_start()
        key = (self._core(world.start, printed), tuple(sorted(printed.loose)), self._sends_of(world.start.sends))
        self.start = Node(key, printed.loose, real=_Real(world.start, printed.names, None, None))

    def require_same_focus(self) -> None:
        if self._world.focus.size != self._size:
            raise Refocused

    def children(self, node: Node) -> list[Node]:
        """Every one; or only those by one message, if its moves commute with all the others.

        That loses no final state: the message cannot be taken away, so every order has it somewhere, and it
        could as well have come first.
        """
        core, edges, moves = node.key[0], list[Edge](), list[Move]()
        for name in self._candidates(node):
            own = core.edges.get(name)
            if own is None and name in core.late and self._is_reused(node):
                own = core.edges[name] = [replace(edge, core=core) for edge in core.late[name]]
            elif own is None:
                real = self._real(node)
                found = self._world.moves_of(real.situation, real.situation.waiting[real.names.index(name)])
                own = [self._edge(node, name, move) for move in found]
                moves += found
                if self._is_reused(node):
                    core.edges[name] = own
                    if name in node.loose and self._holds_for_like_cores(core, found, own):
                        core.late[name] = own
            if self._skips and own and all(edge.is_local for edge in own):
                return [self._child(node, edge) for edge in own]
            edges += own
        if core.has_joint_moves:
            real = self._real(node)
            for move in self._world.joint_moves(real.situation, moves + self._twins(real, moves)):
                edges.append(self._edge(node, real.names[real.situation.waiting.index(move.choice.taken)], move))
        return [self._child(node, edge) for edge in edges]

    def judge(self, node: Node) -> Problem | None:
        core, _, sends = node.key
        if core.ending is None or not self._remembers:
            situation = self._real(node).situation
            core.ending = situation, self._world.judge.left_active(situation)
        situation, active = core.ending
        if node.real is None:
            guess = situation if self._printer.has_sends_in_core else replace(situation, sends=sends.example)
            if self._world.judge.problem(guess, active) is None:
                return None
        self.require_same_focus()
        return self._world.judge.problem(self._real(node).situation, active)

    def steps(self, node: Node) -> list[Step]:
        steps = []
        while node.parent and (step := self._real(node).step):
            steps.append(step)
            node = node.parent
        return steps[::-1]

    def dead_letter(self, node: Node) -> BaseException | None:
        return self._real(node).dead_letter

    def _candidates(self, node: Node) -> Iterator[str]:
        """Of equal messages, one stands for all."""
        loose = [_Candidate(name, name in self._local, False) for name in node.loose]
        found = sorted((*loose, *node.key[0].candidates), key=lambda each: (not each.may_be_local, each.is_for_later))
        return iter(dict.fromkeys(each.name for each in found))

    def _twins(self, real: _Real, moves: list[Move]) -> list[Move]:
        """The second of equal messages, which can run at once with the first."""
        if not self._world.scenario.overlap:
            return []
        waiting, tried = real.situation.waiting, {move.choice.taken.row for move in moves}
        twins = {real.names[waiting.index(each)]: each for each in ready(waiting) if each.row not in tried}
        return [move for each in twins.values() for move in self._world.moves_of(real.situation, each)]

    def _edge(self, node: Node, name: str, move: Move) -> Edge:
        printed, after = self._printer.after(move), move.run.after
        loosened = list(printed.loose)
        for each in _without(node.loose, name):
            if each in loosened:
                loosened.remove(each)
            elif move.choice.other is None:
                self._world.focus.on("dependence")
        self.require_same_focus()
        sends = () if self._printer.has_sends_in_core else after.sends[len(move.source.sends) :]
        return Edge(
            name,
            move.choice.way,
            self._core(after, printed),
            tuple(loosened) if self._is_reused(node) else printed.loose,
            sends,
            repr([(send.is_reply, self._printer.describer.send(send)) for send in sends]),
            move.is_local,
            move.dead_letter is not None,
            move.choice.other is not None,
            node,
            _Real(after, printed.names, move.step, move.dead_letter),
        )

    def _holds_for_like_cores(self, core: _Core, moves: list[Move], edges: list[Edge]) -> bool:
        """Where the core holds the sends, one more may change nothing here, and something in another."""
        if not moves or self._printer.has_sends_in_core:
            return False
        return all(move.is_only_late for move in moves) and all(edge.core is core for edge in edges)

    def _is_reused(self, node: Node) -> bool:
        return self._remembers and not node.key[0].has_joint_moves

    def _child(self, node: Node, edge: Edge) -> Node:
        loose = _without(node.loose, edge.name) + edge.loosened if self._is_reused(node) else edge.loosened
        sends = node.key[2]
        if edge.sends:
            if edge.sends_text not in sends.after:
                sends.after[edge.sends_text] = self._sends_of(sends.example + edge.sends)
            sends = sends.after[edge.sends_text]
        key = (edge.core, tuple(sorted(loose)), sends)
        return Node(key, loose, node.depth + 1 + edge.is_double, node, edge, edge.real if edge.source is node else None)

    def _real(self, node: Node) -> _Real:
        """Run the way to it, from the last state that is real."""
        way = []
        while node.real is None and node.parent:
            way.append(node)
            node = node.parent
        real = node.real
        for each in reversed(way):
            assert real and each.edge
            taken = real.situation.waiting[real.names.index(each.edge.name)]
            move = self._world.move(real.situation, Choice(taken, each.edge.way))
            printed, after = self._printer.after(move), move.run.after
            key = (self._core(after, printed), tuple(sorted(printed.loose)), self._sends_of(after.sends))
            if key != each.key or (move.dead_letter is not None) != each.edge.is_dead_letter:
                self._world.focus.on("dependence")
            self.require_same_focus()
            real = each.real = _Real(after, printed.names, move.step, move.dead_letter)
        assert real
        return real

    def _core(self, situation: Situation, printed: Fingerprint) -> _Core:
        world, names = self._world, dict(zip(situation.waiting, printed.names, strict=True))
        self._local.update(name for each, name in names.items() if name in printed.loose and world.may_be_local(each))
        if printed.core not in self._cores:
            found = [each for each in ready(situation.waiting) if names[each] not in printed.loose]
            candidates = [_Candidate(names[each], world.may_be_local(each), is_for_later(each)) for each in found]
            late = self._late.setdefault(self._printer.seen_when_late(situation), {})
            self._cores[printed.core] = _Core(candidates, world.has_joint_moves(situation), late)
        return self._cores[printed.core]

    def _sends_of(self, sends: tuple[Send, ...]) -> _Sends:
        lines = () if self._printer.has_sends_in_core else tuple(sorted(self._printer.describer.sends(sends)))
        return self._sends.setdefault(lines, _Sends(sends))


def _without(names: tuple[str, ...], name: str) -> tuple[str, ...]:
    if name not in names:
        return names
    place = names.index(name)
    return names[:place] + names[place + 1 :]
