"""Asking to be notified when a saga changes. A request expires, so a process that dies leaves nothing for long."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, delete, insert, select
from sqlalchemy.orm import Mapper

from relayer_sagas.storage.records import Identity
from relayer_sagas.storage.state import states
from relayer_sagas.storage.tables import Tables


def add(tables: Tables, connection: Connection, channel: str, saga_ids: Collection[str], until: datetime) -> None:
    rows = [{"subject": saga_id, "channel": channel, "expires_at": until} for saga_id in saga_ids]
    if rows:
        connection.execute(insert(tables.waiters), rows)


def remove(tables: Tables, connection: Connection, channel: str, saga_ids: Collection[str]) -> None:
    table = tables.waiters
    if saga_ids:
        connection.execute(delete(table).where(table.c.channel == channel, table.c.subject.in_(saga_ids)))


def clear(tables: Tables, connection: Connection, channel: str, now: datetime) -> None:
    """This channel's requests, and all that have expired."""
    table = tables.waiters
    connection.execute(delete(table).where((table.c.channel == channel) | (table.c.expires_at < now)))


def versions(connection: Connection, mapper: Mapper[Any], identities: Sequence[Identity]) -> dict[Identity, Any]:
    base = mapper.base_mapper
    query = select(base.version_id_col, *base.primary_key).where(states.among(base, identities))  # type: ignore[arg-type]
    return {tuple(key): version for version, *key in connection.execute(query)}
