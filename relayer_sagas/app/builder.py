"""Composing a consumer. Settings are checked together, by `build()`."""

import sys
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, Generic, Literal, Self, TypeVar

from relayer_sagas.app.spec import Draft, GivenHandler, GivenSaga, spec_of
from relayer_sagas.app.wiring import HasWiring, bind, wiring_of
from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.base.outcomes import Action, Outcome
from relayer_sagas.delivery.context import BaseContext, Context
from relayer_sagas.delivery.hooks import EnvelopeHook, HookFailure
from relayer_sagas.delivery.pipeline import NamedRunner, Pipeline
from relayer_sagas.flows.flow import Flow
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.sagas.saga import Saga

SagaT = TypeVar("SagaT")
ContextT = TypeVar("ContextT", bound=BaseContext)


class BaseBuilder(Generic[SagaT, ContextT]):
    def __init__(self, app: HasWiring, name: str) -> None:
        self._app = app
        self._draft = Draft(name)
        self._is_built = False
        wiring_of(app).registry.unbuilt[self] = name

    def saga(self, saga: SagaT) -> Self:
        """Add a saga or a flow. A consumer has one state type, and one saga class for each message type."""
        return self._add("parts", GivenSaga(saga))

    def handler(self, function: Callable[[Any, ContextT], object], *, transaction: bool = True) -> Self:
        """Add a function of `(message, ctx)`, for the types in its first annotation.

        With `transaction=False` it runs with no transaction open, for slow calls to outside services. Its inbox
        identity and its sends commit after it returns.
        """
        # A postponed annotation may name a class that is local to the caller.
        local_names = dict(sys._getframe(1).f_locals)
        return self._add("parts", GivenHandler(function, local_names, is_outside=not transaction))

    def use(self, middleware: Callable[[Any, ContextT, Callable[[], Any]], object]) -> Self:
        """Wrap the handlers and sagas in `middleware(message, ctx, call_next)`. The first added is outermost."""
        return self._add("middleware", middleware)

    def hook(self, hook: EnvelopeHook, *, on_failure: HookFailure = HookFailure.DEAD_LETTER) -> Self:
        return self._add("hooks", (hook, on_failure))

    def retry(self, delays: Iterable[timedelta] | None = None, *, jitter: float = 0.0) -> Self:
        """Wait each of `delays` in turn after a failure, give or take the fraction `jitter`. `[]` means no retry.

        The default is 0.1 s, 1 s, 10 s, 1 min and 10 min.
        """
        return self._set(delays=delays, jitter=jitter)

    def on_error(self, kind: type[BaseException] | tuple[type[BaseException], ...], action: Action) -> Self:
        """The first rule that matches an error decides. No rule applies to a conflict or an outage."""
        return self._add("rules", (kind, action))

    def when_exhausted(self, action: Action) -> Self:
        """What to do after the last retry; by default, dead-letter."""
        return self._set(exhausted=action)

    def on_dead_letter(self, callback: Callable[[Any, BaseException, ContextT], object]) -> Self:
        """Call `callback(message, error, ctx)` in the transaction that writes a dead letter. It may send."""
        return self._add("on_dead_letter", callback)

    def time_limit(self, limit: timedelta) -> Self:
        """An attempt that takes longer fails. The default is five minutes."""
        return self._set(time_limit=limit)

    def locking(self, mode: Literal["optimistic", "pessimistic"]) -> Self:
        """Whether to lock a state before reading it always, or only after a conflict (the default)."""
        return self._set(locking=mode)

    def hold_early(self, limit: timedelta = timedelta(days=1), *, then: Action = Action.DEAD_LETTER) -> Self:
        """Hold a message whose saga is not found until it is. `limit` and `then` also bound `postpone` and `defer`."""
        return self._set(holds_early=True, hold_limit=limit, after_hold=then)

    def ordered(self) -> Self:
        """Keep the order of sending for each key, across workers, retries and dead letters. Implies `hold_early`."""
        return self._set(is_ordered=True, holds_early=True)

    def batch(self, size: int) -> Self:
        """Let up to `size` deliveries share a transaction. When one fails, those before it run again."""
        return self._set(batch_size=size)

    def concurrency_limit(self, n: int, by: Literal["tenant"] | None = None) -> Self:
        """At most `n` deliveries at once, across all workers; with `by="tenant"`, for each tenant."""
        return self._add("concurrency_limits", (n, by))

    def rate_limit(self, n: int, per: timedelta, by: Literal["tenant"] | None = None) -> Self:
        """No window of length `per` holds more than `n` starts, retries included. Several limits all apply."""
        return self._add("rate_limits", (n, per, by))

    def fair(self, by: Literal["tenant"] = "tenant") -> Self:
        """Have tenants take turns, so that one's flood delays another by a few messages."""
        return self._add("fair_by", by)

    def history(self, keep: bool = True) -> Self:
        return self._set(keeps_history=keep)

    def source(self, queue: Any) -> Self:
        """Feed this consumer from `broker.queue(...)` instead of from local sends."""
        return self._add("sources", queue)

    def settle(self, callback: Callable[[Envelope, Outcome], object]) -> Self:
        """Call `callback(envelope, outcome)` after each commit. Its errors are logged and change nothing."""
        return self._add("settle", callback)

    def _build(self) -> NamedRunner:
        app, draft = self._app, self._open_draft()
        wiring = wiring_of(app)
        wiring.registry.unbuilt.pop(self, None)
        bind(spec_of(draft, wiring.environment.runtime), wiring)
        self._is_built = True
        return NamedRunner(draft.name, app)

    def _open_draft(self) -> Draft:
        if self._is_built:
            raise ConfigurationError(
                f"The consumer {self._draft.name!r} is already built. Put .build() last, and once."
            )
        return self._draft

    def _add(self, name: str, value: object) -> Self:
        getattr(self._open_draft(), name).append(value)
        return self

    def _set(self, **values: object) -> Self:
        vars(self._open_draft()).update(values)
        return self


class ConsumerBuilder(BaseBuilder[Saga[Any, Any] | Flow[Any, Any], Context]):
    def build(self) -> Pipeline:
        """Check the settings and register the consumer. Raises `ConfigurationError`, naming the fix."""
        return Pipeline(self._build())
