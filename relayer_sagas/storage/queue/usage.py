"""How much of a limit is in use. Whoever goes on to take some must hold the consumer's name by `Dialect.lock_names`.

A share of a concurrency limit is a mark on the outbox row, so it goes with the row's commit, or with its lease.
A rate limit of n keeps its last n starts, each numbered, and the next may be made once the oldest has expired.
"""

from collections.abc import Sequence
from datetime import datetime
from functools import cache
from typing import Any

from sqlalchemy import Connection, bindparam, delete, func, insert, select
from sqlalchemy import Row as Record

from relayer_sagas.storage import locking
from relayer_sagas.storage.tables import Tables


def marked(tables: Tables, connection: Connection, consumer: str) -> Sequence[Record[Any]]:
    """The `seq`, `type`, `tenant` and `claimed_until` of the rows that were let through, and are still claimed."""
    return connection.execute(_statements(tables)["marked"], {"of": consumer}).all()


def running(tables: Tables, connection: Connection, consumer: str, now: datetime) -> list[Record[Any]]:
    """Of `marked`, all but a dead worker's. A delivery in a transaction may outlast its lease, but locks its row."""
    outbox, records = tables.outbox, marked(tables, connection, consumer)
    if expired := [each.seq for each in records if each.claimed_until <= now]:
        unlocked = select(outbox.c.seq).where(outbox.c.seq.in_(expired), outbox.c.claimed_until <= now)
        dead = {each.seq for each in locking.lock(connection, unlocked, skips=True)}
        return [each for each in records if each.seq not in dead]
    return list(records)


def next_start(tables: Tables, connection: Connection, name: str, count: int) -> tuple[int, datetime | None]:
    """Its number, and the time before which it may not be made."""
    number, free_at = connection.execute(_statements(tables)["next"], {"of": name, "count": count}).one()
    return number, free_at


def record_start(
    tables: Tables, connection: Connection, name: str, count: int, number: int, expires_at: datetime
) -> None:
    connection.execute(insert(tables.starts), {"name": name, "number": number, "expires_at": expires_at})
    if number > count:
        locking.change(connection, _statements(tables)["forget"], {"of": name, "last": number - count})


def count_starts(tables: Tables, connection: Connection, name: str, now: datetime) -> int:
    starts = tables.starts
    return connection.execute(select(func.count()).where(starts.c.name == name, starts.c.expires_at > now)).scalar_one()


def purge(tables: Tables, connection: Connection, now: datetime) -> None:
    locking.change(connection, delete(tables.starts).where(tables.starts.c.expires_at < now))


@cache
def _statements(tables: Tables) -> dict[str, Any]:
    outbox, starts, of = tables.outbox, tables.starts, bindparam("of", type_=tables.starts.c.name.type)
    latest = starts.alias("latest")
    number = select(func.coalesce(func.max(latest.c.number), 0) + 1).where(latest.c.name == of).scalar_subquery()
    oldest = select(starts.c.expires_at).where(starts.c.name == of, starts.c.number == number - bindparam("count"))
    is_marked = (outbox.c.consumer == of, outbox.c.is_running.is_not(None), outbox.c.claim.is_not(None))
    marked = select(*outbox.c["seq", "type", "tenant", "claimed_until"]).where(*is_marked)
    return {
        "marked": locking.by_index(marked, outbox, "relayer_outbox_running"),
        "next": select(number, oldest.scalar_subquery()),
        "forget": delete(starts).where(starts.c.name == of, starts.c.number <= bindparam("last")),
    }
