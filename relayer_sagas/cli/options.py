"""Options and arguments that several commands share."""

import re
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import click

from relayer_sagas.app.relayer import BaseRelayer
from relayer_sagas.cli.loading import pass_app, run_blocking
from relayer_sagas.cli.output import TABLE_ROWS
from relayer_sagas.operations.api import BlockingOperations

P = ParamSpec("P")

_SECONDS = {"ms": 0.001, "s": 1, "min": 60, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_NUMBER = r"([0-9]{1,12}(?:\.[0-9]+)?|\.[0-9]+)"
_PART = re.compile(rf"{_NUMBER} ?({'|'.join(_SECONDS)}) ?")
_LONGEST = timedelta(days=365_000)


class Duration(click.ParamType):  # type: ignore[type-arg]  # not generic in click 8.2
    """Such as 90s, 1h30m or 7d. Unless it `needs_unit`, a plain number is seconds."""

    name = "duration"

    def __init__(self, *, needs_unit: bool = False) -> None:
        self._needs_unit = needs_unit

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> timedelta:
        if isinstance(value, timedelta):
            return value
        text = f"{value}s" if re.fullmatch("0" if self._needs_unit else _NUMBER, value) else value
        if not text or _PART.sub("", text):
            self.fail(f"{value!r} is not a duration. Write one like 90s, 15m, 12h or 30d.", param, ctx)
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in _PART.findall(text))
        if seconds > _LONGEST.total_seconds():
            self.fail(f"{value!r} is over a thousand years.", param, ctx)
        return timedelta(seconds=seconds)


def assignments(ctx: click.Context, param: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    """The callback of a repeated option whose values are NAME=VALUE."""
    found: dict[str, str] = {}
    for each in given:
        name, equals, value = each.partition("=")
        if not (equals and name.strip()):
            raise click.BadParameter(f"{each!r} is not {param.metavar}.")
        if name.strip() in found:
            raise click.BadParameter(f"{name.strip()!r} is given twice.")
        # With a blank before the sign, the one after it is spacing too.
        found[name.strip()] = value.lstrip(" ") if name.endswith(" ") else value
    return found


def pass_operations(command: Callable[Concatenate[BlockingOperations, P], None]) -> Callable[P, None]:
    """Give a command `Operations` as its first argument, whichever kind the application is."""

    @wraps(command)
    def run(app: BaseRelayer, /, *args: P.args, **kwargs: P.kwargs) -> None:
        run_blocking(app, lambda: command(BlockingOperations(app), *args, **kwargs))

    return pass_app(run)


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
tenant_option = click.option("--tenant", help="The tenant.")
after_option = click.option("--after", metavar="MARK", help="Go on from where the previous page ended.")
limit_option = click.option(
    "--limit", type=click.IntRange(1), help=f"At most so many.  [default: {TABLE_ROWS}; with --json, all]"
)
by_option = click.option("--by", metavar="WHO", help="Who does it, for the history.  [default: this account's name]")
dry_run_option = click.option("--dry-run", is_flag=True, help="Say what would happen, and change nothing.")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask at a terminal.")
