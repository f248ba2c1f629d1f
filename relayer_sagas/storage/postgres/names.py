"""Finding the schema that holds the library's tables, so that a later change to the search path cannot hide them."""

from sqlalchemy import Connection, text

_CANDIDATES = text("""SELECT CAST(nspname AS text) AS name, pg_table_is_visible(pg_class.oid) AS is_visible
    FROM pg_catalog.pg_class JOIN pg_catalog.pg_namespace ON pg_namespace.oid = relnamespace
    WHERE relname = 'relayer_schema' AND relkind = 'r'""")
_PATHS = text("SELECT setting, reset_val FROM pg_catalog.pg_settings WHERE name = 'search_path'")
_SET_PATH = text("SELECT set_config('search_path', :path, true)")


def find_schema(connection: Connection, *, is_own: bool) -> str | None:
    """`is_own`: no code of the application's has used this transaction, so its search path is the usual one."""
    candidates = connection.execute(_CANDIDATES).all()
    if visible := next((each.name for each in candidates if each.is_visible), None):
        return str(visible) if is_own or len(candidates) == 1 else None
    if is_own or not candidates:
        return None
    paths = connection.execute(_PATHS).one()
    connection.execute(_SET_PATH, {"path": paths.reset_val})
    found = find_schema(connection, is_own=True)
    connection.execute(_SET_PATH, {"path": paths.setting})
    return found
