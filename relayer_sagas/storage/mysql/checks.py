"""The set-ups of a MySQL server, a connection or a state's table under which the guarantees would not hold."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import URL, Connection, DateTime, Dialect, String, Table, Text, Time
from sqlalchemy.orm import Mapper

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.storage import exact_keys
from relayer_sagas.storage.compat import driver_of, is_autocommit

_OLDEST = {True: ("MariaDB", (10, 6)), False: ("MySQL", (8, 0, 17))}  # for SKIP LOCKED; for the collation
_FOUND_ROWS = 2
_OF_TABLE = "WHERE table_schema = coalesce(%s, DATABASE()) AND table_name = %s"


def of_autocommit(connection: Connection) -> None:
    """SQLAlchemy knows only of an autocommit that it has turned on itself."""
    driver = driver_of(connection)
    if hasattr(driver, "get_autocommit") and driver.get_autocommit() and not is_autocommit(connection):
        raise ConfigurationError(
            "The driver is in autocommit mode, so nothing could be rolled back. Remove autocommit from connect_args."
        )


def of_connection(connection: Connection, largest_message: int) -> None:
    of_autocommit(connection)
    dialect: Any = connection.dialect
    name, oldest = _OLDEST[dialect.is_mariadb]
    if dialect.server_version_info < oldest:
        found = ".".join(map(str, dialect.server_version_info[:3]))
        raise ConfigurationError(f"The server is {name} {found}. Upgrade it to {'.'.join(map(str, oldest))} or later.")
    asking = """SELECT @@character_set_client, @@character_set_connection, @@max_allowed_packet, DATABASE(),
        @@log_bin AND @@binlog_format = 'STATEMENT', @@sql_mode"""
    *charsets, packet, database, logs_statements, modes = connection.exec_driver_sql(asking).one()
    for mode in {"ORACLE", "EMPTY_STRING_IS_NULL"}.intersection(modes.split(",")):
        raise ConfigurationError(f"With {mode} in sql_mode, the library's statements mean something else. Remove it.")
    if database is None:
        raise ConfigurationError("The URL names no database. Write it like mysql://user:password@host/name.")
    if others := set(charsets) - {"utf8mb4"}:
        raise ConfigurationError(
            f"The connection's character set is {others.pop()}, which cannot carry every id and key. "
            "Put charset=utf8mb4 in the URL."
        )
    if logs_statements:
        raise ConfigurationError("With binlog_format=STATEMENT, nothing can be written in READ COMMITTED. Use ROW.")
    # Encryption adds a third, and writing bytes as SQL may double them.
    if (needed := largest_message * 8 // 3 + 2**20) > packet:
        raise ConfigurationError(
            f"The server's max_allowed_packet is {packet:,} bytes, and the largest message allowed may take "
            f"{needed:,}. Raise it, or lower Relayer(max_body_size=)."
        )
    driver = driver_of(connection)
    if not getattr(driver, "client_flag", getattr(driver, "_client_flag", _FOUND_ROWS)) & _FOUND_ROWS:
        raise ConfigurationError(
            "The connection counts the rows that an UPDATE changed, not those that it matched, so a claim could be "
            "taken for lost. Add CLIENT.FOUND_ROWS to its client_flag."
        )


def of_declaration(mapper: Mapper[Any], url: URL) -> None:
    dialect, name = url.get_dialect()(), mapper.class_.__name__
    for table in _tables_of(mapper):
        engine = table.kwargs.get(f"{dialect.name}_engine") or "InnoDB"
        if engine.lower() != "innodb":
            raise ConfigurationError(f"{name}'s table is {engine}, which has no transactions. Make it InnoDB.")
    for column in mapper.primary_key:
        text = exact_keys.text_type(column, dialect)  # type: ignore[arg-type]
        if text is not None and (problem := _of_text_key(column, text, dialect)):
            raise ConfigurationError(f"The key {name}.{column.key} {problem}")
        if _rounds_time(column, dialect):
            raise ConfigurationError(
                f"MySQL would round the key {name}.{column.key} to whole seconds. Give it a type with fsp=6, such as "
                "sqlalchemy.dialects.mysql.DATETIME(fsp=6)."
            )


def of_stored_state(connection: Connection, mapper: Mapper[Any]) -> None:
    for table in _tables_of(mapper):
        place = (connection.schema_for_object(table), table.name)
        engine = connection.exec_driver_sql(f"SELECT engine FROM information_schema.tables {_OF_TABLE}", place).scalar()
        if engine not in (None, "InnoDB"):
            raise ConfigurationError(
                f"The table {table.name!r} is {engine}, so a state's change could not be rolled back with its "
                f"message. Run: ALTER TABLE `{table.name}` ENGINE=InnoDB"
            )
    for column in mapper.primary_key:
        asking = f"SELECT column_type, collation_name FROM information_schema.columns {_OF_TABLE} AND column_name = %s"
        table = column.table
        stored = connection.exec_driver_sql(asking, (connection.schema_for_object(table), table.name, column.name))
        is_text = exact_keys.text_type(column, connection.dialect) is not None  # type: ignore[arg-type]
        for kind, collation in stored.all():
            if is_text and collation and not exact_keys.is_exact(collation):
                exact = exact_keys.exact_collation(connection.dialect)
                raise ConfigurationError(
                    f"The key {table.name}.{column.name} has the collation {collation}, under which keys that differ "
                    "in case, accents or trailing spaces would be one saga. Drop any foreign key to or from it, give "
                    "the columns at both its ends the new collation, and add it again. For this one, run: "
                    f"ALTER TABLE `{table.name}` MODIFY `{column.name}` {kind} COLLATE {exact} NOT NULL"
                )


def _of_text_key(column: Any, text: String, dialect: Dialect) -> str | None:
    if isinstance(text, Text):
        return "is Text, which MySQL cannot index whole. Make it a String with a length."
    if text.collation and not exact_keys.is_exact(text.collation):
        return (
            f"has the collation {text.collation}, under which keys that differ in case, accents or trailing spaces "
            "would be one saga. Leave the collation out, and it is made exact."
        )
    if getattr(text, "charset", None) not in (None, "utf8mb4"):
        return "has a character set that cannot hold every key. Leave that out."
    for target in exact_keys.targets_of(column):
        other = exact_keys.text_type(target, dialect)
        if other is not None and not (exact_keys.holds_key(target) or exact_keys.is_exact(other.collation or "")):
            return (
                f"refers to {target}, and MySQL requires the two to compare alike. Declare that with the collation "
                "utf8mb4_0900_bin, or on MariaDB utf8mb4_nopad_bin, which tell case, accents and trailing spaces apart."
            )
    return None


def _tables_of(mapper: Mapper[Any]) -> Iterable[Table]:
    return dict.fromkeys(table for each in mapper.self_and_descendants for table in each.tables)  # type: ignore[misc]


def _rounds_time(column: Any, dialect: Dialect) -> bool:
    kind = exact_keys.stored_type(column.type, dialect)
    return isinstance(kind, DateTime | Time) and getattr(kind, "fsp", None) != 6
