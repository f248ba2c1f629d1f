"""Listing dead letters, and replaying or discarding many."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, replace
from datetime import datetime
from typing import Any

from relayer_sagas.app.wiring import Wiring
from relayer_sagas.base.errors import ConfigurationError, MessageError, UnknownMessageError
from relayer_sagas.delivery import dead_letters as letters
from relayer_sagas.operations import rejected_senders
from relayer_sagas.operations.locating import public_id
from relayer_sagas.operations.records import (
    BulkResult,
    CountedError,
    DeadLetterFilter,
    DeadLetterGroup,
    DeadLetterSummary,
    Page,
    Progress,
)
from relayer_sagas.operations.values import page_size, position, searchable, without_traceback
from relayer_sagas.storage.queue.dead_letters import Conditions
from relayer_sagas.storage.records import holds_saga_up
from relayer_sagas.storage.reports import dead_letter_search as search
from relayer_sagas.storage.slot import transaction_on

logger = logging.getLogger("relayer_sagas")

_BATCH = 500
_MOST_IDS = 10_000
_ERRORS_OF_A_GROUP = 3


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
        is_listed = wiring.database.tables.dead_letters.c.seq.in_([record.seq for record in records])
        outdated = rejected_senders.among(wiring, connection, [is_listed])
    items = tuple(_summary(record, record.seq in outdated) for record in records[:limit])
    return Page(items, str(records[limit - 1].seq) if len(records) > limit else None)


def groups(wiring: Wiring, which: DeadLetterFilter, limit: int, *, skips: bool = False) -> tuple[DeadLetterGroup, ...]:
    """With `skips`, of only those that a bulk replay takes."""
    database, where, found = wiring.database, conditions(wiring, which), []
    with transaction_on(database, write=False) as connection:
        database.dialect.begin_snapshot(connection)
        where = [*where, ~rejected_senders.condition(wiring, connection, where)] if skips else where
        for each in search.groups(database.tables, connection, where, page_size(limit)):
            records = search.commonest_errors(
                database.tables, database.dialect, connection, where, each, _ERRORS_OF_A_GROUP
            )
            errors = tuple(CountedError._make(record) for record in records)
            described = (each.consumer, each.type, each.error_type, each.size, each.first, each.last)
            found.append(DeadLetterGroup(*described, errors[0].example_id, errors[0].error, errors))
    return tuple(found)


def require_known_names(wiring: Wiring, which: DeadLetterFilter) -> None:
    """Refuse a consumer or a type that neither this application nor any dead letter has."""
    types = [*wiring.environment.router.types]
    known = {"consumer": [*wiring.registry.processors], "type": types}
    internal = {name for consumer in wiring.registry.consumers.values() for name in consumer.bindings}
    for column, names in known.items():
        value = searchable(getattr(which, column), f"The filter {column}")
        if value is None or value in names or (column == "type" and value in internal):
            continue
        with transaction_on(wiring.database, write=False) as connection:
            if not search.has_any(wiring.database.tables, connection, column, value):
                what = "consumer or route" if column == "consumer" else "message type"
                raise MessageError(
                    f"There is no {what} named {value!r:.120}. This application has: {', '.join(names) or 'none'}."
                )


def count(wiring: Wiring, which: DeadLetterFilter, *, skips: bool = False) -> BulkResult:
    where, now = _as_of_now(wiring, which)
    with transaction_on(wiring.database, write=False) as connection:
        wiring.database.dialect.begin_snapshot(connection)
        matching = search.count(wiring.database.tables, connection, where)
        is_skipped = [rejected_senders.condition(wiring, connection, where)] if skips and matching else None
        skipped = search.count(wiring.database.tables, connection, [*where, *is_skipped]) if is_skipped else 0
    return BulkResult(matching - skipped, now, skipped=skipped)


def replay(wiring: Wiring, which: DeadLetterFilter, progress: Progress, *, skips: bool) -> BulkResult:
    where, started = _as_of_now(wiring, which)
    seq, done, skipped = wiring.database.tables.dead_letters.c.seq, 0, 0
    for records in _batches(wiring, where):
        chosen = {record.seq for record in records}
        if skips:
            with transaction_on(wiring.database, write=False) as connection:
                outdated = rejected_senders.among(wiring, connection, [seq.in_(chosen)])
            chosen, skipped = chosen - outdated, skipped + len(outdated)
        if seqs := [record.seq for record in letters.replay(wiring.environment, [*where, seq.in_(chosen)], _BATCH)]:
            logger.info("These dead letters are queued again: %s.", ", ".join(map(str, seqs)))
            done += len(seqs)
            progress("replayed", done)
    return BulkResult(done, started, skipped=skipped)


def discard(
    wiring: Wiring, which: DeadLetterFilter, progress: Progress, by: str | None, also: Conditions = ()
) -> BulkResult:
    matching, started = _as_of_now(wiring, which)
    where, seq, result = [*matching, *also], wiring.database.tables.dead_letters.c.seq, BulkResult(0, started)
    for records in _batches(wiring, where):
        plain = [record.seq for record in records if not holds_saga_up(record)]
        count = letters.discard(wiring.registry, [*where, seq.in_(plain)], is_plain=True, by=by) if plain else 0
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


def _summary(record: Any, predates_rejection: bool) -> DeadLetterSummary:
    saga = public_id(record.subject) if record.subject else None
    described = (record.seq, record.consumer, record.type, record.message_id, record.key, record.tenant, saga)
    return DeadLetterSummary(
        *described,
        record.attempts,
        record.failed_at,
        record.error_type,
        without_traceback(record.error),
        predates_rejection,
    )
