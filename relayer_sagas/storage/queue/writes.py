"""Writing what a transaction buffered, a statement for each kind: sends, history, timeouts and wake-ups."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from functools import cache, partial
from typing import Any

from sqlalchemy import Connection, Executable, bindparam, delete, exists, insert, or_, select, update

from relayer_sagas.messages.encryption import Cipher
from relayer_sagas.storage.queue import leftovers, order_groups
from relayer_sagas.storage.records import LaneRule, QueuedMessage, WriteSet, lane_of
from relayer_sagas.storage.sql import is_given
from relayer_sagas.storage.state import children
from relayer_sagas.storage.tables import Tables


def write(tables: Tables, connection: Connection, work: WriteSet, cipher: Cipher, now: datetime) -> None:
    steps = _steps(tables)
    has_leftovers, has_timers, has_held, has_parents = _look(tables, connection, work)
    if has_leftovers:
        leftovers.remove(tables, connection, work.started)
    if has_timers:
        ended = [{"of_saga": saga_id} for saga_id in work.ended]
        connection.execute(steps["end"], ended)
        connection.execute(steps["end_timers"], ended)
    if replaced := replaced_timeouts(work):
        connection.execute(steps["cancel"], replaced)
        connection.execute(steps["cancel_timers"], replaced)
        if current := [values for values in replaced if values["id"]]:
            connection.execute(steps["make_current"], current)
    if has_held:
        connection.execute(steps["wake"], [{"of_saga": saga_id, "now": now} for saga_id in work.changed])
    if work.history:
        connection.execute(steps["record"], [entry.values(cipher) for entry in work.history])
    if work.sends:
        connection.execute(steps["send"], rows_to_send(work, cipher, now))
    if has_parents:
        children.report(tables, connection, work.endings, now)
    order_groups.advance(tables, connection, work.order_groups, now)


def rows_to_send(work: WriteSet, cipher: Cipher, now: datetime) -> list[dict[str, Any]]:
    return [
        row.values(cipher)
        | {"created_at": now, "due_at": None if is_parked or row.lane else _due_at(row, now)}
        | {"lane": row.lane, "ready_at": now if row.lane else None}
        for row, is_parked in with_parking(work.sends)
    ]


def _look(tables: Tables, connection: Connection, work: WriteSet) -> Sequence[bool]:
    """At a saga's start and end, one look saves several statements that would mostly change nothing."""
    if not (work.started or work.ended or work.endings):
        return False, False, bool(work.changed), False
    values: dict[str, Any] = {"started": work.started, "ended": work.ended, "changed": work.changed}
    values["endings"] = [each.saga_id for each in work.endings]
    if is_one := all(len(saga_ids) <= 1 for saga_ids in values.values()):
        values = {name: next(iter(saga_ids), None) for name, saga_ids in values.items()}
    return connection.execute(_looking(tables, is_one), values).one()


@cache
def _looking(tables: Tables, is_one: bool) -> Executable:
    outbox, links, among = tables.outbox, tables.children, partial(is_given, is_one=is_one)
    return select(
        leftovers.exist(tables, is_one=is_one),
        or_(
            exists().where(among(tables.timeouts.c.subject, "ended")),
            exists().where(among(outbox.c.subject, "ended"), outbox.c.timeout.is_not(None)),
        ),
        exists().where(among(outbox.c.subject, "changed"), outbox.c.held_since.is_not(None)),
        exists().where(among(links.c.child, "endings"), links.c.status.is_(None)),
    )


def replaced_timeouts(work: WriteSet) -> list[dict[str, Any]]:
    return [{"of_saga": saga_id, "of_name": name, "id": id} for (saga_id, name), id in work.timeouts.items()]


def with_parking(sends: Sequence[QueuedMessage]) -> Iterator[tuple[QueuedMessage, bool]]:
    """Each send, and whether it follows another of its order group here, and so is parked from the start."""
    groups = set()
    for row in sends:
        yield row, row.order_group in groups
        if row.order_group:
            groups.add(row.order_group)


def assign_lanes(sends: Sequence[QueuedMessage], rules: Mapping[str, LaneRule]) -> None:
    """Only to the rows that are ready to be claimed at once."""
    if rules or any(row.priority for row in sends):
        for row, is_parked in with_parking(sends):
            rule, envelope = rules.get(row.consumer), row.envelope
            if (rule or row.priority) and not (is_parked or row.at or row.delay or row.claim is not None):
                row.lane = lane_of(rule, row.priority, envelope.type, envelope.tenant)


def _due_at(row: QueuedMessage, now: datetime) -> datetime:
    return row.at or now + timedelta(seconds=row.delay)


@cache
def _steps(tables: Tables) -> dict[str, Executable]:
    outbox, timeouts = tables.outbox, tables.timeouts
    saga_id, name = bindparam("of_saga", type_=outbox.c.subject.type), bindparam("of_name", type_=outbox.c.key.type)
    timers = delete(outbox).where(outbox.c.subject == saga_id, outbox.c.timeout.is_not(None))
    current = delete(timeouts).where(timeouts.c.subject == saga_id)
    now = bindparam("now", type_=outbox.c.due_at.type)
    held = (outbox.c.subject == saga_id, outbox.c.held_since.is_not(None), outbox.c.claim.is_(None))
    return {
        "end": current,
        "end_timers": timers,
        "cancel": current.where(timeouts.c.name == name),
        "cancel_timers": timers.where(outbox.c.timeout == name),
        "make_current": insert(timeouts).values(subject=saga_id, name=name, message_id=bindparam("id")),
        # One that is already due stays as it is, or each change would rewrite them all.
        "wake": update(outbox).where(*held, outbox.c.due_at > now).values(due_at=now),
        "record": insert(tables.history),
        "send": insert(outbox),
    }
