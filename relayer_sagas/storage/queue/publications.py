"""Keeping a route's rows from other workers while a broker is asked to take them."""

from collections.abc import Collection, Sequence
from datetime import datetime
from functools import cache
from typing import Any

from sqlalchemy import Connection, Delete, Executable, Select, bindparam, delete, select, update

from relayer_sagas.storage import locking
from relayer_sagas.storage.queue import pauses
from relayer_sagas.storage.records import QueuedMessage
from relayer_sagas.storage.tables import Tables


def lock(tables: Tables, connection: Connection, rows: Sequence[QueuedMessage]) -> list[QueuedMessage]:
    """Returns the rows whose claims still stand; none if their route is paused."""
    values = {"seqs": [row.seq for row in rows], "claims": list({row.claim for row in rows})}
    standing = {(record.seq, record.claim) for record in locking.lock(connection, _lock(tables), values)}
    return [row for row in rows if (row.seq, row.claim) in standing]


def renew(tables: Tables, connection: Connection, rows: Collection[QueuedMessage], until: datetime) -> None:
    connection.execute(_renew(tables), {"seqs": [row.seq for row in rows], "until": until})


def remove(tables: Tables, connection: Connection, rows: Collection[QueuedMessage]) -> None:
    """Delete published rows. No claim fences this: whoever holds one now has nothing left to do."""
    if rows:
        locking.change(connection, _remove(tables), {"seqs": [row.seq for row in rows]})


@cache
def _lock(tables: Tables) -> Select[Any]:
    table = tables.outbox
    chosen = table.c.seq.in_(bindparam("seqs", expanding=True)), table.c.claim.in_(bindparam("claims", expanding=True))
    return (
        select(table.c.seq, table.c.claim).where(*chosen, pauses.lacks(tables, table.c.consumer)).order_by(table.c.seq)
    )


@cache
def _renew(tables: Tables) -> Executable:
    table = tables.outbox
    chosen = table.c.seq.in_(bindparam("seqs", expanding=True))
    return update(table).where(chosen).values(claimed_until=bindparam("until"))


@cache
def _remove(tables: Tables) -> Delete:
    return delete(tables.outbox).where(tables.outbox.c.seq.in_(bindparam("seqs", expanding=True)))
