"""Asking PostgreSQL what its sessions are doing."""

from typing import Any

from sqlalchemy import Connection, text
from sqlalchemy import Row as Record

from relayer_sagas.storage.connection import Backend

_SAME_TRANSACTION = "FROM pg_stat_activity WHERE pid = :pid AND xact_start = :started"

# A snapshot holds back its own database; a transaction that has written holds back every snapshot on the server.
# Without pg_read_all_stats another role's xact_start is null, but its age in transactions is still shown.
_OLDEST_HOLDER = text("""
    SELECT * FROM (
        SELECT 'the session with process id ' || pid AS holder, statement_timestamp() - xact_start AS age,
            greatest(age(backend_xmin), age(backend_xid)) AS transactions
        FROM pg_stat_activity
        WHERE pid <> pg_backend_pid() AND coalesce(backend_type, '') <> 'autovacuum worker'
            AND (backend_xid IS NOT NULL
                OR backend_xmin IS NOT NULL AND coalesce(datname, current_database()) = current_database())
        UNION ALL
        SELECT 'the prepared transaction ' || gid, statement_timestamp() - prepared, age(transaction)
        FROM pg_prepared_xacts
        UNION ALL
        SELECT 'the replication slot ' || slot_name, NULL, age(xmin) FROM pg_replication_slots WHERE xmin IS NOT NULL
    ) AS holders ORDER BY transactions DESC, age DESC NULLS LAST LIMIT 1""")


def is_working(connection: Connection, backend: Backend) -> bool:
    """Whether the server is running a statement for that transaction, or waiting on a lock for it, or will not say."""
    connection.execute(text("SET LOCAL ROLE NONE"))  # a session belongs to its login, and another role may not see it
    query = text("SELECT state, xact_start = :started AS is_same FROM pg_stat_activity WHERE pid = :pid")
    record = connection.execute(query, {"pid": backend.pid, "started": backend.began}).first()
    if record is None:
        return False
    return record.state in (None, "disabled") or (bool(record.is_same) and not record.state.startswith("idle"))


def terminate(connection: Connection, backend: Backend) -> None:
    """End one of this worker's own transactions, which would hold its locks until the time limit."""
    query = text(f"SELECT pg_terminate_backend(pid) {_SAME_TRANSACTION}")
    connection.execute(query, {"pid": backend.pid, "started": backend.began})


def oldest_snapshot(connection: Connection) -> Record[Any] | None:
    return connection.execute(_OLDEST_HOLDER).first()
