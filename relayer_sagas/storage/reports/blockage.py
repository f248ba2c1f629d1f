"""Whether a dead letter keeps a saga from going on. A saga's family is itself and its running descendants."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import CTE, ColumnElement, Connection, Select, literal, or_, select, union
from sqlalchemy import Row as Record

from relayer_sagas.storage.sql import columns
from relayer_sagas.storage.tables import Tables

_DESCRIBED = (
    "seq",
    "consumer",
    "type",
    "subject",
    "line",
    "timeout",
    "undo",
    "step",
    "link",
    "failed_at",
    "error_type",
)
_MOST = 100


def with_dead_letters(tables: Tables, connection: Connection, saga_ids: Collection[str]) -> set[str]:
    """Those whose family was sent, or has sent, a dead letter."""
    dead = tables.dead_letters
    if connection.scalar(select(literal(1)).select_from(dead).limit(1)) is None:
        return set()
    family, parts = _descendants(tables, saga_ids), list[Select[Any]]()
    for column in (dead.c.subject, dead.c.sender):
        parts.append(select(column).where(column.in_(saga_ids)))
        parts.append(select(family.c.root).join(dead, column == family.c.member))
    return set(connection.scalars(union(*parts)))


def dead_letters_of(tables: Tables, connection: Connection, saga_id: str) -> Sequence[Record[Any]]:
    """The latest of its family's."""
    dead, members = tables.dead_letters, select(_descendants(tables, [saga_id]).c.member)
    parts = [
        select(*columns(dead, _DESCRIBED)).where(is_related)
        for column in (dead.c.subject, dead.c.sender)
        for is_related in (column == saga_id, column.in_(members))
    ]
    found = union(*parts).subquery()
    return connection.execute(select(found).order_by(found.c.seq.desc()).limit(_MOST)).all()


def has_work(
    tables: Tables, connection: Connection, saga_id: str, now: datetime, by: datetime, *, only_messages: bool
) -> bool:
    """Whether anything to or from its family falls due by then; or with `only_messages`, a message to itself."""
    outbox = tables.outbox
    related: list[ColumnElement[bool]]
    if only_messages:
        is_plain = or_(outbox.c.link.is_(None), outbox.c.link != "notice")
        related = [outbox.c.subject == saga_id, outbox.c.step.is_(None), outbox.c.undo.is_(None), is_plain]
    else:
        members = select(_descendants(tables, [saga_id]).c.member)
        related = [or_(*(or_(each == saga_id, each.in_(members)) for each in (outbox.c.subject, outbox.c.sender)))]
    # One that is held is only rechecked, unless a change has just woken it.
    is_moving = or_(outbox.c.held_since.is_(None), outbox.c.claim.is_not(None), outbox.c.due_at <= now)
    is_coming = or_(outbox.c.lane.is_not(None), (outbox.c.due_at <= by) & is_moving)
    return connection.scalar(select(outbox.c.seq).where(is_coming, *related).limit(1)) is not None


def _descendants(tables: Tables, saga_ids: Collection[str]) -> CTE:
    child = tables.children
    first = select(child.c.parent.label("root"), child.c.child.label("member"))
    family = first.where(child.c.parent.in_(saga_ids), child.c.status.is_(None)).cte("relayer_family", recursive=True)
    later = select(family.c.root, child.c.child).join(child, child.c.parent == family.c.member)
    return family.union(later.where(child.c.status.is_(None)))
