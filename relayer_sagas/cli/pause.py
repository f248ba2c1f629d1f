"""The `pause` command."""

import click

from relayer_sagas.cli import output
from relayer_sagas.cli.options import pass_operations
from relayer_sagas.operations import Operations


@click.command()
@click.argument("name")
@pass_operations
def pause(operations: Operations, name: str) -> None:
    """Pause a consumer, route or schedule on every worker."""
    if operations.pause(name):
        output.say(f"Paused {name}. What is running finishes, and nothing more starts until you resume it.")
    else:
        output.say(f"{name} is already paused.")
