"""What is stored about one saga, and whom it has started. Each condition here is served by an index."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import CTE, ColumnElement, Connection, Select, Table, and_, exists, literal, select, text, union

from relayer_sagas.storage.state.history import last_status
from relayer_sagas.storage.tables import IS_FROM_ANOTHER, IS_ONLY_CORRELATED, Tables

Where = Callable[[Table], ColumnElement[bool]]  # for the outbox, and for the dead letters
IDS_AT_ONCE = 1000


class Traffic(NamedTuple):
    seen: set[tuple[str, str, str | None]]  # the id, source and tenant of each message that a saga was given
    sent: dict[str, str]  # for the id of each of its sends, the id of the message that it was handling


def to(saga_id: str) -> Where:
    """But for its timeouts."""
    return lambda table: and_(table.c.subject == saga_id, table.c.timeout.is_(None))


def timing(saga_id: str) -> Where:
    return lambda table: and_(table.c.subject == saga_id, table.c.timeout.is_not(None))


def sent_by(saga_id: Any) -> Where:
    return lambda table: and_(table.c.sender == saga_id, text(IS_FROM_ANOTHER))


def carrying(key: str) -> Where:
    """Those that are known to be neither to a saga nor from one."""
    return lambda table: and_(table.c.correlation_id == key, text(IS_ONLY_CORRELATED))


def with_ids(ids: Collection[str]) -> Iterator[Where]:
    listed = list(ids)
    for start in range(0, len(listed), IDS_AT_ONCE):
        yield _with_ids(listed[start : start + IDS_AT_ONCE])


def traffic(tables: Tables, connection: Connection, saga_ids: Collection[str], newest: int | None = None) -> Traffic:
    """By their history, or its newest entries."""
    history, found = tables.history, Traffic(set(), {})
    query = select(*history.c["message_id", "source", "tenant", "sent"])
    query = query.order_by(history.c.subject.desc(), history.c.seq.desc()).limit(newest)
    for saga_id in saga_ids:
        for record in connection.execute(query.where(history.c.subject >= saga_id, history.c.subject <= saga_id)):
            found.seen.add((record.message_id, record.source, record.tenant))
            found.sent.update({id: record.message_id for id, _ in json.loads(record.sent)})
    return found


def unstarted(tables: Tables, connection: Connection, name: str, key: str, limit: int) -> list[str]:
    """The sagas of this name and key, in any tenant, to which a queued or dead message is addressed."""

    def addressed(table: Table) -> Select[Any]:
        of_kind = (table.c.subject >= f"{name}\t", table.c.subject < f"{name}\n", table.c.timeout.is_(None))
        return select(table.c.subject).where(*of_kind, table.c.subject.endswith(f"\t{key}", autoescape=True))

    found = connection.scalars(union(addressed(tables.outbox), addressed(tables.dead_letters)).limit(limit))
    return sorted(each for each in found if each.split("\t", 2)[2] == key)


def parent_of(tables: Tables, connection: Connection, saga_id: str) -> str | None:
    children = tables.children
    parent: str | None = connection.scalar(select(children.c.parent).where(children.c.child == saga_id).limit(1))
    return parent


def started_by(tables: Tables, connection: Connection, saga_id: str, limit: int) -> Sequence[tuple[str, str | None]]:
    """Its children, and the sagas that its other sends began, each with its status if known. Running ones are first."""
    children = tables.children
    own = select(children.c.child, children.c.status, last_status(tables, children.c.child))
    own = own.where(children.c.parent == saga_id).order_by(children.c.status.is_not(None), children.c.child)
    found = {child: ended or status for child, ended, status in connection.execute(own.limit(limit))}
    if not found:
        begun = _begun_by(tables, literal(saga_id)).subquery()
        others = select(begun.c.member, last_status(tables, begun.c.member)).limit(limit)
        found = {each[0]: each[1] for each in connection.execute(others)}
    return sorted(found.items(), key=lambda pair: pair[1] in ("completed", "rejected"))


def work_below(tables: Tables, connection: Connection, saga_id: str, table: Table) -> Any:
    """One queued or dead row to or from a saga that its sends began, or theirs: `member`, `seq`, `type`, `consumer`."""
    family = _family(tables, saga_id)
    described = select(family.c.member, table.c.seq, table.c.type, table.c.consumer).select_from(family)
    joins = (each(family.c.member)(table) for each in (to, timing, sent_by))  # type: ignore[arg-type]
    return next(
        filter(None, (connection.execute(described.join(table, each).limit(1)).first() for each in joins)), None
    )


def _with_ids(ids: Sequence[str]) -> Where:
    return lambda table: and_(table.c.message_id.in_(ids), table.c.timeout.is_(None), table.c.step.is_(None))


def _begun_by(tables: Tables, sender: ColumnElement[str]) -> Select[Any]:
    history, earlier = tables.history, tables.history.alias()
    is_first = ~exists().where(earlier.c.subject == history.c.subject, earlier.c.seq < history.c.seq)
    return select(history.c.subject.label("member")).where(sent_by(sender)(history), is_first)


def _family(tables: Tables, saga_id: str) -> CTE:
    family = _begun_by(tables, literal(saga_id)).cte("relayer_begun", recursive=True)
    return family.union(_begun_by(tables, family.c.member))
