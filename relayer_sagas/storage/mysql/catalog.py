"""What the database does, by itself, when a row of a table is written."""

from collections.abc import Collection
from time import monotonic

from sqlalchemy import Connection

from relayer_sagas.storage.records import Relation

_RECENT_SECONDS = 1.0  # how long a new trigger may go unnoticed

_IS_MINE = """privilege_type = 'TRIGGER' AND grantee =
    CONCAT('''', SUBSTRING_INDEX(CURRENT_USER(), '@', 1), '''@''', SUBSTRING_INDEX(CURRENT_USER(), '@', -1), '''')"""
_OF_TABLE = "table_schema = DATABASE() AND table_name = %(name)s"
# Without the TRIGGER privilege a login sees no triggers, so there may be some.
_FACTS = f"""SELECT
    EXISTS (SELECT 1 FROM information_schema.tables WHERE {_OF_TABLE} AND table_type = 'BASE TABLE'),
    (EXISTS (SELECT 1 FROM information_schema.user_privileges WHERE {_IS_MINE})
        OR EXISTS (SELECT 1 FROM information_schema.schema_privileges
            WHERE {_IS_MINE} AND DATABASE() LIKE table_schema))
    AND NOT EXISTS (SELECT 1 FROM information_schema.triggers
        WHERE event_object_schema = DATABASE() AND event_object_table = %(name)s),
    EXISTS (SELECT 1 FROM information_schema.statistics
        WHERE {_OF_TABLE} AND non_unique = 0 AND index_name <> 'PRIMARY')"""
_REFERS_TO = f"""SELECT referenced_table_name FROM information_schema.key_column_usage
    WHERE {_OF_TABLE} AND referenced_table_name IS NOT NULL"""


class Catalog:
    """Threads share it without a lock: at worst two read the same facts."""

    def __init__(self) -> None:
        self._known: dict[str, Relation] = {}

    def facts(self, connection: Connection, names: Collection[str]) -> list[Relation]:
        for name in names:
            if name not in self._known or monotonic() - self._known[name].read_at >= _RECENT_SECONDS:
                is_table, is_inert, has_unique = connection.exec_driver_sql(_FACTS, {"name": name}).one()
                others = frozenset(connection.exec_driver_sql(_REFERS_TO, {"name": name}).scalars())
                self._known[name] = Relation(not is_table, not is_inert, bool(has_unique), others, monotonic())
        return [self._known[name] for name in names]
