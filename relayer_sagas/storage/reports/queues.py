"""Looking at the outbox from outside: how much waits, and what has to do with one saga."""

from collections.abc import Collection, Iterator
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, and_, case, func, or_, select, union_all
from sqlalchemy import Row as Record

from relayer_sagas.storage.records import QueuedMessage, read_addressed
from relayer_sagas.storage.reports.related import Where
from relayer_sagas.storage.sql import columns
from relayer_sagas.storage.tables import ADDRESSED_COLUMNS, Tables

ERROR_CHARACTERS = 2100  # enough for the summary with which a stored error begins
STREAMED = {"yield_per": 64}  # few, since each body may be megabytes

_DESCRIBED = ("seq", "consumer", "type", "message_id", "subject", "timeout", "undo", "attempts", "created_at")
_TRACED = (*_DESCRIBED, "step", "sender", "link", "correlation_id", "causation_id", "tenant", "source")


def count_by_consumer(tables: Tables, connection: Connection, now: datetime) -> list[Record[Any]]:
    """Each consumer's rows, all of them: due, scheduled, retrying, held, behind, and when the oldest fell due."""
    outbox = tables.outbox
    is_free = outbox.c.held_since.is_(None)
    due_at = _due_at(outbox)
    is_due, is_later = and_(is_free, due_at <= now), and_(is_free, due_at > now)
    has_failed = or_(outbox.c.attempts > 0, outbox.c.last_error.is_not(None))
    kinds = {
        "due": is_due,
        "scheduled": and_(is_later, ~has_failed),
        "retrying": and_(is_later, has_failed),
        "held": outbox.c.held_since.is_not(None),
        "behind": and_(is_free, due_at.is_(None)),
    }
    counts = [func.count(case((where, 1))).label(name) for name, where in kinds.items()]
    oldest = func.min(case((is_due, due_at))).label("oldest")
    return list(connection.execute(select(outbox.c.consumer, *counts, oldest).group_by(outbox.c.consumer)))


def count_dead(tables: Tables, connection: Connection) -> dict[str, int]:
    consumer = tables.dead_letters.c.consumer
    return {record[0]: record[1] for record in connection.execute(select(consumer, func.count()).group_by(consumer))}


def count_due(tables: Tables, connection: Connection, consumer: str, now: datetime) -> int:
    """It goes by the index, so timers cost nothing however many there are."""
    counts = (
        select(func.count()).where(*each) for each in (_is_due(tables, consumer, now), _in_lanes(tables, consumer))
    )
    return sum(connection.execute(each).scalar_one() for each in counts)


def oldest_due(tables: Tables, connection: Connection, consumer: str, now: datetime) -> datetime | None:
    due_at = tables.outbox.c.due_at
    first = select(due_at).where(*_is_due(tables, consumer, now)).order_by(due_at).limit(1)
    ready = select(func.min(tables.outbox.c.ready_at)).where(*_in_lanes(tables, consumer))
    found: list[datetime | None] = list(
        connection.execute(select(first.scalar_subquery(), ready.scalar_subquery())).one()
    )
    return min(filter(None, found), default=None)


def recent_error(
    tables: Tables, connection: Connection, consumer: str, start: str, now: datetime, until: datetime
) -> str | None:
    """Of a row that falls due between these moments, if one's last error has this start."""
    outbox = tables.outbox
    soon = (outbox.c.consumer == consumer, outbox.c.due_at > now, outbox.c.due_at <= until)
    query = select(outbox.c.last_error).where(*soon, outbox.c.last_error.startswith(start))
    error: str | None = connection.scalar(query.limit(1))
    return error


def timers_of(tables: Tables, connection: Connection, saga_id: str, limit: int) -> list[Record[Any]]:
    """Only the current ones: a timer that was claimed as it was cancelled stays in the outbox a little longer."""
    outbox, timeouts = tables.outbox, tables.timeouts
    current = select(timeouts.c.message_id).where(timeouts.c.subject == saga_id)
    where = (outbox.c.subject == saga_id, outbox.c.timeout.is_not(None), outbox.c.message_id.in_(current))
    return list(connection.execute(select(*_queued(outbox)).where(*where).order_by(outbox.c.due_at).limit(limit)))


def queued_where(tables: Tables, connection: Connection, where: Where, limit: int) -> list[Record[Any]]:
    outbox = tables.outbox
    query = select(*_queued(outbox)).where(where(outbox), outbox.c.timeout.is_(None))
    return list(connection.execute(query.order_by(_unindexed(outbox.c.seq)).limit(limit)))


def dead_where(tables: Tables, connection: Connection, where: Where, limit: int) -> list[Record[Any]]:
    dead = tables.dead_letters
    query = select(*columns(dead, _TRACED), func.substr(dead.c.error, 1, ERROR_CHARACTERS).label("error"))
    return list(connection.execute(query.where(where(dead)).order_by(_unindexed(dead.c.seq)).limit(limit)))


def still_needed(tables: Tables, connection: Connection, saga_ids: Collection[str], keys: Collection[str]) -> Any:
    """The saga, tenant and correlation id of each queued or dead row that is for one of these sagas or has its key.

    It is one statement, so that a row on its way between the two tables is seen.
    """
    outbox, dead = tables.outbox, tables.dead_letters

    def among(table: Table) -> Any:
        chosen = or_(table.c.subject.in_(saga_ids), table.c.correlation_id.in_(keys))
        return select(table.c.subject, table.c.tenant, table.c.correlation_id).where(chosen).distinct()

    return connection.execute(union_all(among(outbox).where(outbox.c.timeout.is_(None)), among(dead))).all()


def read_rows(
    connection: Connection, table: Table, after: int, limit: int, *more: str
) -> Iterator[tuple[QueuedMessage, Record[Any]]]:
    """A page of the outbox or of the dead letters, streamed. `more` names further columns for the record."""
    query = select(*columns(table, (*ADDRESSED_COLUMNS, "seq", *more))).where(table.c.seq > after)
    with connection.execute(query.order_by(table.c.seq).limit(limit), execution_options=STREAMED) as records:
        for record in records:
            yield read_addressed(record._mapping), record


def _is_due(tables: Tables, consumer: str, now: datetime) -> tuple[ColumnElement[bool], ...]:
    outbox = tables.outbox
    return outbox.c.consumer == consumer, outbox.c.due_at <= now, outbox.c.held_since.is_(None)


def _in_lanes(tables: Tables, consumer: str) -> tuple[ColumnElement[bool], ...]:
    outbox = tables.outbox
    return outbox.c.consumer == consumer, outbox.c.lane.is_not(None), outbox.c.held_since.is_(None)


def _due_at(outbox: Table) -> ColumnElement[datetime]:
    return case((outbox.c.lane.is_not(None), outbox.c.ready_at), else_=outbox.c.due_at)


def _queued(outbox: Table) -> list[ColumnElement[Any]]:
    named = columns(outbox, (*_TRACED, "held_since", "claim", "claimed_until", "deferred_since"))
    return [*named, _due_at(outbox).label("due_at"), outbox.c.last_error.label("error")]


def _unindexed(column: ColumnElement[int]) -> ColumnElement[int]:
    """Few rows match, so sorting them beats walking the table's key in the hope of filling the limit early."""
    return column + 0
