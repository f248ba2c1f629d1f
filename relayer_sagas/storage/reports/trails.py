"""Counting all the active sagas of one kind by the messages that they have applied, inside the database."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, Text, case, cast, func, literal, select

from relayer_sagas.storage.dialect import Dialect
from relayer_sagas.storage.locking import by_index
from relayer_sagas.storage.records import Identity
from relayer_sagas.storage.reports.history_sample import Mark
from relayer_sagas.storage.reports.saga_search import Selection
from relayer_sagas.storage.sql import in_index_order
from relayer_sagas.storage.types import IDENTIFIER

_PAGE = 5000
_OTHER = "\t"  # no message has this type

Trail = tuple[Mark, ...]


class Trails:
    """`telling` has the declared types of message, each with the types of send that tell apart where it may lead.

    If it is empty, a trail is only its last message.
    """

    def __init__(self, dialect: Dialect, connection: Connection, telling: Mapping[str, Sequence[str]]) -> None:
        self._dialect, self._connection, self._telling = dialect, connection, telling

    def count(self, sagas: Selection, saga_id: ColumnElement[str] | Callable[[Identity], str]) -> Counter[Trail]:
        """`saga_id` gives a row's, in SQL if that can spell it. Those with no history may be left out."""
        found: Counter[Trail] = Counter()
        if isinstance(saga_id, ColumnElement):
            sources = iter([select(cast(saga_id, IDENTIFIER).label("saga_id")).where(*sagas.conditions)])
        else:
            sources = self._pages(sagas, saga_id)
        for source in sources:
            each = source.subquery()
            trails = select(self._trail_of(each.c.saga_id).label("trail")).select_from(each).subquery()
            for text, count in self._connection.execute(select(trails.c.trail, func.count()).group_by(trails.c.trail)):
                found[self._read(text)] += count
        return found

    def _pages(self, sagas: Selection, saga_id: Callable[[Identity], str]) -> Iterator[Select[Any]]:
        subject, after = self._dialect.tables.history.c.subject, None
        while identities := sagas.after(after).identities(self._connection, _PAGE):
            yield select(subject.label("saga_id")).where(subject.in_(list(map(saga_id, identities)))).distinct()
            after = identities[-1]

    def _trail_of(self, saga_id: Any) -> ColumnElement[str]:
        entry = self._dialect.tables.history.alias()
        is_forward = entry.c.role.in_(("message", "handler", "child")) & (entry.c.outcome != "late")
        own = select(entry.c.type).where(in_index_order(entry.c.subject, saga_id), is_forward)
        own = by_index(own, entry, "relayer_history_subject")
        own = own.correlate(saga_id.table)
        if not self._telling:
            return own.order_by(entry.c.subject.desc(), entry.c.seq.desc()).limit(1).scalar_subquery()
        marks: dict[str, ColumnElement[str]] = {}
        for number, (type_, sends) in enumerate(self._telling.items()):
            marks[type_] = literal(f"{number}:", Text)
            for each in sends:
                is_sent = self._dialect.contains(entry.c.sent, f",{json.dumps(each, ensure_ascii=False)}]")
                marks[type_] += case((is_sent, "1"), else_="0")
        mark = case(marks, value=entry.c.type, else_=":") + case((entry.c.sent == "[]", ""), else_="+")
        return self._dialect.joined(mark, own.order_by(entry.c.subject, entry.c.seq), entry.c.seq)

    def _read(self, text: str | None) -> Trail:
        if text is None:
            return ()
        if not self._telling:
            return (Mark(text, "message", "applied", "active", ()),)
        types, marks = list(self._telling), []
        for part in text.split(","):
            number, _, flags = part.partition(":")
            type_ = types[int(number)] if number else _OTHER
            sent = tuple(each for each, flag in zip(self._telling.get(type_, ()), flags, strict=False) if flag == "1")
            marks.append(Mark(type_, "message", "applied", "active", sent or (_OTHER,) * flags.endswith("+")))
        return tuple(marks)
