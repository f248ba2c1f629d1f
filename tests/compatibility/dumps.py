"""Filling a database of each kind, and saving it as a script that any client can load."""

import re
import sqlite3
import subprocess
import tempfile
from contextlib import closing

from sqlalchemy import make_url

from tests.support import mysql
from tests.support.postgres import ScratchDatabase, shared_server, with_parts
from tests.support.processes import ROOT


def of_sqlite(fill):
    with tempfile.TemporaryDirectory() as folder:
        fill(f"sqlite:///{folder}/stored.db")
        with closing(sqlite3.connect(f"{folder}/stored.db")) as connection:
            return "\n".join(connection.iterdump())


def of_postgresql(fill):
    with shared_server() as server, closing(ScratchDatabase(server)) as database:
        fill(database.url)
        plain = with_parts(database.url, drivername="postgresql")
        dump = subprocess.check_output(["pg_dump", "--inserts", "--no-owner", "--no-acl", plain], text=True)
    noise = ("--", "\\", "SET ", "SELECT pg_catalog.set_config")
    return re.sub(r";\n+", ";\n", "\n".join(line for line in dump.splitlines() if not line.startswith(noise))).strip()


def of_mariadb(fill):
    with mysql.Server() as server:
        fill(server.url)
        address = ("-h127.0.0.1", f"-P{server.port}", "-uroot", make_url(server.url).database)
        command = ["mariadb-dump", "--compact", "--hex-blob", "--default-character-set=utf8mb4", *address]
        dump = subprocess.check_output(command, text=True)
    return "\n".join(line for line in dump.splitlines() if not line.startswith("/*"))


def save(path, script):
    # Tracebacks name the checkout's folder.
    path.write_text(script.replace(f"{ROOT}/", "") + "\n", encoding="utf-8")
