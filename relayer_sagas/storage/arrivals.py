"""Storing what a broker delivered, many messages to a transaction."""

from collections.abc import Sequence
from functools import cache

from sqlalchemy import Executable, bindparam, func, select, text

from relayer_sagas.storage import inbox, outbox
from relayer_sagas.storage.link import Link
from relayer_sagas.storage.records import Row
from relayer_sagas.storage.tables import Tables

# As for claims, the planner is left only the indexes. A frozen worker must not keep others from storing its messages.
_SET_UP = text("""SELECT set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
    set_config('jit', 'off', true), set_config('idle_in_transaction_session_timeout', '10s', true)""")


def store(link: Link, rows: Sequence[Row]) -> list[Row]:
    """Put arrivals in the outbox, in this order, and reserve their identities. Returns those that are duplicates."""
    database, duplicates = link.database, []
    with link.transaction() as connection:
        if database.is_postgres:
            connection.execute(_SET_UP)
        now = database.now(connection)
        # Looking takes no lock. Reserving would wait for as long as a delivery of the same message runs.
        found = connection.execute(_known(database.tables), {"ids": [row.envelope.id for row in rows]})
        known = {tuple(record) for record in found}
        for row in rows:
            if (row.envelope.id, row.scope) not in known:
                outbox.store(database, connection, row, now, None)
                if inbox.reserve(database, connection, row, now):
                    continue
                outbox.drop(database, connection, row)
            duplicates.append(row)
    return duplicates


def count_due(link: Link, consumer: str, limit: int) -> int:
    """How many of a consumer's rows are running or could be, counting no further than `limit`."""
    database = link.database
    with link.transaction(write=False) as connection:
        if database.is_postgres:
            connection.execute(_SET_UP)
        values = {"of": consumer, "now": database.now(connection), "limit": limit}
        count: int = connection.execute(_count_due(database.tables), values).scalar_one()
    return count


@cache
def _known(tables: Tables) -> Executable:
    table = tables.inbox
    return select(table.c.message_id, table.c.scope).where(table.c.message_id.in_(bindparam("ids", expanding=True)))


@cache
def _count_due(tables: Tables) -> Executable:
    table = tables.outbox
    due = select(table.c.seq).where(table.c.consumer == bindparam("of"), table.c.due_at <= bindparam("now"))
    return select(func.count()).select_from(due.limit(bindparam("limit")).subquery())
