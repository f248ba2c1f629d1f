"""Claiming on MySQL: look with no lock, in one statement for all consumers, and then lock by key."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from datetime import datetime

from sqlalchemy import Connection

from relayer_sagas.storage.connection import Transactions
from relayer_sagas.storage.locking import in_pieces
from relayer_sagas.storage.queue import claims
from relayer_sagas.storage.records import Claimed, ClaimRequest
from relayer_sagas.storage.tables import Tables

_IS_FREE = "(claimed_until IS NULL OR claimed_until <= %(now)s)"
_OWN = f"""(SELECT {{place}}, -coalesce(priority, 0), coalesce(due_at, ready_at), seq
    FROM relayer_outbox FORCE INDEX (relayer_outbox_{{index}})
    WHERE consumer = %(name_{{place}})s AND {_IS_FREE} AND seq NOT IN %(tried)s
        AND NOT EXISTS (SELECT 1 FROM relayer_pauses WHERE name = %(name_{{place}})s) AND {{rest}} LIMIT {{quota}})"""
# As `claims.candidates`, by index.
_CANDIDATES = {
    "due": "due_at <= %(now)s ORDER BY due_at, seq",
    "lane": "lane IS NOT NULL ORDER BY lane, ready_at, seq",
    "urgent": "priority > 0 AND due_at <= %(now)s ORDER BY due_at",
}
_LOCK = f"""SELECT seq FROM relayer_outbox FORCE INDEX (PRIMARY)
    WHERE seq IN %(seqs)s AND (due_at <= %(now)s OR lane IS NOT NULL) AND {_IS_FREE} FOR UPDATE SKIP LOCKED"""


def claim(
    tables: Tables,
    slot: Transactions,
    request: ClaimRequest,
    clock: Callable[[Connection], datetime],
    bound: Callable[[Connection], object],
) -> Claimed:
    """`bound` comes before the first lock, which an idle worker never takes."""
    with slot.transaction(sets_limits=True) as connection:
        now, seqs, tried, left = clock(connection), list[int](), {0}, request
        while wanted := claims.take_turns(left, due := _find(connection, left.quotas, tried, now)):
            bound(connection)
            locked = {
                seq
                for some in in_pieces(wanted)
                for seq in connection.exec_driver_sql(_LOCK, {"seqs": some, "now": now}).scalars()
            }
            seqs += (seq for seq in wanted if seq in locked)
            if len(locked) == len(wanted):
                break
            # Another worker was quicker, or a slow delivery has outlasted its lease.
            tried.update(wanted)
            taken = Counter(consumer for consumer, found in due.items() for seq in found if seq in locked)
            quotas = {name: quota - taken[name] for name, quota in left.quotas.items()}
            left = replace(left, quotas=quotas, limit=left.limit - len(locked))
        return claims.finish(
            tables, connection, claims.claim_locked(tables, connection, request, seqs, now), request, now
        )


def _find(
    connection: Connection, quotas: Mapping[str, int], tried: Collection[int], now: datetime
) -> dict[str, list[int]]:
    names, due = list(quotas), {name: list[int]() for name in quotas}
    parts = [
        _OWN.format(place=place, index=index, rest=rest, quota=int(quotas[name]))
        for place, name in enumerate(names)
        for index, rest in _CANDIDATES.items()
    ]
    values = {f"name_{place}": name for place, name in enumerate(names)} | {"now": now, "tried": list(tried)}
    for place, *_, seq in sorted(set(connection.exec_driver_sql(" UNION ALL ".join(parts), values))) if parts else ():
        due[names[place]].append(seq)
    return due
