"""When a schedule ticks. Moments come and go in UTC."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import count, takewhile
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from relayer_sagas.base.durations import seconds
from relayer_sagas.base.errors import ConfigurationError

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_SHORTEST = 0.1


@dataclass(frozen=True)
class Rule:
    zone: tzinfo
    cron: str | None
    every: timedelta

    def __str__(self) -> str:
        """It is stored, and a schedule counts as changed when it differs."""
        return f"{self.cron} in {self.zone}" if self.cron else f"every {self.every.total_seconds():.15g} s"

    def ticks(self, since: datetime, after: datetime | None = None) -> Iterator[datetime]:
        """Those later than `after`, or than `since`, which is a tick or the schedule's start."""
        after = max(since, after or since)
        if self.cron is None:
            return (since + number * self.every for number in count((after - since) // self.every + 1))
        # From within a repeated hour, cronsim may give a time of that hour's first pass.
        found = (tick.astimezone(UTC) for tick in CronSim(self.cron, after.astimezone(self.zone)))
        return (tick for tick in found if tick > after)

    def latest(self, since: datetime, now: datetime) -> datetime | None:
        """The last tick up to now. It looks back ever further, so a long downtime costs no more than a short one."""
        span = timedelta(minutes=1)
        while True:
            if found := deque(takewhile(lambda tick: tick <= now, self.ticks(since, now - span)), 1):
                return found[0]
            if now - span <= since:
                return None
            span *= 8


def rule_of(name: str, cron: object, every: object, timezone: object) -> Rule:
    if (cron is None) == (every is None):
        raise ConfigurationError(f"The schedule {name!r} needs cron= or every=, and not both.")
    zone = _zone(name, timezone)
    if isinstance(cron, str):
        return Rule(zone, _expression(name, cron), timedelta(0))
    if cron is not None:
        raise ConfigurationError(f"cron= of the schedule {name!r} is text, such as '0 2 * * *', not {cron!r}.")
    if (interval := seconds(every, f"every= of the schedule {name!r}", positive=True)) < _SHORTEST:
        raise ConfigurationError(f"every= of the schedule {name!r} must be at least {_SHORTEST} s, not {every!r}.")
    return Rule(zone, None, timedelta(seconds=interval))


def _expression(name: str, given: str) -> str:
    cron = " ".join(_NICKNAMES.get(given.strip().lower(), given).upper().split())
    try:
        if cron.count(" ") != 4:
            raise CronSimError("It needs five fields: minute, hour, day, month and weekday. For seconds, use every=")
        if next(CronSim(cron, datetime.now(UTC)), None) is None:
            raise CronSimError("No such day ever comes")
    except CronSimError as error:
        raise ConfigurationError(f"The schedule {name!r} cannot use cron={given!r}. {error}.") from None
    return cron


def _zone(name: str, given: object) -> tzinfo:
    if isinstance(given, ZoneInfo) and given.key:
        given = given.key
    try:
        return UTC if given is UTC or str(given).strip().upper() == "UTC" else ZoneInfo(str(given).strip())
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ConfigurationError(
            f"The schedule {name!r} has an unknown timezone, {given!r}. Give an IANA name, such as 'Europe/Berlin'. "
            "On a host that has no zones, install tzdata."
        ) from None
