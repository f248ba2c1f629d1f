"""The database's side of a benchmark: filling its tables, and measuring what a run costs it."""

import os
from pathlib import Path

import psycopg
from sqlalchemy import NullPool, create_engine

from tests.benchmarks.workload import is_postgres, libpq

# Negative keys, so that these stay apart from the run's own sagas.
BALLAST = (
    """INSERT INTO orders (id, steps, saga_status) SELECT -n, 4, 'completed' FROM generate_series(1, %(rows)s) AS n""",
    """INSERT INTO relayer_inbox (message_id, scope, consumer, received_at)
       SELECT gen_random_uuid(), md5('steps'), 'steps', now() FROM generate_series(1, %(rows)s)""",
    """INSERT INTO relayer_outbox (consumer, message_id, type, body, version, source, key, subject, timeout,
           created_at, due_at)
       SELECT 'steps', gen_random_uuid(), 'step', '{"order_id": -1}', 1, 'relayer', -n, E'orders\\t\\t' || -n, 'later',
           now(), now() + interval '30 days' + n * interval '1 second' FROM generate_series(1, %(rows)s) AS n""",
    """INSERT INTO relayer_timeouts SELECT subject, timeout, message_id FROM relayer_outbox LIMIT %(rows)s""",
)


def add_ballast(url, rows):
    if rows and not is_postgres(url):
        _add_to_mysql(url, rows)
    elif rows:
        with psycopg.connect(libpq(url), autocommit=True) as connection:
            for statement in BALLAST:
                connection.execute(statement, {"rows": rows})
            connection.execute("VACUUM ANALYZE")
            connection.execute("CHECKPOINT")


def _add_to_mysql(url, rows):
    """As `BALLAST`, with history and dead letters too."""
    digits = "(" + " UNION ALL ".join(f"SELECT {digit} AS d" for digit in range(10)) + ")"
    places = range(len(str(rows - 1)))
    number = " + ".join(f"p{place}.d * {10**place}" for place in places)
    envelope, saga = "consumer, message_id, type, body, version, source, subject", "concat('orders\t\t-', n)"
    each = f"SELECT 'steps', concat('ballast ', n), 'step', '{{}}', 1, 'relayer', {saga}"
    statements = (
        "CREATE TEMPORARY TABLE numbers (n int PRIMARY KEY)",
        f"INSERT INTO numbers SELECT 1 + {number} AS n FROM {', '.join(f'{digits} AS p{p}' for p in places)} "
        f"HAVING n <= {rows} ORDER BY n",
        "INSERT INTO orders (id, steps, saga_status) SELECT -n, 4, 'completed' FROM numbers",
        """INSERT INTO relayer_inbox (message_id, scope, consumer, received_at)
           SELECT concat('0', n), 'steps', 'steps', utc_timestamp() FROM numbers""",
        f"""INSERT INTO relayer_outbox ({envelope}, timeout, created_at, due_at)
            {each}, 'later', utc_timestamp(), utc_timestamp() + INTERVAL 30 DAY + INTERVAL n SECOND FROM numbers""",
        "INSERT INTO relayer_timeouts SELECT subject, timeout, message_id FROM relayer_outbox",
        f"""INSERT INTO relayer_history ({envelope}, role, outcome, status, sent, recorded_at)
            {each}, 'message', 'applied', 'active', '[]', utc_timestamp() FROM numbers""",
        f"""INSERT INTO relayer_dead_letters ({envelope}, seq, created_at, failed_at, attempts, error_type, error)
            {each}, -n, utc_timestamp(), utc_timestamp(), 1, 'Error', 'Error' FROM numbers""",
    )
    with create_engine(url, poolclass=NullPool).begin() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)


class Cost:
    """WAL written, and CPU used by a PostgreSQL on this machine, while it is open. Both count the whole server."""

    def __init__(self, url):
        self._url = libpq(url) if is_postgres(url) else None

    def __enter__(self):
        self._before = self._url and self._read()
        return self

    def __exit__(self, *_):
        self._after = self._url and self._read()

    def each(self, steps):
        if not self._url:
            return {}
        wal, cpu = (after - before for before, after in zip(self._before, self._after, strict=True))
        return {"wal_bytes": round(wal / steps), "server_cpu_us": round(cpu / steps * 1e6)}

    def _read(self):
        with psycopg.connect(self._url) as connection:
            wal, pid = connection.execute("SELECT pg_current_wal_lsn() - '0/0', pg_backend_pid()").fetchone()
            return int(wal), _server_cpu(pid)


def _server_cpu(backend):
    """Seconds used by the backend's parent and all its children, living or ended; 0 if they are not on this machine."""
    stats = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            stats[path.parent.name] = path.read_text().rpartition(")")[2].split()
        except OSError:
            continue
    postmaster = stats[str(backend)][1] if str(backend) in stats else None
    ticks = sum(sum(map(int, stat[11:15])) for pid, stat in stats.items() if postmaster in (pid, stat[1]))
    return ticks / os.sysconf("SC_CLK_TCK")
