"""Why a unit of work failed: the true cause, and whether the database is to blame."""

from dataclasses import dataclass, replace

from relayer_sagas.base.errors import DatabaseUnavailableError
from relayer_sagas.base.interruptions import Duplicate
from relayer_sagas.delivery.conflicts import ConflictError
from relayer_sagas.delivery.deadline import Deadline
from relayer_sagas.storage.connection import WatchedConnection, out_of_time
from relayer_sagas.storage.slot import ConnectionSlot


@dataclass(eq=False)
class AttemptFailed(Exception):
    """A unit of work was rolled back, or its commit was not answered."""

    cause: BaseException  # the true one, whatever application code made of it
    is_overdue: bool
    is_unreachable: bool = False  # the database is out
    was_cut: bool = False  # the database let it begin, and then the connection was lost
    is_in_doubt: bool = False  # COMMIT may have been sent
    has_failed_statement: bool = False


def diagnose(
    error: BaseException,
    fatal_error: BaseException | None,
    slot: ConnectionSlot,
    connection: WatchedConnection | None,
    deadline: Deadline,
) -> AttemptFailed:
    """Before the rollback, which erases the evidence."""
    is_overdue = deadline.has_passed
    if connection is None and slot.outage is not None:
        return AttemptFailed(slot.outage, is_overdue, is_unreachable=True)
    if connection and connection.outage and (connection.silent or not is_overdue):
        outage = caused(slot.unavailable(connection.outage), error)
        return AttemptFailed(outage, is_overdue, is_unreachable=True, was_cut=connection.is_under_way)
    if is_overdue and not isinstance(fatal_error, Duplicate):
        error = caused(out_of_time(deadline.time_limit), error)
    elif fatal_error is not None:
        error = fatal_error
    elif connection and connection.is_conflicted:
        error = caused(ConflictError(f"The database reported: {connection.failure}"), error)
    return AttemptFailed(error, is_overdue)


def settle_doubt(failure: AttemptFailed, slot: ConnectionSlot, connection: WatchedConnection | None) -> AttemptFailed:
    """After the rollback: an error that looked like an outage was one only if that connection cannot write now."""
    if connection is None or connection.suspect is None or failure.is_unreachable or failure.is_overdue:
        return failure
    if slot.connection is not connection or connection.outage or connection.invalidated:
        return replace(failure, cause=slot.unavailable(connection.suspect), is_unreachable=True, was_cut=True)
    try:
        slot.require_writable()
    except DatabaseUnavailableError as outage:
        return replace(failure, cause=outage, is_unreachable=True)
    return failure


def caused(error: BaseException, cause: BaseException) -> BaseException:
    if type(cause) is type(error):
        return cause
    error.__cause__ = cause
    return error
