"""What the database does, by itself, when a row of a table is written."""

from collections.abc import Collection
from math import inf
from time import monotonic

from sqlalchemy import Connection, text

from relayer_sagas.storage.records import Relation

_RECENT_SECONDS = 1.0  # how long a new trigger or foreign key may go unnoticed

# By bare name, in any schema: which one a statement means depends on the search path, and too much is safe.
_FACTS = text("""
    SELECT CAST(c.relname AS text) AS name, c.relhasrules AS has_rules,
        EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal) OR c.relkind = 'p' AND EXISTS (
            SELECT FROM pg_trigger WHERE NOT tgisinternal AND pg_partition_root(tgrelid) = c.oid) AS has_triggers,
        EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND (indisunique OR indisexclusion) AND NOT indisprimary)
            AS has_unique_columns,
        ARRAY(SELECT CAST(other.relname AS text) FROM pg_constraint JOIN pg_class AS other ON other.oid = confrelid
            WHERE conrelid = c.oid AND contype = 'f') AS refers_to
    FROM pg_class AS c WHERE c.relname = ANY (CAST(CAST(:names AS text[]) AS name[]))""")


class Catalog:
    """Threads share it without a lock: at worst two read the same facts."""

    def __init__(self) -> None:
        self._known: dict[str, Relation] = {}

    def facts(self, connection: Connection, names: Collection[str], *, is_recent: bool = True) -> list[Relation]:
        """Unless they must be recent, facts are read once."""
        max_age = _RECENT_SECONDS if is_recent else inf
        known, now = self._known, monotonic()
        if unknown := [name for name in names if name not in known or now - known[name].read_at >= max_age]:
            records = connection.execute(_FACTS, {"names": unknown}).all()
            for name in unknown:
                found = [record for record in records if record.name == name]
                known[name] = Relation(
                    has_rules=any(record.has_rules for record in found),
                    has_triggers=any(record.has_triggers for record in found),
                    has_unique_columns=any(record.has_unique_columns for record in found),
                    refers_to=frozenset(other for record in found for other in record.refers_to),
                    read_at=now,
                )
        return [known[name] for name in names]

    def forget(self) -> None:
        self._known = {}
