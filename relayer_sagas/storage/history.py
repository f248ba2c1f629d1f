"""Reading a saga's history. `writes` adds to it."""

import json
from collections.abc import Collection
from typing import Any

from sqlalchemy import Connection, Select, select
from sqlalchemy import Row as Record

from relayer_sagas.storage.database import Database
from relayer_sagas.storage.records import ENVELOPE_COLUMNS, Entry, read_envelope
from relayer_sagas.storage.sql import columns

COLUMNS = (
    *ENVELOPE_COLUMNS,
    "consumer",
    "subject",
    "role",
    "outcome",
    "status",
    "reason",
    "sent",
    "recorded_at",
    "seq",
)


def entries(database: Database, connection: Connection, subject: str, roles: Collection[str]) -> list[Entry]:
    oldest_first = _of(database, subject, roles).order_by(database.tables.history.c.seq)
    return [read_entry(record) for record in connection.execute(oldest_first)]


def newest(
    database: Database, connection: Connection, subject: str, role: str, outcomes: Collection[str], before: int | None
) -> Entry | None:
    """The last such entry before that sequence. It walks the index backwards from there, and reads no other."""
    history = database.tables.history
    query = _of(database, subject, [role]).where(history.c.outcome.in_(outcomes))
    if before is not None:
        query = query.where(history.c.seq < before)
    record = connection.execute(query.order_by(history.c.seq.desc()).limit(1)).first()
    return read_entry(record) if record else None


def read_entry(record: Record[Any]) -> Entry:
    """Build an entry from the values of `COLUMNS`."""
    *described, sent, recorded_at, seq = record[len(ENVELOPE_COLUMNS) :]
    consumer, subject, role, outcome, status, reason = described
    envelope = read_envelope(record)
    return Entry(envelope, consumer, subject, role, outcome, status, reason, json.loads(sent), recorded_at, seq)


def _of(database: Database, subject: str, roles: Collection[str]) -> Select[Any]:
    history = database.tables.history
    return select(*columns(history, COLUMNS)).where(history.c.subject == subject, history.c.role.in_(roles))
