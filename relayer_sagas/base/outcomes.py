"""How a delivery ends, and what a consumer may do about a failure."""

from enum import StrEnum


class Outcome(StrEnum):
    """Whatever the outcome, the database has the message, so a broker may be acknowledged."""

    APPLIED = "applied"
    DUPLICATE = "duplicate"
    LATE = "late"
    POSTPONED = "postponed"
    RETRYING = "retrying"
    DEAD_LETTERED = "dead_lettered"
    DISCARDED = "discarded"
    REJECTED = "rejected"
    UNKNOWN = "unknown"  # only in history: a flow's outside step was attempted, and may have taken effect


class Action(StrEnum):
    RETRY = "retry"
    DEAD_LETTER = "dead_letter"
    DISCARD = "discard"
    REJECT = "reject"
