"""Taking back sends that have not started.

A claimed row is never taken: its handler may be in an outside call, whose result would be lost with the row.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, bindparam, delete, insert, literal, select
from sqlalchemy import Row as Record

from relayer_sagas.storage import locking
from relayer_sagas.storage.queue import order_groups
from relayer_sagas.storage.records import STARTS_CHILD, WITHDRAWABLE, QueuedMessage, scope_of
from relayer_sagas.storage.sql import columns
from relayer_sagas.storage.state.history import last_status
from relayer_sagas.storage.tables import ENVELOPE_COLUMNS, Tables

_PAGE = 1000
_DESCRIBED = ("seq", "consumer", "message_id", "tenant", "source", "line", "sender", "link")


def of_sagas(
    tables: Tables, connection: Connection, saga_ids: Collection[str], reason: str, now: datetime
) -> tuple[Counter[str], set[str]]:
    """Withdraw what these rejected sagas sent, queued or dead.

    Returns how many children each now has fewer, and the consumers whose order groups go on.
    """
    unstarted, freed = Counter[str](), set[str]()
    for table in (tables.outbox, tables.dead_letters):
        where = [table.c.sender.in_(saga_ids), table.c.sender.is_not(None), table.c.link.is_not(None)]
        where += [table.c.link.in_(WITHDRAWABLE), *([table.c.claim.is_(None)] if table is tables.outbox else [])]
        query = select(*columns(table, _DESCRIBED)).where(*where).order_by(table.c.sender, table.c.seq)
        records = locking.lock(connection, query, skips=True)
        for start in range(0, len(records), _PAGE):
            page = records[start : start + _PAGE]
            _note(tables, connection, table, table.c.seq.in_([each.seq for each in page]), reason, now)
            _remove(tables, connection, table, page)
        unstarted.update(each.sender for each in records if each.link in STARTS_CHILD)
        freed |= _advance(tables, connection, records, now)
    return unstarted, freed


def note(tables: Tables, connection: Connection, row: QueuedMessage, reason: str, now: datetime) -> None:
    """For a claimed row that found its saga rejected, before the caller removes it."""
    _note(tables, connection, tables.outbox, tables.outbox.c.seq == row.seq, reason, now)


def copies_of(tables: Tables, connection: Connection, id: str) -> Sequence[Record[Any]]:
    """The queued rows of a send."""
    outbox = tables.outbox
    plain = (outbox.c.timeout.is_(None), outbox.c.undo.is_(None), outbox.c.step.is_(None))
    return connection.execute(select(*columns(outbox, _DESCRIBED)).where(outbox.c.message_id == id, *plain)).all()


def cancel(tables: Tables, connection: Connection, copies: Sequence[Record[Any]], now: datetime) -> set[str] | None:
    """Remove all of these copies of one message, or none, and then return None. Else as `of_sagas`'s second."""
    outbox, seqs = tables.outbox, [each.seq for each in copies]
    free = select(outbox.c.seq).where(outbox.c.seq.in_(seqs), outbox.c.claim.is_(None))
    if len(locking.lock(connection, free, skips=True)) < len(seqs):
        return None
    inbox, first = tables.inbox, copies[0]
    for known in connection.execute(select(inbox).where(inbox.c.message_id == first.message_id)):
        if known.scope == scope_of(known.consumer, first.tenant, first.source) and known.pending not in seqs:
            return None  # a consumer has applied it, or keeps it as a dead letter
    _remove(tables, connection, outbox, copies)
    return _advance(tables, connection, copies, now)


def _note(
    tables: Tables, connection: Connection, table: Table, where: ColumnElement[bool], reason: str, now: datetime
) -> None:
    """Add them to their senders' histories, where those keep one. Their bodies stay in the server."""
    history, status = tables.history, last_status(tables, table.c.sender)
    given = {"role": "withdrawal", "outcome": "discarded", "status": "compensating", "reason": reason}
    given |= {"sent": "[]"}
    values = [literal(value, history.c[name].type) for name, value in (given | {"recorded_at": now}).items()]
    chosen = select(*columns(table, ENVELOPE_COLUMNS), table.c.sender, *values).where(where, status.is_not(None))
    names = [*ENVELOPE_COLUMNS, "subject", *given, "recorded_at"]
    connection.execute(insert(history).from_select(names, chosen.order_by(table.c.seq)))


def _remove(tables: Tables, connection: Connection, table: Table, records: Sequence[Record[Any]]) -> None:
    """Their identities are freed, so that an id can be used again."""
    inbox, seqs = tables.inbox, [each.seq for each in records]
    locking.change(connection, delete(table).where(table.c.seq.in_(bindparam("seqs", seqs, expanding=True))))
    ids = inbox.c.message_id.in_({each.message_id for each in records})
    locking.change(connection, delete(inbox).where(ids, inbox.c.pending.in_(seqs)))


def _advance(tables: Tables, connection: Connection, records: Sequence[Record[Any]], now: datetime) -> set[str]:
    order_groups.advance(
        tables, connection, sorted({each.line for each in records if each.line}), now, may_be_stale=True
    )
    return {each.consumer for each in records if each.line}
