"""`Operations` and its awaited twin."""

import asyncio
from collections.abc import Callable, Collection, Coroutine, Mapping
from datetime import datetime, timedelta
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from relayer_sagas.app.relayer import BaseRelayer
from relayer_sagas.app.wiring import Wiring, wiring_of
from relayer_sagas.base.durations import seconds
from relayer_sagas.base.errors import ConfigurationError, MessageError
from relayer_sagas.delivery.dead_letters import DeadLetter
from relayer_sagas.delivery.dead_letters import get as get_dead_letter
from relayer_sagas.operations import controls, dead_letters, erasure, health, repairs, sagas, sending
from relayer_sagas.operations.check import Check
from relayer_sagas.operations.detail import detail
from relayer_sagas.operations.explain import explain
from relayer_sagas.operations.locating import Located, locate, refusing_unfit_keys, store_named, stores_of
from relayer_sagas.operations.purge import Purge
from relayer_sagas.operations.records import (
    BulkResult,
    CheckReport,
    DeadLetterFilter,
    DeadLetterGroup,
    DeadLetterSummary,
    EraseReport,
    Health,
    Page,
    Progress,
    PurgeReport,
    QueueStatus,
    ReencryptReport,
    SagaCounts,
    SagaDetail,
    SagaSummary,
    ScheduleStatus,
)
from relayer_sagas.operations.reencryption import Reencryption
from relayer_sagas.operations.values import LARGEST_PAGE, ago, operator
from relayer_sagas.sagas import outside
from relayer_sagas.storage.slot import ConnectionSlot, transaction_on

P = ParamSpec("P")
T = TypeVar("T")

_ALL = DeadLetterFilter()


def _quietly(what: str, done: int) -> None:
    pass


