"""An application's consumers and routes, by the name on their outbox rows."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery.consumer import Consumer
from relayer_sagas.delivery.environment import Environment
from relayer_sagas.delivery.gate import Gate
from relayer_sagas.storage.records import QueuedMessage
from relayer_sagas.storage.slot import ConnectionSlot


class Processor(Protocol):
    """A consumer or a route, as a worker sees it."""

    @property
    def name(self) -> str: ...

    @property
    def batch_size(self) -> int:
        """How many rows `process` takes at once."""

    @property
    def is_paused(self) -> bool:
        """While true, none of its rows are claimed."""

    @property
    def gate(self) -> Gate | None:
        """If it has one, its rows are claimed from lanes."""

    def goes_alone(self, row: QueuedMessage) -> bool:
        """Whether this row cannot be part of a batch."""

    def runs_beside(self, row: QueuedMessage) -> bool:
        """Whether this row neither waits for its saga's other rows, nor keeps them waiting."""

    def process(self, slot: ConnectionSlot, rows: Sequence[QueuedMessage], lease: float) -> Sequence[Outcome | None]:
        """Handle claimed rows; None stands for one that was not. On `DatabaseUnavailableError` the claims go back."""

    def fail(
        self, slot: ConnectionSlot, row: QueuedMessage, error: BaseException, *, skip_user_code: bool = False
    ) -> Outcome | None:
        """Record the failure of a row that was still running at `slot.overdue_at`."""


class Service(Protocol):
    """Something that lives as long as a worker that serves its processor, such as a broker's subscription."""

    def start(self, concurrency: int, *, draining: bool) -> Callable[[float], None]:
        """Returns once it has tried to start, with a function that stops it within so many seconds.

        `draining` is true for `run_until_idle`, which handles only what is in the outbox.
        """


class Registry:
    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self.consumers: dict[str, Consumer] = {}
        self.processors: dict[str, Processor] = {}
        self.services: dict[str, list[Service]] = {}
        self.scheduler: Service | None = None  # every worker runs it
        self.unbuilt: dict[object, str] = {}  # the name of each builder that has yet to build

    def add(self, processor: Processor, services: Iterable[Service] = ()) -> None:
        self.processors[processor.name] = processor
        self.services[processor.name] = list(services)

    def services_of(self, names: Iterable[str]) -> list[Service]:
        return [*(each for name in names for each in self.services[name]), *filter(None, [self.scheduler])]

    def has_outside_steps(self, names: Iterable[str]) -> bool:
        consumers = filter(None, map(self.consumers.get, names))
        return any(each.outside and each.is_internal for consumer in consumers for each in consumer.bindings.values())

    def require_all_built(self) -> None:
        for name in self.unbuilt.values():
            raise ConfigurationError(f"The consumer {name!r} was never built. End its chain with .build().")

    def select(self, names: Sequence[str] | None) -> dict[str, Processor]:
        """Those with these names, or all."""
        self.require_all_built()
        for name in names or ():
            if name not in self.processors:
                known = ", ".join(self.processors) or "none"
                raise ConfigurationError(f"There is no consumer named {name!r}. This application has: {known}.")
        return {name: each for name, each in self.processors.items() if names is None or name in names}


class HasRegistry(Protocol):
    """All that a lower layer sees of an application. Ask at each use: the test kit lends an application another."""

    def __registry__(self) -> Registry: ...
