"""Judges a round by the business tables, the providers' log and what was acknowledged. It uses none of the library."""

import json
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise

from sqlalchemy import inspect, text

from tests.campaign.agency.trips import SECRET, TEXTS_A_SECOND, TICK_SECONDS, VOUCHERS_AT_ONCE
from tests.campaign.violations import Violation

STEPS = ("flight", "rooms", "post")
COMPLETING = ("approved", "edited", "waived")
AFTER_THAW = 1.0  # A worker that was frozen for a whole lease may start what a limit had let through before.
RATE_WINDOW = 0.8  # The rest of the second is for a handler that loses the processor before it reads the clock.


@dataclass(frozen=True)
class Books:
    trips: dict
    effects: dict  # For each trip, its rows in the order they were written.
    calls: list
    ticks: list
    leaks: list  # The tables that hold the secret.

    @classmethod
    def read(cls, connection, log):
        """In this order, so that while workers run, all that led to a trip's end is read with it."""
        trips = {trip.id: trip for trip in connection.execute(text("SELECT * FROM trips"))}
        effects = defaultdict(list)
        for effect in connection.execute(text("SELECT * FROM effects ORDER BY sequence")):
            effects[effect.trip_id].append(effect)
        calls = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
        ticks = connection.execute(text("SELECT due, handled FROM ticks ORDER BY due")).all()
        leaks = [
            table
            for table in inspect(connection).get_table_names()
            if any(SECRET in repr(row) for row in connection.execute(text(f"SELECT * FROM {table}")))
        ]
        return cls(trips, dict(effects), calls, ticks, leaks)

    @property
    def messages(self):
        return sum(map(len, self.effects.values()))


def check(books, accepted, *, edited, thaws, calm_since):
    """Every violation in `books`. `thaws` are the times at which a frozen worker woke."""
    violations = [Violation("secrecy", f"{table} holds a passport's number") for table in books.leaks]
    violations += [*_check_concurrency(books, thaws), *_check_rate(books, thaws), *_check_ticks(books, calm_since)]
    for stranger in books.effects.keys() - {order.id for order in accepted}:
        violations.append(Violation("once", f"trip {stranger} has effects but was never accepted"))
    calls = defaultdict(lambda: defaultdict(set))
    for verb, trip_id, key in books.calls:
        calls[trip_id][verb].add(key)
    for order in accepted:
        trip, effects = books.trips.get(order.id), books.effects.get(order.id, [])
        found = [*_check_once(effects), *_check_attempts(effects)]
        if trip is None or trip.saga_status not in ("completed", "rejected"):
            found.append(("ending", f"never ended: {trip}"))
        else:
            is_rejected = trip.saga_status == "rejected"
            for rule in (_check_ending, _check_effects, _check_undo, _check_children, _check_withdrawal):
                found += rule(order, is_rejected, effects)
            found += _check_outside(order, is_rejected, calls[order.id])
            if order.id in edited and not trip.remark.startswith("edited"):
                found.append(("repair", f"lost its edit, and has the remark {trip.remark!r}"))
        violations += [Violation(rule, f"trip {order.id} ({order.fate}) {detail}") for rule, detail in found]
    return violations


def _actions(effects):
    return [effect.action for effect in effects]


def _check_once(effects):
    happened = Counter((effect.action.replace("late ", "heard "), effect.part) for effect in effects)
    if repeated := [each for each, count in happened.items() if count > 1]:
        yield "once", f"repeated {repeated}"


def _check_attempts(effects):
    for effect in effects:
        if effect.attempt != 1:
            yield "attempts", f"committed {effect.action!r} on attempt {effect.attempt}"


def _check_ending(order, is_rejected, effects):
    should_be = "heard cancellation" in _actions(effects) if order.fate == "cancelled" else order.fate not in COMPLETING
    if is_rejected != should_be or is_rejected != ("closed" in _actions(effects)):
        yield "ending", f"was {'rejected' if is_rejected else 'completed'}, after {_actions(effects)}"


