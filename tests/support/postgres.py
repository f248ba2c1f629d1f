"""Real PostgreSQL for tests: a server to share, an empty database on it, and private clusters to break."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

import psycopg
from psycopg import sql
from psycopg.rows import namedtuple_row
from sqlalchemy import make_url

from tests.support.processes import Process, free_port, server_folder, unprivileged, wait_until

USUAL_FOLDERS = (
    "usr/lib/postgresql/*/bin",
    "usr/pgsql-*/bin",
    "opt/homebrew/opt/postgresql*/bin",
    "usr/local/opt/postgresql*/bin",
)


class Unavailable(Exception):
    """This machine lacks a server or a program. The text says how to get it."""


def with_parts(url, **parts):
    """`url` as text, with some of its parts (`database`, `port`...) replaced."""
    return make_url(url).set(**parts).render_as_string(hide_password=False)


def connect(url, **options):
    """A plain autocommit connection, for looking at a database from outside the code under test."""
    dsn = with_parts(url, drivername="postgresql")
    return psycopg.connect(dsn, **{"autocommit": True, "prepare_threshold": None, "connect_timeout": 10, **options})


def table_activity(url, table):
    """The server's counts of the rows `read` and `updated` in a table so far. Close every other connection first."""
    others = """SELECT FROM pg_stat_activity
        WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()"""
    counts = """SELECT seq_tup_read + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE relid = t.relid)::bigint
        AS read, n_tup_upd AS updated FROM pg_stat_user_tables AS t WHERE relid = %s::regclass"""
    with connect(url, row_factory=namedtuple_row) as connection:
        # Only a session that has ended is sure to have reported.
        wait_until(lambda: not connection.execute(others).rowcount, what="the other connections to end")
        return connection.execute(counts, [table]).fetchone()


def answers(url):
    try:
        connect(url).close()
    except psycopg.OperationalError:
        return False
    return True


def find_binaries():
    """The folder that holds `initdb` and `postgres`."""
    if chosen := os.environ.get("RELAYER_TEST_POSTGRES_BIN"):
        return Path(chosen)
    if on_path := shutil.which("postgres"):
        return Path(on_path).resolve().parent
    found = [path.parent for pattern in USUAL_FOLDERS for path in Path("/").glob(f"{pattern}/postgres")]
    if not found:
        raise Unavailable(
            "No PostgreSQL binaries: install them (apt install postgresql, brew install postgresql), "
            "or set RELAYER_TEST_POSTGRES_BIN to the folder that holds initdb."
        )
    return max(found, key=lambda folder: [int(number) for number in re.findall(r"\d+", str(folder))])


def docker_answers():
    import docker

    try:
        with contextlib.closing(docker.from_env(timeout=5)) as client:
            return client.ping()
    except (docker.errors.DockerException, OSError):
        return False


@contextlib.contextmanager
def shared_server():
    """Yield a superuser's URL: from the environment, else from a container, else from local binaries."""
    if url := os.environ.get("RELAYER_TEST_POSTGRES_URL"):
        yield with_parts(url, drivername="postgresql+psycopg")
    elif "RELAYER_TEST_POSTGRES_BIN" not in os.environ and docker_answers():
        from testcontainers.community.postgres import PostgresContainer

        with PostgresContainer("postgres:17", driver="psycopg") as container:
            yield container.get_connection_url()
    else:
        try:
            cluster = Cluster()
        except Unavailable as error:
            raise Unavailable(f"{error} Or start Docker, or set RELAYER_TEST_POSTGRES_URL to a server.") from None
        with cluster:
            yield cluster.url


