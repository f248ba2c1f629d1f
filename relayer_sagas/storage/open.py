"""Choosing the dialect for a database."""

from sqlalchemy import URL

from relayer_sagas.storage.dialect import Dialect
from relayer_sagas.storage.postgres.dialect import PostgresDialect
from relayer_sagas.storage.sqlite.dialect import SqliteDialect

_DIALECTS: dict[str, type[Dialect]] = {"postgresql": PostgresDialect, "sqlite": SqliteDialect}


def dialect_for(url: URL) -> type[Dialect]:
    """Of a URL whose backend `urls` has accepted."""
    return _DIALECTS[url.get_backend_name()]
