"""The process as history shows it, laid over the declaration if there is one.

History records messages, not steps. With no declaration, a step is named after the message that led to it. With one,
each saga's messages are walked through the declared steps along the path with the fewest surprises.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from sqlalchemy import Connection

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.sagas.catalog import SagaCatalog
from relayer_sagas.sagas.diagrams.declaration import declared_by
from relayer_sagas.sagas.diagrams.graph import SagaGraph
from relayer_sagas.sagas.diagrams.outline import Outline
from relayer_sagas.sagas.diagrams.process import (
    FIXED_STEPS,
    NO_HISTORY,
    NOT_ALL_UNDONE,
    START,
    Cause,
    Drift,
    Move,
    Send,
    Step,
    steps_of,
)
from relayer_sagas.sagas.records import Role
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.stores import StateStore
from relayer_sagas.storage.reports import history_sample
from relayer_sagas.storage.reports.history_sample import Mark, Sample, leaves_undone
from relayer_sagas.storage.reports.trails import Trails
from relayer_sagas.storage.slot import transaction_on

SAMPLE = 1000

# What each surprise costs a path. Only their order of size matters.
_UNDECLARED_MOVE, _UNDECLARED_SEND, _UNLIKELY_TARGET, _UNSEEN_SEND = 1000, 100, 10, 1


class Hop(NamedTuple):
    """What identifies a move."""

    source: str
    message: str
    target: str
    cause: Cause


class Path(NamedTuple):
    cost: int
    step: str
    before: "Path | None"


def declared(catalog: SagaCatalog, store: StateStore) -> SagaGraph:
    if outline := _outline(catalog, store):
        return outline.graph(store.name)
    return declared_by(each.diagram for each in catalog.definitions_of(store)).graph(store.name)


def observe(
    catalog: SagaCatalog, store: StateStore, sample: int = SAMPLE, *, use_declaration: bool = True
) -> SagaGraph:
    """The process of one kind of saga. Its moves are counted in at most `sample` of them, and its steps in all."""
    if type(sample) is not int or not 0 < sample <= 10**9:
        raise ConfigurationError(f"sample must be a number of sagas from 1 to a billion, not {sample!r}.")
    database = catalog.environment.database
    with transaction_on(database, write=False) as connection:
        database.dialect.begin_snapshot(connection)
        found = history_sample.of_kind(database.tables, connection, store.name, sample)
        if outline := _outline(catalog, store):
            standing = catalog.all_of(store).count_by_step(connection)
            return outline.observed(store.name, found, standing, with_unseen=use_declaration)
        declaration = declared(catalog, store) if use_declaration else declared_by(()).graph(store.name)
        return overlay(declaration, found, _resting(catalog, store, connection, _Walker(declaration)))


def _resting(catalog: SagaCatalog, store: StateStore, connection: Connection, walker: "_Walker") -> Counter[str]:
    """How many sagas stand at each step. A state says its status, and only history where an active one is."""
    database, everything = catalog.environment.database, catalog.all_of(store)
    statuses = [status.value for status in SagaStatus]
    resting = Counter(dict(zip(statuses, everything.count_by_status(connection, statuses), strict=True)))
    active, saga_id = resting.pop(SagaStatus.ACTIVE), store.saga_id_in_sql(database)
    trails = Trails(database.dialect, connection, walker.telling).count(
        everything.having("saga_status", SagaStatus.ACTIVE),
        (lambda identity: store.saga_id_of(everything.named(identity))) if saga_id is None else saga_id,
    )
    for trail, count in trails.items():
        if trail:
            resting[walker.likeliest(trail)[-1]] += count
            active -= count
    resting[NO_HISTORY] = active
    return +resting


def observe_one(catalog: SagaCatalog, store: StateStore, saga_id: str) -> SagaGraph:
    """The way that one saga has come."""
    database = catalog.environment.database
    with transaction_on(database, write=False) as connection:
        found = history_sample.of_sagas(database.tables, connection, [saga_id], SAMPLE)
        if outline := _outline(catalog, store):
            standing = catalog.all_of(store).among([store.identity_of(saga_id)]).count_by_step(connection)
            return outline.observed(store.name, found, standing)
    return overlay(declared(catalog, store), found)


def _outline(catalog: SagaCatalog, store: StateStore) -> Outline | None:
    return next((each.diagram for each in catalog.definitions_of(store) if isinstance(each.diagram, Outline)), None)


def overlay(declaration: SagaGraph, sample: Sample, standing: Counter[str] | None = None) -> SagaGraph:
    """Without `standing`, the steps' counts are of the sample."""
    walker = _Walker(declaration)
    counts: Counter[Hop] = Counter()
    resting: Counter[str] = Counter()
    sent: dict[Hop, dict[str, None]] = {}
    for trail, sagas in Counter(sample.trails).items():
        for hop, mark in walker.walk(trail):
            # Every applied message is offered to `compensate`. Most have nothing to undo, and are not worth a line.
            if hop.cause is not Cause.COMPENSATE or mark.sent or hop in walker.moves:
                counts[hop] += sagas
                sent.setdefault(hop, {}).update(dict.fromkeys(mark.sent))
        resting[hop.target if trail[-1].status == SagaStatus.ACTIVE else trail[-1].status] += sagas
    resting = resting if standing is None else standing
    compared = {move.cause for move in declaration.moves if sample.trails} - {Cause.ON_REJECTED}
    moves = tuple(
        _compare(hop, walker.moves.get(hop), counts[hop], list(sent.get(hop, ())), hop.cause in compared)
        for hop in {**walker.moves, **counts}
    )
    if not sample.trails:
        moves = declaration.moves
    steps = tuple(Step(name, resting[name]) for name in dict.fromkeys([*steps_of(moves), *resting]))
    graph = replace(declaration, steps=steps, moves=moves, rests_exactly=standing is not None)
    return replace(graph, sagas=len(sample.trails), is_sample=not sample.is_whole)


