"""One state of an exploration, and which of its waiting messages could come next."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from relayer_sagas.testing.database.scratch import Waiting
from relayer_sagas.testing.database.snapshots import Snapshot
from relayer_sagas.testing.sandbox import Send


@dataclass(frozen=True, slots=True)
class Situation:
    tables: Snapshot
    waiting: list[Waiting]
    sends: tuple[Send, ...]
    now: datetime


def is_held(each: Waiting) -> bool:
    return each.row.held_since is not None


def delay_of(each: Waiting) -> timedelta | None:
    """How far ahead it was scheduled, if it is a timeout or a scheduled message that has yet to fire."""
    if (
        each.row.attempts
        or each.row.order_group
        or is_held(each)
        or each.due_at is None
        or each.due_at <= each.created_at
    ):
        return None
    return each.due_at - each.created_at


def place_in_group(each: Waiting, waiting: list[Waiting]) -> int:
    line = each.row.order_group
    return 0 if line is None else [other for other in waiting if other.row.order_group == line].index(each)


def earlier_timers(timer: Waiting, waiting: list[Waiting], dated: set[str]) -> list[Waiting]:
    """Those that fall due before this one, however long each delivery so far has taken.

    A shorter timer that was set later is not among them: the message that set it may have been slow.
    """
    delay, found = delay_of(timer), []
    if delay is None:
        return []
    for other in waiting:
        other_delay = delay_of(other)
        if other_delay is None or other is timer:
            continue
        dates = [each.row.envelope.id in dated for each in (timer, other)]
        is_set_together = other.row.envelope.causation_id == timer.row.envelope.causation_id
        if all(dates) or (is_set_together and other.created_at == timer.created_at):
            is_earlier = other.created_at + other_delay < timer.created_at + delay
        else:
            is_earlier = not any(dates) and (other.row.seq or 0) < (timer.row.seq or 0) and other_delay < delay
        if is_earlier:
            found.append(other)
    return found


def ready(waiting: list[Waiting], dated: set[str]) -> list[Waiting]:
    """In the order that a harness would take them: messages, then retries and timers by their times."""
    found = [each for each in waiting if not (place_in_group(each, waiting) or earlier_timers(each, waiting, dated))]
    later = [each for each in found if each.row.attempts or delay_of(each)]
    return [each for each in found if each not in later] + sorted(
        later, key=lambda each: each.due_at or each.created_at
    )