class Operations:
    """What the commands and the console do, for a `Relayer`.

    A saga's `name` is its table's or document's, or its class's. A value that cannot be used raises `MessageError`.
    History records a change as made `by` that name, or else by this process's account. With `version`, a change raises
    `RepairRefusedError` unless the saga is still at it.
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
        return tuple(store.name for store in stores_of(self._wiring))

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
        step: str | None = None,
        idle_for: timedelta | None = None,
        tenant: str | None = None,
        after: str | None = None,
        limit: int = 50,
    ) -> Page[SagaSummary]:
        """Those that match every filter given, in the order of their primary key.

        With no `status`, `idle_for` leaves out those that have ended.
        """
        store = store_named(self._wiring, name)
        return sagas.search(
            self._wiring,
            store,
            key=key,
            status=status,
            step=step,
            idle_for=idle_for,
            tenant=tenant,
            after=after,
            limit=limit,
        )

    def find_sagas(self, key: object, *, tenant: str | None = None, limit: int = 50) -> tuple[SagaSummary, ...]:
        """The sagas of any name, and unless one is given of any tenant, that have this key."""
        return sagas.find(self._wiring, key, tenant, limit)

    def saga(
        self, name: str, key: object, *, tenant: str | None = None, before: int | None = None, limit: int = 100
    ) -> SagaDetail:
        """Its state, its last `limit` history entries, and what it waits for. Raises `SagaNotFoundError`."""
        return detail(self._wiring, self._locate(name, key, tenant), before, limit)

    def reject(
        self,
        name: str,
        key: object,
        reason: str,
        *,
        tenant: str | None = None,
        by: str | None = None,
        version: int | str | None = None,
    ) -> bool:
        """Reject an active saga, which then compensates. Returns False if it is not active."""
        place, catalog = self._locate(name, key, tenant), self._wiring.catalog
        with refusing_unfit_keys(self._wiring):
            return outside.reject(
                catalog, None, place.store, place.key, tenant, reason, by=operator(by), version=version
            )

    def send(
        self,
        type: str,
        body: str | bytes | Mapping[str, Any],
        *,
        id: str | None = None,
        source: str = "relayer",
        tenant: str | None = None,
        correlation_id: str | None = None,
        headers: Mapping[str, str] | None = None,
        after: timedelta | None = None,
        at: datetime | None = None,
        priority: int = 0,
    ) -> str:
        """Validate JSON, or a mapping, as the message of that name, and send it as `app.send` does. Returns its id."""
        envelope = {"id": id, "source": source, "tenant": tenant, "correlation_id": correlation_id, "headers": headers}
        return sending.send(self._wiring, type, body, envelope | {"after": after, "at": at, "priority": priority})

    def edit(
        self,
        name: str,
        key: object,
        changes: Mapping[str, Any],
        reason: str,
        *,
        tenant: str | None = None,
        by: str | None = None,
        version: int | str | None = None,
    ) -> dict[str, tuple[Any, Any]]:
        """Change the state through the ORM, and wake its held messages. Returns each change, before and after.

        For a column that does not hold text, a `str` is read as a person types it.
        """
        return repairs.edit(self._wiring, self._request(name, key, tenant, _given(reason), by, version), changes)

    def complete(
        self,
        name: str,
        key: object,
        reason: str,
        *,
        tenant: str | None = None,
        by: str | None = None,
        version: int | str | None = None,
    ) -> bool:
        """End an active saga without running any of its code, and cancel its timeouts. False if it is not active."""
        return repairs.complete(self._wiring, self._request(name, key, tenant, _given(reason), by, version))

    def fire(
        self,
        name: str,
        key: object,
        timeout: str,
        reason: str | None = None,
        *,
        tenant: str | None = None,
        by: str | None = None,
        version: int | str | None = None,
    ) -> bool:
        """Make a timeout due now; for a flow, a step's `within` or `after`. Returns False if it is already due."""
        return repairs.fire(self._wiring, self._request(name, key, tenant, reason, by, version), timeout)

    def erase(
        self,
        name: str,
        key: object,
        *,
        tenant: str | None = None,
        force: bool = False,
        dry_run: bool = False,
        by: str | None = None,
        version: int | str | None = None,
    ) -> EraseReport:
        """Delete the state and every stored body to or from it. One that has not ended needs `force`."""
        request = self._request(name, key, tenant, None, by, version)
        return erasure.erase(self._wiring, request, force=force, dry_run=dry_run)

    def reencrypt(self, *, dry_run: bool = False, progress: Progress = _quietly) -> ReencryptReport:
        """Rewrite every stored body under the first key. It commits in batches, and may be stopped and run again."""
        with ConnectionSlot(self._wiring.database) as slot:
            return Reencryption(self._wiring, slot, progress).run(dry_run=dry_run)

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
        return get_dead_letter(self._wiring.environment, id, needs_key=False)

    def replay(
        self,
        which: DeadLetterFilter,
        *,
        dry_run: bool = False,
        progress: Progress = _quietly,
        even_if_rejected: bool = False,
    ) -> BulkResult:
        """Queue the matching dead letters again, each once. It commits in batches, and may be stopped and run again.

        It skips those whose sender has since been rejected, unless they are named by `ids`, or `even_if_rejected`.
        """
        skips = not even_if_rejected and getattr(which, "ids", None) is None
        if dry_run:
            return dead_letters.count(self._wiring, which, skips=skips)
        return dead_letters.replay(self._wiring, which, progress, skips=skips)

    def discard(
        self, which: DeadLetterFilter, *, dry_run: bool = False, progress: Progress = _quietly, by: str | None = None
    ) -> BulkResult:
        """Drop the matching dead letters for good, logging each. What waited behind them goes on."""
        if dry_run:
            return dead_letters.count(self._wiring, which)
        return dead_letters.discard(self._wiring, which, progress, operator(by))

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
        stores = stores_of(wiring) if names is None else dict.fromkeys(store_named(wiring, name) for name in names)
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

    def _locate(self, name: str, key: object, tenant: str | None) -> Located:
        return locate(store_named(self._wiring, name), key, tenant)

    def _request(
        self, name: str, key: object, tenant: str | None, reason: str | None, by: str | None, version: int | str | None
    ) -> repairs.Request:
        return repairs.Request(self._locate(name, key, tenant), reason, operator(by), version)


def _given(reason: str) -> str:
    if not isinstance(reason, str) or not reason.strip():
        raise MessageError("Give a reason: the saga's history keeps it.")
    return reason


class BlockingOperations(Operations):
    """For the commands, on either kind of application. With an `AsyncRelayer`, call it through the greenlet bridge."""

    def __init__(self, app: BaseRelayer) -> None:
        self._app = app

    def known(self, which: DeadLetterFilter) -> DeadLetterFilter:
        dead_letters.require_known_names(self._wiring, which)
        return which

    def groups_to_take(self, which: DeadLetterFilter, *, skips: bool) -> tuple[DeadLetterGroup, ...]:
        return dead_letters.groups(self._wiring, which, LARGEST_PAGE, skips=skips)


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
    send = _awaited(Operations.send)
    edit = _awaited(Operations.edit)
    complete = _awaited(Operations.complete)
    fire = _awaited(Operations.fire)
    erase = _awaited(Operations.erase)
    reencrypt = _awaited(Operations.reencrypt)
    dead_letter_groups = _awaited(Operations.dead_letter_groups)
    dead_letters = _awaited(Operations.dead_letters)
    dead_letter = _awaited(Operations.dead_letter)
    replay = _awaited(Operations.replay)
    discard = _awaited(Operations.discard)
    check = _awaited(Operations.check)
    explain = _awaited(Operations.explain)
    purge = _awaited(Operations.purge)
