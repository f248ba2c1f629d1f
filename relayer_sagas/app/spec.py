"""From what a builder was told to a checked, immutable description of a consumer, which knows no database."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

from relayer_sagas.base.durations import seconds
from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.base.outcomes import Action
from relayer_sagas.base.runtime import Runtime
from relayer_sagas.delivery import limits
from relayer_sagas.delivery.consumer import ConsumerSettings
from relayer_sagas.delivery.failure.policy import FailurePolicy
from relayer_sagas.delivery.handlers import Handler, require_arguments
from relayer_sagas.delivery.hooks import Hooks, require_sync
from relayer_sagas.flows.definition import FlowDefinition
from relayer_sagas.flows.flow import BaseFlow
from relayer_sagas.sagas.hook import SagaHook
from relayer_sagas.sagas.subclasses import SubclassDefinition

_LARGEST_BATCH = 10_000


class GivenSaga(NamedTuple):
    saga: object


class GivenHandler(NamedTuple):
    function: Any
    local_names: dict[str, Any]
    is_outside: bool


@dataclass(eq=False)
class Draft:
    """As given, unchecked."""

    name: str
    parts: list[GivenSaga | GivenHandler] = field(default_factory=list)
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
    concurrency_limits: list[Any] = field(default_factory=list)
    rate_limits: list[Any] = field(default_factory=list)
    fair_by: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class ConsumerSpec:
    name: str
    parts: tuple[Handler | SubclassDefinition | FlowDefinition, ...]
    saga_hooks: tuple[SagaHook, ...]
    sources: tuple[object, ...]
    keeps_history: bool
    settings: ConsumerSettings


def spec_of(draft: Draft, runtime: Runtime) -> ConsumerSpec:
    _check(draft, runtime)
    settings = ConsumerSettings(
        Hooks(draft.hooks, runtime),
        _policy(draft),
        middleware=tuple(draft.middleware),
        on_dead_letter=tuple(draft.on_dead_letter),
        settle=tuple(draft.settle),
        time_limit=seconds(draft.time_limit, "The time limit", positive=True),
        is_pessimistic=draft.locking == "pessimistic",
        is_ordered=draft.is_ordered,
        batch_size=draft.batch_size,
        limits=_limits(draft),
        is_fair=bool(list(map(limits.by_tenant, draft.fair_by))),
    )
    parts = tuple(_part(given, runtime) for given in draft.parts)
    if Action.REJECT in settings.policy.actions and all(isinstance(part, Handler) for part in parts):
        raise ConfigurationError(
            f"Action.REJECT needs a saga to reject. Add one to {draft.name!r}, or use DEAD_LETTER."
        )
    saga_hooks = tuple(hook for hook, _ in draft.hooks if isinstance(hook, SagaHook))
    return ConsumerSpec(draft.name, parts, saga_hooks, tuple(draft.sources), draft.keeps_history, settings)


def _part(given: GivenSaga | GivenHandler, runtime: Runtime) -> Handler | SubclassDefinition | FlowDefinition:
    if isinstance(given, GivenSaga):
        return (FlowDefinition if isinstance(given.saga, BaseFlow) else SubclassDefinition)(given.saga, runtime)
    require_sync(runtime, given.function)
    return Handler(given.function, given.local_names, is_outside=given.is_outside)


def _check(draft: Draft, runtime: Runtime) -> None:
    name = draft.name
    if not (isinstance(name, str) and 0 < len(name) <= 100 and name.isprintable()):
        raise ConfigurationError(f"A consumer's name must be 1 to 100 printable characters, not {name!a:.120}.")
    if not draft.parts:
        raise ConfigurationError(f"The consumer {name!r} handles nothing. Add .saga(...) or .handler(...).")
    if draft.locking not in ("optimistic", "pessimistic"):
        raise ConfigurationError(f"Locking is 'optimistic' or 'pessimistic', not {draft.locking!r}.")
    if type(draft.batch_size) is not int or not 1 <= draft.batch_size <= _LARGEST_BATCH:
        raise ConfigurationError(f"A batch's size must be from 1 to {_LARGEST_BATCH:,}, not {draft.batch_size!r}.")
    for functions, arguments in (
        (draft.middleware, ("message", "ctx", "call_next")),
        (draft.on_dead_letter, ("message", "error", "ctx")),
        (draft.settle, ("envelope", "outcome")),
    ):
        for function in functions:
            require_arguments(function, *arguments)
            require_sync(runtime, function)


def _limits(draft: Draft) -> tuple[limits.Limit, ...]:
    """Of two that differ only in their number, the later stands."""
    given = [limits.concurrency_limit(count, by, repr(draft.name)) for count, by in draft.concurrency_limits]
    given += [limits.rate_limit(count, per, by, repr(draft.name)) for count, per, by in draft.rate_limits]
    return tuple({(each.per, each.by_tenant): each for each in given}.values())


def _policy(draft: Draft) -> FailurePolicy:
    delays = FailurePolicy.delays
    if draft.delays is not None:
        if not isinstance(draft.delays, Iterable):
            raise ConfigurationError(f"Retry delays must be a list of timedeltas, not {draft.delays!r}.")
        delays = tuple(seconds(delay, "A retry delay") for delay in draft.delays)
    if not isinstance(draft.jitter, int | float) or not 0 <= draft.jitter <= 1:
        raise ConfigurationError(f"Jitter is a fraction from 0 to 1, not {draft.jitter!r}.")
    rules = tuple((kinds if isinstance(kinds, tuple) else (kinds,), action) for kinds, action in draft.rules)
    for kind in (kind for kinds, _ in rules for kind in kinds):
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise ConfigurationError(f"on_error takes an exception class, not {kind!r}.")
    for action in (draft.exhausted, draft.after_hold, *(action for _, action in rules)):
        if not isinstance(action, Action):
            raise ConfigurationError(f"Expected an Action, such as Action.DEAD_LETTER, not {action!r}.")
    if draft.exhausted is Action.RETRY:
        raise ConfigurationError("when_exhausted cannot be Action.RETRY. For more retries, give .retry() more delays.")
    hold_limit = seconds(draft.hold_limit, "The limit of hold_early")
    has_flow = any(isinstance(part, GivenSaga) and isinstance(part.saga, BaseFlow) for part in draft.parts)
    return FailurePolicy(
        delays, draft.jitter, rules, draft.exhausted, draft.holds_early or has_flow, hold_limit, draft.after_hold
    )
