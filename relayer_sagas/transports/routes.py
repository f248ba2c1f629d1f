"""Publishing outbox rows to a broker. A row is deleted only once the broker has confirmed it."""

import logging
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from sqlalchemy import Connection

from relayer_sagas.base.errors import ConfigurationError, RelayerError
from relayer_sagas.base.interruptions import DeadLetter
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery import telemetry
from relayer_sagas.delivery.failure.policy import DEATHS_ALLOWED, FailurePolicy, Verdict, report, summary
from relayer_sagas.delivery.hooks import EnvelopeHook, HookFailure, Hooks
from relayer_sagas.messages.declare import message_types
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.storage.queue import dead_letters, order_groups, outbox, publications
from relayer_sagas.storage.records import Row, digest
from relayer_sagas.storage.slot import Link
from relayer_sagas.transports.errors import BrokerUnavailableError
from relayer_sagas.transports.outlet import Outlet
from relayer_sagas.transports.protocol import Topic

if TYPE_CHECKING:
    from relayer_sagas.app.relayer import BaseRelayer

logger = logging.getLogger("relayer_sagas")

_BATCH_SIZE = 64
_HOOK_SECONDS = 300.0
_NOT_PUBLISHED = BrokerUnavailableError("The broker is unavailable")


def add_route(
    app: "BaseRelayer", messages: object, topic: object, hooks: Iterable[EnvelopeHook], on_hook_failure: HookFailure
) -> None:
    if not isinstance(topic, Topic):
        raise ConfigurationError(f"A route leads to broker.topic(name), not to a {type(topic).__name__}.")
    if not isinstance(on_hook_failure, HookFailure):
        raise ConfigurationError(f"on_hook_failure must be a HookFailure, not {on_hook_failure!r}.")
    if not isinstance(hooks, Iterable):
        raise ConfigurationError("A route's hooks are a list: write hooks=[hook].")
    if app._database.is_autocommit:
        raise ConfigurationError("A route needs transactions. Remove isolation_level='AUTOCOMMIT' from the engine.")
    kinds = message_types(messages)
    phases = Hooks([(hook, on_hook_failure) for hook in hooks], app._runtime)
    new = Route(app, topic)
    route = app._processors.get(new.name, new)
    if not isinstance(route, Route) or repr(route.topic.broker) != repr(topic.broker):
        raise ConfigurationError(
            f"The outbox already has {new.name!r}, for another broker or a consumer. Give this topic another name."
        )
    if twice := [kind.name for kind in kinds if kind.name in route.hooks]:
        raise ConfigurationError(f"{twice[0]!r} is already routed to topic {topic.name!r}. Remove one of the routes.")
    app._router.learn(*kinds)
    for kind in kinds:
        route.hooks[kind.name] = phases
        app._router.subscribe(kind, route)
    app._serve(route, [route])


