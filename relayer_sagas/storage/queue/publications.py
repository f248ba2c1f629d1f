"""Keeping a route's rows from other workers while a broker is asked to take them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import cache

from sqlalchemy import Connection, Executable, bindparam, delete, select, update

from relayer_sagas.storage.database import Database
from relayer_sagas.storage.queue import inbox
from relayer_sagas.storage.records import Row
from relayer_sagas.storage.slot import Link
from relayer_sagas.storage.tables import Tables

Finish = Callable[[], AbstractContextManager[Connection]]


@contextmanager
def holding(link: Link, rows: Sequence[Row], lease: float, time_limit: float) -> Iterator[tuple[list[Row], Finish]]:
    """Yield the rows whose claims still stand, and a way into the transaction that records what became of them.

    PostgreSQL holds them by their locks. SQLite has only the one lock, which the application needs too, so there
    their claims are renewed instead.
    """
    database = link.database
    with link.transaction() as connection:
        now = inbox.limit_time(database, connection, time_limit)
        values = {"seqs": [row.seq for row in rows], "claims": list({row.claim for row in rows})}
        standing = {tuple(record) for record in connection.execute(_lock(database.tables), values)}
        mine = [row for row in rows if (row.seq, row.claim) in standing]
        if database.is_postgres:
            yield mine, lambda: nullcontext(connection)
            return
        until = now + timedelta(seconds=lease)
        connection.execute(_renew(database.tables), {"seqs": [row.seq for row in mine], "until": until})
    yield mine, link.transaction


def remove(database: Database, connection: Connection, rows: Collection[Row]) -> None:
    """Delete published rows. No claim fences this: whoever holds one now has nothing left to do."""
    if rows:
        connection.execute(_remove(database.tables), {"seqs": [row.seq for row in rows]})


@cache
def _lock(tables: Tables) -> Executable:
    table = tables.outbox
    chosen = table.c.seq.in_(bindparam("seqs", expanding=True)), table.c.claim.in_(bindparam("claims", expanding=True))
    return select(table.c.seq, table.c.claim).where(*chosen).order_by(table.c.seq).with_for_update()


@cache
def _renew(tables: Tables) -> Executable:
    table = tables.outbox
    chosen = table.c.seq.in_(bindparam("seqs", expanding=True))
    return update(table).where(chosen).values(claimed_until=bindparam("until"))


@cache
def _remove(tables: Tables) -> Executable:
    return delete(tables.outbox).where(tables.outbox.c.seq.in_(bindparam("seqs", expanding=True)))
