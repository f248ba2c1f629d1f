"""`explore` and `replay`."""

import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from sqlalchemy import URL, MetaData

from relayer_sagas.app.relayer import BaseRelayer
from relayer_sagas.sagas.catalog import SagaCatalog
from relayer_sagas.testing.errors import HarnessError
from relayer_sagas.testing.exploration.report import Report
from relayer_sagas.testing.exploration.search import DELIVERIES_PER_STATE, Failure, Result, search, walk
from relayer_sagas.testing.exploration.situation import Situation
from relayer_sagas.testing.exploration.wording import Step, name_of_step, sentence, shown
from relayer_sagas.testing.exploration.world import Move, Problem, Replies, Scenario, World
from relayer_sagas.testing.harness import Harness, require_count

MAX_STEPS = 500

_FIRST_LOOK_STEPS = 50
_PATIENCE = 1_000  # deliveries
_SHORTENING_STATES = 2_000
_LONGEST_PRINTED = 40


def explore(
    app: BaseRelayer,
    start: Iterable[object] = (),
    check: Callable[[Harness], object] | None = None,
    replies: Replies | None = None,
    *,
    setup: Callable[[Harness], object] | None = None,
    url: str | URL | None = None,
    metadata: MetaData | Iterable[MetaData] = (),
    allow_active: bool = False,
    max_states: int = 20_000,
    max_steps: int = MAX_STEPS,
    samples: int = 100,
    seed: int = 0,
) -> Report:
    """Try every order of the waiting messages, every moment at which a timer could fire, and every listed reply.

    `setup(h)` prepares a harness, and the messages or envelopes in `start` are then sent all at once. `replies` maps a
    type to a function of the message that lists what could come back: a message, a list of them, or None. `check(h)`
    is called wherever nothing is left to do, and raises. A dead letter fails too, as does an endless loop, and a saga
    that is left active unless `allow_active`. `url` and `metadata` are as for `Harness`.

    Past `max_states`, `samples` random orders are drawn from `seed`. No order is followed past `max_steps`.
    """
    scenario = _scenario(app, start, check, replies, setup, url, metadata, allow_active)
    require_count(max_states, "max_states")
    require_count(max_steps, "max_steps")
    require_count(samples, "samples", least=0)
    with ExitStack() as stack:
        world = World(scenario, stack)
        result = _search_unless_endless(world, max_states, max_steps, seed)
        failure, is_shortest, sampled = result.failure, not result.is_over_budget, 0
        if failure and failure.is_dead_letter and result.skipped_orders:
            # The search took some messages first because their place made no difference, needed or not.
            shorter = search(world, min(max_states, _SHORTENING_STATES), len(failure.steps) - 1, reduce=False)
            failure, is_shortest = shorter.failure or failure, not shorter.is_over_budget
        if result.is_over_budget and not (failure or result.lost_patience):
            failure, sampled = _sample(world, result, max_steps, samples, seed)
        if not failure and not result.rests:
            is_too_wide = result.is_over_budget and not (sampled or result.lost_patience)
            limit = f"max_states={max_states:,}" if is_too_wide else f"max_steps={max_steps:,}"
            text = (
                f"The check was never reached: no order came to rest within {limit}. Does something send to itself "
                "forever? If the work is real, raise that limit."
            )
            failure, is_shortest = Failure(Problem(text), result.deepest), False
        if failure:
            return _failed(world, scenario, result, failure, is_shortest)
        return _passed(
            world, result, max_states, max_steps, f"{sampled:,} random orders were tried too (seed={seed!r})"
        )


def replay(
    app: BaseRelayer,
    steps: Sequence[str],
    *,
    start: Iterable[object] = (),
    check: Callable[[Harness], object] | None = None,
    replies: Replies | None = None,
    setup: Callable[[Harness], object] | None = None,
    url: str | URL | None = None,
    metadata: MetaData | Iterable[MetaData] = (),
    allow_active: bool = False,
) -> None:
    """Run the one order that a report names, with the arguments of `explore`. Raises `AssertionError` if it fails.

    Whatever is left after `steps` is delivered as a harness would, with the first listed replies, so that the call
    stays a test once the saga is mended.
    """
    scenario = _scenario(app, start, check, replies, setup, url, metadata, allow_active)
    if isinstance(steps, str) or not all(isinstance(step, str) for step in steps):
        raise HarnessError("The steps of replay() are a list of names, as in report.steps.")
    with ExitStack() as stack:
        world = World(scenario, stack)
        needless = _needless_undoing(world.sandbox.wiring.catalog)
        names = ((number, name) for number, name in enumerate(steps, 1) if name not in needless)

        def choose(situation: Situation, key: bytes) -> Move:
            number, name = next(names, (0, None))
            if name is None:
                return _in_order(world)(situation, key)
            moves = {_name(world, move.step): move for move in world.moves(situation, key, reduce=False)}
            if name not in moves:
                raise HarnessError(
                    f"Step {number}, {name!r}, cannot happen. These could: {', '.join(map(repr, moves))}."
                )
            return moves[name]

        result = walk(world, len(steps) + MAX_STEPS, choose)
        if result.is_cut_short:
            result.failure = Failure(Problem(f"It was still going {MAX_STEPS} steps later."), result.deepest)
        if failure := result.failure:
            trace = _numbered([sentence(world.sandbox, step) for step in failure.steps])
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
    return Scenario(app, list(start), check, replies or {}, setup, *rest)


