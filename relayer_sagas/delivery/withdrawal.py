"""Sends that are tied to a saga, as their own deliveries meet them: a withdrawable command, or a child's start."""

from datetime import datetime

from sqlalchemy import Connection

from relayer_sagas.base.interruptions import Obsolete, Withdrawn
from relayer_sagas.delivery.failure.text import summary
from relayer_sagas.storage.queue import withdrawals
from relayer_sagas.storage.records import STARTS_CHILD, WITHDRAWABLE, QueuedMessage
from relayer_sagas.storage.state import children, history, progress
from relayer_sagas.storage.tables import Tables


def of(tables: Tables, connection: Connection, row: QueuedMessage, *, lock: bool = False) -> Withdrawn | None:
    """What to fail the row with, if the saga that sent it has been rejected.

    With `lock`, a rejection that has yet to commit waits for this transaction, and so finds the row where it is left.
    """
    if row.link not in WITHDRAWABLE:
        return None
    found = (progress.read_to_join if lock else progress.read)(tables, connection, row.sender or "")
    return None if found is None or found.rejection is None else Withdrawn(found.rejection)


def note_discard(
    tables: Tables, connection: Connection, row: QueuedMessage, error: BaseException, now: datetime
) -> None:
    """For a row that its consumer's policy or handler drops, in the history of the saga that sent it."""
    if row.sender and not (row.self_addressed or isinstance(error, Obsolete)):
        history.note_discards(tables, connection, [(row.sender, row, summary(error))], None, now)


def before_removal(
    tables: Tables, connection: Connection, row: QueuedMessage, error: BaseException | str, now: datetime
) -> set[str]:
    """For a row that goes without having been applied. Returns the consumers that have work because of it."""
    if isinstance(error, Withdrawn):
        withdrawals.note(tables, connection, row, str(error), now)
    if row.link not in STARTS_CHILD:
        return set()
    return children.never_started(tables, connection, row, "rejected", str(error), now)
