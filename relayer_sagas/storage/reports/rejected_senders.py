"""The dead letters that a saga sent before it was rejected. Replayed, they would do work that nothing undoes."""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, and_, case, exists, func, literal, or_, select

from relayer_sagas.storage.queue.dead_letters import Conditions
from relayer_sagas.storage.state.history import last_status
from relayer_sagas.storage.tables import Tables

_REJECTED = ("compensating", "rejected")


def by_history(tables: Tables, kinds: Mapping[str, bool]) -> ColumnElement[bool]:
    """Never null. `kinds` says for each saga's name whether its id holds the tenant."""
    dead = tables.dead_letters

    def sent_by(saga_id: ColumnElement[str], *, must_list_it: bool) -> ColumnElement[bool]:
        entry = tables.history.alias()
        where = [entry.c.subject == saga_id, entry.c.message_id == dead.c.causation_id, entry.c.status == "active"]
        where += [func.replace(entry.c.sent, dead.c.message_id, "") != entry.c.sent] if must_list_it else []
        was_active = exists(select(literal(1)).select_from(entry).where(*where).correlate(dead))
        return case((last_status(tables, saga_id).in_(_REJECTED), was_active), else_=False)

    # The first release stored no sender, but a saga's sends carry its key.
    guesses = (
        literal(f"{name}\t") + (func.coalesce(dead.c.tenant, "") if has_tenant else "") + "\t" + dead.c.correlation_id
        for name, has_tenant in kinds.items()
    )
    unnamed = or_(literal(False), *(sent_by(each, must_list_it=True) for each in guesses))
    return and_(
        is_command(tables), case((dead.c.sender.is_(None), unnamed), else_=sent_by(dead.c.sender, must_list_it=False))
    )


def is_command(tables: Tables) -> ColumnElement[bool]:
    """Caused by a message, and none of a saga's own rows. What a saga sends itself comes late, which is safe."""
    dead = tables.dead_letters
    is_to_another = or_(dead.c.subject.is_(None), dead.c.sender.is_(None), dead.c.subject != dead.c.sender)
    own = (dead.c[name].is_(None) for name in ("timeout", "undo", "step"))
    return and_(dead.c.causation_id.is_not(None), is_to_another, *own)


def sent_by_kind(
    tables: Tables, connection: Connection, where: Conditions, name: str, after: int, limit: int
) -> Sequence[Any]:
    """For a kind of saga that keeps no history: a page of its commands, each with `seq`, `sender` and `created_at`."""
    dead = tables.dead_letters
    own = (dead.c.sender >= f"{name}\t", dead.c.sender < f"{name}\n", dead.c.seq > after, is_command(tables))
    query = select(dead.c.seq, dead.c.sender, dead.c.created_at).where(*where, *own)
    return connection.execute(query.order_by(dead.c.seq).limit(limit)).all()
