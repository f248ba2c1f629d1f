"""Reading a database's URL."""

from pathlib import Path

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.storage.types import MYSQL

# For each database, its blocking drivers and its async ones. The first is the default.
_DRIVERS = {
    "postgresql": (("psycopg",), ("psycopg", "psycopg_async", "asyncpg")),
    "sqlite": (("pysqlite",), ("aiosqlite",)),
    **dict.fromkeys(MYSQL, (("pymysql",), ("asyncmy",))),
}


def parse_url(given: str | URL, *, is_async: bool) -> URL:
    """Check the URL, and choose the driver where it names none."""
    try:
        url = make_url(given)
    except (ArgumentError, ValueError):
        # The text is left out: it may hold a password.
        raise ConfigurationError(
            "The database URL cannot be read. Write it like sqlite:///app.db or postgresql://user:password@host/name."
        ) from None
    backend, _, driver = url.drivername.partition("+")
    backend = "postgresql" if backend == "postgres" else backend
    require_backend(backend)
    driver = driver or _DRIVERS[backend][is_async][0]
    if driver not in _DRIVERS[backend][is_async]:
        other = "; Relayer takes sync drivers" if is_async else "; AsyncRelayer takes async drivers"
        raise ConfigurationError(f"The driver {driver!r} cannot be used here. Leave '+{driver}' out of the URL{other}.")
    if driver == "asyncpg" and "sslmode" in url.query:  # as hosting providers write it; asyncpg takes the same values
        url = url.update_query_dict({"ssl": str(url.query["sslmode"])}).difference_update_query(["sslmode"])
    return url.set(drivername=f"{backend}+{driver}")


def require_backend(name: str) -> None:
    if name not in _DRIVERS:
        raise ConfigurationError(f"The database {name!r} is not supported. Use PostgreSQL, MySQL, MariaDB or SQLite.")


def kind_of(url: URL) -> str:
    return MYSQL[0] if url.get_backend_name() in MYSQL else url.get_backend_name()


def is_same_address(one: URL, other: URL) -> bool:
    """True only where they surely lead to one database."""
    if kind_of(one) != kind_of(other) or is_in_memory(one) or is_in_memory(other):
        return False
    if kind_of(one) == "sqlite":
        return Path(one.database or "").resolve() == Path(other.database or "").resolve()
    return (one.host, one.port, one.database) == (other.host, other.port, other.database)


def is_in_memory(url: URL) -> bool:
    in_memory = url.database in (None, "", ":memory:", "file::memory:") or url.query.get("mode") == "memory"
    return url.get_backend_name() == "sqlite" and in_memory


def label_of(url: URL) -> str:
    """A database's address for logs and errors, with nothing that could be a password."""
    return url.set(query={}).render_as_string(hide_password=True)
