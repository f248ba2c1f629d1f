"""An application's Alembic environment, as `alembic init` writes it, and a full description of a database."""

import io
import re
import sqlite3
from contextlib import closing

from alembic import command
from alembic.config import Config
from pymysql.constants import CLIENT
from sqlalchemy import NullPool, create_engine

from relayer_sagas.storage.urls import parse_url
from tests.support import mysql
from tests.support.postgres import connect

_CATALOG = {
    "columns": """
        SELECT table_schema, table_name, ordinal_position, column_name, data_type, character_maximum_length,
               collation_name, is_nullable, column_default
        FROM information_schema.columns WHERE table_name ~ '^relayer_'""",
    "indexes": "SELECT indexdef FROM pg_indexes WHERE tablename ~ '^relayer_'",
    "constraints": """
        SELECT relname, conname, pg_get_constraintdef(pg_constraint.oid)
        FROM pg_constraint JOIN pg_class ON pg_class.oid = conrelid WHERE relname ~ '^relayer_'""",
    "storage": "SELECT relname, relkind, relpersistence, reloptions FROM pg_class WHERE relname ~ '^relayer_'",
    "sequences": "SELECT schemaname, sequencename, data_type::text FROM pg_sequences WHERE sequencename ~ '^relayer_'",
}


def engine_for(url):
    # Nothing is prepared, so that this also works through PgBouncer.
    options = {"prepare_threshold": None} if url.startswith("postgres") else {}
    return create_engine(parse_url(url, is_async=False), poolclass=NullPool, connect_args=options)


def describe(url):
    """All that the database's own catalog says about the library's tables."""
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            rows = connection.execute("SELECT name, sql FROM sqlite_master WHERE tbl_name GLOB 'relayer_*'")
            return sorted((name, re.findall(r"\w+|\S", sql or "")) for name, sql in rows)
    if mysql.is_mysql(url):
        names = mysql.execute(url, r"SHOW TABLES LIKE 'relayer\_%'")
        return [mysql.execute(url, f"SHOW CREATE TABLE {name}") for (name,) in names]
    with connect(url) as connection:
        return sorted((part, str(row)) for part, query in _CATALOG.items() for row in connection.execute(query))


def run_script(url, script):
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.executescript(script)
    elif mysql.is_mysql(url):
        with mysql.connect(url, client_flag=CLIENT.MULTI_STATEMENTS) as connection, connection.cursor() as cursor:
            cursor.execute(script)
            while cursor.nextset():  # A later statement's error comes with its result.
                pass
    else:
        with connect(url) as connection:
            connection.execute(script)


class Environment:
    """Its env.py is Alembic's own, but for the engine, the metadata and one line of options."""

    def __init__(self, folder, url):
        self.folder = folder / "migrations"
        self.url = url
        self.metadata = None
        self.options = {}
        command.init(Config(folder / "alembic.ini", stdout=io.StringIO()), str(self.folder))
        script = (self.folder / "env.py").read_text()
        for old, new in {
            "target_metadata = None": "target_metadata = config.attributes['metadata']",
            "connectable.connect()": "config.attributes['engine'].connect()",
            "connection=connection,": "connection=connection, **config.attributes['options'],",
        }.items():
            assert old in script
            script = script.replace(old, new)
        (self.folder / "env.py").write_text(script)

    def config(self, **settings):
        engine = engine_for(self.url)
        attributes = {"metadata": self.metadata, "options": self.options, "engine": engine}
        config = Config(output_buffer=io.StringIO(), stdout=io.StringIO(), attributes=attributes)
        settings |= {"script_location": str(self.folder), "sqlalchemy.url": f"{engine.url.drivername}://"}
        for name, value in settings.items():
            config.set_main_option(name, value)
        return config

    def write(self, upgrade, downgrade="pass"):
        """Add a revision by hand."""
        path = self.folder / "versions" / command.revision(self.config()).path
        head = path.read_text().partition("def upgrade")[0] + "from relayer_sagas.migrations import migrate\n"
        path.write_text(f"{head}def upgrade():\n    {upgrade}\ndef downgrade():\n    {downgrade}\n")

    def autogenerate(self):
        """Add a revision, and return its text."""
        script = command.revision(self.config(), autogenerate=True)
        return (self.folder / "versions" / script.path).read_text()

    def upgrade(self):
        command.upgrade(self.config(), "head")

    def downgrade(self, to="base"):
        command.downgrade(self.config(), to)

    def sql(self, act, span):
        config = self.config()
        act(config, span, sql=True)
        return config.output_buffer.getvalue()
