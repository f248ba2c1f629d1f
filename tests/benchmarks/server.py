"""The database's side of a benchmark: filling its tables, and measuring what a run costs it."""

import os
from pathlib import Path

import psycopg

from tests.benchmarks.workload import libpq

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
    if rows:
        with psycopg.connect(libpq(url), autocommit=True) as connection:
            for statement in BALLAST:
                connection.execute(statement, {"rows": rows})
            connection.execute("VACUUM ANALYZE")
            connection.execute("CHECKPOINT")


class Cost:
    """WAL written, and CPU used by a server on this machine, while it is open. Both count the whole server."""

    def __init__(self, url):
        self._url = libpq(url)

    def __enter__(self):
        self._before = self._read()
        return self

    def __exit__(self, *_):
        self._after = self._read()

    def each(self, steps):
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
