"""Reading a saga's history. A `WriteSet` adds to it."""

from collections.abc import Collection

from sqlalchemy import ColumnElement, Connection, and_, or_, select

from relayer_sagas.storage.records import Entry, read_entry
from relayer_sagas.storage.tables import Tables

LAST_SEQUENCE = 2**63 - 1


def entries(tables: Tables, connection: Connection, saga_id: str, roles: Collection[str]) -> list[Entry]:
    history = tables.history
    query = select(history).where(history.c.subject == saga_id, history.c.role.in_(roles))
    return [read_entry(record._mapping) for record in connection.execute(query.order_by(history.c.seq))]


def newest(
    tables: Tables,
    connection: Connection,
    saga_id: str,
    role: str,
    outcomes: Collection[str],
    earlier: ColumnElement[bool],
    passed_over: Collection[tuple[str, str]] = (),
) -> Entry | None:
    """The last such entry of those that `Dialect.history_before` gave. It walks the index back to the saga's edge.

    `passed_over` holds pairs of a consumer and a type of message.
    """
    history = tables.history
    others = (or_(history.c.consumer != consumer, history.c.type != kind) for consumer, kind in passed_over)
    is_wanted = and_(history.c.role == role, history.c.outcome.in_(outcomes), *others)
    ends_walk = or_(history.c.subject != saga_id, is_wanted)
    query = select(history).where(earlier, ends_walk).order_by(history.c.subject.desc(), history.c.seq.desc())
    record = connection.execute(query.limit(1)).first()
    return read_entry(record._mapping) if record and record.subject == saga_id else None
