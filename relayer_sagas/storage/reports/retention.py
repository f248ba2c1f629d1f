"""What keeps old rows around: the inbox's window, and transactions that hold back PostgreSQL's vacuum."""

from datetime import datetime
from typing import Any

from sqlalchemy import Connection, func, select, text
from sqlalchemy import Row as Record

from relayer_sagas.storage.database import Database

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


def oldest_holder(database: Database, connection: Connection) -> Record[Any] | None:
    """Whatever has kept dead rows from being removed for longest: `holder`, `age` and `transactions`."""
    return connection.execute(_OLDEST_HOLDER).first() if database.is_postgres else None


def count_expired(database: Database, connection: Connection, before: datetime) -> int:
    inbox = database.tables.inbox
    expired = (inbox.c.received_at < before, inbox.c.pending.is_(None))
    return connection.execute(select(func.count()).where(*expired)).scalar_one()
