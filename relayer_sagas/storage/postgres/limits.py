"""Having the server end a transaction whose worker has frozen or vanished, and so free its locks."""

from sqlalchemy import Connection, text

_WRITING = "10s"
_READING = "60s"  # it holds no row, and an operator's command may decode a page of rows between two statements


def against_silence(limit: str) -> str:
    """Columns for a SELECT. The second covers a server that is stuck sending; other systems log that they lack it."""
    return f"""set_config('idle_in_transaction_session_timeout', {limit}, true),
        CASE WHEN strpos(version(), 'linux') > 0 THEN set_config('tcp_user_timeout', {limit}, true) END"""


OF_WRITING = against_silence(f"'{_WRITING}'")
_BOUND_WRITING = text(f"SELECT {OF_WRITING}")
_BOUND_READING = text(f"SET LOCAL idle_in_transaction_session_timeout = '{_READING}'")  # it takes no snapshot


def bound(connection: Connection, *, write: bool) -> None:
    connection.execute(_BOUND_WRITING if write else _BOUND_READING)
