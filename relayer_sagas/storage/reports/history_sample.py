"""A bounded sample of one kind of saga's history, without its bodies."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from relayer_sagas.storage.tables import Tables

ENTRIES_A_SAGA = 20  # with the number of sagas asked for, this bounds the rows read
_SENT_CHARACTERS_AN_ENTRY = 400  # on average; one entry of a fan-out may list thousands of sends


class Mark(NamedTuple):
    """What an entry says about the shape of a process."""

    type: str
    role: str
    outcome: str
    status: str
    sent: tuple[str, ...]  # each type once
    step: str | None = None


@dataclass(frozen=True)
class Sample:
    trails: list[tuple[Mark, ...]]  # one for each saga, from its first entry on
    is_whole: bool


def leaves_undone(trail: tuple[Mark, ...]) -> bool:
    return any(mark.role == "compensation" and mark.outcome == "discarded" for mark in trail)


def of_kind(tables: Tables, connection: Connection, name: str, sagas: int) -> Sample:
    """At most that many sagas: all if there are no more, else the most recently active first."""
    history, rows = tables.history, sagas * ENTRIES_A_SAGA
    first, beyond = f"{name}\t", f"{name}\n"
    # Both scans stop after `rows` index entries, however rare this kind of saga is among the rest.
    by_key = select(history.c.subject).where(history.c.subject >= first, history.c.subject < beyond)
    head = by_key.order_by(history.c.subject).limit(rows + 1).subquery()
    distinct = select(head.c.subject).group_by(head.c.subject).order_by(head.c.subject).limit(sagas + 1)
    saga_ids = list(connection.scalars(distinct))
    if len(saga_ids) <= sagas and (sample := of_sagas(tables, connection, saga_ids, rows)).is_whole:
        return sample
    tail = select(history.c.subject, history.c.seq).order_by(history.c.seq.desc()).limit(rows).subquery()
    recent = select(tail.c.subject).where(tail.c.subject >= first, tail.c.subject < beyond).group_by(tail.c.subject)
    newest = connection.scalars(recent.order_by(func.max(tail.c.seq).desc()).limit(sagas))
    chosen = list(dict.fromkeys([*newest, *saga_ids]))[:sagas]
    return Sample(of_sagas(tables, connection, chosen, rows).trails, is_whole=False)


def of_sagas(tables: Tables, connection: Connection, saga_ids: list[str], rows: int) -> Sample:
    """Those sagas' entries, up to `rows` in all. The reads grow, so that very long histories end it early."""
    history = tables.history
    described = select(*history.c["subject", "type", "role", "outcome", "status", "sent", "step"])
    # What leaves a saga where it is.
    described = described.where(history.c.role != "discard", history.c.type.not_in(("relayer.edit", "relayer.fire")))
    trails: dict[str, list[Mark]] = {}
    start, size, characters = 0, 4, rows * _SENT_CHARACTERS_AN_ENTRY
    while start < len(saga_ids) and rows >= 0 and characters > 0:
        query = described.where(history.c.subject.in_(saga_ids[start : start + size]))
        records = connection.execute(query.order_by(history.c.subject, history.c.seq).limit(rows + 1)).all()
        for saga_id, type_, role, outcome, status, sent, step in records[:rows]:
            types = tuple({pair[1]: None for pair in json.loads(sent)})
            trails.setdefault(saga_id, []).append(Mark(type_, role, outcome, status, types, step))
            characters -= len(sent)
        rows -= len(records)
        start, size = start + size, min(size * 4, 256)
    return Sample([tuple(trail) for trail in trails.values()], is_whole=start >= len(saga_ids) and rows >= 0)
