"""Column types that behave the same on every database."""

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import BigInteger, DateTime, Dialect, Integer, Text, TypeDecorator
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql import functions
from sqlalchemy.types import TypeEngine, UserDefinedType

from relayer_sagas.storage.compat import variants_of

MYSQL = ("mysql", "mariadb")  # SQLAlchemy's names, either of which may stand for a MariaDB

# SQLite numbers rows by itself only for a key of exactly this type, which is 64-bit there.
SEQUENCE = BigInteger().with_variant(Integer(), "sqlite")

# Compared byte by byte: faster, usable for prefix ranges, and safe from a change of the system's locale data.
IDENTIFIER = Text().with_variant(Text(collation="C"), "postgresql")


class UtcDateTime(TypeDecorator[datetime]):
    """An aware datetime, read back in UTC. SQLite and MySQL drop offsets, so it is written in UTC too."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def load_dialect_impl(self, dialect: Dialect) -> TypeEngine[Any]:
        if dialect.name not in MYSQL:
            return self.impl_instance
        from sqlalchemy.dialects.mysql import DATETIME

        return DATETIME(fsp=6)

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        if value is None or value.tzinfo is UTC:
            return value
        if value.utcoffset() is None:
            raise ValueError(f"{value!r} is naive; give it a time zone, such as tzinfo=UTC.")
        return value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        if value is None:
            return None
        return value.replace(tzinfo=UTC) if value.tzinfo is None else value.astimezone(UTC)


class UtcNow(functions.now):
    """The server's default for a `UtcDateTime`. MySQL's `now()` is in the session's zone."""

    name = "now"
    inherit_cache = True
    _register = False


@compiles(UtcNow, *MYSQL)
def _utc_now(element: UtcNow, compiler: Any, **options: Any) -> str:
    """As each server reports it, since older versions of Alembic compare the texts. MySQL needs the parentheses."""
    return "utc_timestamp(6)" if compiler.dialect.is_mariadb else "(utc_timestamp(6))"


class Xid(UserDefinedType[int]):
    """PostgreSQL's transaction id. It is unsigned and has no casts from integers, so it is bound untyped."""

    cache_ok = True

    def get_col_spec(self, **kw: Any) -> str:
        return "xid"

    def bind_processor(self, dialect: Dialect) -> Any:
        convert = int if dialect.driver == "asyncpg" else str
        return lambda value: None if value is None else convert(value)

    def result_processor(self, dialect: Dialect, coltype: object) -> Any:
        return lambda value: None if value is None else int(value)


def is_custom(column_type: TypeEngine[Any]) -> bool:
    """Whether the application's own code converts this type's values, on any database."""
    kinds = (type(each) for each in (column_type, *variants_of(column_type).values()))
    return not all(kind.__module__.startswith(("sqlalchemy.", "relayer_sagas.")) for kind in kinds)
