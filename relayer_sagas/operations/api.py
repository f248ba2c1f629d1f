"""`Operations` and its awaited twin."""

import asyncio
from collections.abc import Callable, Collection, Coroutine
from datetime import timedelta
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from relayer_sagas.app.relayer import BaseRelayer
from relayer_sagas.app.wiring import Wiring, wiring_of
from relayer_sagas.base.durations import seconds
from relayer_sagas.base.errors import ConfigurationError, MessageError
from relayer_sagas.delivery.dead_letters import DeadLetter, DeadLetters
from relayer_sagas.operations import controls, dead_letters, health, sagas
from relayer_sagas.operations.check import Check
from relayer_sagas.operations.explain import explain
from relayer_sagas.operations.purge import Purge
from relayer_sagas.operations.records import (
    BulkResult,
    CheckReport,
    DeadLetterFilter,
    DeadLetterGroup,
    DeadLetterSummary,
    Health,
    Page,
    Progress,
    PurgeReport,
    QueueStatus,
    SagaCounts,
    SagaDetail,
    SagaSummary,
    ScheduleStatus,
)
from relayer_sagas.operations.values import ago
from relayer_sagas.storage.slot import ConnectionSlot, transaction_on

P = ParamSpec("P")
T = TypeVar("T")

_ALL = DeadLetterFilter()


def _quietly(what: str, done: int) -> None:
    pass


class Operations:
    """What the commands and the console do, for a `Relayer`.

    A saga's `name` is its table's or document's, or its class's. A value that cannot be used raises `MessageError`.
    """

    def __init__(self, app: BaseRelayer) -> None:
        if not isinstance(app, BaseRelayer) or wiring_of(app).environment.runtime.is_async:
            raise ConfigurationError("Operations takes a Relayer. For an AsyncRelayer, use AsyncOperations.")
        self._app = app

    @property
    def _wiring(self) -> Wiring:
        return wiring_of(self._app)

    @property
    def saga_names(self) -> tuple[str, ...]:
        return tuple(store.name for store in sagas.stores_of(self._wiring))

    def status(self) -> tuple[QueueStatus, ...]:
        """Every consumer and route, then any other name that has messages stored."""
        return health.status(self._wiring)

    def health(self, *, max_due_age: timedelta | None = None) -> Health:
        """The database, and the workers running in this process. An outage is a problem in the result, not an error."""
        if max_due_age is not None:
            seconds(max_due_age, "max_due_age", error=MessageError)
        return health.health(self._wiring, max_due_age)

    def schedules(self) -> tuple[ScheduleStatus, ...]:
        return controls.schedules(self._wiring)

    def pause(self, name: str) -> bool:
        """Have no worker start work for this consumer, route or schedule. Returns False if it is already paused."""
        return controls.pause(self._wiring, name)

    def resume(self, name: str) -> bool:
        """Returns False if it is not paused."""
        return controls.resume(self._wiring, name)

    def saga_counts(self) -> tuple[SagaCounts, ...]:
        """It reads every saga's row."""
        return sagas.count(self._wiring)

    def sagas(
        self,
        name: str,
        *,
        key: object = None,
        status: str | None = None,
        idle_for: timedelta | None = None,
        tenant: str | None = None,
        after: str | None = None,
        limit: int = 50,
    ) -> Page[SagaSummary]:
        """Those that match every filter given, in the order of their primary key."""
        store = sagas.store_named(self._wiring, name)
        return sagas.search(
            self._wiring, store, key=key, status=status, idle_for=idle_for, tenant=tenant, after=after, limit=limit
        )

    def find_sagas(self, key: object, *, tenant: str | None = None, limit: int = 50) -> tuple[SagaSummary, ...]:
        """The sagas of any name, and unless one is given of any tenant, that have this key."""
        return sagas.find(self._wiring, key, tenant, limit)

    def saga(
        self, name: str, key: object, *, tenant: str | None = None, before: int | None = None, limit: int = 100
    ) -> SagaDetail:
        """Its state, its last `limit` history entries, and what it waits for. Raises `SagaNotFoundError`."""
        return sagas.detail(self._wiring, sagas.store_named(self._wiring, name), key, tenant, before, limit)

    def reject(self, name: str, key: object, reason: str, *, tenant: str | None = None) -> bool:
        """Reject an active saga, which then compensates. Returns False if it is not active."""
        return sagas.reject(self._wiring, sagas.store_named(self._wiring, name), key, reason, tenant)

    def dead_letter_groups(self, which: DeadLetterFilter = _ALL, *, limit: int = 100) -> tuple[DeadLetterGroup, ...]:
        """By consumer, message type and error class, largest first."""
        return dead_letters.groups(self._wiring, which, limit)

    def dead_letters(
        self, which: DeadLetterFilter = _ALL, *, after: int | str | None = None, limit: int = 50
    ) -> Page[DeadLetterSummary]:
        """In the order of their ids, which is the order of sending."""
        return dead_letters.page(self._wiring, which, after, limit)

    def dead_letter(self, id: int | str) -> DeadLetter:
        """With its envelope and traceback. Raises `DeadLetterNotFoundError`."""
        return DeadLetters(self._app).get(id)

    def replay(self, which: DeadLetterFilter, *, dry_run: bool = False, progress: Progress = _quietly) -> BulkResult:
        """Queue the matching dead letters again, each once. It commits in batches, and may be stopped and run again."""
        return (
            dead_letters.count(self._wiring, which) if dry_run else dead_letters.replay(self._wiring, which, progress)
        )

    def discard(self, which: DeadLetterFilter, *, dry_run: bool = False, progress: Progress = _quietly) -> BulkResult:
        """Drop the matching dead letters for good, logging each. What waited behind them goes on."""
        return (
            dead_letters.count(self._wiring, which) if dry_run else dead_letters.discard(self._wiring, which, progress)
        )

    def check(self, *, progress: Progress = _quietly) -> CheckReport:
        """Decode, with this code, whatever is stored and may still be needed. It changes nothing."""
        with ConnectionSlot(self._wiring.database) as slot:
            return Check(self._wiring, slot, progress).run()

    def explain(self, consumer: str | None = None) -> dict[str, tuple[str, ...]]:
        """For that consumer or for each, in sentences, what it declares that keeps it from the fast path."""
        return explain(self._wiring, consumer)

    def purge(
        self,
        *,
        inbox: timedelta | None = None,
        ended_sagas: timedelta | None = None,
        names: Collection[str] | None = None,
        dead_letters: timedelta | None = None,
        dry_run: bool = False,
        progress: Progress = _quietly,
    ) -> PurgeReport:
        """Delete what is older than these ages. `inbox` defaults to the application's retention; the others to never.

        An ended saga goes with its history, and its key can then start again. `names` limits which sagas.
        """
        wiring = self._wiring
        if names is not None and ended_sagas is None:
            raise MessageError("Sagas were named, but no age was given from which ended ones are purged.")
        names = [names] if isinstance(names, str) else names
        stores = (
            sagas.stores_of(wiring)
            if names is None
            else dict.fromkeys(sagas.store_named(wiring, name) for name in names)
        )
        with transaction_on(wiring.database, write=False) as connection:
            now = wiring.database.now(connection)
        ages = {"inbox": wiring.environment.inbox_retention if inbox is None else inbox, "ended_sagas": ended_sagas}
        ages["dead_letters"] = dead_letters
        before = {
            name: ago(now, seconds(age, name, error=MessageError)) for name, age in ages.items() if age is not None
        }
        purge = Purge(wiring, dry_run, progress)
        # Sagas go first, so that a dry run counts the same ones: a dead letter keeps its saga until the next purge.
        for store in stores if ended_sagas is not None else ():
            purge.sagas(store, before["ended_sagas"])
        if dead_letters is not None:
            purge.dead_letters(before["dead_letters"])
        purge.inbox(before["inbox"])
        return purge.report


