"""Acts on one claimed outbox row. Each is fenced: once the claim has passed on, it matches nothing."""

import random
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Connection, Executable, bindparam, delete, func, insert, or_, select, update

from relayer_sagas.messages.encryption import Cipher
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.storage.queue import pauses
from relayer_sagas.storage.records import QueuedMessage
from relayer_sagas.storage.tables import Tables

_PROBE_BYTES = 2**18
_UNCLAIMED: dict[str, Any] = dict.fromkeys(("claim", "claimed_until", "is_running"))
_PUT_BACK = _UNCLAIMED | dict.fromkeys(("starts", "lane", "deferred_since"))
_tokens = random.SystemRandom()  # an application may seed `random` the same in every process


def new_claim() -> int:
    return _tokens.getrandbits(63)


def store(
    tables: Tables,
    connection: Connection,
    row: QueuedMessage,
    cipher: Cipher,
    now: datetime,
    claimed_until: datetime | None,
) -> None:
    """Give an arrival its outbox row, claimed by the caller if `claimed_until` is given."""
    table = tables.outbox
    row.claim = new_claim() if claimed_until else None
    values = row.values(cipher) | {"created_at": now, "due_at": now, "starts": row.starts}
    values |= {"claim": row.claim, "claimed_until": claimed_until}
    row.seq = connection.execute(insert(table), values).inserted_primary_key[0]  # type: ignore[index]


def drop(tables: Tables, connection: Connection, row: QueuedMessage) -> None:
    """Take back a `store` of this same transaction."""
    table = tables.outbox
    connection.execute(delete(table).where(table.c.seq == row.seq))


def lock(tables: Tables, connection: Connection, row: QueuedMessage) -> bool:
    table = tables.outbox
    locking = select(table.c.seq).where(*_fence(tables)).with_for_update()
    return connection.execute(locking, _claim(row)).first() is not None


def remove(tables: Tables, connection: Connection, row: QueuedMessage, *, unless_paused: bool = False) -> bool:
    return connection.execute(_remove(tables, unless_paused), _claim(row)).rowcount == 1


def extend(
    tables: Tables,
    connection: Connection,
    row: QueuedMessage,
    until: datetime,
    *,
    unless_paused: bool = False,
    **values: Any,
) -> bool:
    """Renew the claim under a new token, which shuts out another worker that took it over with the old one."""
    claim = new_claim()
    extending = _extend(tables, unless_paused)
    values |= {"claim": claim, "claimed_until": until, "taken_until": row.taken_until}
    is_mine = connection.execute(extending, _claim(row) | values).rowcount == 1
    if is_mine:
        row.claim, row.taken_until = claim, None
    return is_mine


def prolong(tables: Tables, connection: Connection, seq: int | None, claim: int | None, until: datetime) -> None:
    """Renew a claim under its own token, unless its row is locked, which keeps others away too."""
    table, fence = tables.outbox, {"row_seq": seq, "row_claim": claim}
    if connection.scalar(select(table.c.seq).where(*_fence(tables)).with_for_update(skip_locked=True), fence):
        connection.execute(update(table).where(*_fence(tables)), fence | {"claimed_until": until})


def try_writing(tables: Tables, connection: Connection) -> None:
    """Store a row and take it back. It needs new pages, so a full disk refuses it as a read-only server does."""
    row = QueuedMessage(Envelope(id="probe", type="relayer.probe", body=_tokens.randbytes(_PROBE_BYTES)), "")
    store(tables, connection, row, Cipher(), datetime.now(UTC), None)
    drop(tables, connection, row)


def record_start(tables: Tables, connection: Connection, row: QueuedMessage, until: datetime) -> bool:
    """Count a start that stays counted if the process dies. `row.starts` stays as claimed, for `release`."""
    return extend(tables, connection, row, until, starts=(row.starts or 0) + 1)


def mark_step(tables: Tables, connection: Connection, row: QueuedMessage, step: str) -> None:
    _change(tables, connection, row, step=step)
    row.step = step


def retry(tables: Tables, connection: Connection, row: QueuedMessage, at: datetime, error: str) -> None:
    values = {"due_at": at, "attempts": row.attempts + 1, "last_error": error, "held_since": None}
    _change(tables, connection, row, **_PUT_BACK | values)


