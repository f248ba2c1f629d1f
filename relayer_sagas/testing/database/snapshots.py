"""Copying out every row of a throwaway database, and putting a copy back. Unchanged tables share one copy."""

import json
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, text

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.storage.records import QueuedMessage, read_queued
from relayer_sagas.storage.slot import ConnectionSlot
from relayer_sagas.storage.urls import kind_of
from relayer_sagas.testing.database.scratch import Waiting

Rows = tuple[tuple[Any, ...], ...]
Snapshot = dict[str, Rows]  # by table; the library's go by their bare names

SEQUENCES = "sqlite_sequence"  # rows of a name and a position, on PostgreSQL too

_OUTBOX = "relayer_outbox"
_CLAIM = 1
_MOST_ROWS_KEPT = 10_000
_RESTORES_BETWEEN_VACUUMS = 100


def _moment(text: str) -> datetime:
    moment = datetime.fromisoformat(text)
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("version", "seq", "attempts", "claim", "starts", "priority"), int),
    **dict.fromkeys(("created_at", "due_at", "held_since", "deferred_since"), _moment),
}


class Snapshots(ABC):
    """Made once the tables exist. After any write, `take` must come before the next `restore`."""

    def __init__(self) -> None:
        self.columns: dict[str, list[str]] = {}
        self._current: Snapshot = {}
        self._waiting: dict[tuple[Any, ...], Waiting] = {}

    def take(self) -> Snapshot:
        before = self._current
        self._current = {name: before[name] if before.get(name) == rows else rows for name, rows in self._read()}
        return self._current

    def restore(self, snapshot: Snapshot) -> None:
        if changed := [name for name, rows in snapshot.items() if rows != self._current[name]]:
            self._write(snapshot, changed)
        self._current = snapshot

    def waiting(self, snapshot: Snapshot) -> list[Waiting]:
        """Its outbox, in the order of sending."""
        known = self._waiting
        if len(known) > _MOST_ROWS_KEPT:
            known.clear()
        for values in snapshot[_OUTBOX]:
            if values not in known:
                record = dict(zip(self.columns[_OUTBOX], values, strict=True))
                record |= {name: read(record[name]) for name, read in _READERS.items() if record[name] is not None}
                row = read_queued(record)
                known[values] = Waiting(row, record["created_at"], record["due_at"])
        return sorted((known[values] for values in snapshot[_OUTBOX]), key=lambda each: each.row.seq or 0)

    def restore_claiming(self, snapshot: Snapshot, row: QueuedMessage) -> QueuedMessage:
        """Restore it with one outbox row claimed, due or not. That saves a transaction at every step of a search."""
        seq, claim = (self.columns[_OUTBOX].index(name) for name in ("seq", "claim"))
        outbox = (
            (*values[:claim], _CLAIM, *values[claim + 1 :]) if int(values[seq]) == row.seq else values
            for values in snapshot[_OUTBOX]
        )
        self.restore(snapshot | {_OUTBOX: tuple(outbox)})
        return replace(row, claim=_CLAIM)

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _read(self) -> list[tuple[str, Rows]]: ...

    @abstractmethod
    def _write(self, snapshot: Snapshot, changed: list[str]) -> None: ...


