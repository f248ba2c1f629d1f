"""A step of compensation finds the next in a few rows, whatever the database's statistics say."""

import pytest
from sqlalchemy import text

from relayer_sagas import Envelope, Relayer
from relayer_sagas.storage.state import history
from tests.delivery.accounts import Act, Ledger
from tests.support.internals import database_of

ROWS_READ = text("SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'relayer_history'")
COPY_FIRST = """
    WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 10000)
    INSERT INTO relayer_history (message_id, type, body, version, source, consumer, subject, role, outcome, status,
        sent, recorded_at)
    SELECT n, type, body, version, source, consumer, {subject}, role, outcome, status, sent, recorded_at
    FROM relayer_history, numbers WHERE seq = 1 ORDER BY n"""
LONG_SAGA = COPY_FIRST.format(subject="subject")
SHORT_SAGAS = COPY_FIRST.format(subject="subject || (n / 4)")
ANALYZE = "ANALYZE relayer_history"
TABLES = {
    "no statistics": [LONG_SAGA],
    "statistics of short sagas": [SHORT_SAGAS, ANALYZE, LONG_SAGA],
    "statistics of the long saga": [LONG_SAGA, ANALYZE, SHORT_SAGAS],
}


@pytest.fixture
def ledger(url):
    app = Relayer(url)
    pipeline = app.consumer("ledger").saga(Ledger()).build()
    app.create_tables()
    pipeline.deliver(Envelope.of(Act(account=1)))
    yield app
    app.close()


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.not_on_mysql("it counts rows by other means")
def test_the_next_entry_to_undo_is_found_without_reading_the_rest(ledger, table):
    database, found, ticks = database_of(ledger), [], []
    is_postgres = ledger.engine.name == "postgresql"
    with ledger.engine.begin() as connection:
        for statement in TABLES[table]:
            connection.execute(text(statement))
        subject = connection.scalar(text("SELECT subject FROM relayer_history WHERE seq = 1"))
        before = connection.scalar(
            text("SELECT seq FROM relayer_history WHERE message_id = '5001' AND subject = :s"), {"s": subject}
        )
        if is_postgres:
            start = connection.scalar(ROWS_READ)
        else:
            connection.connection.driver_connection.set_progress_handler(lambda: ticks.append(None), 100)
        for _ in range(20):  # enough for the driver to prepare the statement, and the server to settle on a plan
            query = history.newest_undoable(database.tables, database.dialect.history_before)
            entry = history.newest(connection, query, subject, before)
            before = entry.seq
            found.append(int(entry.envelope.id))
        assert found == list(range(5000, 4980, -1))
        assert (connection.scalar(ROWS_READ) - start if is_postgres else len(ticks)) < 100
