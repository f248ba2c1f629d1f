"""Hooks around each attempt, on consumers and on routes."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import StrEnum
from typing import Any

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.base.interruptions import DeadLetterRequested
from relayer_sagas.base.runtime import Limit, Runtime, is_async_function, name_of
from relayer_sagas.messages.envelope import Envelope

logger = logging.getLogger("relayer_sagas")


class HookFailure(StrEnum):
    """What to do when `after_dispatch` raises. Neither runs the handler, or publishes, again."""

    DEAD_LETTER = "dead_letter"
    COMPLETE = "complete"


class EnvelopeHook:
    """Wraps each attempt, in registration order. `ctx` is the delivery's context, or None on a route.

    One instance serves every delivery. With `AsyncRelayer`, any method but `prepare_scope` may be `async`.
    """

    def before_dispatch(self, envelope: Envelope, ctx: Any) -> Any:
        """After admission. If it raises, the attempt fails."""

    def prepare_scope(self, envelope: Envelope, ctx: Any) -> None:
        """Right before the handler or the publish, on its thread or task. Context variables last one attempt."""

    def after_dispatch(self, envelope: Envelope, ctx: Any) -> Any:
        """After success, before the commit. If it raises, the hook's `HookFailure` applies."""

    def abandon_scope(self, envelope: Envelope, ctx: Any) -> Any:
        """On every hook, after an attempt that did not commit. It can write nothing, and its errors are logged."""


class Hooks:
    """Runs the phases of a consumer's or a route's hooks. All of one attempt belong in one `Runtime.scope`."""

    def __init__(self, hooks: Sequence[tuple[EnvelopeHook, HookFailure]], runtime: Runtime) -> None:
        self._hooks = tuple(hooks)
        self._runtime = runtime
        for hook, policy in hooks:
            if not isinstance(hook, EnvelopeHook):
                raise ConfigurationError(f"A hook must be an instance of an EnvelopeHook subclass, not {hook!r}.")
            if not isinstance(policy, HookFailure):
                raise ConfigurationError(f"A hook's failure policy must be a HookFailure, not {policy!r}.")
            if is_async_function(hook.prepare_scope):
                raise ConfigurationError(f"{name_of(hook.prepare_scope)} must not be async: it only sets the scope.")
            require_sync(runtime, hook.before_dispatch, hook.after_dispatch, hook.abandon_scope)

    def __bool__(self) -> bool:
        return bool(self._hooks)

    def before(self, envelope: Envelope, ctx: object, limit: Limit | None = None) -> None:
        for hook, _ in self._hooks:
            self._runtime.call(hook.before_dispatch, envelope, ctx, limit=limit)
        for hook, _ in self._hooks:
            hook.prepare_scope(envelope, ctx)

    def after(
        self,
        envelope: Envelope,
        ctx: object,
        limit: Limit | None = None,
        *,
        undoable: Callable[[], AbstractContextManager[object]] = nullcontext,
        flush: Callable[[], None] = lambda: None,
        is_own_failure: Callable[[BaseException], bool] = lambda error: True,
    ) -> None:
        """Raises `DeadLetterRequested` if a hook's policy asks for it.

        `undoable` wraps a hook whose failure is passed over. `flush` makes a hook's writes fail inside its turn.
        What `is_own_failure` disowns, such as a conflict, is raised as it is.
        """
        for hook, policy in self._hooks:
            if getattr(hook.after_dispatch, "__func__", None) is EnvelopeHook.after_dispatch:
                continue
            try:
                with undoable() if policy is HookFailure.COMPLETE else nullcontext():
                    self._runtime.call(hook.after_dispatch, envelope, ctx, limit=limit)
                    flush()
            except BaseException as error:
                if self._runtime.is_cancellation(error) or not is_own_failure(error):
                    raise
                if policy is HookFailure.DEAD_LETTER:
                    raise DeadLetterRequested() from error
                message = "%s failed on %s %s, which is completed without it."
                logger.exception(message, name_of(hook.after_dispatch), envelope.type, envelope.id)

    def abandon(self, envelope: Envelope, ctx: object) -> None:
        for hook, _ in self._hooks:
            try:
                self._runtime.call(hook.abandon_scope, envelope, ctx)
            except (Exception, SystemExit):
                message = "%s failed on %s %s; the other hooks still run."
                logger.exception(message, name_of(hook.abandon_scope), envelope.type, envelope.id)


def require_sync(runtime: Runtime, *functions: object) -> None:
    for function in functions:
        if not runtime.is_async and is_async_function(function):
            raise ConfigurationError(f"{name_of(function)} is async. Use AsyncRelayer, or make it a plain function.")