def _in_order(
    world: World, arrange: Callable[[list[Any]], None] = lambda candidates: None
) -> Callable[[Situation, bytes], Move]:
    return lambda situation, key: world.first_moves(situation, key, arrange)[0]


def _at_random(world: World, seed: int) -> Callable[[Situation, bytes], Move]:
    chance = random.Random(seed)
    return lambda situation, key: chance.choice(world.first_moves(situation, key, chance.shuffle))


def _search_unless_endless(world: World, max_states: int, max_steps: int, seed: int) -> Result:
    """Messages that multiply would take hours to use up the budget, so first make sure that some order ends."""
    # These two also show what the check looks at, before a search has to start again for it.
    orders = (_in_order(world), _in_order(world, list.reverse))
    looks = [walk(world, min(max_steps, _FIRST_LOOK_STEPS), choose) for choose in orders]
    if all(look.is_cut_short for look in looks):
        result = search(world, max_states, max_steps, patience=_PATIENCE)
        if result.failure or not result.lost_patience:
            return result
        if not result.rests and walk(world, max_steps, _at_random(world, seed)).is_cut_short:
            return result
    return search(world, max_states, max_steps)


def _sample(world: World, result: Result, max_steps: int, samples: int, seed: int) -> tuple[Failure | None, int]:
    choose = _at_random(world, seed)
    for count in range(1, samples + 1):
        sample = walk(world, max_steps, choose)
        result.rests += sample.rests
        if sample.failure or sample.is_cut_short:  # more endless walks would cost much, and show the same
            result.is_cut_short |= sample.is_cut_short
            return sample.failure, count
    return None, samples


def _passed(world: World, result: Result, max_states: int, max_steps: int, sampling: str) -> Report:
    exhaustive = not (result.is_over_budget or result.is_cut_short)
    if exhaustive:
        lines = [f"Every order passes: {result.states:,} states, {result.rests:,} of them final."]
    else:
        lines = ["NOT EXHAUSTIVE: no failure was found, but some orders were never tried."]
    if result.is_over_budget:
        limit = f"max_states={max_states:,}"
        if result.states < max_states:
            limit = f"{DELIVERIES_PER_STATE * max_states:,} deliveries, which is what {limit} allows"
        lines.append(f"The search stopped at {limit}; {sampling}.")
    if result.is_cut_short:
        lines.append(f"Some orders were still going after max_steps={max_steps:,}.")
    if not exhaustive and (seen := _costly(world)):
        lines.append(f"Fewer states could be merged, because the sagas or the check look at: {', '.join(seen)}.")
    if unasked := sorted(kind.cls.__name__ for kind in world.unasked):
        lines.append(f"Replies are listed for {', '.join(unasked)}, which nothing sent.")
    return Report("\n".join(lines), exhaustive=exhaustive, states=result.states)


def _costly(world: World) -> list[str]:
    words = {"history": "history", "version": "saga_version", "time": "the time", "envelopes": "envelopes"}
    found = [word for detail, word in words.items() if detail in world.focus.details]
    for view in world.focus.views:
        found.append(f"the order of h.sent({' | '.join(sorted(kind.cls.__name__ for kind in view or ()))})")
    return found


def _failed(world: World, scenario: Scenario, result: Result, failure: Failure, is_shortest: bool) -> Report:
    trace = [sentence(world.sandbox, step) for step in failure.steps]
    steps = [_name(world, step) for step in failure.steps]
    which = "The shortest order that shows it" if is_shortest else "An order that shows it, not surely the shortest"
    parts = [failure.problem.text, f"{which} ({result.states:,} states searched):", _numbered(trace)]
    if result.rests or len(steps) <= _LONGEST_PRINTED or failure.is_dead_letter:
        parts += ["To replay it as a test:", _replay_call(scenario, steps)]
    found: dict[str, Any] = {"problem": failure.problem.text, "error": failure.problem.error}
    return Report("\n\n".join(parts), states=result.states, trace=trace, steps=steps, **found)


def _name(world: World, step: Step) -> str:
    return name_of_step(world.sandbox, step.taken, step.among, step.reply, step.is_expiry)


def _numbered(trace: list[str]) -> str:
    lines = [f"{number:>3}. {line}" for number, line in enumerate(trace, 1)]
    if len(lines) > _LONGEST_PRINTED:
        half = _LONGEST_PRINTED // 2
        lines[half:-half] = [f"     ... {len(lines) - 2 * half:,} more ..."]
    return "\n".join(lines)


def _replay_call(scenario: Scenario, steps: list[str]) -> str:
    """Functions go by their names. The URL may hold a password, so it is left as a name too."""

    def named(function: object, otherwise: str) -> str:
        name = getattr(function, "__name__", "")
        return name if name.isidentifier() else otherwise

    start = repr(scenario.start)
    arguments = {
        "start": scenario.start
        and (start if start.isprintable() and not re.search(r"<|datetime\.|Envelope\(", start) else "start"),
        "check": scenario.check and named(scenario.check, "check"),
        "replies": scenario.replies and "replies",
        "setup": scenario.setup and named(scenario.setup, "setup"),
        "url": scenario.url and "url",
        "metadata": scenario.metadata and "metadata",
        "allow_active": scenario.allow_active and "True",
    }
    lines = ["app", repr(steps), *(f"{name}={value}" for name, value in arguments.items() if value)]
    return "\n".join(["    replay(", *(f"        {line}," for line in lines), "    )"])
