"""Admission: taking a message from the outbox and recording its identity, so that it applies once."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum, auto
from functools import cache, lru_cache
from typing import Any

from sqlalchemy import Connection, Executable, and_, bindparam, column, delete, select, text, tuple_
from sqlalchemy.orm import Mapper, Session

from relayer_sagas.storage.connection import WatchedConnection
from relayer_sagas.storage.database import Database
from relayer_sagas.storage.postgres.fast import direct
from relayer_sagas.storage.queue import outbox
from relayer_sagas.storage.records import Row
from relayer_sagas.storage.sql import as_json, ctes, statement
from relayer_sagas.storage.state import states
from relayer_sagas.storage.tables import Tables
from relayer_sagas.storage.types import UtcDateTime

# The server ends an idle transaction a little after the time limit, which leaves a live worker time to record it first.
_SERVER_GRACE_MS = 1500
_LONGEST_MS = 2**31 - 1 - _SERVER_GRACE_MS

_NOW = "coalesce(CAST(:now AS timestamptz), now())"
_SET_UP = """now() AS began, pg_backend_pid() AS pid,
    set_config('statement_timeout', :limit, true), set_config('idle_in_transaction_session_timeout', :idle, true)"""
_INSERT = "INSERT INTO {inbox} AS known (message_id, scope, consumer, received_at, pending)"
_FINISH = "ON CONFLICT (message_id, scope) DO UPDATE SET pending = NULL, received_at = excluded.received_at"


class Admission(Enum):
    ADMITTED = auto()
    DUPLICATE = auto()
    LOST = auto()  # the claim has passed to another worker


@dataclass(slots=True)
class Rider:
    """A state to load with the admission of a single row on PostgreSQL, which saves a round trip."""

    session: Session
    mapper: Mapper[Any]
    identity: states.Identity
    found: Any = None


def admit(
    database: Database, connection: WatchedConnection, rows: Sequence[Row], time_limit: float, rider: Rider | None
) -> tuple[datetime, list[Admission]]:
    """Delete each row under its claim, record its identity, and have the server enforce the time limit.

    The rows' identities must differ. Returns the time and each row's admission.
    """
    if not database.is_postgres:
        now = database.now(connection)
        return now, [_admit_in_steps(database, connection, row, now) for row in rows]
    given = database.given_time()
    values = _limits(time_limit) | {"now": given, "consumer": rows[0].consumer}
    if len(rows) == 1:
        row = rows[0]
        values.update(seq=row.seq, claim=row.claim, id=row.envelope.id, scope=row.scope)
        if rider is None:
            record = direct.one(connection, _admit_one(database.tables, None), values)
        else:
            values.update(states.key_values(rider.identity))
            record = direct.one(connection, _admit_one(database.tables, rider.mapper), values)
            rider.found = states.restore(rider.session, rider.mapper, record[4:])
        admissions = [Admission.ADMITTED if record[1] else Admission.DUPLICATE if record[0] else Admission.LOST]
    else:
        values["rows"] = as_json(
            [{"seq": r.seq, "claim": r.claim, "id": r.envelope.id, "scope": r.scope} for r in rows]
        )
        record = connection.execute(_admit_many(database.tables), values).one()
        found = dict.fromkeys(record[0], Admission.DUPLICATE) | dict.fromkeys(record[1], Admission.ADMITTED)
        admissions = [found.get(row.seq, Admission.LOST) for row in rows]
    connection.backend = (record[3], record[2])
    return given or record[2].astimezone(UTC), admissions


def limit_time(database: Database, connection: WatchedConnection, time_limit: float) -> datetime:
    """Begin a transaction that admits nothing, under the same time limit. Returns the time."""
    if not database.is_postgres:
        return database.now(connection)
    now: datetime
    now, pid, *_ = connection.execute(text(f"SELECT {_SET_UP}"), _limits(time_limit)).one()
    connection.backend = (pid, now)
    return database.given_time() or now.astimezone(UTC)


def reserve(database: Database, connection: Connection, row: Row, now: datetime) -> bool:
    """Record that this stored row is the one to apply its message. False if another has, or will."""
    # A saga's rows to itself have no copies, and may be cancelled, which would leave the record behind for ever.
    return row.is_directed or connection.execute(_reserve(database.tables), _identity(row, now)).first() is not None


def finish(database: Database, connection: Connection, row: Row, now: datetime) -> bool:
    """Record that this row's message is done with. False if it is a duplicate."""
    return connection.execute(_finish(database.tables), _identity(row, now)).first() is not None


