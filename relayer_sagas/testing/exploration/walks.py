"""Following one order: as a harness would, at random, or as a report names it."""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from relayer_sagas.testing.database.scratch import Waiting
from relayer_sagas.testing.errors import HarnessError
from relayer_sagas.testing.exploration.budget import Timer
from relayer_sagas.testing.exploration.choice import Choice
from relayer_sagas.testing.exploration.move import Move
from relayer_sagas.testing.exploration.names import name_of, read_suffix
from relayer_sagas.testing.exploration.search import Failure, Result, dead_letter
from relayer_sagas.testing.exploration.situation import Situation, delay_of, is_put_off, ready
from relayer_sagas.testing.exploration.world import World

Chooser = Callable[[Situation], Move | None]  # None if nothing can happen


def walk(world: World, max_steps: int, choose: Chooser, timer: Timer | None = None) -> Result:
    """From the start, until nothing is left to do."""
    situation, result = world.start, Result()
    steps = result.deepest
    while situation.waiting:
        result.is_cut_short, result.is_out_of_time = len(steps) >= max_steps, timer is not None and timer.is_up
        if result.is_cut_short or result.is_out_of_time:
            return result
        if timer:
            timer.tell_if_due()
        if (move := choose(situation)) is None:
            break
        steps.append(move.step)
        if move.dead_letter is not None:
            result.failure = dead_letter(move.dead_letter, steps)
            return result
        situation = move.run.after
    result.rests = 1
    if problem := world.judge.problem(situation, world.judge.left_active(situation)):
        result.failure = Failure(problem, steps)
    return result


def in_order(world: World, arrange: Callable[[list[Any]], None] = lambda candidates: None) -> Chooser:
    def plain(situation: Situation, taken: Waiting) -> list[Move]:
        return [move] if not (move := world.move(situation, Choice(taken))).is_idle else []

    return lambda situation: next(iter(_first_moves(world, situation, arrange, plain)), None)


def at_random(world: World, seed: int) -> Chooser:
    chance = random.Random(seed)

    def choose(situation: Situation) -> Move | None:
        is_joint = world.has_joint_moves(situation)
        moves = (
            world.all_moves(situation) if is_joint else _first_moves(world, situation, chance.shuffle, world.moves_of)
        )
        return chance.choice(moves) if moves else None

    return choose


def as_named(world: World, names: Iterator[tuple[int, str]]) -> Chooser:
    """Then in order. A crash, a delay or an overlap happens even where the mended code makes it harmless."""

    def choose(situation: Situation) -> Move | None:
        number, name = next(names, (0, None))
        if name is None:
            return in_order(world)(situation)
        moves = [move for each in ready(situation.waiting) for move in world.plain_moves(situation, each)]
        moves += world.expiries(situation, [move for move in moves if not move.is_idle])
        plain = {name_of(world.sandbox, move.step): move for move in moves}
        if name in plain:
            return plain[name]
        if (choice := _read(name, plain)) is None:
            raise HarnessError(f"Step {number}, {name!r}, cannot happen. These could: {', '.join(map(repr, plain))}.")
        return world.move(situation, choice)

    return choose


def _read(name: str, plain: dict[str, Move]) -> Choice | None:
    for start in sorted(plain, key=len, reverse=True):
        choice = plain[start].choice
        if not name.startswith(start) or (suffix := read_suffix(name.removeprefix(start), choice.way)) is None:
            continue
        way, meeting, other_name = suffix
        if meeting is None:
            return replace(choice, way=way)
        if (other := _read(other_name, plain)) and other.other is None and other.taken is not choice.taken:
            return Choice(choice.taken, way, other, meeting)
    return None


def _first_moves(
    world: World,
    situation: Situation,
    arrange: Callable[[list[Any]], None],
    moves_of: Callable[[Situation, Waiting], list[Move]],
) -> list[Move]:
    """The moves of the first message that has any, once `arrange` has put them in order."""
    candidates = ready(situation.waiting)
    if all(is_put_off(each) or delay_of(each) for each in candidates) and any(map(is_put_off, candidates)):
        return world.all_moves(situation)
    arrange(candidates)
    return next(filter(None, (moves_of(situation, each) for each in candidates)), [])
