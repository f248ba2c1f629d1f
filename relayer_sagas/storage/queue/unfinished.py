"""What a saga has under way, which its rejection must stop or wait for: steps, children and withdrawable commands."""

from collections.abc import Collection
from datetime import datetime
from functools import cache

from sqlalchemy import CompoundSelect, Connection, Select, Table, bindparam, select, union, update

from relayer_sagas.storage.queue import dead_letters
from relayer_sagas.storage.records import WITHDRAWABLE
from relayer_sagas.storage.tables import Tables


def with_any(tables: Tables, connection: Connection, saga_ids: Collection[str]) -> list[str]:
    """It is one statement, so that a row on its way between the outbox and the dead letters is seen."""
    return list(connection.scalars(_query(tables, True), {"sagas": list(saga_ids)}))


def waiting(tables: Tables, connection: Connection, saga_ids: Collection[str]) -> set[str]:
    """Those whose compensation cannot begin yet, for a step or a child."""
    return set(connection.scalars(_query(tables, False), {"sagas": list(saga_ids)}))


def wake_steps(tables: Tables, connection: Connection, saga_ids: Collection[str], now: datetime) -> set[str]:
    """Make their steps due, whether asleep, retrying or dead, and return the consumers.

    A locked row is being delivered, failed or replayed, and each of those goes on to find the rejection.
    """
    outbox, dead = tables.outbox, tables.dead_letters

    def steps(table: Table) -> Select[tuple[int, str]]:
        query = select(table.c.seq, table.c.consumer).where(table.c.subject.in_(saga_ids), table.c.step.is_not(None))
        return query.with_for_update(skip_locked=True)

    if asleep := connection.execute(steps(outbox).where(outbox.c.due_at > now)).all():
        connection.execute(update(outbox).where(outbox.c.seq.in_([each.seq for each in asleep])).values(due_at=now))
    if failed := connection.execute(steps(dead)).all():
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