class Route:
    """Everything that goes to one topic, so that order for a key holds across message types."""

    def __init__(self, app: "BaseRelayer", topic: Topic) -> None:
        self.topic = topic
        self._system = type(topic.broker).__name__.lower()
        # Stored with each row, so it leaves out the broker's address, which may change.
        self.name = f"route:{self._system}:{topic.name}"
        self.hooks: dict[str, Hooks] = {}  # by wire name
        self._app = app
        self._policy = FailurePolicy()
        self._outlets: list[Outlet] = []  # one for each worker of this process that serves the route

    @property
    def batch_size(self) -> int:
        return 1 if any(self.hooks.values()) else _BATCH_SIZE

    @property
    def is_paused(self) -> bool:
        return self._outlet() is None

    def row_for(self, envelope: Envelope, key: str | None) -> Row:
        return Row(
            envelope, self.name, key, line=None if key is None else digest(self.name, envelope.tenant or "", key)
        )

    def start(self, concurrency: int, *, draining: bool) -> Callable[[float], None]:
        outlet = Outlet(self._app._runtime, self.topic, self._wake_workers)
        outlet.connector.start()
        self._outlets.append(outlet)

        def stop(seconds: float) -> None:
            self._outlets.remove(outlet)
            outlet.connector.stop(seconds)

        return stop

    def process(self, link: Link, rows: Sequence[Row], lease: float) -> list[Outcome | None]:
        first = rows[0]
        # Only a hook can have killed a worker, and a row with hooks comes alone.
        if first.starts is not None and self.hooks.get(first.envelope.type):
            if first.starts >= DEATHS_ALLOWED:
                reason = f"Its worker died or stalled {first.starts} times while publishing it."
                return [self.fail(link, first, DeadLetter(reason))]
            with link.transaction() as connection:
                until = link.database.now(connection) + timedelta(seconds=lease)
                outbox.record_start(link.database, connection, first, until)
        return self._attempt(link, rows, lease, partial(self._publish, link))

    def fail(self, link: Link, row: Row, error: BaseException) -> Outcome | None:
        return self._attempt(link, [row], _HOOK_SECONDS, lambda rows: [error])[0]

    def _attempt(
        self, link: Link, rows: Sequence[Row], lease: float, act: Callable[[list[Row]], list[BaseException | None]]
    ) -> list[Outcome | None]:
        app, database = self._app, link.database
        time_limit = self.topic.broker.timeout.total_seconds() * 3 + (_HOOK_SECONDS if self.batch_size == 1 else 0)
        with publications.holding(link, rows, lease, time_limit) as (mine, finish):
            errors = dict(zip(mine, act(mine) if mine else (), strict=True))
            with finish() as connection:
                now = database.now(connection)
                published = [row for row in mine if errors[row] is None]
                publications.remove(database, connection, published)
                order_groups.advance(database, connection, sorted({row.line for row in published if row.line}), now)
                if unsent := [row for row in mine if isinstance(errors[row], BrokerUnavailableError)]:
                    outbox.release(database, connection, unsent)
                verdicts = {
                    row: self._record_failure(link, connection, row, error, now)
                    for row, error in errors.items()
                    if error is not None and row not in unsent and outbox.lock(database, connection, row)
                }
        for row in published:
            app._settled(row, Outcome.APPLIED, None)
        for row, verdict in verdicts.items():
            self._announce(row, verdict, now)
        outcomes = dict.fromkeys(published, Outcome.APPLIED) | {row: each.outcome for row, each in verdicts.items()}
        return [outcomes.get(row) for row in rows]

    def _publish(self, link: Link, rows: list[Row]) -> list[BaseException | None]:
        outlet = self._outlet()
        if outlet is None:
            return [_NOT_PUBLISHED] * len(rows)
        with outlet.connector.busy():
            publish = partial(self._publish_through, outlet, link, rows)
            return telemetry.publishing(self._system, self.topic.name, rows, publish)

    def _publish_through(self, outlet: Outlet, link: Link, rows: list[Row]) -> list[BaseException | None]:
        if not (hooks := self.hooks.get(rows[0].envelope.type)):
            return outlet.publish(rows)
        link.overdue_at = monotonic() + _HOOK_SECONDS
        try:
            return [self._app._runtime.scope()(partial(self._publish_inside, hooks, outlet, rows[0]))]
        finally:
            link.overdue_at = None

    def _publish_inside(self, hooks: Hooks, outlet: Outlet, row: Row) -> BaseException | None:
        error: BaseException | None
        try:
            hooks.before(row.envelope, None)
            [error] = outlet.publish([row])
            if error is None:
                hooks.after(row.envelope, None)
                return None
        except BrokerUnavailableError as raised:
            # The hook's own, about some other broker. Taken for ours, it would be tried again without end or pause.
            error = RelayerError(summary(raised))
            error.__cause__ = raised
        except BaseException as raised:
            error = raised
        hooks.abandon(row.envelope, None)
        if self._app._runtime.is_cancellation(error):
            raise error
        return error

    def _record_failure(
        self, link: Link, connection: Connection, row: Row, error: BaseException, now: datetime
    ) -> Verdict:
        verdict = self._policy.judge(error, row, now)
        cause = verdict.error
        if verdict.at:
            outbox.retry(link.database, connection, row, verdict.at, summary(cause))
            return Verdict(Outcome.RETRYING, cause, verdict.at)
        dead_letters.bury(link.database, connection, row, now, row.attempts + 1, type(cause).__name__, report(cause))
        return Verdict(Outcome.DEAD_LETTERED, cause)

    def _announce(self, row: Row, verdict: Verdict, now: datetime) -> None:
        what = f"Attempt {row.attempts + 1} at {row.envelope.type} {row.envelope.id} for {self.name}"
        why = ascii(summary(verdict.error))[1:-1]
        if verdict.at:
            wait = (verdict.at - now).total_seconds()
            self._app._expect(wait)
            logger.warning("%s failed; it is retried in %.3g s. %s", what, wait, why)
        else:
            message = "%s failed; it is dead letter %s, and holds its key until it is replayed or discarded. %s"
            logger.error(message, what, row.seq, why)
        self._app._settled(row, verdict.outcome, verdict.error)

    def _outlet(self) -> Outlet | None:
        return next((outlet for outlet in tuple(self._outlets) if outlet.is_connected), None)

    def _wake_workers(self) -> None:
        for worker in self._app._workers:
            worker.hear(self.name)
