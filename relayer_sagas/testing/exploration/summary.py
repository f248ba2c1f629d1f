"""Putting what a search found into a report."""

import re
from datetime import datetime
from typing import Any

from relayer_sagas.testing.exploration.budget import DELIVERIES_PER_STATE
from relayer_sagas.testing.exploration.names import name_of
from relayer_sagas.testing.exploration.report import Report
from relayer_sagas.testing.exploration.search import Failure, Limits, Result
from relayer_sagas.testing.exploration.wording import sentence
from relayer_sagas.testing.exploration.world import Scenario, World

_LONGEST_PRINTED = 40


def passed(world: World, result: Result, limits: Limits, seed: int) -> Report:
    exhaustive = not (result.is_over_budget or result.is_cut_short)
    if exhaustive:
        lines = [f"Every order passes: {result.states:,} states, {result.rests:,} of them final."]
    else:
        lines = ["NOT EXHAUSTIVE: no failure was found, but some orders were never tried."]
    if result.is_over_budget:
        sampling = f"{limits.timer.sampled:,} random orders were tried too (seed={seed!r})"
        lines.append(f"The search stopped at {_limit_met(result, limits)}; {sampling}.")
    if result.is_cut_short:
        lines.append(f"Some orders were still going after max_steps={limits.max_steps:,}.")
    if not exhaustive and (seen := _costly(world)):
        lines.append(f"Fewer states could be merged, because the sagas or the check look at: {', '.join(seen)}.")
    if unasked := sorted(kind.cls.__name__ for kind in world.replies.unasked):
        lines.append(f"Replies are listed for {', '.join(unasked)}, which nothing sent.")
    lines.append(f"Not tried: {'; '.join(_not_tried(world))}.")
    return Report("\n".join(lines), exhaustive=exhaustive, states=result.states)


def failed(world: World, result: Result, failure: Failure, *, is_shortest: bool) -> Report:
    trace = [sentence(world.sandbox, step) for step in failure.steps]
    steps = [name_of(world.sandbox, step) for step in failure.steps]
    which = "The shortest order that shows it" if is_shortest else "An order that shows it, not surely the shortest"
    parts = [failure.problem.text, f"{which} ({result.states:,} states searched):", numbered(trace)]
    if result.rests or len(steps) <= _LONGEST_PRINTED or failure.is_dead_letter:
        now = world.began if world.scenario.now or world.lateness.was_clock_read else None  # the time of day may matter
        parts += ["To replay it as a test:", _replay_call(world.scenario, steps, now)]
    found: dict[str, Any] = {"problem": failure.problem.text, "error": failure.problem.error}
    return Report("\n\n".join(parts), states=result.states, trace=trace, steps=steps, **found)


def numbered(trace: list[str]) -> str:
    lines = [f"{number:>3}. {line}" for number, line in enumerate(trace, 1)]
    if len(lines) > _LONGEST_PRINTED:
        half = _LONGEST_PRINTED // 2
        lines[half:-half] = [f"     ... {len(lines) - 2 * half:,} more ..."]
    return "\n".join(lines)


def _limit_met(result: Result, limits: Limits) -> str:
    if result.is_out_of_time:
        return f"time_budget={limits.timer.seconds:g} s, after {result.states:,} states"
    limit = f"max_states={limits.max_states:,}"
    if result.states < limits.max_states:
        return f"{DELIVERIES_PER_STATE * limits.max_states:,} deliveries, which is what {limit} allows"
    return limit


def _not_tried(world: World) -> list[str]:
    crashes, duplicates = world.scenario.crashes, world.scenario.duplicates
    found = [
        f"more crashes than {crashes:,}" if crashes else "a worker that dies (crashes=1)",
        f"more repeated replies than {duplicates:,}" if duplicates else "a reply that arrives twice (duplicates=1)",
        "three transactions at once, or two of which one may wait for a lock"
        if world.scenario.overlap
        else "two transactions at once (overlap=True)",
    ]
    if world.has_spared_holds:
        found.append("a message so slow that a held or deferred one reaches its limit")
    if world.lateness.was_clock_read:
        found.append("every delay of a delivery that reads ctx.now")
    if any(each.settings.batch_size > 1 for each in world.sandbox.wiring.registry.consumers.values()):
        found.append("deliveries that share a batch")
    if world.sandbox.wiring.schedules:
        found.append("the ticks of schedules")
    return found


def _costly(world: World) -> list[str]:
    words = {"history": "history", "version": "saga_version", "time": "the time", "envelopes": "envelopes"}
    found = [word for detail, word in words.items() if detail in world.focus.details]
    for view in world.focus.views:
        found.append(f"the order of h.sent({' | '.join(sorted(kind.cls.__name__ for kind in view or ()))})")
    return found


def _replay_call(scenario: Scenario, steps: list[str], now: datetime | None) -> str:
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
        "now": now and f"datetime.fromisoformat({now.isoformat()!r})",
    }
    lines = ["app", repr(steps), *(f"{name}={value}" for name, value in arguments.items() if value)]
    return "\n".join(["    replay(", *(f"        {line}," for line in lines), "    )"])