def defer(tables: Tables, connection: Connection, row: QueuedMessage, since: datetime, at: datetime) -> None:
    """It keeps its place in its order group, and no change of its saga wakes it."""
    values = {"due_at": at, "deferred_since": since, "held_since": None, **_unfailed(row)}
    _change(tables, connection, row, **_PUT_BACK | values)


def leave(tables: Tables, connection: Connection, row: QueuedMessage, at: datetime, error: str) -> None:
    """For another worker, at no cost. It keeps its place in its order group."""
    values = {"due_at": at, "last_error": error, "lane": None, "starts": row.starts}
    _change(tables, connection, row, **_UNCLAIMED | values)


def bring_forward(tables: Tables, connection: Connection, seqs: Sequence[int | None], now: datetime) -> None:
    """Make these unclaimed rows due."""
    table = tables.outbox
    early = update(table).where(table.c.seq == bindparam("row_seq"), table.c.claim.is_(None), table.c.due_at > now)
    connection.execute(early.values(due_at=now), [{"row_seq": seq} for seq in seqs])


def hold(tables: Tables, connection: Connection, row: QueuedMessage, since: datetime, recheck_at: datetime) -> None:
    """Set the row aside until its saga changes. It leaves its order group, so that it holds nothing up."""
    values = {"due_at": recheck_at, "held_since": since, "subject": row.saga_id, "line": None, **_unfailed(row)}
    _change(tables, connection, row, **_PUT_BACK | values)


def release(tables: Tables, connection: Connection, rows: Sequence[QueuedMessage]) -> None:
    """Give claims back at no cost."""
    table = tables.outbox
    releasing = update(table).where(*_fence(tables), _is_unrenewed(tables)).values(_UNCLAIMED)
    rows = sorted(rows, key=lambda row: row.seq or 0)  # as a claim locks them
    connection.execute(
        releasing, [_claim(row) | {"starts": row.starts, "taken_until": row.taken_until} for row in rows]
    )


def set_aside(tables: Tables, connection: Connection, row: QueuedMessage, lane: str) -> None:
    """Give a claim back at no cost, and have the row wait in a lane."""
    table = tables.outbox
    waiting = {"ready_at": func.coalesce(table.c.due_at, table.c.ready_at), "due_at": None, "lane": lane}
    changes = waiting | _UNCLAIMED | {"starts": row.starts}
    connection.execute(update(table).where(*_fence(tables)).ordered_values(*changes.items()), _claim(row))


def _unfailed(row: QueuedMessage) -> dict[str, Any]:
    """Forgets the error of `leave`."""
    return {} if row.attempts else {"last_error": None}


def _change(tables: Tables, connection: Connection, row: QueuedMessage, **values: Any) -> bool:
    changing = update(tables.outbox).where(*_fence(tables))
    return connection.execute(changing, _claim(row) | values).rowcount == 1


def _is_unrenewed(tables: Tables) -> ColumnElement[bool]:
    """A takeover is void if the worker that it was taken from has renewed the claim since, and so is alive."""
    until = tables.outbox.c.claimed_until
    return or_(until.is_(None), until == func.coalesce(bindparam("taken_until", type_=until.type), until))


def _claim(row: QueuedMessage) -> dict[str, Any]:
    return {"row_seq": row.seq, "row_claim": row.claim}


@cache
def _fence(tables: Tables) -> tuple[ColumnElement[bool], ...]:
    return tables.outbox.c.seq == bindparam("row_seq"), tables.outbox.c.claim == bindparam("row_claim")


@cache
def _remove(tables: Tables, unless_paused: bool) -> Executable:
    return delete(tables.outbox).where(*_fence(tables), *_unless(tables, unless_paused))


@cache
def _extend(tables: Tables, unless_paused: bool) -> Executable:
    return update(tables.outbox).where(*_fence(tables), _is_unrenewed(tables), *_unless(tables, unless_paused))


def _unless(tables: Tables, is_paused: bool) -> list[ColumnElement[bool]]:
    return [pauses.lacks(tables, tables.outbox.c.consumer)] if is_paused else []
