"""Reading a saga's history. A `WriteSet` adds to it."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import ColumnElement, Connection, and_, or_, select

from relayer_sagas.storage.records import Entry, read_entry
from relayer_sagas.storage.tables import Tables

LAST_SEQUENCE = 2**63 - 1


def entries(tables: Tables, connection: Connection, saga_id: str, roles: Collection[str]) -> list[Entry]:
    history = tables.history
    query = select(history).where(history.c.subject == saga_id, history.c.role.in_(roles))
    return [read_entry(record._mapping) for record in connection.execute(query.order_by(history.c.seq))]


def newest(
    tables: Tables, connection: Connection, saga_id: str, is_wanted: ColumnElement[bool], earlier: ColumnElement[bool]
) -> Entry | None:
    """The last such entry of those that `Dialect.history_before` gave. It walks the index back to the saga's edge."""
    history = tables.history
    ends_walk = or_(history.c.subject != saga_id, is_wanted)
    query = select(history).where(earlier, ends_walk).order_by(history.c.subject.desc(), history.c.seq.desc())
    record = connection.execute(query.limit(1)).first()
    return read_entry(record._mapping) if record and record.subject == saga_id else None


def origin(tables: Tables, connection: Connection, saga_id: str) -> Any:
    """The `sender`, `correlation_id` and `tenant` of the saga's first message; None if it has no history."""
    history = tables.history
    query = select(history.c.subject, history.c.sender, history.c.correlation_id, history.c.tenant)
    query = query.where(history.c.subject >= saga_id).order_by(history.c.subject, history.c.seq)
    record = connection.execute(query.limit(1)).first()
    return record if record and record.subject == saga_id else None


def undoable(
    tables: Tables, passed_over: Collection[tuple[str, str]], steps_without_undo: Collection[str]
) -> ColumnElement[bool]:
    """The entries that a compensation undoes. `passed_over` holds pairs of a consumer and a type of message."""
    history = tables.history
    others = (or_(history.c.consumer != consumer, history.c.type != kind) for consumer, kind in passed_over)
    is_message = and_(history.c.role == "message", history.c.step.is_(None), *others)
    is_message &= history.c.outcome.in_(("applied", "rejected"))
    is_step = and_(history.c.role == "step", history.c.outcome.in_(("applied", "unknown")))
    return or_(is_message, and_(is_step, *(history.c.step != name for name in steps_without_undo)))
