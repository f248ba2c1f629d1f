"""What a saga has under way, which its rejection must stop or wait for: steps, children and withdrawable commands."""

from collections.abc import Collection
from datetime import datetime
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, CompoundSelect, Connection, Table, and_, bindparam, select, union, update
from sqlalchemy import Row as Record

from relayer_sagas.storage import locking
from relayer_sagas.storage.queue import dead_letters
from relayer_sagas.storage.records import WITHDRAWABLE, Link
from relayer_sagas.storage.tables import Tables


def with_any(tables: Tables, connection: Connection, saga_ids: Collection[str]) -> list[str]:
    """It is one statement, so that a row on its way between the outbox and the dead letters is seen."""
    return list(connection.scalars(_query(tables, True), {"sagas": list(saga_ids)}))


def waiting(tables: Tables, connection: Connection, saga_ids: Collection[str]) -> set[str]:
    """Those whose compensation cannot begin yet, for a step or a child."""
    return set(connection.scalars(_query(tables, False), {"sagas": list(saga_ids)}))


def wake(tables: Tables, connection: Connection, saga_ids: Collection[str], now: datetime) -> set[str]:
    """Make their steps and their children's notices due, whether asleep, retrying or dead. Returns the consumers.

    A locked row is being delivered, failed or replayed, and each of those goes on to find the rejection.
    """
    outbox, dead, children = tables.outbox, tables.dead_letters, tables.children
    ended = select(children.c.child).where(children.c.parent.in_(saga_ids), children.c.status.is_not(None))

    def own(table: Table, *where: ColumnElement[bool]) -> list[Record[Any]]:
        query = select(table.c.seq, table.c.consumer).where(table.c.subject.in_(saga_ids), *where)
        is_notice = and_(table.c.link.is_not(None), table.c.link == Link.NOTICE.value, table.c.sender.in_(ended))
        queries = (query.where(each) for each in (table.c.step.is_not(None), is_notice))
        return [record for each in queries for record in locking.lock(connection, each, skips=True)]

    if asleep := own(outbox, outbox.c.due_at > now):
        locking.change(
            connection, update(outbox).where(outbox.c.seq.in_([each.seq for each in asleep])).values(due_at=now)
        )
    if failed := own(dead):
        dead_letters.replay(tables, connection, [each.seq for each in failed], now)
    return {each.consumer for each in (*asleep, *failed)}


@cache
def _query(tables: Tables, with_commands: bool) -> CompoundSelect:  # type: ignore[type-arg]
    sagas, progress = bindparam("sagas", expanding=True), tables.progress  # type: ignore[var-annotated]
    parts = [select(progress.c.subject).where(progress.c.subject.in_(sagas), progress.c.children > 0)]
    for table in (tables.outbox, tables.dead_letters):
        parts.append(select(table.c.subject).where(table.c.subject.in_(sagas), table.c.step.is_not(None)))
        if with_commands:
            linked = (table.c.sender.is_not(None), table.c.link.is_not(None), table.c.link.in_(WITHDRAWABLE))
            parts.append(select(table.c.sender).where(table.c.sender.in_(sagas), *linked))
    return union(*parts)
