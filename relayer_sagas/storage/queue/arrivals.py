"""What a broker delivered, on its way into the outbox."""

from collections.abc import Sequence
from datetime import datetime
from functools import cache

from sqlalchemy import Connection, Executable, bindparam, func, select, union_all

from relayer_sagas.storage.records import QueuedMessage
from relayer_sagas.storage.tables import Tables


def separate_known(
    tables: Tables, connection: Connection, rows: Sequence[QueuedMessage]
) -> tuple[list[QueuedMessage], list[QueuedMessage]]:
    """The rows that are new, and the duplicates.

    Looking takes no lock. Reserving would wait for as long as a delivery of the same message runs.
    """
    known = connection.execute(_known(tables), {"ids": [row.envelope.id for row in rows]}).all()
    new: dict[tuple[str, str], QueuedMessage] = {}
    duplicates = [row for row in rows if new.setdefault((row.envelope.id, row.scope), row) is not row]
    duplicates += filter(None, (new.pop((record.message_id, record.scope), None) for record in known))
    return list(new.values()), duplicates


def count_due(tables: Tables, connection: Connection, consumer: str, now: datetime, limit: int) -> int:
    """How many of a consumer's rows are running or could be, counting no further than `limit`."""
    count: int = connection.execute(_count_due(tables), {"of": consumer, "now": now, "limit": limit}).scalar_one()
    return count


@cache
def _known(tables: Tables) -> Executable:
    table = tables.inbox
    return select(table.c.message_id, table.c.scope).where(table.c.message_id.in_(bindparam("ids", expanding=True)))


@cache
def _count_due(tables: Tables) -> Executable:
    table = tables.outbox
    own = select(table.c.seq).where(table.c.consumer == bindparam("of"))
    due = union_all(own.where(table.c.due_at <= bindparam("now")), own.where(table.c.lane.is_not(None)))
    return select(func.count()).select_from(due.limit(bindparam("limit")).subquery())
