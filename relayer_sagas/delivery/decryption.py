"""Decrypting claimed rows, before a consumer or a route sees them."""

from collections.abc import Callable, Sequence

from relayer_sagas.base.errors import DecodeError, MissingKeyError
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.messages.serializer import Serializer
from relayer_sagas.storage.records import QueuedMessage

Outcomes = list[Outcome | None]


def process_decrypted(
    serializer: Serializer,
    rows: Sequence[QueuedMessage],
    process: Callable[[Sequence[QueuedMessage]], Outcomes],
    fail: Callable[[QueuedMessage, BaseException], Outcome | None],
) -> Outcomes:
    """Process those that can be read, and fail the others."""
    failed = {}
    for row in rows:
        try:
            row.envelope = serializer.decrypted(row.envelope)
        except (MissingKeyError, DecodeError) as error:
            failed[row] = fail(row, error)
    if not failed:
        return process(rows)
    readable = [row for row in rows if row not in failed]
    outcomes = iter(process(readable) if readable else ())
    return [failed[row] if row in failed else next(outcomes) for row in rows]
