"""Reading a saga's history. `writes` adds to it."""

import json
from collections.abc import Collection
from typing import Any

from sqlalchemy import Connection, and_, or_, select, tuple_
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
_LAST_SEQUENCE = 2**63 - 1


def entries(database: Database, connection: Connection, subject: str, roles: Collection[str]) -> list[Entry]:
    history = database.tables.history
    query = select(*columns(history, COLUMNS)).where(history.c.subject == subject, history.c.role.in_(roles))
    return [read_entry(record) for record in connection.execute(query.order_by(history.c.seq))]


def newest(
    database: Database, connection: Connection, subject: str, role: str, outcomes: Collection[str], before: int | None
) -> Entry | None:
    """The last such entry before that sequence. It walks the index backwards from there, until the subject's edge."""
    history, before = database.tables.history, _LAST_SEQUENCE if before is None else before
    if database.is_postgres:
        # With `subject =`, a planner that expects a short history would read and sort all of a long one.
        earlier = tuple_(history.c.subject, history.c.seq) < (subject, before)
    else:  # SQLite seeks on only the first part of that pair
        earlier = and_(history.c.subject == subject, history.c.seq < before)
    ends_walk = or_(history.c.subject != subject, and_(history.c.role == role, history.c.outcome.in_(outcomes)))
    query = select(*columns(history, COLUMNS)).where(earlier, ends_walk)
    record = connection.execute(query.order_by(history.c.subject.desc(), history.c.seq.desc()).limit(1)).first()
    return read_entry(record) if record and record.subject == subject else None


def read_entry(record: Record[Any]) -> Entry:
    """Build an entry from the values of `COLUMNS`."""
    *described, sent, recorded_at, seq = record[len(ENVELOPE_COLUMNS) :]
    consumer, subject, role, outcome, status, reason = described
    envelope = read_envelope(record)
    return Entry(envelope, consumer, subject, role, outcome, status, reason, json.loads(sent), recorded_at, seq)
