"""`explore` and `replay`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import URL, MetaData

from relayer_sagas.app.relayer import BaseRelayer
from relayer_sagas.sagas.catalog import SagaCatalog
from relayer_sagas.testing.errors import HarnessError
from relayer_sagas.testing.exploration.budget import Progress, Timer
from relayer_sagas.testing.exploration.judge import Problem
from relayer_sagas.testing.exploration.replies import Listed
from relayer_sagas.testing.exploration.report import Report
from relayer_sagas.testing.exploration.search import Failure, Limits, Result, search
from relayer_sagas.testing.exploration.summary import failed, numbered, passed
from relayer_sagas.testing.exploration.walks import as_named, at_random, in_order, walk
from relayer_sagas.testing.exploration.wording import sentence, shown
from relayer_sagas.testing.exploration.world import Scenario, World
from relayer_sagas.testing.harness import Harness, require_count

MAX_STEPS = 500

_FIRST_LOOK_STEPS = 50
_PATIENCE = 1_000  # deliveries
_SHORTENING_STATES = 2_000


def explore(
    app: BaseRelayer,
    start: Iterable[object] = (),
    check: Callable[[Harness], object] | None = None,
    replies: Listed | None = None,
    *,
    setup: Callable[[Harness], object] | None = None,
    url: str | URL | None = None,
    metadata: MetaData | Iterable[MetaData] = (),
    allow_active: bool = False,
    crashes: int = 0,
    duplicates: int = 0,
    overlap: bool = False,
    now: datetime | None = None,
    max_states: int = 20_000,
    max_steps: int = MAX_STEPS,
    samples: int = 100,
    seed: int = 0,
    time_budget: timedelta | float | None = None,
    progress: Callable[[Progress], object] | bool | None = None,
) -> Report:
    """Try every order of the waiting messages, every moment at which a timer could fire, and every listed reply.

    `setup(h)` prepares a harness, and the messages or envelopes in `start` are then sent all at once. `replies` maps a
    type to a function of the message that lists what could come back: a message, a list of them, or None. `check(h)`
    is called wherever nothing is left to do, and raises. A dead letter fails too, as does an endless loop, and a saga
    that is left active unless `allow_active`. `url`, `metadata` and `now` are as for `Harness`.

    In each order, up to `crashes` attempts die before their commit, and up to `duplicates` replies arrive twice.
    With `overlap`, one delivery may commit between another's reading and its writing.

    Past `max_states`, or most of `time_budget`, up to `samples` random orders are drawn from `seed`. No order is
    followed past `max_steps`. `progress` is called each second and at the end; True prints to the standard error.
    """
    scenario = _scenario(
        app, start, check, replies, setup, url, metadata, allow_active, crashes, duplicates, overlap, now
    )
    require_count(samples, "samples", least=0)
    timer = Timer(time_budget, progress)
    limits = Limits(require_count(max_states, "max_states"), require_count(max_steps, "max_steps"), timer)
    with ExitStack() as stack:
        report = _explore(World(scenario, stack), limits, samples, seed)
    timer.tell()
    return report


def replay(
    app: BaseRelayer,
    steps: Sequence[str],
    *,
    start: Iterable[object] = (),
    check: Callable[[Harness], object] | None = None,
    replies: Listed | None = None,
    setup: Callable[[Harness], object] | None = None,
    url: str | URL | None = None,
    metadata: MetaData | Iterable[MetaData] = (),
    allow_active: bool = False,
    crashes: int = 0,
    duplicates: int = 0,
    overlap: bool = False,
    now: datetime | None = None,
) -> None:
    """Run the one order that a report names, with the arguments of `explore`. Raises `AssertionError` if it fails.

    Whatever is left after `steps` is delivered as a harness would, with the first listed replies, so that the call
    stays a test once the saga is mended. The steps name their own faults: `crashes`, `duplicates` and `overlap` are
    accepted only so that one set of arguments serves both functions.
    """
    scenario = _scenario(
        app, start, check, replies, setup, url, metadata, allow_active, crashes, duplicates, overlap, now
    )
    if isinstance(steps, str) or not all(isinstance(step, str) for step in steps):
        raise HarnessError("The steps of replay() are a list of names, as in report.steps.")
    with ExitStack() as stack:
        world = World(replace(scenario, crashes=0, duplicates=0, overlap=False), stack)
        needless = _needless_undoing(world.sandbox.wiring.catalog)
        names = ((number, name) for number, name in enumerate(steps, 1) if name not in needless)
        result = walk(world, len(steps) + MAX_STEPS, as_named(world, names))
        if result.is_cut_short:
            result.failure = Failure(Problem(f"It was still going {MAX_STEPS} steps later."), result.deepest)
        if failure := result.failure:
            trace = numbered([sentence(world.sandbox, step) for step in failure.steps])
            raise AssertionError(f"{failure.problem.text}\n\n{trace}") from failure.problem.error
        if unused := next(names, None):
            raise HarnessError(f"Step {unused[0]}, {unused[1]!r}, cannot happen: nothing is left to do by then.")


def _needless_undoing(catalog: SagaCatalog) -> set[str]:
    """Steps for sagas with no `compensate`. They never happen, but users' tests may list them from older reports."""
    sagas = [saga for store in catalog.stores.values() for saga in catalog.definitions_of(store)]
    names = [(f"undo {kind.cls.__name__}", saga.undoes) for saga in sagas for kind in saga.types]
    return {name for name, _ in names} - {name for name, undoes in names if undoes}


