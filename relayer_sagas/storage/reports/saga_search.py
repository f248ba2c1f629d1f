"""Walking the table of one kind of saga in the order of its key, and reading or deleting history in bulk."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from types import SimpleNamespace
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, case, delete, func, select, tuple_
from sqlalchemy.orm import Mapper, Session, lazyload

from relayer_sagas.storage import locking
from relayer_sagas.storage.records import Entry, Identity, read_entry
from relayer_sagas.storage.reports.queues import STREAMED
from relayer_sagas.storage.sql import beyond
from relayer_sagas.storage.state.states import among
from relayer_sagas.storage.tables import Tables


@dataclass(frozen=True)
class Selection:
    """Some rows of a state's table."""

    mapper: Mapper[Any]
    conditions: tuple[ColumnElement[bool], ...] = ()

    def having(self, attribute: str, *values: object) -> "Selection":
        return self._where(self.mapper.columns[attribute].in_(values))

    def changed_before(self, moment: datetime) -> "Selection":
        return self._where(self.mapper.columns["saga_updated_at"] <= moment)

    def among(self, identities: Sequence[Identity]) -> "Selection":
        return self._where(among(self.mapper, identities))

    def after(self, identity: Identity | None) -> "Selection":
        if identity is None:
            return self
        return self._where(beyond(self.mapper.primary_key, identity))

    def at_step(self, step: str) -> "Selection":
        """Of flows."""
        flows = self._flows
        if flows.local_table is self.mapper.local_table:
            return self._where(flows.columns["saga_step"] == step)
        at_step = select(*flows.primary_key).select_from(flows).where(flows.columns["saga_step"] == step)
        return self._where(tuple_(*self.mapper.primary_key).in_(at_step.correlate(None)))

    def count_by_status(self, connection: Connection, statuses: Sequence[str]) -> list[int]:
        # One pass with a counter for each: SQLite would sort the whole table to group it.
        counts = [func.count(case((self.mapper.columns["saga_status"] == status, 1))) for status in statuses]
        query = select(*counts).select_from(self.mapper.local_table).where(*self.conditions)
        return list(connection.execute(query).one())

    def count_by_step(self, connection: Connection) -> dict[tuple[str, str | None], int]:
        """Of flows, by status and step."""
        flows = self._flows
        place = (flows.columns["saga_status"], flows.columns["saga_step"])
        query = select(*place, func.count()).select_from(flows).where(*self.conditions).group_by(*place)
        return {(str(status), step): count for status, step, count in connection.execute(query)}

    def steps(self, connection: Connection) -> list[tuple[Identity, str]]:
        """Of the flows that stand at one."""
        step = self._flows.columns["saga_step"]
        query = self._ordered(step, *self.mapper.primary_key).select_from(self._flows).where(step.is_not(None))
        return [(tuple(record[1:]), record[0]) for record in connection.execute(query)]

    def changes(self, connection: Connection) -> list[tuple[Identity, datetime]]:
        """When each last changed."""
        query = self._ordered(self.mapper.columns["saga_updated_at"], *self.mapper.primary_key)
        return [(tuple(record[1:]), record[0]) for record in connection.execute(query)]

    def identities(self, connection: Connection, limit: int, *, lock: bool = False) -> list[Identity]:
        query = self._ordered(*self.mapper.primary_key)
        rows = (
            locking.lock(connection, query, limit=limit, skips=True) if lock else connection.execute(query.limit(limit))
        )
        return [tuple(row) for row in rows]

    def named(self, identity: Identity) -> SimpleNamespace:
        """A primary key under the names of its attributes."""
        names = (self.mapper.get_property_by_column(column).key for column in self.mapper.primary_key)
        return SimpleNamespace(**dict(zip(names, identity, strict=True)))

    def load(self, session: Session, limit: int) -> Sequence[Any]:
        return session.scalars(self._ordered(self.mapper).options(lazyload("*")).limit(limit)).all()

    def read(self, connection: Connection, limit: int) -> Iterator[Any]:
        """The table's rows, streamed, with no ORM objects made."""
        query = self._ordered(self.mapper.local_table).limit(limit)
        with connection.execute(query, execution_options=STREAMED) as records:
            yield from records

    def delete(self, connection: Connection, limit: int) -> None:
        if not self.mapper.relationships and len(list(self.mapper.self_and_descendants)) == 1:
            locking.change(connection, delete(self.mapper.local_table).where(*self.conditions))  # type: ignore[arg-type]
            return
        # The ORM knows which other tables' rows go with these.
        with Session(connection) as session:
            for state in self.load(session, limit):
                session.delete(state)
            session.flush()

    @property
    def _flows(self) -> Mapper[Any]:
        return next(each for each in self.mapper.self_and_descendants if "saga_step" in each.columns)

    def _ordered(self, *what: Any) -> Select[Any]:
        return select(*what).where(*self.conditions).order_by(*self.mapper.primary_key)

    def _where(self, condition: ColumnElement[bool]) -> "Selection":
        return replace(self, conditions=(*self.conditions, condition))


