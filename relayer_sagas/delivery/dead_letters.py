"""`app.dead_letters`: messages that were given up on, and the one way to replay or discard them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import Row as Record

from relayer_sagas.base.errors import ConfigurationError, DeadLetterNotFoundError
from relayer_sagas.base.interruptions import Discard
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery import withdrawal
from relayer_sagas.delivery.diagnosis import AttemptFailed
from relayer_sagas.delivery.effects import Woken
from relayer_sagas.delivery.environment import Environment
from relayer_sagas.delivery.failure.policy import Verdict
from relayer_sagas.delivery.registry import HasRegistry, Registry
from relayer_sagas.delivery.unit_of_work import UnitOfWork
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.storage.queue import dead_letters
from relayer_sagas.storage.queue.dead_letters import Conditions
from relayer_sagas.storage.records import QueuedMessage, holds_saga_up, read_addressed, read_envelope
from relayer_sagas.storage.slot import ConnectionSlot, transaction_on
from relayer_sagas.storage.state import history

logger = logging.getLogger("relayer_sagas")

_DISCARD_SECONDS = 60.0


@dataclass(frozen=True)
class DeadLetter:
    id: int
    consumer: str
    envelope: Envelope
    attempts: int
    error: str  # a summary, then the traceback
    error_type: str
    failed_at: datetime


class DeadLetters:
    def __init__(self, app: HasRegistry) -> None:
        self._registry = app.__registry__

    def find(
        self,
        *,
        consumer: str | None = None,
        type: str | None = None,
        tenant: str | None = None,
        error_type: str | None = None,
        after: int | None = None,
        limit: int | None = None,
    ) -> list[DeadLetter]:
        """Those that match every filter given, oldest first. To page, pass `limit`, and the last id as `after`."""
        equal = {"consumer": consumer, "type": type, "tenant": tenant, "error_type": error_type}
        return find(self._registry().environment, after, limit, needs_key=True, **equal)

    def get(self, id: int | str) -> DeadLetter:
        return get(self._registry().environment, id, needs_key=True)

    def replay(self, id: int | str) -> None:
        """Queue it again, for its own consumer alone, with all its attempts before it."""
        environment = self._registry().environment
        records = replay(environment, [environment.database.tables.dead_letters.c.seq == _number(id)], 1)
        if not records:
            raise _missing(id)
        described = (id, records[0].type, records[0].message_id, records[0].consumer)
        logger.info("Dead letter %s, %s %s for %s, is queued again.", *described)

    def discard(self, id: int | str) -> None:
        """Drop it for good. What waited behind it goes on: its key's later messages, or the rest of a compensation.

        A flow whose step is dropped is rejected, as is the parent of a required child that is never started.
        """
        registry = self._registry()
        if not discard(registry, [registry.environment.database.tables.dead_letters.c.seq == _number(id)]):
            raise _missing(id)


def find(
    environment: Environment, after: int | None, limit: int | None, *, needs_key: bool, **equal: object
) -> list[DeadLetter]:
    database = environment.database
    with transaction_on(database, write=False) as connection:
        records = dead_letters.find(database.tables, connection, after=after, limit=limit, **equal)
    found = []
    for record in records:
        envelope = environment.serializer.shown(read_envelope(record._mapping), needs_key=needs_key)
        details = (record.attempts, record.error, record.error_type, record.failed_at)
        found.append(DeadLetter(record.seq, record.consumer, envelope, *details))
    return found


def get(environment: Environment, id: int | str, *, needs_key: bool) -> DeadLetter:
    for found in find(environment, None, 1, needs_key=needs_key, seq=_number(id)):
        return found
    raise _missing(id)


def replay(environment: Environment, where: Conditions, limit: int) -> Sequence[Record[Any]]:
    """Queue the first that match again, in one transaction. Returns what `dead_letters.lock` does."""
    database = environment.database
    with transaction_on(database) as connection:
        records = dead_letters.lock(database.tables, connection, where, limit)
        consumers = {record.consumer for record in records}
        if records:
            dead_letters.replay(database.tables, connection, [each.seq for each in records], database.now(connection))
            database.dialect.notify(connection, consumers)
    environment.signals.wake(consumers)
    return records


def discard(registry: Registry, where: Conditions, *, is_plain: bool = False, by: str | None = None) -> int:
    """Drop those that match, in one transaction, and return how many.

    `is_plain` says that none `holds_saga_up`, so that no body or session of the application's is needed.
    """
    environment = registry.environment
    with ConnectionSlot(environment.database, notifies=True) as slot:
        slot.ensure_schema()
        try:
            with UnitOfWork(slot, environment.runtime, _DISCARD_SECONDS, is_plain=is_plain) as unit:
                rows = _take(registry, unit, where, by, with_body=not is_plain)
                committed = unit.commit()
        except AttemptFailed as failed:
            raise failed.cause from failed.cause.__cause__
        freed = {row.consumer for row in rows if row.order_group}
        environment.signals.committed(committed.written, committed.due | freed, slot)
    for row in rows:
        described = (row.seq, row.envelope.type, row.envelope.id, row.consumer)
        logger.warning("Dead letter %s, %s %s for %s, is discarded.", *described)
        environment.signals.settled(row, Outcome.DISCARDED)
    return len(rows)


def _take(
    registry: Registry, unit: UnitOfWork, where: Conditions, by: str | None, *, with_body: bool
) -> list[QueuedMessage]:
    dialect, tables, connection = unit.database.dialect, unit.database.tables, unit.begin()
    unit.now = dialect.now(connection)
    chosen = tables.dead_letters.c.seq.in_([each.seq for each in dead_letters.lock(tables, connection, where, None)])
    columns = [
        *dead_letters.addressed_columns(tables.dead_letters, with_body=with_body),
        tables.dead_letters.c.error_type,
    ]
    records = sorted(dialect.take(connection, tables.dead_letters, chosen, columns), key=lambda record: record.seq)
    rows = [read_addressed(record._mapping) for record in records]
    notes = [
        (saga_id, row, f"It had failed with {record.error_type}.")
        for row, record in zip(rows, records, strict=True)
        for saga_id in dict.fromkeys((row.sender, row.saga_id))
        if saga_id and not holds_saga_up(row)  # whose follow-up makes an entry of its own
    ]
    history.note_discards(tables, connection, notes, by, unit.now)
    for row in rows:
        dialect.finish_identity(connection, row, unit.now)
        why = f"Its dead letter, {row.envelope.type!r}, was discarded."
        if holds_saga_up(row):
            if row.consumer not in registry.consumers:
                what = "a step of a compensation" if row.undo else f"a saga's {row.purpose}"
                raise ConfigurationError(
                    f"Dead letter {row.seq} is {what}. Discard it with an application that has "
                    f"the consumer {row.consumer!r}, so that the other steps go on."
                )
            registry.consumers[row.consumer].follow_up(unit, row, Verdict(Outcome.DISCARDED, Discard(why)))
        elif row.link:
            unit.effects.append(Woken(withdrawal.before_removal(dialect.tables, connection, row, why, unit.now)))
        if row.order_group:
            unit.effects.order_groups.add(row.order_group)
    return rows


def _number(id: int | str) -> int:
    text = str(id)
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise _missing(id)
    return int(text)


def _missing(id: object) -> DeadLetterNotFoundError:
    return DeadLetterNotFoundError(f"There is no dead letter {id!r}. It may have been replayed or discarded already.")
