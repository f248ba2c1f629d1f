"""What a test must ask in other words on each database server."""

import time

from sqlalchemy import NullPool, create_engine, text

from tests.support.processes import wait_until


def execute(url, statement, **values):
    """On a connection of its own, which commits."""
    options = {"prepare_threshold": None} if "psycopg" in url else {}  # for PgBouncer
    with create_engine(url, poolclass=NullPool, connect_args=options).begin() as connection:
        result = connection.execute(text(statement), values)
        return result.all() if result.returns_rows else None


def await_lock_waiter(app):
    """Returns once a statement on the application's database waits for a lock."""
    if app.engine.dialect.name == "postgresql":
        waiting = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
        wait_until(lambda: app.scalars(waiting))
        return
    # InnoDB's own list is a cache, which is never refreshed while tests in other processes keep reading it.
    running = """SELECT concat(id, info) FROM information_schema.processlist
        WHERE db = DATABASE() AND info REGEXP '^(INSERT|UPDATE|DELETE)|(FOR UPDATE|SHARE MODE|FOR SHARE)$'"""

    def stays():
        before = set(app.scalars(running))
        time.sleep(0.1)
        return before & set(app.scalars(running))

    wait_until(stays)