def count_other_documents(
    tables: Tables, connection: Connection, names: Collection[str], statuses: Collection[str]
) -> list[tuple[str, int, str]]:
    """For each name but these: the name, how many documents, and one's key."""
    table = tables.documents
    query = select(table.c.name, func.count(), func.min(table.c.key)).group_by(table.c.name)
    query = query.where(table.c.name.not_in(names), table.c.saga_status.in_(statuses))
    return [(name, count, key) for name, count, key in connection.execute(query)]


def newest_entries(tables: Tables, connection: Connection, saga_id: str, before: int | None, limit: int) -> list[Entry]:
    table = tables.history
    query = select(table).where(table.c.subject == saga_id)
    if before is not None:
        query = query.where(table.c.seq < before)
    return [
        read_entry(record._mapping) for record in connection.execute(query.order_by(table.c.seq.desc()).limit(limit))
    ]


def about_rejection(tables: Tables, connection: Connection, saga_id: str) -> tuple[str | None, list[str]]:
    """Its reason, if history has it, and the type or step of each undoing that was discarded."""
    table = tables.history
    own = (table.c.subject == saga_id, table.c.status.in_(("compensating", "rejected")))
    giving = select(table.c.reason).where(*own, table.c.role.not_in(("repair", "discard")), table.c.reason.is_not(None))
    is_skipped = table.c.role.in_(("compensation", "rejection")) & (table.c.outcome == "discarded")
    skipped = select(func.coalesce(table.c.step, table.c.type)).where(*own, is_skipped).order_by(table.c.seq + 0)
    return connection.scalar(giving.limit(1)), list(connection.scalars(skipped))


def read_entries(
    tables: Tables, connection: Connection, saga_ids: Collection[str], is_wanted: ColumnElement[bool]
) -> Iterator[Entry]:
    """These sagas' entries, streamed, without those whose undoing is already recorded."""
    table = tables.history
    step = table.alias("step")
    undone = select(step.c.subject, step.c.causation_id).where(
        step.c.subject.in_(saga_ids), step.c.role == "compensation"
    )
    is_needed = tuple_(table.c.subject, table.c.message_id).not_in(undone.where(step.c.causation_id.is_not(None)))
    query = select(table).where(table.c.subject.in_(saga_ids), is_wanted, is_needed)
    with connection.execute(query, execution_options=STREAMED) as records:
        yield from map(read_entry, records.mappings())


def count_entries(tables: Tables, connection: Connection, saga_ids: Collection[str]) -> int:
    table = tables.history
    return connection.execute(select(func.count()).where(table.c.subject.in_(saga_ids))).scalar_one()


def delete_entries(tables: Tables, connection: Connection, saga_ids: Collection[str]) -> int:
    table = tables.history
    return locking.change(connection, delete(table).where(table.c.subject.in_(saga_ids)))
