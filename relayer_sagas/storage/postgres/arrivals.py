"""Storing what a broker delivered, many messages to a statement."""

from collections.abc import Collection, Sequence
from datetime import datetime
from functools import cache

from sqlalchemy import Connection, Executable, bindparam, text

from relayer_sagas.messages.encryption import Cipher
from relayer_sagas.storage.postgres import json_rows
from relayer_sagas.storage.records import QueuedMessage
from relayer_sagas.storage.sql import as_json, statement
from relayer_sagas.storage.tables import ADDRESSED_COLUMNS, Tables
from relayer_sagas.storage.types import UtcDateTime

_STATEMENT_BYTES = 8 * 2**20  # a parameter's size is limited

# As for claims, the planner is left only the indexes. A frozen worker must not keep others from storing its messages.
SET_UP = text("""SELECT set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
    set_config('jit', 'off', true), set_config('idle_in_transaction_session_timeout', '10s', true)""")


def fit_one_statement(rows: Collection[QueuedMessage]) -> bool:
    return sum(len(row.envelope.body) for row in rows) < _STATEMENT_BYTES


def store_and_reserve(
    tables: Tables, connection: Connection, rows: Sequence[QueuedMessage], cipher: Cipher, now: datetime
) -> list[QueuedMessage]:
    """Returns the rows that were stored but could not be reserved."""
    given = [row.values(cipher) | {"scope": row.scope, "place": place} for place, row in enumerate(rows)]
    unreserved = []
    for record in connection.execute(_insert(tables), {"rows": as_json(given), "now": now}):
        rows[record.place].seq = record.seq
        unreserved.append(rows[record.place])
    return unreserved


@cache
def _insert(tables: Tables) -> Executable:
    # Identities are reserved in one order, so that two workers with the same messages cannot deadlock.
    sql = f"""WITH given AS (
            SELECT * FROM json_to_recordset(CAST(CAST(:rows AS text) AS json))
            AS given (place integer, scope text, {json_rows.declared(tables.outbox, ADDRESSED_COLUMNS)})
        ), stored AS (
            INSERT INTO {{outbox}} ({", ".join(ADDRESSED_COLUMNS)}, created_at, due_at)
            SELECT {json_rows.decoded(ADDRESSED_COLUMNS)}, :now, :now FROM given ORDER BY place RETURNING seq
        ), numbered AS (
            SELECT seq, place, message_id, scope, consumer
            FROM (SELECT seq, row_number() OVER (ORDER BY seq) - 1 AS place FROM stored) AS ranked
            JOIN given USING (place)
        ), reserved AS (
            INSERT INTO {{inbox}} (message_id, scope, consumer, received_at, pending)
            SELECT message_id, scope, consumer, :now, seq FROM numbered ORDER BY message_id, scope
            ON CONFLICT DO NOTHING RETURNING pending
        ) SELECT place, seq FROM numbered WHERE seq NOT IN (SELECT pending FROM reserved)"""
    return statement(tables, sql).bindparams(bindparam("now", type_=UtcDateTime))
