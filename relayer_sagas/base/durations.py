"""Checking the durations and moments that applications give."""

from datetime import UTC, datetime, timedelta

from relayer_sagas.base.errors import ConfigurationError, MessageError, RelayerError

_LONGEST = timedelta(days=365_000)


def seconds(
    duration: object, what: str, *, positive: bool = False, error: type[RelayerError] = ConfigurationError
) -> float:
    if not isinstance(duration, timedelta):
        raise error(f"{what} must be a timedelta, such as timedelta(seconds=30), not {duration!r}.")
    if duration < timedelta(0) or (positive and not duration):
        raise error(f"{what} must be {'more than zero' if positive else 'zero or more'}, not {duration!r}.")
    if duration > _LONGEST:
        raise error(f"{what} must be under a thousand years, not {duration!r}.")
    return duration.total_seconds()


def schedule(after: timedelta | None, at: datetime | None) -> tuple[datetime | None, float]:
    """When a message falls due: a moment in UTC, or else a delay in seconds. The past means now."""
    if at is None:
        if after is None or (isinstance(after, timedelta) and after < timedelta(0)):
            return None, 0.0
        return None, seconds(after, "after=", error=MessageError)
    if after is not None:
        raise MessageError("Give after= or at=, not both.")
    if not isinstance(at, datetime):
        raise MessageError(f"at= must be a datetime, not {at!r}.")
    if at.utcoffset() is None:
        raise MessageError(f"at={at.isoformat()} is a naive datetime. Give it a time zone, such as tzinfo=UTC.")
    if not 1 < at.year < 9999:
        raise MessageError(f"at={at.isoformat()} is out of range; the year must be from 2 to 9998.")
    return at.astimezone(UTC), 0.0
