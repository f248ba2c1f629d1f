"""Losing a race to another transaction. The attempt is rerun at once, and spends nothing."""

from sqlalchemy.orm.exc import StaleDataError


class ConflictError(StaleDataError):
    """Another transaction got there first."""


class LostCreationError(ConflictError):
    """The state's INSERT hit a unique constraint. If a rerun hits it again, no race was the cause."""


def is_conflict(error: BaseException) -> bool:
    return isinstance(error, StaleDataError)
