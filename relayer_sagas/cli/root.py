"""The group of commands, and where their errors become one line."""

from importlib import import_module
from typing import Any

import click

from relayer_sagas.cli.errors import Failure
from relayer_sagas.cli.loading import app_option

# Each is the command of that name in the module of that name, imported when it is used.
_COMMANDS = (
    "worker",
    "status",
    "sagas",
    "dead-letters",
    "send",
    "check",
    "explain",
    "health",
    "pause",
    "resume",
    "purge",
    "reencrypt",
    "diagram",
    "console",
)

_EPILOG = """Exit codes: 0 done; 1 not found, not all done, or a problem found; 2 wrong usage or set-up;
3 the database cannot be reached."""


class _Root(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        name = cmd_name.replace("-", "_")
        command: click.Command = getattr(import_module(f"relayer_sagas.cli.{name}"), name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except Exception as error:
            if ctx.params["traceback"]:
                raise
            raise Failure.of(error) from error


@click.group(cls=_Root, epilog=_EPILOG, context_settings={"help_option_names": ["-h", "--help"]})
@app_option(envvar="RELAYER_APP", show_envvar=True, help="Where the Relayer or AsyncRelayer is, such as shop:app.")
@click.option("--traceback", is_flag=True, help="Show the traceback of an error, not one line.")
@click.version_option(package_name="relayer-sagas", prog_name="relayer-sagas")
def main(traceback: bool) -> None:
    """Run, inspect and repair an application's sagas."""
