"""Finding the application that `--app` names, and running blocking code against either kind."""

import asyncio
import os
import sys
import traceback
from collections.abc import Callable
from functools import reduce, wraps
from importlib import import_module
from types import FunctionType
from typing import Any, Concatenate, ParamSpec, TypeVar

import click

from relayer_sagas.app.relayer import BaseRelayer
from relayer_sagas.app.wiring import wiring_of
from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.cli.errors import describe

P = ParamSpec("P")
T = TypeVar("T")

_SPEC = "relayer_sagas.app"


def app_option(**settings: Any) -> Callable[[Callable[..., T]], Callable[..., T]]:
    def remember(ctx: click.Context, option: click.Parameter, value: str | None) -> None:
        if value:
            ctx.meta[_SPEC] = value

    return click.option("--app", metavar="MODULE:ATTR", expose_value=False, callback=remember, **settings)


def pass_app(command: Callable[Concatenate[Any, P], T]) -> Callable[P, T]:
    """Give a command the loaded `Relayer` or `AsyncRelayer` as its first argument. Put it below the options."""

    @wraps(command)
    def with_app(*args: P.args, **kwargs: P.kwargs) -> T:
        return command(load_app(app_spec()), *args, **kwargs)

    return app_option(hidden=True)(with_app)  # so that it may also follow the command's name


def app_spec() -> str:
    spec: str | None = click.get_current_context().meta.get(_SPEC)
    if spec is None:
        raise ConfigurationError("Say where the application is: pass --app MODULE:ATTR, or set RELAYER_APP.")
    return spec


def load_app(spec: str) -> BaseRelayer:
    """Import `MODULE:ATTR`, looking in the current folder first. ATTR may also be a function that returns it."""
    name, _, attribute = spec.partition(":")
    attribute = attribute.removesuffix("()")
    if name.endswith(".py") or not all(part.isidentifier() for part in (*name.split("."), *attribute.split("."))):
        # The text is left out: it may be a database URL.
        raise ConfigurationError("--app takes MODULE:ATTR. For the variable app in shop/main.py, write shop.main:app.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    module = _run_user_code(lambda: import_module(name), name)
    candidates = [f"{name}:{each}" for each, value in vars(module).items() if isinstance(value, BaseRelayer)]
    fix = f"Try --app {candidates[0]}." if candidates else "Name the variable that holds Relayer(...)."
    try:
        found: Any = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise ConfigurationError(f"The module {name!r} has no attribute {attribute!r}. {fix}") from None
    if isinstance(found, FunctionType):
        found = _run_user_code(found, spec)
    if not isinstance(found, BaseRelayer):
        raise ConfigurationError(f"{spec} is of type {type(found).__name__}, not a Relayer or an AsyncRelayer. {fix}")
    return found


def run_blocking(app: BaseRelayer, function: Callable[[], T]) -> T:
    """Call a function that uses the library's blocking code, such as `Operations(app)`, then close the connections."""

    def run() -> T:
        try:
            return function()
        finally:
            # The application's own engine too: the process is ending, and aiosqlite's threads would keep it alive.
            wiring_of(app).database.close(even_if_given=True)

    if not wiring_of(app).environment.runtime.is_async:
        return run()
    from relayer_sagas.asyncio.runtime import bridge

    return asyncio.run(bridge(run))


def _run_user_code(function: Callable[[], Any], name: str) -> Any:
    try:
        return function()
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            text = f"There is no module {name!r}. Run this in the folder that holds it, or correct --app."
        elif isinstance(error, SyntaxError) and error.filename:
            text = (
                f"Loading {name} failed at {os.path.basename(error.filename)}:{error.lineno}. SyntaxError: {error.msg}."
            )
        else:
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame for frame in frames if frame.name == "<module>"] or frames
            text = f"Loading {name} failed at {os.path.basename(own[-1].filename)}:{own[-1].lineno}. {describe(error)}"
        raise ConfigurationError(text) from error
