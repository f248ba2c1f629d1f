"""One state of an exploration, and which of its waiting messages could come next."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from relayer_sagas.testing.database.scratch import Waiting
from relayer_sagas.testing.database.snapshots import Snapshot
from relayer_sagas.testing.sandbox import Send


class Spent(NamedTuple):
    """What an order has had so far, of the things that it may have only so often."""

    crashes: int = 0
    duplicates: int = 0
    long_delays: int = 0


@dataclass(frozen=True, slots=True)
class Situation:
    tables: Snapshot
    waiting: list[Waiting]
    sends: tuple[Send, ...]
    now: datetime
    spent: Spent


def is_held(each: Waiting) -> bool:
    return each.row.held_since is not None


def is_deferred(each: Waiting) -> bool:
    return each.row.deferred_since is not None and not is_held(each)


def is_put_off(each: Waiting) -> bool:
    """Held or deferred: it comes again and again, up to its consumer's limit."""
    return is_held(each) or is_deferred(each)


def delay_of(each: Waiting) -> timedelta | None:
    """How far ahead it was scheduled, if it is a timeout or a scheduled message that has yet to fire."""
    if (
        each.row.attempts
        or each.row.order_group
        or is_put_off(each)
        or each.due_at is None
        or each.due_at <= each.created_at
    ):
        return None
    return each.due_at - each.created_at


def place_in_group(each: Waiting, waiting: list[Waiting]) -> int:
    line = each.row.order_group
    return 0 if line is None else [other for other in waiting if other.row.order_group == line].index(each)


def is_plain(each: Waiting) -> bool:
    """An ordinary message on its first attempt."""
    row = each.row
    return not (row.self_addressed or row.link or row.attempts or is_put_off(each) or delay_of(each))


def ready(waiting: list[Waiting]) -> list[Waiting]:
    """In the order that a harness would take them: messages, then retries and timers by their times.

    No timer waits for an earlier one: after any delay both are due, and two workers may commit them in either order.
    """
    found = [each for each in waiting if not place_in_group(each, waiting)]
    later = [each for each in found if is_for_later(each)]
    return [each for each in found if not is_for_later(each)] + sorted(
        later, key=lambda each: each.due_at or each.created_at
    )


def is_for_later(each: Waiting) -> bool:
    return bool(each.row.attempts or delay_of(each) or is_deferred(each))
