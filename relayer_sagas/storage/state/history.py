"""A saga's history. Most entries are added by a `WriteSet`."""

import json
from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Executable,
    ScalarSelect,
    and_,
    bindparam,
    insert,
    literal,
    or_,
    select,
)

from relayer_sagas.messages.encryption import EMPTY, Cipher
from relayer_sagas.storage.locking import by_index
from relayer_sagas.storage.records import Entry, QueuedMessage, envelope_values, read_entry
from relayer_sagas.storage.sql import in_index_order
from relayer_sagas.storage.tables import Tables

LAST_SEQUENCE = 2**63 - 1


def add(tables: Tables, connection: Connection, entries: Sequence[Entry], cipher: Cipher) -> None:
    if entries:
        connection.execute(insert(tables.history), [entry.values(cipher) for entry in entries])


def note_discards(
    tables: Tables,
    connection: Connection,
    notes: Sequence[tuple[str, QueuedMessage, str]],
    by: str | None,
    now: datetime,
) -> None:
    """For each saga, row and reason, if that saga keeps a history."""
    if not notes:
        return
    history = tables.history
    shared = {"role": "discard", "outcome": "discarded", "sent": "[]", "recorded_at": now, "body": EMPTY}
    shared["headers"] = None if by is None else json.dumps({"by": by})
    given = [
        envelope_values(row.envelope, row.consumer, Cipher())
        | shared
        | {"subject": saga_id, "sender": row.sender, "reason": reason}
        for saga_id, row, reason in notes
    ]
    values = {name: bindparam(f"of_{name}", type_=history.c[name].type) for name in given[0]}
    status = last_status(tables, values["subject"])
    noting = insert(history).from_select(
        [*values, "status"], select(*values.values(), status).where(status.is_not(None))
    )
    connection.execute(noting, [{f"of_{name}": value for name, value in each.items()} for each in given])


def last_status(tables: Tables, saga_id: ColumnElement[str]) -> ScalarSelect[str]:
    """Null for a saga with no history. A discard's entry is written without the saga's lock, so it may be behind."""
    last = tables.history.alias()
    own = by_index(select(last.c.status), last, "relayer_history_subject").where(
        in_index_order(last.c.subject, saga_id)
    )
    own = own.where(last.c.role != literal("discard")).correlate_except(last)
    return own.order_by(last.c.subject.desc(), last.c.seq.desc()).limit(1).scalar_subquery()


def entries(tables: Tables, connection: Connection, saga_id: str, roles: Collection[str]) -> list[Entry]:
    history = tables.history
    query = select(history).where(history.c.subject == saga_id, history.c.role.in_(roles))
    return [read_entry(record._mapping) for record in connection.execute(query.order_by(history.c.seq))]


@lru_cache(maxsize=256)
def newest_undoable(
    tables: Tables,
    is_earlier: Callable[[Tables, ColumnElement[str], ColumnElement[int]], ColumnElement[bool]],
    passed_over: tuple[tuple[str, str], ...] = (),
    steps_without_undo: tuple[str, ...] = (),
) -> Executable:
    """A query for `newest`, which walks the index back to the saga's edge. `is_earlier` is `Dialect.history_before`."""
    history = tables.history
    saga_id, seq = bindparam("of_saga", type_=history.c.subject.type), bindparam("before", type_=history.c.seq.type)
    ends_walk = or_(history.c.subject != saga_id, undoable(tables, passed_over, steps_without_undo))
    query = select(history).where(is_earlier(tables, saga_id, seq), ends_walk)
    query = query.order_by(history.c.subject.desc(), history.c.seq.desc())
    return by_index(query.limit(1), history, "relayer_history_subject")


def newest(connection: Connection, query: Executable, saga_id: str, before: int) -> Entry | None:
    record = connection.execute(query, {"of_saga": saga_id, "before": before}).first()
    return read_entry(record._mapping) if record and record.subject == saga_id else None


def origin(tables: Tables, connection: Connection, saga_id: str) -> Any:
    """The `sender`, `correlation_id` and `tenant` of the saga's first message; None if it has no history."""
    history = tables.history
    query = select(history.c.subject, history.c.sender, history.c.correlation_id, history.c.tenant)
    is_message = or_(history.c.subject != saga_id, history.c.role.not_in(("repair", "outside", "discard")))
    query = query.where(history.c.subject >= saga_id, is_message).order_by(history.c.subject, history.c.seq)
    record = connection.execute(by_index(query.limit(1), history, "relayer_history_subject")).first()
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
