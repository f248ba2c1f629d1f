"""The `resume` command."""

import click

from relayer_sagas.cli import output
from relayer_sagas.cli.options import pass_operations
from relayer_sagas.operations import Operations


@click.command()
@click.argument("name")
@pass_operations
def resume(operations: Operations, name: str) -> None:
    """Let a paused consumer, route or schedule go on."""
    output.say(f"Resumed {name}." if operations.resume(name) else f"{name} is not paused.")
