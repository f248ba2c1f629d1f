"""Fixtures that give each test real, empty databases of its own."""

import contextlib
import gc
import os
import zlib

import pytest

from tests.support import mysql
from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import Cluster, ScratchDatabase, Unavailable, find_binaries, shared_server
from tests.support.processes import Processes, clean_up_on_sigterm

THROUGH_PGBOUNCER = os.environ.get("RELAYER_TEST_PGBOUNCER") == "1"
VARIANTS = os.environ.get("RELAYER_TEST_VARIANTS", "pairs")
ON_MYSQL = os.environ.get("RELAYER_TEST_DATABASE") == "mysql"
DATABASES = ("mysql",) if ON_MYSQL else ("sqlite", "postgresql")
_CHOICES = {} if ON_MYSQL else {"url": DATABASES}
_CHOICES |= dict.fromkeys(("api", "drive", "drive_server"), ("sync", "async"))
MYSQL_FIXTURES = {"mysql_url", "own_mysql", *(("url", "server_url") if ON_MYSQL else ())}
DATABASE_FIXTURES = {"url", "server_url", "sqlite_url", "postgres_url", "own_postgres", *MYSQL_FIXTURES}


def pytest_sessionstart():
    clean_up_on_sigterm()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if DATABASE_FIXTURES.intersection(getattr(item, "fixturenames", ())):
            item.add_marker("database")
    left_out = {item for item in items if THROUGH_PGBOUNCER and item.get_closest_marker("direct_connection")}
    left_out |= {item for item in items if not _is_chosen(item) or (ON_MYSQL and not _is_on_mysql(item))}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def _is_on_mysql(item):
    is_named = "mysql" in getattr(getattr(item, "callspec", None), "id", "")
    uses = is_named or MYSQL_FIXTURES.intersection(getattr(item, "fixturenames", ()))
    return uses and not item.get_closest_marker("not_on_mysql")


def _is_chosen(item):
    """A test has a variant for each database and each API. Its name and other parameters decide which of them run.

    With "pairs", it runs on each of its databases, with one API each. With "one" it runs once, and with "all" in all.
    """
    given = getattr(getattr(item, "callspec", None), "params", {})
    fixed = {name for mark in item.iter_markers("parametrize") for name in _CHOICES if name in mark.args[0]}
    places = {name: each.index(given[name]) for name, each in _CHOICES.items() if name in given and name not in fixed}
    if VARIANTS == "all" or not places:
        return True
    case = [part for part in item.callspec.id.split("-") if part not in (*DATABASES, "sync", "async")]
    lot = zlib.crc32(repr((item.originalname, case)).encode())
    if VARIANTS == "one":
        return all(place == lot >> index & 1 for index, place in enumerate(places.values()))
    return places.keys() == {"url"} or sum(places.values()) % 2 == lot % 2


def pytest_collection_finish():
    gc.freeze()  # else every full collection walks all the tests and their modules


def _fail_a_skip_in_ci(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"In CI a skip is a failure. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_a_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_a_skip_in_ci((yield))


@contextlib.contextmanager
def _or_skip(start, *arguments):
    with contextlib.ExitStack() as stack:
        try:
            started = stack.enter_context(start(*arguments))
        except Unavailable as error:
            pytest.skip(str(error))
        yield started


@pytest.fixture(scope="session")
def postgres_server():
    """A superuser's URL of the server that all tests share. Never stop or reconfigure it."""
    with _or_skip(shared_server) as server_url:
        yield server_url


@pytest.fixture(scope="session")
def pgbouncer(postgres_server):
    """A PgBouncer in transaction mode in front of the shared server: `pgbouncer.route(direct_postgres_url)`."""
    with _or_skip(PgBouncer, postgres_server) as pool:
        yield pool


@pytest.fixture(scope="session")
def _scratch_database(postgres_server):
    with contextlib.closing(ScratchDatabase(postgres_server)) as database:
        yield database


@pytest.fixture
def direct_postgres_url(_scratch_database):
    """The database of `postgres_url`, never through PgBouncer."""
    yield _scratch_database.url
    _scratch_database.reset()


@pytest.fixture
def postgres_url(request, direct_postgres_url):
    """An empty PostgreSQL database."""
    if THROUGH_PGBOUNCER:
        return request.getfixturevalue("pgbouncer").route(direct_postgres_url)
    return direct_postgres_url


@pytest.fixture
def sqlite_url(tmp_path):
    """An empty SQLite file."""
    return f"sqlite:///{tmp_path / 'test.db'}"


@pytest.fixture(scope="session")
def mysql_server():
    """An administrator's URL of the MySQL or MariaDB that all tests share. Never stop or reconfigure it."""
    with _or_skip(mysql.shared_server) as server_url:
        yield server_url


@pytest.fixture
def mysql_url(mysql_server):
    """An empty MySQL or MariaDB database."""
    with mysql.scratch_database(mysql_server) as url:
        yield url


@pytest.fixture
def own_mysql():
    """A private server, at `own_mysql.url`, that the test may stop, restart and reconfigure."""
    with _or_skip(mysql.Server) as server:
        yield server


@pytest.fixture(params=DATABASES)
def url(request):
    """An empty database of each kind in turn."""
    return request.getfixturevalue({"postgresql": "postgres_url"}.get(request.param, f"{request.param}_url"))


@pytest.fixture
def server_url(request):
    """An empty database that takes several writers at once."""
    return request.getfixturevalue("mysql_url" if ON_MYSQL else "postgres_url")


@pytest.fixture
def own_postgres():
    """A private server, at `own_postgres.url`, that the test may stop, restart and fail over."""
    with _or_skip(Cluster) as cluster:
        yield cluster


@pytest.fixture
def processes(tmp_path):
    """Starts workers and other children in `tmp_path`, and kills those still running when the test ends."""
    with Processes(tmp_path) as started:
        yield started


@pytest.fixture
def postgres_binaries():
    """For a test that starts servers by itself."""
    with _or_skip(lambda: contextlib.nullcontext(find_binaries())) as folder:
        yield folder
