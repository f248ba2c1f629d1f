"""Asking PostgreSQL about a connection that has gone quiet."""

from datetime import datetime

from sqlalchemy import Connection, text

_SAME_TRANSACTION = "FROM pg_stat_activity WHERE pid = :pid AND xact_start = :started"


def is_working(connection: Connection, backend: tuple[int, datetime]) -> bool:
    """Whether the server is running a statement for that transaction, or waiting on a lock for it."""
    query = text(f"SELECT state = 'active' {_SAME_TRANSACTION}")
    return bool(connection.scalar(query, {"pid": backend[0], "started": backend[1]}))


def terminate(connection: Connection, backend: tuple[int, datetime]) -> None:
    """End one of this worker's own transactions, which would hold its locks until the time limit."""
    query = text(f"SELECT pg_terminate_backend(pid) {_SAME_TRANSACTION}")
    connection.execute(query, {"pid": backend[0], "started": backend[1]})
