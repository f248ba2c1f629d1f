"""The statements that erase a saga from the library's tables."""

import json
from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, case, delete, func, literal, or_, select, union_all, update

from relayer_sagas.messages.serializer import ERASED
from relayer_sagas.storage import locking
from relayer_sagas.storage.dialect import Dialect
from relayer_sagas.storage.queue import dead_letters
from relayer_sagas.storage.records import Link, QueuedMessage, read_addressed
from relayer_sagas.storage.reports import related
from relayer_sagas.storage.reports.related import IDS_AT_ONCE, Where
from relayer_sagas.storage.sql import columns
from relayer_sagas.storage.state import progress
from relayer_sagas.storage.tables import Tables

_DESCRIBED: tuple[str, ...] = (
    "seq",
    "message_id",
    "source",
    "tenant",
    "causation_id",
    "subject",
    "timeout",
    "sender",
    "link",
)
_DESCRIBED += ("consumer", "type", "key", "undo", "step")
_BLANK: dict[str, Any] = {"body": ERASED, "headers": None}
_NO_REASON = "(erased)"


def find(tables: Tables, connection: Connection, *wheres: Where) -> Sequence[Any]:
    """Queued and dead rows, in one statement, so that one on its way between the two tables is seen."""
    parts = [
        select(*columns(table, _DESCRIBED), literal(int(table is tables.dead_letters)).label("is_dead")).where(
            where(table)
        )
        for table in (tables.outbox, tables.dead_letters)
        for where in wheres
    ]
    return connection.execute(union_all(*parts)).all()


def take(dialect: Dialect, connection: Connection, table: Table, seqs: Sequence[int]) -> list[QueuedMessage]:
    """Delete those that are still there, after any delivery that has one. They come back without their bodies."""
    taken: list[Any] = []
    for start in range(0, len(seqs), IDS_AT_ONCE):
        chosen = table.c.seq.in_(seqs[start : start + IDS_AT_ONCE])
        taken += dialect.take(connection, table, chosen, dead_letters.addressed_columns(table, with_body=False))
    return [read_addressed(record._mapping) for record in taken]


def receivers(tables: Tables, connection: Connection, saga_id: str) -> dict[str, list[str]]:
    """The other sagas whose history holds its messages, each with their ids."""
    history, found = tables.history, dict[str, list[str]]()
    query = select(history.c.subject, history.c.message_id).where(related.sent_by(saga_id)(history))
    for subject, id in connection.execute(query):
        found.setdefault(subject, []).append(id)
    return found


def blank_copies(tables: Tables, connection: Connection, saga_id: str, key: str, receiver: str, ids: list[str]) -> None:
    """A receiver keeps, with no bodies, its entries for those messages and for the steps and undos that copied them."""
    history = tables.history
    _blank_own_copies(tables, connection, receiver, ids)
    is_given = (history.c.subject == receiver, history.c.sender == saga_id)
    kept_correlation = case((history.c.correlation_id != key, history.c.correlation_id))
    locking.change(
        connection,
        update(history).where(*is_given).values(_BLANK | {"sender": None, "correlation_id": kept_correlation}),
    )


def _blank_own_copies(tables: Tables, connection: Connection, receiver: str, ids: Sequence[str]) -> None:
    history = tables.history
    for start in range(0, len(ids), IDS_AT_ONCE):
        some = ids[start : start + IDS_AT_ONCE]
        is_copy = history.c.role.in_(("step", "compensation")) & history.c.causation_id.in_(some)
        locking.change(connection, update(history).where(history.c.subject == receiver, is_copy).values(_BLANK))
        for table in (tables.outbox, tables.dead_letters):
            is_own = or_(table.c.undo.is_not(None), table.c.step.is_not(None))
            copies = update(table).where(related.to(receiver)(table), is_own, table.c.causation_id.in_(some))
            locking.change(connection, copies.values(_BLANK))