def _scenario(app: BaseRelayer, start: Any, check: Any, replies: Any, setup: Any, *rest: Any) -> Scenario:
    if isinstance(start, str) or hasattr(start, "__relayer_message__") or not isinstance(start, Iterable):
        raise HarnessError(f"start= is a list of messages. Write start=[{shown(start)}].")
    for name, function in (("check", check), ("setup", setup)):
        if function is not None and not callable(function):
            raise HarnessError(f"{name}= is a function that takes the harness, not {shown(function)}.")
    if replies is not None and not isinstance(replies, Mapping):
        raise HarnessError("replies= is a dict, such as {ChargeCard: lambda command: [PaymentCaptured(...), None]}.")
    scenario = Scenario(app, list(start), check, replies or {}, setup, *rest)
    require_count(scenario.crashes, "crashes", least=0)
    require_count(scenario.duplicates, "duplicates", least=0)
    if not isinstance(scenario.overlap, bool):
        raise HarnessError(f"overlap= is True or False, not {shown(repr(scenario.overlap))}.")
    return scenario


def _explore(world: World, limits: Limits, samples: int, seed: int) -> Report:
    # These two also show what the check looks at, before a search has to start again for it.
    orders = (in_order(world), in_order(world, list.reverse))
    looks = [walk(world, min(limits.max_steps, _FIRST_LOOK_STEPS), choose) for choose in orders]
    result = _search_unless_endless(world, limits, seed) if all(each.is_cut_short for each in looks) else None
    result = result or search(world, limits)
    failure, is_shortest = result.failure, not result.is_over_budget
    if failure and failure.is_dead_letter and result.skipped_orders:
        # The search took some messages first because their place made no difference, needed or not.
        length = sum(1 + (step.other is not None) for step in failure.steps)
        within = replace(limits, max_states=min(limits.max_states, _SHORTENING_STATES), max_steps=length - 1)
        shorter = search(world, within, skips=False)
        failure, is_shortest = shorter.failure or failure, not shorter.is_over_budget
    if result.is_over_budget and not (failure or result.lost_patience):
        failure = _sample(world, result, limits, samples, seed)
    if result.is_out_of_time:
        if not (failure or result.rests or any(each.rests for each in looks)):
            looks.append(walk(world, limits.max_steps, orders[0]))  # a little over time is better than no answer
            result.deepest = looks[-1].deepest
        result.rests += sum(each.rests for each in looks)
        failure = failure or next((each.failure for each in looks if each.failure), None)
    if not failure and not result.rests:
        failure, is_shortest = Failure(Problem(_never_reached(result, limits)), result.deepest), False
    return failed(world, result, failure, is_shortest=is_shortest) if failure else passed(world, result, limits, seed)


def _search_unless_endless(world: World, limits: Limits, seed: int) -> Result | None:
    """Messages that multiply would take hours to use up the budget. Returns None once some order has ended."""
    result = search(world, replace(limits, patience=_PATIENCE))
    if result.failure or not result.lost_patience:
        return result
    is_endless = not result.rests and walk(world, limits.max_steps, at_random(world, seed), limits.timer).is_cut_short
    return result if is_endless else None


def _sample(world: World, result: Result, limits: Limits, samples: int, seed: int) -> Failure | None:
    choose, timer = at_random(world, seed), limits.timer
    while timer.sampled < samples:
        sample = walk(world, limits.max_steps, choose, timer)
        if sample.is_out_of_time:
            result.is_out_of_time |= not result.rests
            break
        timer.sampled += 1
        result.rests += sample.rests
        if sample.failure or sample.is_cut_short:  # more endless walks would cost much, and show the same
            result.is_cut_short |= sample.is_cut_short
            return sample.failure
    return None


def _never_reached(result: Result, limits: Limits) -> str:
    limit = f"max_steps={limits.max_steps:,}"
    if result.is_over_budget and not (limits.timer.sampled or result.lost_patience or result.is_out_of_time):
        limit = f"max_states={limits.max_states:,}"
    return (
        f"The check was never reached: no order came to rest within {limit}. Does something send to itself "
        "forever? If the work is real, raise that limit."
    )
