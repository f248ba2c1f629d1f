"""Storing what a broker delivered, many messages to a transaction."""

from collections.abc import Sequence
from datetime import datetime
from functools import cache

from sqlalchemy import Connection, Executable, bindparam, func, select, text

from relayer_sagas.storage.database import Database
from relayer_sagas.storage.queue import inbox, outbox
from relayer_sagas.storage.records import ADDRESSED_COLUMNS, Row
from relayer_sagas.storage.slot import Link
from relayer_sagas.storage.sql import as_json, statement
from relayer_sagas.storage.tables import Tables
from relayer_sagas.storage.types import UtcDateTime

_STATEMENT_BYTES = 8 * 2**20  # larger batches go a row at a time: a parameter's size is limited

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
        known = connection.execute(_known(database.tables), {"ids": [row.envelope.id for row in rows]}).all()
        fresh: dict[tuple[str, str], Row] = {}
        for row in rows:
            if fresh.setdefault((row.envelope.id, row.scope), row) is not row:
                duplicates.append(row)
        duplicates += filter(None, (fresh.pop((id, scope), None) for id, scope in known))
        is_bulk = database.is_postgres and sum(len(row.envelope.body) for row in rows) < _STATEMENT_BYTES
        # Another worker may have stored the same message since the look.
        for row in (_store_together if is_bulk else _store_each)(database, connection, list(fresh.values()), now):
            outbox.drop(database, connection, row)
            duplicates.append(row)
    return duplicates


def _store_each(database: Database, connection: Connection, rows: list[Row], now: datetime) -> list[Row]:
    """Returns the rows that were stored but could not be reserved."""
    for row in rows:
        outbox.store(database, connection, row, now, None)
    return [row for row in rows if not inbox.reserve(database, connection, row, now)]


def _store_together(database: Database, connection: Connection, rows: list[Row], now: datetime) -> list[Row]:
    """As `_store_each`, in one statement."""
    given = [row.values() | {"scope": row.scope, "place": place} for place, row in enumerate(rows)]
    unreserved = []
    for place, seq in connection.execute(_insert(database.tables), {"rows": as_json(given), "now": now}):
        rows[place].seq = seq
        unreserved.append(rows[place])
    return unreserved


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
def _insert(tables: Tables) -> Executable:
    kinds = ", ".join(f"{name} {'integer' if name == 'version' else 'text'}" for name in ADDRESSED_COLUMNS)
    values = ", ".join("decode(body, 'hex')" if name == "body" else name for name in ADDRESSED_COLUMNS)
    # Identities are reserved in one order, so that two workers with the same messages cannot deadlock.
    sql = f"""WITH given AS (
            SELECT * FROM json_to_recordset(CAST(CAST(:rows AS text) AS json))
            AS given (place integer, scope text, {kinds})
        ), stored AS (
            INSERT INTO {{outbox}} ({", ".join(ADDRESSED_COLUMNS)}, created_at, due_at)
            SELECT {values}, :now, :now FROM given ORDER BY place RETURNING seq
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


@cache
def _known(tables: Tables) -> Executable:
    table = tables.inbox
    return select(table.c.message_id, table.c.scope).where(table.c.message_id.in_(bindparam("ids", expanding=True)))


@cache
def _count_due(tables: Tables) -> Executable:
    table = tables.outbox
    due = select(table.c.seq).where(table.c.consumer == bindparam("of"), table.c.due_at <= bindparam("now"))
    return select(func.count()).select_from(due.limit(bindparam("limit")).subquery())
