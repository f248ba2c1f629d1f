"""One schedule as it is declared, and which of its ticks to send."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import islice, takewhile
from typing import get_args

from relayer_sagas.base.errors import ConfigurationError, MessageError
from relayer_sagas.base.runtime import is_async_function
from relayer_sagas.delivery.handlers import require_arguments
from relayer_sagas.messages.declare import MessageType, message_type
from relayer_sagas.schedules.missed import Missed
from relayer_sagas.schedules.rules import Rule, rule_of

_AT_ONCE = 200  # ticks to a transaction
_HICCUP = timedelta(seconds=2)  # so late, no tick counts as missed
_GRACE = timedelta(minutes=1)  # so late, the latest does not


@dataclass(frozen=True)
class Schedule:
    name: str
    make: Callable[[datetime], object]
    kind: MessageType | None  # unless a function makes the message
    rule: Rule
    missed: Missed

    def due(self, since: datetime, now: datetime) -> tuple[list[datetime], datetime]:
        """The ticks to send, and the tick up to which all are then dealt with."""
        after = None if self.missed == "all" else now - _HICCUP
        ticks = list(islice(takewhile(lambda tick: tick <= now, self.rule.ticks(since, after)), _AT_ONCE))
        if ticks:
            return ticks, ticks[-1]
        latest = self.rule.latest(since, now)
        if latest is None:
            return [], since
        return [latest] if self.missed == "latest" or now - latest <= _GRACE else [], latest


def schedule_of(
    name: object, message: object, cron: object, every: object, timezone: object, missed: Missed
) -> Schedule:
    if not (isinstance(name, str) and 0 < len(name) <= 100 and name.isprintable()):
        raise ConfigurationError(f"A schedule's name must be 1 to 100 printable characters, not {name!a:.120}.")
    if missed not in get_args(Missed):
        raise ConfigurationError(f"missed= of the schedule {name!r} is 'latest', 'all' or 'none', not {missed!r}.")
    rule = rule_of(name, cron, every, timezone)
    if isinstance(message, type):
        raise ConfigurationError(
            f"The schedule {name!r} sends a message, not its class. Write {message.__name__}(...), "
            f"or lambda tick: {message.__name__}(...)."
        )
    if callable(message):
        require_arguments(message, "tick")
        if is_async_function(message):
            raise ConfigurationError(
                f"The function of the schedule {name!r} only makes a message. It must not be async."
            )
        return Schedule(name, message, None, rule, missed)
    try:
        kind = message_type(type(message))
        kind.codec.encode(message)
        kind.key_of(message)
    except MessageError as error:
        raise ConfigurationError(f"The schedule {name!r} cannot send this. {error}") from None
    return Schedule(name, lambda tick: message, kind, rule, missed)