def snapshots_of(slot: ConnectionSlot) -> Snapshots:
    url = slot.database.url
    if kind_of(url) == "mysql":
        raise ConfigurationError(
            "The explorer cannot put a MySQL database back as it was. Leave url= out, and it explores on SQLite."
        )
    return _SqliteSnapshots(url.database or "") if url.get_backend_name() == "sqlite" else _PostgresSnapshots(slot)


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class _SqliteSnapshots(Snapshots):
    """On a connection of its own, which enforces no foreign keys and is blocking under asyncio too."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._connection = connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        connection.execute("PRAGMA synchronous = OFF")
        connection.execute("PRAGMA foreign_keys = OFF")
        self._triggers = connection.execute("SELECT name, sql FROM sqlite_master WHERE type = 'trigger'").fetchall()
        self._selects, self._inserts, self._version = {}, {}, None
        stored = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
        for (name,) in connection.execute(stored).fetchall():
            found = connection.execute("SELECT name FROM pragma_table_xinfo(?) WHERE hidden = 0", (name,))
            names = self.columns[name] = [column for (column,) in found]
            listed = ", ".join(map(_quoted, names))
            self._selects[name] = f"SELECT {listed} FROM {_quoted(name)} NOT INDEXED"
            self._inserts[name] = f"INSERT INTO {_quoted(name)} ({listed}) VALUES ({', '.join('?' * len(names))})"
        self._which_are_filled = "VALUES " + ", ".join(f"(EXISTS ({sql}))" for sql in self._selects.values())

    def close(self) -> None:
        self._connection.close()

    def _read(self) -> list[tuple[str, Rows]]:
        execute = self._connection.execute
        execute("BEGIN")
        with self._connection:
            before, self._version = self._version, execute("PRAGMA data_version").fetchone()
            if before == self._version:  # no other connection has committed
                return list(self._current.items())
            filled = execute(self._which_are_filled).fetchall()
            selects = zip(self._selects.items(), filled, strict=True)
            return [(name, tuple(execute(sql)) if has_rows else ()) for (name, sql), (has_rows,) in selects]

    def _write(self, snapshot: Snapshot, changed: list[str]) -> None:
        connection = self._connection
        connection.execute("BEGIN IMMEDIATE")
        with connection:
            for name, _ in self._triggers:
                connection.execute(f"DROP TRIGGER {_quoted(name)}")
            # Inserts move the sequences, so those come last.
            for name in (*(name for name in changed if name != SEQUENCES), SEQUENCES):
                connection.execute(f"DELETE FROM {_quoted(name)}")
                connection.executemany(self._inserts[name], snapshot[name])
            for _, sql in self._triggers:
                connection.execute(sql)


_TABLES = text("""
    SELECT c.relname, CAST(CAST(c.oid AS regclass) AS text),
        array_agg(CAST(a.attname AS text) ORDER BY a.attnum),
        array_agg(format_type(a.atttypid, a.atttypmod) ORDER BY a.attnum),
        EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal)
    FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace JOIN pg_attribute AS a ON a.attrelid = c.oid
    WHERE c.relkind = 'r' AND n.nspname <> 'information_schema' AND NOT starts_with(n.nspname, 'pg_')
        AND a.attnum > 0 AND NOT a.attisdropped AND a.attgenerated = ''
    GROUP BY c.oid, c.relname ORDER BY c.oid""")
_SEQUENCES = """SELECT json_build_array(quote_ident(schemaname) || '.' || quote_ident(sequencename),
    coalesce(last_value, start_value), last_value IS NOT NULL) FROM pg_sequences ORDER BY schemaname, sequencename"""
_SET_SEQUENCES = text("""
    SELECT setval(CAST(value ->> 0 AS regclass), CAST(value ->> 1 AS bigint), CAST(value ->> 2 AS boolean))
    FROM json_array_elements(CAST(CAST(:rows AS text) AS json))""")


def _unbound(sql: str) -> str:
    """A colon in a name must not be read as a parameter."""
    return sql.replace(":", "\\:")


class _PostgresSnapshots(Snapshots):
    """Values are kept as text, or as bytes. One statement serves all tables, so that foreign keys hold at its end."""

    def __init__(self, slot: ConnectionSlot) -> None:
        super().__init__()
        self._slot, self._restores = slot, 0
        self._binary: dict[str, list[bool]] = {}
        self._triggered = []
        selects, deletes, inserts = [], [], []
        with slot.transaction() as connection:
            tables = connection.execute(_TABLES).all()
        for index, (bare, table, names, types, has_triggers) in enumerate(tables):
            name = bare if bare.startswith("relayer_") and bare not in self.columns else table
            self.columns[name], self._binary[name] = names, [each == "bytea" for each in types]
            if has_triggers:
                self._triggered.append(_unbound(table))
            as_text = ", ".join(f"CAST({_quoted(column)} AS text)" for column in names)
            selects.append(f"array_to_json(ARRAY(SELECT to_json(ARRAY[{as_text}]) FROM ONLY {table}))")
            deletes.append(f"t{index} AS (DELETE FROM ONLY {table})")
            values = ", ".join(f"CAST(value ->> {position} AS {each})" for position, each in enumerate(types))
            inserts.append(
                f"t{index} AS (INSERT INTO {table} ({', '.join(map(_quoted, names))}) OVERRIDING SYSTEM VALUE "
                f"SELECT {values} FROM given, json_array_elements(tables -> {index}))"
            )
        selects.append(f"array_to_json(ARRAY({_SEQUENCES}))")
        self._select = text(_unbound(f"SELECT CAST(to_json(ARRAY[{', '.join(selects)}]) AS text)"))
        self._delete = text(_unbound(f"WITH {', '.join(deletes)} SELECT 1"))
        given = "given AS MATERIALIZED (SELECT CAST(CAST(:tables AS text) AS json) AS tables)"
        self._insert = text(f"WITH {given}, {_unbound(', '.join(inserts))} SELECT 1")

    def close(self) -> None:
        pass

    def _read(self) -> list[tuple[str, Rows]]:
        with self._slot.transaction() as connection:
            *tables, sequences = json.loads(connection.execute(self._select).scalar_one())
        found: list[tuple[str, Rows]] = [
            (name, tuple(tuple(map(_value, row, binary)) for row in rows))
            for (name, binary), rows in zip(self._binary.items(), tables, strict=True)
        ]
        return [*found, (SEQUENCES, tuple(map(tuple, sequences)))]

    def _write(self, snapshot: Snapshot, changed: list[str]) -> None:
        tables = json.dumps([snapshot[name] for name in self._binary], default=lambda value: f"\\x{value.hex()}")
        with self._slot.transaction() as connection:
            connection.execute(text("SET CONSTRAINTS ALL IMMEDIATE"))
            self._switch_triggers(connection, "DISABLE")
            connection.execute(self._delete)
            connection.execute(self._insert, {"tables": tables})
            connection.execute(_SET_SEQUENCES, {"rows": json.dumps(snapshot[SEQUENCES])})
            self._switch_triggers(connection, "ENABLE")
        self._restores += 1
        if self._restores % _RESTORES_BETWEEN_VACUUMS == 0:
            with self._slot.database.engine.connect() as side:
                side.execution_options(isolation_level="AUTOCOMMIT").exec_driver_sql("VACUUM")

    def _switch_triggers(self, connection: Connection, verb: str) -> None:
        for table in self._triggered:
            connection.execute(text(f"ALTER TABLE {table} {verb} TRIGGER USER"))


def _value(given: str | None, is_binary: bool) -> str | bytes | None:
    return bytes.fromhex(given[2:]) if is_binary and given is not None else given
