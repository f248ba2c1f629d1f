"""Plain handlers: functions with a delivery's guarantees and no state."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, get_type_hints

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.base.runtime import name_of
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.messages.declare import MessageType, message_types


class Handler:
    def __init__(self, function: Callable[..., Any], local_names: dict[str, Any], *, is_outside: bool) -> None:
        self.function = function
        self.is_outside = is_outside  # it runs with no transaction open
        self.types = _types_of(function, local_names)

    def dispatch(self, delivery: Delivery) -> None:
        delivery.call(self.function, delivery.message)


def require_arguments(function: Any, *names: str) -> inspect.Signature:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigurationError(
            f"{name_of(function)} is a generator, so calling it would run nothing. Use ctx.send() in place of yield."
        )
    wanted = f"a function that takes ({', '.join(names)})"
    try:
        signature = inspect.signature(function)
        signature.bind(*names)
    except (TypeError, ValueError):
        raise ConfigurationError(f"{name_of(function)} must be {wanted}.") from None
    return signature


def _types_of(function: Any, local_names: dict[str, Any]) -> tuple[MessageType, ...]:
    first = next(iter(require_arguments(function, "message", "ctx").parameters.values()))
    if first.annotation is first.empty:
        raise ConfigurationError(
            f"{name_of(function)} does not say which messages it handles. "
            f"Annotate its first parameter, as in ({first.name}: OrderPlaced, ctx)."
        )
    while isinstance(function, partial):
        function = function.func
    module = sys.modules.get(getattr(function, "__module__", ""))
    global_names = getattr(inspect.unwrap(function), "__globals__", vars(module) if module else {})
    try:
        # Only this annotation is resolved: the others may name what is imported for type checkers alone.
        holder = SimpleNamespace(__annotations__={"message": first.annotation})
        annotation = get_type_hints(holder, global_names, local_names)["message"]
    except (NameError, TypeError) as error:
        raise ConfigurationError(
            f"The first annotation of {name_of(function)} cannot be read: {error}. Import its classes at run time."
        ) from None
    return message_types(annotation)
