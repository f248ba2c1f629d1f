"""One key's backlog must not cost other keys anything. Cost is counted in rows that PostgreSQL read, not in time."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from sqlalchemy import event

from relayer_sagas import Envelope
from tests.delivery.ordering.ledger import failing_on, posted, posts, serve
from tests.sagas.trips import SECOND, Clock, no_retry
from tests.support.apps import Event, SyncApp

BACKLOG = 100_000
# As if each had been sent in a transaction of its own, so that all are due.
PILE_UP = f"""
INSERT INTO relayer_outbox (consumer, message_id, type, body, version, source, key, line, created_at, due_at)
SELECT consumer, 'copy ' || n, type, body, version, source, key, line, created_at, created_at
FROM (SELECT * FROM relayer_outbox ORDER BY seq DESC LIMIT 1) AS last, generate_series(1, {BACKLOG}) AS n
"""
ROWS_READ = """
SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'relayer_outbox'
"""

pytestmark = pytest.mark.direct_connection


@contextmanager
def counting_reads(app):
    counts = []

    def read(connection):
        return connection.connection.driver_connection.execute(ROWS_READ).fetchone()[0]

    # The server's counter includes earlier transactions until it next reports them, so only differences count.
    def before(connection, *statement):
        connection.info["rows_read"] = read(connection)

    def after(connection, *statement):
        counts.append(read(connection) - connection.info["rows_read"])

    event.listen(app.engine, "before_cursor_execute", before)
    event.listen(app.engine, "after_cursor_execute", after)
    yield counts
    event.remove(app.engine, "before_cursor_execute", before)
    event.remove(app.engine, "after_cursor_execute", after)


def rows_read_for_others(app, ledger, clock, prefix):
    """Twenty keys, enough for the server to settle on a generic plan, with sends and arrivals."""
    with counting_reads(app) as counts:
        for key in range(20):
            app.post(*posts(f"{prefix} {key}", 1, 2))
            ledger.deliver(Envelope.of(*posts(f"{prefix} {key}", 3)))
            clock.advance(app, SECOND / 4)
    assert all(posted(app)[f"{prefix} {key}"] == [1, 2, 3] for key in range(20))
    return sum(counts)


@pytest.fixture
def app(postgres_url):
    app = SyncApp(postgres_url)
    yield app
    app.close()


def test_a_backlog_behind_a_dead_letter_is_not_read_to_serve_other_keys(app, clock):
    ledger = serve(app, failing_on({("hot", 1)}), no_retry)
    app.post(*posts("hot", 1, 2))
    app.execute(PILE_UP)
    assert app.run_until_idle() == 1

    assert 0 < rows_read_for_others(app, ledger, clock, "before statistics") < BACKLOG / 20
    app.execute("ANALYZE relayer_outbox")
    assert 0 < rows_read_for_others(app, ledger, clock, "after statistics") < BACKLOG / 20


def test_a_backlog_behind_a_slow_handler_is_not_read_to_serve_other_keys(app, clock, postgres_url):
    running, measured = Event(), Event()

    def pause(post, ctx):
        running.set()
        measured.wait(100)
        raise ConnectionError

    slow = Clock().drive(SyncApp(postgres_url))
    serve(slow, pause, no_retry)
    ledger = serve(app)
    app.post(*posts("hot", 1))
    with ThreadPoolExecutor() as pool:
        work = pool.submit(slow.run_until_idle)
        try:
            running.wait()
            app.post(*posts("hot", 2))
            app.execute(PILE_UP)
            assert app.run_until_idle() == 0
            app.execute("ANALYZE relayer_outbox")
            assert 0 < rows_read_for_others(app, ledger, clock, "cold") < BACKLOG / 20
        finally:
            measured.set()
        work.result()
    slow.close()
