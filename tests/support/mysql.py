"""Real MySQL and MariaDB for tests: a server to share, an empty database on it, and private servers to break."""

import contextlib
import os
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

import pymysql
from sqlalchemy import ForeignKeyConstraint, String, make_url
from sqlalchemy.dialects import registry
from sqlalchemy.ext.compiler import compiles

from tests.support.postgres import Unavailable, docker_answers, with_parts
from tests.support.processes import Process, free_port, server_folder, unprivileged, wait_until


@compiles(String, "mysql", "mariadb")
def _give_a_length(element, compiler, **options):
    """The tests' models are shared with databases that need none."""
    return compiler.visit_VARCHAR(element if element.length else String(255, element.collation), **options)


@compiles(ForeignKeyConstraint, "mysql", "mariadb")
def _leave_out_deferred_keys(element, compiler, **options):
    return None if element.deferrable else compiler.visit_foreign_key_constraint(element, **options)


def is_mysql(url):
    return str(url).startswith(("mysql", "mariadb"))


# So that `create_engine` takes the same URL as either kind of application does.
registry.register("mysql", "sqlalchemy.dialects.mysql.pymysql", "dialect")


def connect(url, **options):
    """A plain autocommit connection, for looking at a database from outside the code under test."""
    url = make_url(url)
    login = {"user": url.username, "password": url.password or "", "database": url.database}
    return pymysql.connect(
        host=url.host, port=url.port or 3306, autocommit=True, connect_timeout=10, **login, **options
    )


def execute(url, statement, parameters=None):
    with connect(url) as connection, connection.cursor() as cursor:
        cursor.execute(statement, parameters)
        return list(cursor.fetchall())


def answers(url):
    try:
        connect(url).close()
    except pymysql.OperationalError:
        return False
    return True


def find_server():
    if chosen := os.environ.get("RELAYER_TEST_MYSQL_BIN"):
        return Path(chosen) / "mysqld"
    if found := shutil.which("mysqld", path=f"{os.environ['PATH']}:/usr/sbin"):
        return Path(found)
    raise Unavailable(
        "No MySQL or MariaDB binaries: install them (apt install mariadb-server, brew install mysql), "
        "or set RELAYER_TEST_MYSQL_BIN to the folder that holds mysqld."
    )


@contextlib.contextmanager
def shared_server():
    """Yield an administrator's URL: from the environment, else from the binaries that it names, else a container's."""
    if url := os.environ.get("RELAYER_TEST_MYSQL_URL"):
        yield with_parts(url, drivername="mysql")
    elif "RELAYER_TEST_MYSQL_BIN" in os.environ:
        with Server(innodb_flush_log_at_trx_commit=0, sync_binlog=0) as server:
            yield server.admin_url
    elif docker_answers():
        from testcontainers.community.mysql import MySqlContainer

        with MySqlContainer("mysql:8.4", username="root", password="test", dialect="pymysql") as container:
            yield with_parts(container.get_connection_url(), drivername="mysql")
    else:
        raise Unavailable("No MySQL: start Docker, or set RELAYER_TEST_MYSQL_URL, as to mysql://root@127.0.0.1/.")


@contextlib.contextmanager
def scratch_database(server_url, options=""):
    name = f"relayer_test_{uuid.uuid4().hex[:16]}"
    execute(server_url, f"CREATE DATABASE {name} {options}")
    try:
        yield with_parts(server_url, database=name)
    finally:
        with connect(server_url) as connection, connection.cursor() as cursor:
            cursor.execute("SELECT id FROM information_schema.processlist WHERE db = %s", [name])
            for (id,) in cursor.fetchall():
                with contextlib.suppress(pymysql.Error):
                    cursor.execute(f"KILL {id}")
            cursor.execute(f"DROP DATABASE {name}")


class Server:
    """A private server in a temporary folder. Keyword arguments are its settings."""

    def __init__(self, **settings):
        self._program, self._process = find_server(), None
        self.is_mariadb = "MariaDB" in subprocess.check_output([self._program, "--version"], text=True)
        self.settings = {"innodb_buffer_pool_size": "64M", "max_connections": 500, **settings}
        self.port = free_port()
        self.admin_url = f"mysql://root@127.0.0.1:{self.port}/"
        self.url = f"mysql://app@127.0.0.1:{self.port}/app"  # a login that read_only holds back

    def __enter__(self):
        self.folder = server_folder("relayer-mysql-")
        try:
            first = ["--auth-root-authentication-method=normal", "--skip-test-db"]
            setting_up = ["mariadb-install-db", "--no-defaults", *first] if self.is_mariadb else None
            setting_up = setting_up or [self._program, "--no-defaults", "--initialize-insecure"]
            subprocess.run(
                [*setting_up, *self._files], cwd=self.folder, check=True, capture_output=True, **unprivileged()
            )
            self.start()
            self.execute("CREATE DATABASE app")
            for host in ("localhost", "%"):
                self.execute(f"CREATE USER app@'{host}'")
                self.execute(f"GRANT ALL ON app.* TO app@'{host}'")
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
        settings = {"port": self.port, "bind_address": "127.0.0.1", "socket": self.folder / "socket", **self.settings}
        settings |= {} if self.is_mariadb else {"mysqlx": "OFF", "tls_version": ""}
        command = [self._program, "--no-defaults", *self._files, *(f"--{k}={v}" for k, v in settings.items())]
        process = self._process = Process(command, self.folder / "server.log", cwd=self.folder, **unprivileged())
        wait_until(lambda: not process.running or answers(self.admin_url), timeout=120, what="MySQL to start")
        if not process.running:
            raise RuntimeError(f"MySQL did not start:\n{process.output[-4000:]}")

    def stop(self, mode="fast"):
        """`immediate` is a crash, with recovery at the next start."""
        if self._process:
            self._process.signal({"fast": signal.SIGTERM, "immediate": signal.SIGKILL}[mode])
            self._process.wait(60)
            self._process = None

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def execute(self, statement, parameters=None):
        return execute(self.admin_url, statement, parameters)

    @property
    def _files(self):
        """A server that starts deletes the temporary tables that it finds, so no two may share a folder for them."""
        log = "--innodb_log_file_size=16M" if self.is_mariadb else "--innodb_redo_log_capacity=64M"
        return f"--datadir={self.folder / 'data'}", f"--tmpdir={self.folder}", log
