"""Reading large bodies apart from their claim, which holds locks, and only when there is room for them in memory."""

from collections.abc import Sequence

from sqlalchemy import select

from relayer_sagas.storage.connection import Transactions
from relayer_sagas.storage.records import QueuedMessage, read_envelope
from relayer_sagas.storage.tables import Tables


def load(tables: Tables, slot: Transactions, rows: Sequence[QueuedMessage], largest: float) -> list[QueuedMessage]:
    """Complete the rows of up to that size. Returns them all, but for any that was found to have left the outbox."""
    wanted = {row.seq: row for row in rows if not row.has_body and row.size <= largest}
    if wanted:
        outbox = tables.outbox
        with slot.transaction(write=False) as connection:
            records = connection.execute(select(outbox).where(outbox.c.seq.in_(list(wanted)))).all()
        for record in records:
            row = wanted.pop(record.seq)
            row.envelope, row.has_body = read_envelope(record._mapping), True
    return [row for row in rows if row.seq not in wanted]