class ScratchDatabase:
    """One database, emptied between tests, which is several times quicker than creating one for each."""

    def __init__(self, server_url):
        self._server_url = server_url
        self._admin = connect(server_url)
        self._name = self._new_name()
        self._run("CREATE DATABASE {} TEMPLATE template0 ENCODING 'UTF8'", self._name)

    @property
    def url(self):
        return with_parts(self._server_url, database=self._name)

    def reset(self):
        # The new name locks out whatever the last test left running.
        name = self._new_name()
        self._run("ALTER DATABASE {} ALLOW_CONNECTIONS false", self._name)
        wait_until(lambda: not self._end_connections(), interval=0.002, what="leftover connections to end")
        self._run("ALTER DATABASE {} RENAME TO {}", self._name, name)
        self._name = name
        self._run("ALTER DATABASE {0} RESET ALL; ALTER DATABASE {0} ALLOW_CONNECTIONS true", name)
        with connect(self.url) as connection:
            schemas = connection.execute(
                "SELECT nspname FROM pg_namespace WHERE nspname !~ '^pg_' AND nspname <> 'information_schema'"
            ).fetchall()
            drops = [sql.SQL("DROP SCHEMA {} CASCADE").format(sql.Identifier(schema)) for (schema,) in schemas]
            connection.execute(sql.SQL("; ").join([*drops, sql.SQL("CREATE SCHEMA public")]))

    def close(self):
        with self._admin:
            self._run("DROP DATABASE {} WITH (FORCE)", self._name)

    def _end_connections(self):
        query = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s"
        return self._admin.execute(query, [self._name]).fetchall()

    def _run(self, statement, *names):
        self._admin.execute(sql.SQL(statement).format(*map(sql.Identifier, names)))

    @staticmethod
    def _new_name():
        return f"relayer_test_{uuid.uuid4().hex[:16]}"


class Cluster:
    """A private server in a temporary folder. Keyword arguments are server settings.

    `fsync` is off, which loses nothing when the server is killed, only when the machine is.
    """

    def __init__(self, *, standby_of=None, **settings):
        self._binaries = find_binaries()
        self._primary = standby_of
        self._process = None
        self.settings = {"fsync": "off", "shared_buffers": "32MB", **settings}
        self.port = free_port()
        self.url = f"postgresql+psycopg://postgres@127.0.0.1:{self.port}/postgres"

    def __enter__(self):
        self.folder = server_folder("relayer-postgres-")
        try:
            if self._primary:
                self._copy_primary()
            else:
                self._run("initdb", "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N")
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.stop("immediate")
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self):
        """Start the server, and return once it takes connections."""
        settings = {"port": self.port, "listen_addresses": "127.0.0.1", "unix_socket_directories": "", **self.settings}
        command = [self._binaries / "postgres", "-D", "data", *(f"--{k}={v}" for k, v in settings.items())]
        process = self._process = Process(command, self.folder / "server.log", cwd=self.folder, **unprivileged())
        wait_until(lambda: not process.running or answers(self.url), timeout=120, what="PostgreSQL to start")
        if not process.running:
            raise RuntimeError(f"PostgreSQL did not start:\n{process.output[-4000:]}")

    def stop(self, mode="fast"):
        """`fast` rolls back and checkpoints; `immediate` is a crash, with recovery at the next start."""
        if self._process:
            self._process.signal({"fast": signal.SIGINT, "immediate": signal.SIGQUIT}[mode])
            self._process.wait(60)
            self._process = None

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def execute(self, statement, parameters=None):
        """Run one statement, and return its rows if it has any."""
        with connect(self.url) as connection:
            cursor = connection.execute(statement, parameters)
            return cursor.fetchall() if cursor.description else None

    def configure(self, name, value):
        """Change a setting of the running server, for open connections too."""
        self.execute(sql.SQL("ALTER SYSTEM SET {} = {}").format(sql.Identifier(name), sql.Literal(value)))
        self.execute("SELECT pg_reload_conf()")
        wait_until(lambda: self.execute("SELECT current_setting(%s)", [name]) == [(value,)], what=f"{name} = {value}")

    def standby(self):
        """A synchronous standby, to use in a `with`: from then on, no commit here returns before it has a copy."""
        return Cluster(standby_of=self, **self.settings)

    def promote(self):
        """Make this standby a primary, with no standby of its own."""
        self.configure("synchronous_standby_names", "")
        assert self.execute("SELECT pg_promote(true, 120)") == [(True,)]

    def _copy_primary(self):
        primary = self._primary
        source = with_parts(primary.url, drivername="postgresql")
        # The slot keeps the log that the standby has yet to read, through checkpoints and restarts.
        slot = ["--create-slot", f"--slot=standby_{self.port}"]
        self._run("pg_basebackup", "-D", "data", "-d", source, "-R", "--checkpoint=fast", "--no-sync", *slot)
        self.settings["wal_retrieve_retry_interval"] = "100ms"
        primary.configure("synchronous_standby_names", "*")

    def _run(self, program, *arguments):
        done = subprocess.run(
            [self._binaries / program, *arguments], cwd=self.folder, capture_output=True, text=True, **unprivileged()
        )
        if done.returncode:
            raise RuntimeError(f"{program} failed:\n{done.stdout}{done.stderr}")
