"""Claiming on SQLite: look before taking the write lock, so that an idle worker never holds it."""

from collections import defaultdict
from collections.abc import Callable
from datetime import datetime
from functools import cache

from sqlalchemy import Executable, bindparam

from relayer_sagas.storage.connection import Transactions
from relayer_sagas.storage.queue import claims
from relayer_sagas.storage.records import Claimed, ClaimRequest
from relayer_sagas.storage.sql import as_json, statement
from relayer_sagas.storage.tables import Tables
from relayer_sagas.storage.types import UtcDateTime


def claim(tables: Tables, slot: Transactions, request: ClaimRequest, clock: Callable[[], datetime]) -> Claimed:
    due = defaultdict(list)
    with slot.transaction(write=False) as connection:
        values = {"quotas": as_json(request.quotas), "limit": request.limit, "now": clock()}
        for record in connection.execute(_find_due(tables), values):
            due[record.consumer].append(record.seq)
    if not (seqs := claims.take_turns(request, due)):
        return Claimed([], {})
    with slot.transaction() as connection:
        now = clock()
        claiming = claims.returning(tables, f"seq IN (SELECT value FROM json_each(:seqs)) AND {claims.IS_READY}")
        records = connection.execute(claiming, claims.values(request, now) | {"seqs": as_json(seqs)}).all()
        return claims.finish(tables, connection, records, request, now)


@cache
def _find_due(tables: Tables) -> Executable:
    candidates = " UNION ALL ".join(f"SELECT seq FROM ({each} LIMIT :limit)" for each in claims.candidates())
    sql = f"""SELECT found.consumer, found.seq FROM json_each(:quotas) AS quota CROSS JOIN {{outbox}} AS found
        WHERE {claims.IS_UNPAUSED} AND found.seq IN ({candidates})
        ORDER BY -coalesce(found.priority, 0), coalesce(found.due_at, found.ready_at), found.seq"""
    return statement(tables, sql).bindparams(bindparam("now", type_=UtcDateTime))
