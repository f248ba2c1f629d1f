"""From what a builder was told to a registered consumer. Nothing is registered unless everything is in order."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from relayer_sagas.base.durations import seconds
from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.base.outcomes import Action
from relayer_sagas.base.runtime import name_of
from relayer_sagas.delivery.consumer import Consumer
from relayer_sagas.delivery.failure.policy import FailurePolicy
from relayer_sagas.delivery.handlers import Handler, require_arguments
from relayer_sagas.delivery.hooks import Hooks, require_sync
from relayer_sagas.delivery.pipeline import Runner
from relayer_sagas.sagas.dispatcher import SagaDispatcher
from relayer_sagas.sagas.hook import HookKeeper, SagaHook
from relayer_sagas.sagas.repository import Keeper
from relayer_sagas.sagas.saga import BaseSaga, Saga

if TYPE_CHECKING:
    from relayer_sagas.app.relayer import BaseRelayer

_SAGA_METHODS = {
    **dict.fromkeys(("load", "create"), ("message", "ctx")),
    **dict.fromkeys(("transition", "compensate", "on_late"), ("state", "message", "ctx")),
    "on_rejected": ("state", "ctx"),
}
_LARGEST_BATCH = 10_000


@dataclass(eq=False)
class Plan:
    name: str
    parts: list[tuple[str, Any, Any]] = field(default_factory=list)
    middleware: list[Any] = field(default_factory=list)
    hooks: list[Any] = field(default_factory=list)
    rules: list[Any] = field(default_factory=list)
    on_dead_letter: list[Any] = field(default_factory=list)
    settle: list[Any] = field(default_factory=list)
    sources: list[Any] = field(default_factory=list)
    delays: Any = None
    jitter: float = 0.0
    exhausted: Action = Action.DEAD_LETTER
    time_limit: timedelta = timedelta(minutes=5)
    locking: str = "optimistic"
    holds_early: bool = False
    hold_limit: timedelta = timedelta(days=1)
    after_hold: Action = Action.DEAD_LETTER
    is_ordered: bool = False
    batch_size: int = 1
    keeps_history: bool = True
    is_built: bool = False

    def require_unbuilt(self) -> None:
        if self.is_built:
            raise ConfigurationError(f"The consumer {self.name!r} is already built. Put .build() last, and once.")


def assemble(app: "BaseRelayer", plan: Plan) -> Runner:
    plan.require_unbuilt()
    if plan in app._unbuilt:
        app._unbuilt.remove(plan)
    _check(app, plan)
    consumer = Consumer(
        app,
        plan.name,
        app._runtime,
        Hooks(plan.hooks, app._runtime),
        _policy(plan),
        middleware=tuple(plan.middleware),
        on_dead_letter=tuple(plan.on_dead_letter),
        settle=tuple(plan.settle),
        time_limit=seconds(plan.time_limit, "The time limit", positive=True),
        is_pessimistic=plan.locking == "pessimistic",
        is_ordered=plan.is_ordered,
        keeps_history=plan.keeps_history,
        batch_size=plan.batch_size,
    )
    keepers = _add_parts(app, consumer, plan)
    if Action.REJECT in consumer.policy.actions and not consumer.internal:
        raise ConfigurationError(f"Action.REJECT needs a saga to reject. Add one to {plan.name!r}, or use DEAD_LETTER.")
    app._sagas.check(consumer, keepers)
    runner = Runner(consumer)
    services = []
    if plan.sources:
        from relayer_sagas.transports.sources import source_service

        services = [source_service(runner, queue) for queue in plan.sources]
    app._router.learn(*consumer.types.values())

    plan.is_built = True
    app._sagas.add(consumer, keepers)
    app._consumers[plan.name] = consumer
    app._serve(runner, services)
    if not plan.sources:
        for name, kind in consumer.types.items():
            if name not in consumer.internal:
                app._router.subscribe(kind, consumer)
    return runner


def _check(app: "BaseRelayer", plan: Plan) -> None:
    name = plan.name
    if not (isinstance(name, str) and 0 < len(name) <= 100 and name.isprintable()):
        raise ConfigurationError(f"A consumer's name must be 1 to 100 printable characters, not {name!a:.120}.")
    if name in app._processors:
        raise ConfigurationError(f"There is already a consumer named {name!r}. Give this one another name.")
    if app._database.is_autocommit:
        raise ConfigurationError(
            "The engine is in autocommit mode, so a delivery could not roll back. Remove isolation_level='AUTOCOMMIT'."
        )
    if not plan.parts:
        raise ConfigurationError(f"The consumer {name!r} handles nothing. Add .saga(...) or .handler(...).")
    if plan.locking not in ("optimistic", "pessimistic"):
        raise ConfigurationError(f"Locking is 'optimistic' or 'pessimistic', not {plan.locking!r}.")
    if type(plan.batch_size) is not int or not 1 <= plan.batch_size <= _LARGEST_BATCH:
        raise ConfigurationError(f"A batch's size must be from 1 to {_LARGEST_BATCH:,}, not {plan.batch_size!r}.")
    for functions, arguments in (
        (plan.middleware, ("message", "ctx", "call_next")),
        (plan.on_dead_letter, ("message", "error", "ctx")),
        (plan.settle, ("envelope", "outcome")),
    ):
        for function in functions:
            require_arguments(function, *arguments)
            require_sync(app._runtime, function)


def _policy(plan: Plan) -> FailurePolicy:
    delays = FailurePolicy.delays
    if plan.delays is not None:
        if not isinstance(plan.delays, Iterable):
            raise ConfigurationError(f"Retry delays must be a list of timedeltas, not {plan.delays!r}.")
        delays = tuple(seconds(delay, "A retry delay") for delay in plan.delays)
    if not isinstance(plan.jitter, int | float) or not 0 <= plan.jitter <= 1:
        raise ConfigurationError(f"Jitter is a fraction from 0 to 1, not {plan.jitter!r}.")
    rules = tuple((kinds if isinstance(kinds, tuple) else (kinds,), action) for kinds, action in plan.rules)
    for kind in (kind for kinds, _ in rules for kind in kinds):
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise ConfigurationError(f"on_error takes an exception class, not {kind!r}.")
    for action in (plan.exhausted, plan.after_hold, *(action for _, action in rules)):
        if not isinstance(action, Action):
            raise ConfigurationError(f"Expected an Action, such as Action.DEAD_LETTER, not {action!r}.")
    if plan.exhausted is Action.RETRY:
        raise ConfigurationError("when_exhausted cannot be Action.RETRY. For more retries, give .retry() more delays.")
    hold_limit = seconds(plan.hold_limit, "The limit of hold_early")
    return FailurePolicy(delays, plan.jitter, rules, plan.exhausted, plan.holds_early, hold_limit, plan.after_hold)


def _add_parts(app: "BaseRelayer", consumer: Consumer, plan: Plan) -> list[Keeper]:
    keepers: list[Keeper] = []
    for role, part, local_names in plan.parts:
        dispatcher: Handler | SagaDispatcher
        if role == "saga":
            _check_saga(app, part)
            dispatcher = SagaDispatcher(part, app._sagas)
            keepers.append(dispatcher)
            _own(consumer, dispatcher)
        else:
            require_sync(app._runtime, part)
            dispatcher = Handler(part, local_names)
        for kind in dispatcher.types:
            if consumer.types.setdefault(kind.name, kind) is not kind:
                app._router.learn(kind, consumer.types[kind.name])  # raises, naming both
            if role == "outside" and kind.name in consumer.dispatchers:
                raise ConfigurationError(
                    f"{name_of(part)} has transaction=False, so it cannot run after another handler or saga of "
                    f"{kind.name!r}. Register it first, or in a consumer of its own."
                )
            (consumer.outside if role == "outside" else consumer.dispatchers).setdefault(kind.name, []).append(
                dispatcher
            )

    if keepers and isinstance(keepers[0], SagaDispatcher):
        compensator = keepers[0].compensator
        [kind] = compensator.types
        consumer.types[kind.name], consumer.owners[kind.name] = kind, compensator
        consumer.dispatchers[kind.name] = [compensator]
        consumer.internal.add(kind.name)

    for hook, _ in plan.hooks:
        if isinstance(hook, SagaHook):
            keeper = HookKeeper(hook, app._sagas)
            keepers.append(keeper)
            _own(consumer, keeper)
            if any(kind.name in consumer.outside for kind in keeper.types):
                raise ConfigurationError("A SagaHook loads its document in a transaction. Remove transaction=False.")
    return keepers


def _check_saga(app: "BaseRelayer", saga: Any) -> None:
    if isinstance(saga, type) and issubclass(saga, BaseSaga):
        raise ConfigurationError(f".saga() takes an instance. Write .saga({saga.__name__}()).")
    if not isinstance(saga, BaseSaga):
        raise ConfigurationError(f".saga() takes an instance of a Saga subclass, not {saga!r}.")
    if isinstance(saga, Saga) == app._runtime.is_async:
        wanted = (
            "AsyncSaga for an AsyncRelayer" if app._runtime.is_async else "Saga, or use AsyncRelayer for async code"
        )
        raise ConfigurationError(f"{type(saga).__name__} does not suit this application. Derive it from {wanted}.")
    for method, arguments in _SAGA_METHODS.items():
        require_sync(app._runtime, getattr(saga, method))
        require_arguments(getattr(saga, method), *arguments)


def _own(consumer: Consumer, owner: SagaDispatcher | HookKeeper) -> None:
    for kind in owner.types:
        if consumer.owners.setdefault(kind.name, owner) is not owner:
            raise ConfigurationError(
                f"The consumer {consumer.name!r} has two sagas for {kind.name!r}. "
                "Leave it to one of them, or give each a consumer of its own."
            )
