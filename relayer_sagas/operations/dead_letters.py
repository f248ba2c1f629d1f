"""Listing dead letters, and replaying or discarding many."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, replace
from datetime import datetime
from typing import Any

from relayer_sagas.app.wiring import Wiring
from relayer_sagas.base.errors import ConfigurationError, MessageError, UnknownMessageError
from relayer_sagas.delivery import dead_letters as letters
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
from relayer_sagas.storage.queue.dead_letters import Conditions
from relayer_sagas.storage.records import holds_saga_up, saga_id_parts
from relayer_sagas.storage.reports import dead_letter_search as search
from relayer_sagas.storage.slot import transaction_on

logger = logging.getLogger("relayer_sagas")

_BATCH = 500
_MOST_IDS = 10_000


def conditions(wiring: Wiring, which: DeadLetterFilter) -> Conditions:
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
    return search.matching(wiring.database.tables, wiring.database.dialect, ids=ids, failed_before=moment, **texts)


def page(wiring: Wiring, which: DeadLetterFilter, after: int | str | None, limit: int) -> Page[DeadLetterSummary]:
    where, start = conditions(wiring, which), position(after or 0, "after")
    with transaction_on(wiring.database, write=False) as connection:
        records = search.page(wiring.database.tables, connection, where, start, page_size(limit) + 1)
    return Page(tuple(map(_summary, records[:limit])), str(records[limit - 1].seq) if len(records) > limit else None)


def groups(wiring: Wiring, which: DeadLetterFilter, limit: int) -> tuple[DeadLetterGroup, ...]:
    with transaction_on(wiring.database, write=False) as connection:
        records = search.groups(wiring.database.tables, connection, conditions(wiring, which), page_size(limit))
    examples = page(wiring, DeadLetterFilter(ids=tuple(record.example for record in records)), None, limit)
    errors = {example.id: example.error for example in examples.items}
    return tuple(
        DeadLetterGroup(
            each.consumer,
            each.type,
            each.error_type,
            each.size,
            each.first,
            each.last,
            each.example,
            errors.get(each.example, ""),
        )
        for each in records
    )


def count(wiring: Wiring, which: DeadLetterFilter) -> BulkResult:
    where, now = _as_of_now(wiring, which)
    with transaction_on(wiring.database, write=False) as connection:
        return BulkResult(search.count(wiring.database.tables, connection, where), now)


def replay(wiring: Wiring, which: DeadLetterFilter, progress: Progress) -> BulkResult:
    where, started = _as_of_now(wiring, which)
    seq, done, after = wiring.database.tables.dead_letters.c.seq, 0, 0
    while seqs := [record.seq for record in letters.replay(wiring.environment, [*where, seq > after], _BATCH)]:
        logger.info("These dead letters are queued again: %s.", ", ".join(map(str, seqs)))
        done, after = done + len(seqs), seqs[-1]
        progress("replayed", done)
    return BulkResult(done, started)


def discard(wiring: Wiring, which: DeadLetterFilter, progress: Progress, also: Conditions = ()) -> BulkResult:
    matching, started = _as_of_now(wiring, which)
    where, seq, result = [*matching, *also], wiring.database.tables.dead_letters.c.seq, BulkResult(0, started)
    for records in _batches(wiring, where):
        plain = [record.seq for record in records if not holds_saga_up(record)]
        count = letters.discard(wiring.registry, [*where, seq.in_(plain)], is_plain=True) if plain else 0
        # Each that a saga cannot end without goes alone, since it can be refused.
        for step in (record.seq for record in records if holds_saga_up(record)):
            try:
                count += letters.discard(wiring.registry, [*where, seq == step])
            except (ConfigurationError, UnknownMessageError) as error:
                result = replace(result, refused=result.refused + 1, refusal=result.refusal or str(error))
        result = replace(result, count=result.count + count)
        progress("discarded", result.count)
    return result


def _batches(wiring: Wiring, where: Conditions) -> Iterator[list[Any]]:
    after = 0
    while True:
        with transaction_on(wiring.database, write=False) as connection:
            records = search.page(wiring.database.tables, connection, where, after, _BATCH)
        if not records:
            return
        yield records
        after = records[-1].seq


def _as_of_now(wiring: Wiring, which: DeadLetterFilter) -> tuple[Conditions, datetime]:
    """Leaves out whatever fails from now on, so that the work ends even while a consumer keeps failing."""
    where = conditions(wiring, which)
    with transaction_on(wiring.database, write=False) as connection:
        now = wiring.database.now(connection)
    return [*where, *conditions(wiring, DeadLetterFilter(failed_before=now))], now


def _summary(record: Any) -> DeadLetterSummary:
    saga = None
    if record.subject:
        name, tenant, key = saga_id_parts(record.subject)
        saga = SagaId(name, key, tenant)
    described = (record.seq, record.consumer, record.type, record.message_id, record.key, record.tenant, saga)
    return DeadLetterSummary(
        *described, record.attempts, record.failed_at, record.error_type, without_traceback(record.error)
    )
