"""The fault tools do what the tests that rely on them assume."""

import psycopg
import pytest

from tests.support.postgres import ScratchDatabase, connect
from tests.support.proxy import Proxy


def test_a_reset_database_is_empty_and_closed_to_its_last_user(postgres_server):
    database = ScratchDatabase(postgres_server)
    try:
        old_url = database.url
        with connect(old_url) as leftover:
            leftover.execute("CREATE SCHEMA other; CREATE TABLE other.a (); CREATE TABLE b ()")
            leftover.execute("BEGIN; LOCK b")
            database.reset()
            leftover.close()
        with connect(database.url) as connection:
            assert connection.execute("SELECT count(*) FROM pg_stat_user_tables").fetchone() == (0,)
        with pytest.raises(psycopg.OperationalError):
            connect(old_url)
    finally:
        database.close()


@pytest.mark.parametrize("prepare_threshold", [None, 0])
def test_a_commit_whose_reply_is_lost_has_committed(direct_postgres_url, prepare_threshold):
    with Proxy(direct_postgres_url) as proxy, connect(direct_postgres_url) as observer:
        observer.execute("CREATE TABLE marks (n int)")
        connection = connect(proxy.url, prepare_threshold=prepare_threshold)
        lost = proxy.lose_commit_reply(after="marks")
        for statement in ("BEGIN", "SELECT 1", "COMMIT", "BEGIN", "INSERT INTO marks VALUES (1)"):
            connection.execute(statement)
        with pytest.raises(psycopg.OperationalError):
            connection.execute("COMMIT")
        assert lost.wait(5)
        assert observer.execute("SELECT n FROM marks").fetchall() == [(1,)]


def test_the_proxy_counts_round_trips_and_makes_outages(direct_postgres_url):
    with Proxy(direct_postgres_url) as proxy:
        connection = connect(proxy.url)
        before = proxy.round_trips
        for _ in range(3):
            connection.execute("SELECT 1")
        assert proxy.round_trips - before == 3
        proxy.refuse()
        proxy.cut()
        with pytest.raises(psycopg.OperationalError):
            connection.execute("SELECT 1")
        with pytest.raises(psycopg.OperationalError):
            connect(proxy.url)
        proxy.accept()
        connect(proxy.url).close()


def test_a_promoted_standby_has_every_commit(own_postgres):
    with own_postgres.standby() as standby:
        own_postgres.execute("CREATE TABLE marks AS SELECT 1 AS n")
        own_postgres.restart("immediate")
        own_postgres.execute("INSERT INTO marks VALUES (2)")
        own_postgres.stop("immediate")
        standby.promote()
        standby.execute("INSERT INTO marks VALUES (3)")
        assert standby.execute("SELECT n FROM marks ORDER BY n") == [(1,), (2,), (3,)]


def test_pgbouncer_reaches_the_same_database(pgbouncer, direct_postgres_url):
    with connect(pgbouncer.route(direct_postgres_url)) as pooled, connect(direct_postgres_url) as direct:
        pooled.execute("CREATE TABLE marks AS SELECT 1 AS n")
        assert direct.execute("SELECT n FROM marks").fetchall() == [(1,)]
