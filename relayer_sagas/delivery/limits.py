"""A limit on how many deliveries run at once, or start in a while, as it is declared."""

from dataclasses import dataclass

from relayer_sagas.base.durations import seconds
from relayer_sagas.base.errors import ConfigurationError, MessageError
from relayer_sagas.storage.records import HIGHEST_PRIORITY, digest

_LARGEST = 1_000_000


@dataclass(frozen=True)
class Limit:
    count: int
    per: float | None = None  # None for a limit on concurrency
    by_tenant: bool = False
    step: str | None = None  # None for all of the consumer's deliveries

    def __str__(self) -> str:
        what = "at once" if self.per is None else f"in {self.per:g} s"
        whose = " for each tenant" if self.by_tenant else "" if self.step is None else f" for the step {self.step!r}"
        return f"{self.count:,} {what}{whose}"

    def covers(self, step: str | None) -> bool:
        return self.step in (None, step)

    def owner(self, tenant: str | None) -> str:
        """Whose use of it counts against this tenant's."""
        return (tenant or "") if self.by_tenant else ""

    def stored_name(self, consumer: str, tenant: str | None) -> str:
        return digest(consumer, self.step or "", repr(self.per), str(self.by_tenant), self.owner(tenant))


def concurrency_limit(count: object, by: object, title: str, step: str | None = None) -> Limit:
    return Limit(_count(count, f"The concurrency limit of {title}"), None, by is not None and by_tenant(by), step)


def rate_limit(count: object, per: object, by: object, title: str, step: str | None = None) -> Limit:
    window = seconds(per, f"per= in the rate limit of {title}", positive=True)
    return Limit(_count(count, f"The rate limit of {title}"), window, by is not None and by_tenant(by), step)


def by_tenant(by: object) -> bool:
    if by != "tenant":
        raise ConfigurationError(f"by= can only be 'tenant', not {by!r}.")
    return True


def checked_priority(priority: object) -> int:
    if isinstance(priority, bool) or not isinstance(priority, int) or abs(priority) > HIGHEST_PRIORITY:
        raise MessageError(
            f"A priority is a whole number from {-HIGHEST_PRIORITY} to {HIGHEST_PRIORITY}, not {priority!r:.80}."
        )
    return int(priority)


def _count(count: object, what: str) -> int:
    if isinstance(count, bool) or not isinstance(count, int) or not 1 <= count <= _LARGEST:
        raise ConfigurationError(f"{what} must be a whole number from 1 to {_LARGEST:,}, not {count!r}.")
    return count
