"""Listing dead letters, and replaying or discarding many."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, replace
from datetime import datetime
from typing import Any

from relayer_sagas.app.relayer import BaseRelayer
from relayer_sagas.base.errors import ConfigurationError, DeadLetterNotFoundError, MessageError, UnknownMessageError
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery.dead_letters import DeadLetters
from relayer_sagas.operations.records import (
    BulkResult,
    DeadLetterFilter,
    DeadLetterGroup,
    DeadLetterSummary,
    Page,
    Progress,
    SagaId,
)
from relayer_sagas.operations.values import page_size, position, searchable, without_traceback
from relayer_sagas.storage.postgres import notifications
from relayer_sagas.storage.queue import inbox
from relayer_sagas.storage.records import subject_parts
from relayer_sagas.storage.reports import dead_letter_search as search
from relayer_sagas.storage.reports.dead_letter_search import Conditions

logger = logging.getLogger("relayer_sagas")

_BATCH = 500
_MOST_IDS = 10_000


def conditions(app: BaseRelayer, which: DeadLetterFilter) -> Conditions:
    if not isinstance(which, DeadLetterFilter):
        raise MessageError(f"Expected a DeadLetterFilter, not {which!r:.80}. DeadLetterFilter() matches all.")
    values = asdict(which)
    ids, moment = values.pop("ids"), values.pop("failed_before")
    if ids is not None:
        if isinstance(ids, str | int) or len(ids) > _MOST_IDS:
            raise MessageError(f"ids must be a tuple of at most {_MOST_IDS:,} ids. For more, use the other filters.")
        ids = [position(each, "A dead letter's id") for each in ids]
    if moment is not None and not (isinstance(moment, datetime) and moment.utcoffset() is not None):
        raise MessageError(f"failed_before must be a datetime with a time zone, not {moment!r}.")
    texts = {name: searchable(value, f"The filter {name}") for name, value in values.items()}
    return search.matching(app._database, ids=ids, failed_before=moment, **texts)


def page(app: BaseRelayer, which: DeadLetterFilter, after: int | str | None, limit: int) -> Page[DeadLetterSummary]:
    where, start = conditions(app, which), position(after or 0, "after")
    with app._transaction(write=False) as connection:
        records = search.page(app._database, connection, where, start, page_size(limit) + 1)
    return Page(tuple(map(_summary, records[:limit])), str(records[limit - 1].seq) if len(records) > limit else None)


def groups(app: BaseRelayer, which: DeadLetterFilter, limit: int) -> tuple[DeadLetterGroup, ...]:
    with app._transaction(write=False) as connection:
        records = search.groups(app._database, connection, conditions(app, which), page_size(limit))
    examples = page(app, DeadLetterFilter(ids=tuple(record.example for record in records)), None, limit)
    errors = {example.id: example.error for example in examples.items}
    return tuple(DeadLetterGroup(*record, errors.get(record.example, "")) for record in records)  # type: ignore[call-arg]


def count(app: BaseRelayer, which: DeadLetterFilter) -> BulkResult:
    where, now = _as_of_now(app, which)
    with app._transaction(write=False) as connection:
        return BulkResult(search.count(app._database, connection, where), now)


def replay(app: BaseRelayer, which: DeadLetterFilter, progress: Progress) -> BulkResult:
    database = app._database
    where, started = _as_of_now(app, which)
    done = after = 0
    while True:
        with app._transaction() as connection:
            records = search.lock(database, connection, where, after, _BATCH)
            if not records:
                return BulkResult(done, started)
            seqs, consumers = [record.seq for record in records], {record.consumer for record in records}
            search.revive(database, connection, seqs, database.now(connection))
            notifications.notify(database, connection, consumers)
        logger.info("These dead letters are queued again: %s.", ", ".join(map(str, seqs)))
        app._committed((), consumers)
        done, after = done + len(seqs), seqs[-1]
        progress("replayed", done)


def discard(app: BaseRelayer, which: DeadLetterFilter, progress: Progress, also: Conditions = ()) -> BulkResult:
    where, started = _as_of_now(app, which)
    result = BulkResult(0, started)
    for removed, blocking in _remove_in_batches(app, [*where, *also]):
        result = replace(result, count=result.count + removed)
        for seq in blocking:
            try:
                DeadLetters(app).discard(seq)
            except DeadLetterNotFoundError:
                continue
            except (ConfigurationError, UnknownMessageError) as error:
                result = replace(result, refused=result.refused + 1, refusal=result.refusal or str(error))
            else:
                result = replace(result, count=result.count + 1)
        progress("discarded", result.count)
    return result


def _remove_in_batches(app: BaseRelayer, where: Conditions) -> Iterator[tuple[int, list[int]]]:
    """Yields how many it removed, and the ids that it left because each must let the work behind it go on."""
    database, after = app._database, 0
    while True:
        with app._transaction() as connection:
            records = search.lock(database, connection, where, after, _BATCH)
            if not records:
                return
            blocking = [record.seq for record in records if record.line or record.undo]
            rows = search.remove(database, connection, {record.seq for record in records} - set(blocking))
            now = database.now(connection)
            for row in rows:
                inbox.finish(database, connection, row, now)
        for row in rows:
            described = (row.seq, row.envelope.type, row.envelope.id, row.consumer)
            logger.warning("Dead letter %s, %s %s for %s, is discarded.", *described)
            app._settled(row, Outcome.DISCARDED, None)
        after = records[-1].seq
        yield len(rows), blocking


def _as_of_now(app: BaseRelayer, which: DeadLetterFilter) -> tuple[Conditions, datetime]:
    """Leaves out whatever fails from now on, so that the work ends even while a consumer keeps failing."""
    where = conditions(app, which)
    with app._transaction(write=False) as connection:
        now = app._database.now(connection)
    return [*where, *conditions(app, DeadLetterFilter(failed_before=now))], now


def _summary(record: Any) -> DeadLetterSummary:
    saga = None
    if record.subject:
        name, tenant, key = subject_parts(record.subject)
        saga = SagaId(name, key, tenant)
    described = (record.seq, record.consumer, record.type, record.message_id, record.key, record.tenant, saga)
    return DeadLetterSummary(
        *described, record.attempts, record.failed_at, record.error_type, without_traceback(record.error)
    )
