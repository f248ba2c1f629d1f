"""Acts on one claimed outbox row. Each is fenced: once the claim has passed on, it matches nothing."""

import random
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Connection, Executable, bindparam, delete, insert, select, update

from relayer_sagas.storage.database import Database
from relayer_sagas.storage.records import Row
from relayer_sagas.storage.tables import Tables

_tokens = random.SystemRandom()  # an application may seed `random` the same in every process


def new_claim() -> int:
    return _tokens.getrandbits(63)


def store(database: Database, connection: Connection, row: Row, now: datetime, claimed_until: datetime | None) -> None:
    """Give an arrival its outbox row, claimed by the caller if `claimed_until` is given."""
    table = database.tables.outbox
    row.claim = new_claim() if claimed_until else None
    values = row.values() | {"created_at": now, "due_at": now, "starts": row.starts}
    values |= {"claim": row.claim, "claimed_until": claimed_until}
    row.seq = connection.execute(insert(table).returning(table.c.seq), values).scalar_one()


def drop(database: Database, connection: Connection, row: Row) -> None:
    """Take back a `store` of this same transaction."""
    table = database.tables.outbox
    connection.execute(delete(table).where(table.c.seq == row.seq))


def lock(database: Database, connection: Connection, row: Row) -> bool:
    table = database.tables.outbox
    locking = select(table.c.seq).where(*_fence(database.tables)).with_for_update()
    return connection.execute(locking, _claim(row)).first() is not None


def remove(database: Database, connection: Connection, row: Row) -> bool:
    return connection.execute(_remove(database.tables), _claim(row)).rowcount == 1


def extend(database: Database, connection: Connection, row: Row, until: datetime, **values: Any) -> bool:
    """Renew the claim under a new token, which shuts out another worker that took it over with the old one."""
    claim = new_claim()
    is_mine = _change(database, connection, row, claim=claim, claimed_until=until, **values)
    if is_mine:
        row.claim = claim
    return is_mine


def record_start(database: Database, connection: Connection, row: Row, until: datetime) -> bool:
    """Count a start that stays counted if the process dies. `row.starts` stays as claimed, for `release`."""
    return extend(database, connection, row, until, starts=(row.starts or 0) + 1)


def retry(database: Database, connection: Connection, row: Row, at: datetime, error: str) -> None:
    values = {"due_at": at, "attempts": row.attempts + 1, "last_error": error, "held_since": None}
    _change(database, connection, row, claim=None, claimed_until=None, starts=None, **values)


def hold(database: Database, connection: Connection, row: Row, since: datetime, recheck_at: datetime) -> None:
    """Set the row aside until its subject changes. It leaves its line, so that it holds nothing up."""
    values = {"due_at": recheck_at, "held_since": since, "subject": row.subject, "line": None}
    _change(database, connection, row, claim=None, claimed_until=None, starts=None, **values)


def release(database: Database, connection: Connection, rows: Sequence[Row]) -> None:
    """Give claims back at no cost."""
    table = database.tables.outbox
    releasing = update(table).where(*_fence(database.tables)).values(claim=None, claimed_until=None)
    connection.execute(releasing, [_claim(row) | {"starts": row.starts} for row in rows])


def _change(database: Database, connection: Connection, row: Row, **values: Any) -> bool:
    changing = update(database.tables.outbox).where(*_fence(database.tables))
    return connection.execute(changing, _claim(row) | values).rowcount == 1


def _claim(row: Row) -> dict[str, Any]:
    return {"row_seq": row.seq, "row_claim": row.claim}


@cache
def _fence(tables: Tables) -> tuple[ColumnElement[bool], ...]:
    return tables.outbox.c.seq == bindparam("row_seq"), tables.outbox.c.claim == bindparam("row_claim")


@cache
def _remove(tables: Tables) -> Executable:
    return delete(tables.outbox).where(*_fence(tables))
