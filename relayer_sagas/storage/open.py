"""Choosing the dialect for a database."""

from sqlalchemy import URL

from relayer_sagas.storage.dialect import Dialect
from relayer_sagas.storage.types import MYSQL


def dialect_for(url: URL) -> type[Dialect]:
    """For a URL that `urls.require_backend` has passed. Each is imported on use, as SQLAlchemy's own are."""
    if url.get_backend_name() == "postgresql":
        from relayer_sagas.storage.postgres.dialect import PostgresDialect

        return PostgresDialect
    if url.get_backend_name() in MYSQL:
        from relayer_sagas.storage.mysql.dialect import MysqlDialect

        return MysqlDialect
    from relayer_sagas.storage.sqlite.dialect import SqliteDialect

    return SqliteDialect