def _compare(hop: Hop, declared: Move | None, count: int, sent: list[str], is_compared: bool) -> Move:
    if not is_compared or declared is None:
        return Move(*hop, tuple(map(Send, sent)), count, Drift.UNDECLARED if is_compared else None)
    if not count:
        return replace(declared, count=0, drift=Drift.UNSEEN)
    expected = [send.type for send in declared.sends]
    sends = [Send(name, None if name in sent else Drift.UNSEEN) for name in expected]
    sends += [Send(name, Drift.UNDECLARED) for name in sent if name not in expected]
    return replace(declared, sends=tuple(sends), count=count)


class _Walker:
    def __init__(self, declaration: SagaGraph) -> None:
        self.moves = {Hop(move.source, move.message, move.target, move.cause): move for move in declaration.moves}
        self._active = [step.name for step in declaration.steps if step.name not in FIXED_STEPS]
        self._options: dict[tuple[str, Mark], list[tuple[str, int]]] = {}
        forward = [move for move in declaration.moves if move.cause is Cause.TRANSITION and self._active]
        self.telling: dict[str, list[str]] = {}  # as `Trails` takes it
        for name in dict.fromkeys(move.message for move in forward):
            own = [move for move in forward if move.message == name]
            sends = {send.type for move in own for send in move.sends}
            self.telling[name] = sorted(sends) if len(own) > 1 else []

    def walk(self, trail: tuple[Mark, ...]) -> Iterator[tuple[Hop, Mark]]:
        trail = tuple(mark for mark in trail if mark.role != Role.WITHDRAWAL)
        forward = [mark for mark in trail if _cause(mark) is Cause.TRANSITION]
        targets = iter(self.likeliest(forward))
        step = START
        for mark in trail:
            cause = _cause(mark)
            if cause not in (Cause.TRANSITION, Cause.OUTSIDE) and step not in FIXED_STEPS[1:]:
                # The first release wrote no entry for a rejection from outside, whose first sign is a compensation.
                if step != START and mark.status != SagaStatus.COMPLETED:
                    yield Hop(step, "", SagaStatus.COMPENSATING.value, Cause.OUTSIDE), mark._replace(sent=())
                step = SagaStatus.COMPENSATING.value
            if cause is Cause.TRANSITION:
                hop = Hop(step, mark.type, next(targets), cause)
            elif cause is Cause.OUTSIDE:
                hop = Hop(step, "", mark.status, cause)
            elif cause is Cause.ON_REJECTED:
                how = NOT_ALL_UNDONE if leaves_undone(trail) else ""
                hop = Hop(SagaStatus.COMPENSATING.value, how, SagaStatus.REJECTED.value, cause)
            else:
                hop = Hop(mark.status, mark.type, mark.status, cause)
            step = hop.target
            yield hop, mark

    def likeliest(self, marks: Sequence[Mark]) -> list[str]:
        """The step after each message. One message may be declared to lead several ways; later ones tell which."""
        paths = [Path(0, START, None)]
        for mark in marks:
            best: dict[str, Path] = {}
            for path in paths:
                for target, cost in self._targets(path.step, mark):
                    if target not in best or path.cost + cost < best[target].cost:
                        best[target] = Path(path.cost + cost, target, path)
            cheapest = min(path.cost for path in best.values())
            paths = [path for path in best.values() if path.cost < cheapest + _UNDECLARED_MOVE]
        steps, path = [], min(paths, key=lambda each: each.cost)
        while path.before is not None:
            steps.append(path.step)
            path = path.before
        return steps[::-1]

    def _targets(self, step: str, mark: Mark) -> list[tuple[str, int]]:
        if (step, mark) not in self._options:
            possible = [mark.status]
            if mark.status == SagaStatus.ACTIVE:
                possible = self._active or [f"after {mark.type}"]
            costs = [(target, self._cost(step, mark, target)) for target in possible]
            declared = [pair for pair in costs if Hop(step, mark.type, pair[0], Cause.TRANSITION) in self.moves]
            self._options[step, mark] = declared or costs
        return self._options[step, mark]

    def _cost(self, step: str, mark: Mark, target: str) -> int:
        if move := self.moves.get(Hop(step, mark.type, target, Cause.TRANSITION)):
            telling = set(self.telling.get(mark.type, ()))
            expected, sent = {send.type for send in move.sends} & telling, set(mark.sent) & telling
            return _UNDECLARED_SEND * bool(sent - expected) + _UNSEEN_SEND * bool(expected - sent)
        # A message that sent nothing was probably ignored; one that did probably led where it leads from other steps.
        is_usual = any((hop.message, hop.target) == (mark.type, target) for hop in self.moves)
        is_likely = is_usual if mark.sent or step == START else target == step
        return _UNDECLARED_MOVE + (0 if is_likely else _UNLIKELY_TARGET + (target != step))


def _cause(mark: Mark) -> Cause:
    if mark.role in (Role.REPAIR, Role.OUTSIDE):
        return Cause.OUTSIDE
    if mark.role == Role.COMPENSATION:
        return Cause.COMPENSATE
    if mark.role == Role.REJECTION:
        return Cause.ON_REJECTED
    return Cause.ON_LATE if mark.outcome == Outcome.LATE else Cause.TRANSITION
