"""Publishing outbox rows to a broker. A row is deleted only once the broker has confirmed it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from time import monotonic

from relayer_sagas.base.errors import ConfigurationError, RelayerError
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery import telemetry, withdrawal
from relayer_sagas.delivery.decryption import process_decrypted
from relayer_sagas.delivery.environment import Environment
from relayer_sagas.delivery.failure import recording
from relayer_sagas.delivery.failure.policy import FailurePolicy, too_many_deaths
from relayer_sagas.delivery.failure.text import summary
from relayer_sagas.delivery.hooks import EnvelopeHook, HookFailure, Hooks
from relayer_sagas.delivery.registry import Registry
from relayer_sagas.messages.declare import message_types
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.storage.queue import order_groups, outbox, publications
from relayer_sagas.storage.records import QueuedMessage, digest
from relayer_sagas.storage.slot import ConnectionSlot
from relayer_sagas.transports.errors import BrokerUnavailableError
from relayer_sagas.transports.outlet import Outlet
from relayer_sagas.transports.protocol import Topic

_BATCH_SIZE = 64
_HOOK_SECONDS = 300.0
_NOT_PUBLISHED = BrokerUnavailableError("The broker is unavailable")


def add_route(
    registry: Registry, messages: object, topic: object, hooks: Iterable[EnvelopeHook], on_hook_failure: HookFailure
) -> None:
    if not isinstance(topic, Topic):
        raise ConfigurationError(f"A route leads to broker.topic(name), not to a {type(topic).__name__}.")
    if not isinstance(on_hook_failure, HookFailure):
        raise ConfigurationError(f"on_hook_failure must be a HookFailure, not {on_hook_failure!r}.")
    if not isinstance(hooks, Iterable):
        raise ConfigurationError("A route's hooks are a list: write hooks=[hook].")
    environment = registry.environment
    if environment.database.is_autocommit:
        raise ConfigurationError("A route needs transactions. Remove isolation_level='AUTOCOMMIT' from the engine.")
    kinds = message_types(messages)
    phases = Hooks([(hook, on_hook_failure) for hook in hooks], environment.runtime)
    new = Route(environment, topic)
    route = registry.processors.get(new.name, new)
    if not isinstance(route, Route) or repr(route.topic.broker) != repr(topic.broker):
        raise ConfigurationError(
            f"The outbox already has {new.name!r}, for another broker or a consumer. Give this topic another name."
        )
    if twice := [kind.name for kind in kinds if kind.name in route.hooks]:
        raise ConfigurationError(f"{twice[0]!r} is already routed to topic {topic.name!r}. Remove one of the routes.")
    environment.router.learn(*kinds)
    for kind in kinds:
        route.hooks[kind.name] = phases
        environment.router.subscribe(kind, route)
    registry.add(route, [route])


class Route:
    """Everything that goes to one topic, so that order for a key holds across message types."""

    gate = None

    def __init__(self, environment: Environment, topic: Topic) -> None:
        self.topic = topic
        self._system = type(topic.broker).__name__.lower()
        # Stored with each row, so it leaves out the broker's address, which may change.
        self.name = f"route:{self._system}:{topic.name}"
        self.hooks: dict[str, Hooks] = {}  # by wire name
        self._environment = environment
        self._policy = FailurePolicy()
        self._outlets: list[Outlet] = []  # one for each worker of this process that serves the route

    @property
    def batch_size(self) -> int:
        return 1 if any(self.hooks.values()) else _BATCH_SIZE

    @property
    def is_paused(self) -> bool:
        return not any(outlet.is_ready for outlet in tuple(self._outlets))

    def goes_alone(self, row: QueuedMessage) -> bool:
        return row.starts is not None

    def runs_beside(self, row: QueuedMessage) -> bool:
        return False

    def row_for(self, envelope: Envelope, key: str | None) -> QueuedMessage:
        return QueuedMessage(
            envelope, self.name, key, order_group=None if key is None else digest(self.name, envelope.tenant or "", key)
        )

    def start(self, concurrency: int, *, draining: bool) -> Callable[[float], None]:
        outlet = Outlet(self._environment.runtime, self.topic, self._system, self._wake_workers)
        outlet.connector.start()
        self._outlets.append(outlet)

        def stop(seconds: float) -> None:
            self._outlets.remove(outlet)
            outlet.connector.stop(seconds)

        return stop

    def process(self, slot: ConnectionSlot, rows: Sequence[QueuedMessage], lease: float) -> list[Outcome | None]:
        process = partial(self._process, slot, lease)
        return process_decrypted(self._environment.serializer, rows, process, partial(self.fail, slot))

    def _process(self, slot: ConnectionSlot, lease: float, rows: Sequence[QueuedMessage]) -> list[Outcome | None]:
        first = rows[0]
        # Only a hook can have killed a worker, and a row with hooks comes alone.
        if first.starts is not None and self.hooks.get(first.envelope.type):
            if error := too_many_deaths(first, "publishing"):
                return [self.fail(slot, first, error)]
            with slot.transaction() as connection:
                until = slot.database.now(connection) + timedelta(seconds=lease)
                outbox.record_start(slot.database.tables, connection, first, until)
        return self._attempt(slot, rows, lease, partial(self._publish_unless, self._withdrawn(slot, rows), slot))

    def fail(
        self, slot: ConnectionSlot, row: QueuedMessage, error: BaseException, *, skip_user_code: bool = False
    ) -> Outcome | None:
        """A route's failures run none of the application's code in any case."""
        return self._attempt(slot, [row], _HOOK_SECONDS, lambda rows: [error])[0]

    def _attempt(
        self,
        slot: ConnectionSlot,
        rows: Sequence[QueuedMessage],
        lease: float,
        act: Callable[[list[QueuedMessage]], list[BaseException | None]],
    ) -> list[Outcome | None]:
        signals, dialect, tables = self._environment.signals, slot.database.dialect, slot.database.tables
        time_limit = self.topic.broker.timeout.total_seconds() * 3 + (_HOOK_SECONDS if self.batch_size == 1 else 0)
        with dialect.hold_for_publish(slot, rows, lease, time_limit) as (mine, finish):
            errors = dict(zip(mine, act(mine) if mine else (), strict=True))
            with finish() as connection:
                now = dialect.now(connection)
                published = [row for row in mine if errors[row] is None]
                publications.remove(tables, connection, published)
                if paused_or_lost := [row for row in rows if row not in errors]:
                    outbox.release(tables, connection, paused_or_lost)
                if unsent := [row for row in mine if isinstance(errors[row], BrokerUnavailableError)]:
                    outbox.release(tables, connection, unsent)
                verdicts = {
                    row: self._policy.judge(error, row, now)
                    for row, error in errors.items()
                    if error is not None and row not in unsent and outbox.lock(tables, connection, row)
                }
                for row, verdict in verdicts.items():
                    if verdict.is_final:
                        withdrawal.before_removal(tables, connection, row, verdict.error, now)
                left = [
                    row for row, verdict in verdicts.items() if recording.record(dialect, connection, row, verdict, now)
                ]
                groups = {row.order_group for row in (*published, *left) if row.order_group}
                order_groups.advance(tables, connection, sorted(groups), now)
        if unsent and not self.is_paused:
            self._wake_workers()  # The outlet may have done so before these rows were free.
        for row in published:
            signals.settled(row, Outcome.APPLIED)
        for row, verdict in verdicts.items():
            recording.log(row, verdict, now)
            if verdict.at and not row.lacks_key:
                signals.due_in((verdict.at - now).total_seconds())
            signals.settled(row, verdict.outcome, verdict.error)
        outcomes = dict.fromkeys(published, Outcome.APPLIED) | {row: each.outcome for row, each in verdicts.items()}
        return [outcomes.get(row) for row in rows]

    def _withdrawn(self, slot: ConnectionSlot, rows: Sequence[QueuedMessage]) -> dict[QueuedMessage, BaseException]:
        if not any(row.link for row in rows):
            return {}
        with slot.transaction(write=False) as connection:
            return {row: error for row in rows if (error := withdrawal.of(slot.database.tables, connection, row))}

    def _publish_unless(
        self, withdrawn: Mapping[QueuedMessage, BaseException], slot: ConnectionSlot, rows: list[QueuedMessage]
    ) -> list[BaseException | None]:
        wanted = [row for row in rows if row not in withdrawn]
        errors = iter(self._publish(slot, wanted) if wanted else ())
        return [withdrawn[row] if row in withdrawn else next(errors) for row in rows]

    def _publish(self, slot: ConnectionSlot, rows: list[QueuedMessage]) -> list[BaseException | None]:
        outlet = next((outlet for outlet in tuple(self._outlets) if outlet.admits(rows)), None)
        if outlet is None:
            return [_NOT_PUBLISHED] * len(rows)
        with outlet.connector.busy():
            publish = partial(self._publish_through, outlet, slot, rows)
            return telemetry.publishing(self._system, self.topic.name, rows, publish)

    def _publish_through(
        self, outlet: Outlet, slot: ConnectionSlot, rows: list[QueuedMessage]
    ) -> list[BaseException | None]:
        if not (hooks := self.hooks.get(rows[0].envelope.type)):
            return outlet.publish(rows)
        slot.overdue_at = monotonic() + _HOOK_SECONDS
        try:
            return [self._environment.runtime.scope()(partial(self._publish_inside, hooks, outlet, rows[0]))]
        finally:
            slot.overdue_at = None

    def _publish_inside(self, hooks: Hooks, outlet: Outlet, row: QueuedMessage) -> BaseException | None:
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
        if self._environment.runtime.is_cancellation(error):
            raise error
        return error

    def _wake_workers(self) -> None:
        self._environment.signals.wake([self.name])