def _blank_news(tables: Tables, connection: Connection, which: ColumnElement[bool]) -> None:
    """The news of these children's ends, which holds their reasons."""
    history, children, by_parent = tables.history, tables.children, dict[str, list[str]]()
    for parent, id in connection.execute(select(children.c.parent, children.c.id).where(which)):
        by_parent.setdefault(parent, []).append(id)
    for parent, ids in by_parent.items():
        _blank_own_copies(tables, connection, parent, ids)
        news = update(history).where(history.c.subject == parent, history.c.message_id.in_(ids))
        locking.change(connection, news.values(_BLANK))


def blank_reasons(dialect: Dialect, connection: Connection, saga_ids: Sequence[str], quoting: str) -> None:
    """Of sagas whose rejection may have taken its reason from the erased one's. Such a reason holds `quoting`."""
    tables = dialect.tables
    history, children = tables.history, tables.children

    def quotes(column: ColumnElement[str]) -> ColumnElement[bool]:
        return dialect.contains(column, quoting)

    for start in range(0, len(saga_ids), IDS_AT_ONCE):
        some = saga_ids[start : start + IDS_AT_ONCE]
        _blank_news(tables, connection, children.c.child.in_(some) & quotes(children.c.reason))
        body = case((history.c.role == "rejection", literal(ERASED)), else_=history.c.body)
        entries = update(history).where(history.c.subject.in_(some), quotes(history.c.reason))
        locking.change(connection, entries.values(reason=_NO_REASON, body=body))
        locking.change(
            connection,
            update(children).where(children.c.child.in_(some), quotes(children.c.reason)).values(reason=_NO_REASON),
        )
        rejections = update(tables.progress).where(
            tables.progress.c.subject.in_(some), quotes(tables.progress.c.rejection)
        )
        locking.change(connection, rejections.values(rejection=_NO_REASON))
        for table in (tables.outbox, tables.dead_letters):
            _blank_undo_reasons(connection, table, some, quoting)


def _blank_undo_reasons(connection: Connection, table: Table, saga_ids: Sequence[str], quoting: str) -> None:
    query = select(table.c.seq, table.c.undo).where(table.c.subject.in_(saga_ids), table.c.undo.is_not(None))
    for seq, undo in connection.execute(query).all():
        if quoting in (cursor := json.loads(undo))["reason"]:
            values: dict[str, Any] = {"undo": json.dumps(cursor | {"reason": _NO_REASON})}
            if cursor["entry"] is None:  # the last step's message holds only the reason
                values["body"] = json.dumps({"reason": _NO_REASON}).encode()
            locking.change(connection, update(table).where(table.c.seq == seq).values(values))


def family_of(tables: Tables, connection: Connection, saga_id: str) -> list[str]:
    """Its first ancestor, and all below that: a rejection passes its reason up, and then down again."""
    line = [saga_id]
    while (parent := related.parent_of(tables, connection, line[-1])) and parent not in line:
        line.append(parent)
    return [line[-1], *descendants(tables, connection, line[-1])]


def descendants(tables: Tables, connection: Connection, saga_id: str) -> list[str]:
    children, found, unread = tables.children, set[str](), [saga_id]
    while unread:
        some, unread = unread[:IDS_AT_ONCE], unread[IDS_AT_ONCE:]
        new = set(connection.scalars(select(children.c.child).where(children.c.parent.in_(some)))) - found
        found |= new
        unread += new
    return sorted(found)


def rename_child(tables: Tables, connection: Connection, saga_id: str, stand_in: str) -> None:
    """Its parent must still hear of its end."""
    children = tables.children
    reason = case((children.c.reason.is_not(None), _NO_REASON))
    locking.change(
        connection, update(children).where(children.c.child == saga_id).values(child=stand_in, reason=reason)
    )
    for table in (tables.outbox, tables.dead_letters):
        notices = update(table).where(related.sent_by(saga_id)(table), table.c.link == Link.NOTICE.value)
        locking.change(connection, notices.values(sender=stand_in))


def count_entries(tables: Tables, connection: Connection, saga_id: str) -> int:
    return connection.execute(select(func.count()).where(tables.history.c.subject == saga_id)).scalar_one()


def remove_own(tables: Tables, connection: Connection, saga_id: str) -> None:
    for table in (tables.history, tables.timeouts, tables.waiters):
        locking.change(connection, delete(table).where(table.c.subject == saga_id))
    progress.remove(tables, connection, [saga_id])