def _check_effects(order, is_rejected, effects):
    """A trip goes as far as its fate lets it, and what a step has sent is delivered, unless it may be withdrawn."""
    happened = {(effect.action.replace("late ", "heard "), effect.part) for effect in effects}
    steps = {"cancelled": 0 if is_rejected else 3, "sold out": 0, "timed out": 0, "no room": 2}.get(order.fate, 3)
    expected = {(action, None) for action in ("request", *STEPS[:steps])}
    if ("post", None) in happened:
        expected |= {("text", part) for part in range(order.texts)}
        if order.fate in ("approved", "cancelled", "edited"):
            expected |= {("approve", None), ("heard approval", None)}
    if order.fate == "cancelled":
        expected.add(("heard cancellation", None))
    if not is_rejected:
        expected |= {("voucher", 0), ("voucher", 1), *(("room confirmed", room) for room in range(order.rooms))}
    if lacking := expected - happened:
        yield "effects", f"lacks {list(lacking)}"
    if order.fate != "cancelled" and (extra := {(action, None) for action in STEPS[steps:]} & happened):
        yield "effects", f"went on to {list(extra)}"


def _check_undo(order, is_rejected, effects):
    """A flight with no known result is undone too, which `_check_outside` sees to."""
    actions = _actions(effects)
    done = [action for action in actions if action in STEPS]
    story = [action for action in actions if action.removeprefix("undid ") in STEPS or action == "closed"]
    undone = [f"undid {action}" for action in done[::-1] or ["flight"] * ("undid flight" in actions)]
    if done != list(STEPS[: len(done)]) or story != done + ([*undone, "closed"] if is_rejected else []):
        yield "compensation", f"went {story}"


def _check_children(order, is_rejected, effects):
    """Each has ended in one of the three ways before its parent goes on, or undoes anything."""
    stories, after = defaultdict(list), None
    for effect in effects:
        if effect.action.startswith("room "):
            stories[effect.part].append(effect.action.removeprefix("room "))
            if after:
                yield "children", f"had {effect.action!r} after {after!r}"
        elif effect.action in ("post", "closed") or effect.action.startswith("undid "):
            after = after or effect.action
    for room, story in stories.items():
        held = ["asked", "held"]
        allowed = [["asked", "closed"], [*held, "released", "closed"], [*held, "refused", "released", "closed"]]
        if story != [*held, "confirmed"] and not (is_rejected and story in allowed):
            yield "children", f"had the room {room} go {story}"


def _check_withdrawal(order, is_rejected, effects):
    """The undoing began after the rejection had committed, so no attempt at a voucher can have begun later still."""
    undoing = min((each.admitted for each in effects if each.action == "undid post"), default=None)
    if undoing and any(each.action == "voucher" and each.admitted > undoing for each in effects):
        yield "withdrawal", "had a voucher printed after its rejection"


def _check_outside(order, is_rejected, calls):
    if len(calls["book"]) > 1:
        yield "outside", f"was booked under {len(calls['book'])} keys"
    if is_rejected and calls["book"] - calls["cancel"]:
        yield "outside", "was rejected, and its flight never cancelled"
    if not is_rejected and (calls["cancel"] or not calls["book"]):
        yield "outside", "was completed without a flight"


def _is_after_thaw(moment, thaws):
    return any(0 <= moment - thaw < AFTER_THAW for thaw in thaws)


def _check_concurrency(books, thaws):
    runs = [each for effects in books.effects.values() for each in effects if each.action == "voucher"]
    runs = [each for each in runs if not _is_after_thaw(each.began, thaws)]
    running = 0
    for moment, change in sorted([*((each.began, 1) for each in runs), *((each.ended, -1) for each in runs)]):
        if (running := running + change) > VOUCHERS_AT_ONCE and change > 0:
            yield Violation("concurrency", f"{running} vouchers were printed at once, at {moment:.3f}")


def _check_rate(books, thaws):
    starts = sorted(at for verb, _, at in books.calls if verb == "text" and not _is_after_thaw(at, thaws))
    for place, start in enumerate(starts):
        if (count := bisect_left(starts, start + RATE_WINDOW) - place) > TEXTS_A_SECOND:
            yield Violation("rate", f"{count} texts began within {RATE_WINDOW} s of {start:.3f}")


def _check_ticks(books, calm_since):
    """The queue was empty at some time after the faults, so no tick is missing before the last that came by then."""
    last = max((tick.due for tick in books.ticks if tick.handled < calm_since), default=None)
    if last is None:
        yield Violation("ticks", "the schedule never ticked")
    for one, other in pairwise(tick.due for tick in books.ticks if last and tick.due <= last):
        if abs(other - one - TICK_SECONDS) > 0.001:
            yield Violation("ticks", f"the tick of {one:.3f} was followed by that of {other:.3f}")
