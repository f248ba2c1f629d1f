"""Ending a transaction whose worker has frozen or vanished, and so freeing its locks.

The server does it, but only between two exchanges: any message stops its timer, and only a Sync starts it again. A
client may fall silent before that Sync, and psycopg's `executemany` sends a Flush after it. So each transaction also
shows its limit as a shared advisory lock, and the other workers end those that the server would wait on for ever.
"""

from sqlalchemy import Connection, text

_WRITING = "10000"
_READING = "60s"  # it holds no row, and an operator's command may decode a page of rows between two statements
_MARK = 0x72656C79  # the first half of the lock's key; the second is the limit


def against_silence(milliseconds: str) -> str:
    """Columns for a SELECT. The second covers a server that is stuck sending; other systems log that they lack it."""
    return f"""set_config('idle_in_transaction_session_timeout', {milliseconds}, true),
        CASE WHEN strpos(version(), 'linux') > 0 THEN set_config('tcp_user_timeout', {milliseconds}, true) END,
        pg_try_advisory_xact_lock_shared({_MARK}, CAST(CAST({milliseconds} AS text) AS integer))"""


OF_WRITING = against_silence(f"'{_WRITING}'")
_BOUND_WRITING = text(f"SELECT {OF_WRITING}")
_BOUND_READING = text(f"SET LOCAL idle_in_transaction_session_timeout = '{_READING}'")  # it takes no snapshot
_END_SILENT = text(f"""
    SELECT count(*) FILTER (WHERE pg_terminate_backend(pid)) FROM pg_stat_activity AS other
    WHERE datname = current_database() AND usename = session_user AND wait_event = 'ClientRead'
        AND xact_start IS NOT NULL AND state_change < statement_timestamp() - interval '1 ms' * (
            SELECT 1000 + max(CAST(objid AS bigint)) FROM pg_locks
            WHERE pid = other.pid AND locktype = 'advisory' AND classid = {_MARK} AND objsubid = 2)""")


def end_silent(connection: Connection) -> int:
    connection.execute(text("SET LOCAL ROLE NONE"))  # a session belongs to its login
    count: int = connection.execute(_END_SILENT).scalar_one()
    return count


def bound(connection: Connection, *, write: bool) -> None:
    connection.execute(_BOUND_WRITING if write else _BOUND_READING)