class BlockingOperations(Operations):
    """For either kind of application. For an `AsyncRelayer`, its methods must be called through the greenlet bridge."""

    def __init__(self, app: BaseRelayer) -> None:
        self._app = app


def _awaited(method: Callable[Concatenate[Operations, P], T]) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def twin(self: "AsyncOperations", /, *args: P.args, **kwargs: P.kwargs) -> T:
        if not self._is_async:
            return await asyncio.to_thread(method, self._sync, *args, **kwargs)
        from relayer_sagas.asyncio.runtime import bridge

        return await bridge(method, self._sync, *args, **kwargs)

    return twin


class AsyncOperations:
    """`Operations`, awaited. It takes an `AsyncRelayer`, or a `Relayer`, whose work it does on a thread."""

    def __init__(self, app: BaseRelayer) -> None:
        if not isinstance(app, BaseRelayer):
            raise ConfigurationError(f"Expected an AsyncRelayer or a Relayer, not {type(app).__name__}.")
        self._sync = BlockingOperations(app)
        self._is_async = wiring_of(app).environment.runtime.is_async

    @property
    def saga_names(self) -> tuple[str, ...]:
        return self._sync.saga_names

    status = _awaited(Operations.status)
    health = _awaited(Operations.health)
    schedules = _awaited(Operations.schedules)
    pause = _awaited(Operations.pause)
    resume = _awaited(Operations.resume)
    saga_counts = _awaited(Operations.saga_counts)
    sagas = _awaited(Operations.sagas)
    find_sagas = _awaited(Operations.find_sagas)
    saga = _awaited(Operations.saga)
    reject = _awaited(Operations.reject)
    dead_letter_groups = _awaited(Operations.dead_letter_groups)
    dead_letters = _awaited(Operations.dead_letters)
    dead_letter = _awaited(Operations.dead_letter)
    replay = _awaited(Operations.replay)
    discard = _awaited(Operations.discard)
    check = _awaited(Operations.check)
    explain = _awaited(Operations.explain)
    purge = _awaited(Operations.purge)
