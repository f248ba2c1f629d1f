"""What databases with `ON CONFLICT` and `RETURNING` do in one statement, where the portable dialect needs several."""

from collections.abc import Sequence
from datetime import datetime
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Connection, Executable, Table, bindparam, delete
from sqlalchemy import Row as Record

from relayer_sagas.storage.dialect import Dialect
from relayer_sagas.storage.records import QueuedMessage
from relayer_sagas.storage.sql import statement
from relayer_sagas.storage.tables import Tables
from relayer_sagas.storage.types import UtcDateTime

INSERT_IDENTITY = "INSERT INTO {inbox} AS known (message_id, scope, consumer, received_at, pending)"
FINISH_IDENTITY = "ON CONFLICT (message_id, scope) DO UPDATE SET pending = NULL, received_at = excluded.received_at"


class UpsertingDialect(Dialect):
    def take(
        self, connection: Connection, table: Table, where: ColumnElement[bool], columns: Sequence[ColumnElement[Any]]
    ) -> Sequence[Record[Any]]:
        return connection.execute(delete(table).where(where).returning(*columns)).all()

    def _record_identity(self, connection: Connection, row: QueuedMessage, now: datetime, *, is_done: bool) -> bool:
        values = {"id": row.envelope.id, "scope": row.scope, "consumer": row.consumer, "now": now, "seq": row.seq}
        return connection.execute(_upsert(self.tables, is_done), values).first() is not None


@cache
def _upsert(tables: Tables, is_done: bool) -> Executable:
    if is_done:
        rest = f"NULL) {FINISH_IDENTITY} WHERE known.pending = :seq"
    else:
        rest = """:seq) ON CONFLICT (message_id, scope) DO UPDATE SET pending = excluded.pending
            WHERE known.pending = excluded.pending"""
    sql = f"{INSERT_IDENTITY} VALUES (:id, :scope, :consumer, :now, {rest} RETURNING 1"
    return statement(tables, sql).bindparams(bindparam("now", type_=UtcDateTime))