def purge(database: Database, connection: Connection, before: datetime, limit: int) -> int:
    """Delete up to `limit` identities that were done with before then. Several workers may purge at once."""
    inbox = database.tables.inbox
    key = (inbox.c.message_id, inbox.c.scope)
    old = select(*key).where(inbox.c.received_at < before, inbox.c.pending.is_(None)).order_by(inbox.c.received_at)
    # Two statements, so that no plan can run the limited query twice.
    found = connection.execute(old.limit(limit).with_for_update(skip_locked=True)).all()
    if found:
        ids = inbox.c.message_id.in_([record.message_id for record in found])
        connection.execute(delete(inbox).where(ids, tuple_(*key).in_([tuple(record) for record in found])))
    return len(found)


def _limits(time_limit: float) -> dict[str, Any]:
    limit = min(int(time_limit * 1000) + 1, _LONGEST_MS)
    return {"limit": str(limit), "idle": str(limit + _SERVER_GRACE_MS)}


def _admit_in_steps(database: Database, connection: Connection, row: Row, now: datetime) -> Admission:
    if row.seq is not None and not outbox.remove(database, connection, row):
        return Admission.LOST
    return Admission.ADMITTED if finish(database, connection, row, now) else Admission.DUPLICATE


def _identity(row: Row, now: datetime) -> dict[str, Any]:
    return {"id": row.envelope.id, "scope": row.scope, "consumer": row.consumer, "now": now, "seq": row.seq}


@cache
def _reserve(tables: Tables) -> Executable:
    sql = f"""{_INSERT} VALUES (:id, :scope, :consumer, :now, :seq)
        ON CONFLICT (message_id, scope) DO UPDATE SET pending = excluded.pending
        WHERE known.pending = excluded.pending RETURNING 1"""
    return statement(tables, sql).bindparams(bindparam("now", type_=UtcDateTime))


@cache
def _finish(tables: Tables) -> Executable:
    sql = f"{_INSERT} VALUES (:id, :scope, :consumer, :now, NULL) {_FINISH} WHERE known.pending = :seq RETURNING 1"
    return statement(tables, sql).bindparams(bindparam("now", type_=UtcDateTime))


@lru_cache(maxsize=512)
def _admit_one(tables: Tables, mapper: Mapper[Any] | None) -> Executable:
    seq = "CAST(:seq AS bigint)"
    steps = {
        "relayer_removed": f"DELETE FROM {{outbox}} WHERE seq = {seq} AND claim = CAST(:claim AS bigint) RETURNING 1",
        "relayer_taken": f"SELECT WHERE {seq} IS NULL OR EXISTS (SELECT FROM relayer_removed)",
        "relayer_admitted": f"""{_INSERT} SELECT :id, :scope, :consumer, {_NOW}, NULL FROM relayer_taken
            {_FINISH} WHERE known.pending = {seq} RETURNING 1""",
    }
    names = ("is_taken", "is_admitted", "began", "pid")
    sql = f"""SELECT EXISTS (SELECT FROM relayer_taken) AS is_taken,
        EXISTS (SELECT FROM relayer_admitted) AS is_admitted, {_SET_UP}"""
    result = text(f"{sql} OFFSET 0").columns(*map(column, names)).subquery("relayer_admission")
    query = select(*result.c).add_cte(*ctes(tables, steps))
    if mapper is None:
        return query
    joined = result.outerjoin(mapper.local_table, and_(*states.is_identified(mapper)))
    return query.add_columns(*states.plain_columns(mapper).values()).select_from(joined)


@cache
def _admit_many(tables: Tables) -> Executable:
    sql = f"""
    WITH given AS (
        SELECT * FROM json_to_recordset(CAST(CAST(:rows AS text) AS json))
        AS (seq bigint, claim bigint, id text, scope text)),
    taken AS (
        DELETE FROM {{outbox}}
        WHERE seq = ANY (ARRAY(SELECT seq FROM given)) AND ((seq, claim) IN (SELECT seq, claim FROM given)) IS TRUE
        RETURNING seq),
    admitted AS (
        {_INSERT} SELECT id, scope, :consumer, {_NOW}, NULL FROM given WHERE (seq IN (SELECT seq FROM taken)) IS TRUE
        {_FINISH} WHERE known.pending IN (SELECT seq FROM taken) RETURNING message_id, scope)
    SELECT ARRAY(SELECT seq FROM taken),
        ARRAY(SELECT seq FROM given WHERE ((id, scope) IN (SELECT message_id, scope FROM admitted)) IS TRUE),
        {_SET_UP}"""
    return statement(tables, sql)
