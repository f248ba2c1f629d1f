"""The `explain` command."""

import click

from relayer_sagas.cli import output
from relayer_sagas.cli.options import json_option, pass_operations
from relayer_sagas.operations import Operations


@click.command()
@click.argument("consumer", required=False)
@json_option
@pass_operations
def explain(operations: Operations, consumer: str | None, as_json: bool) -> None:
    """Say why a consumer is not on the fast path.

    It looks at the declarations, the session, the engine and the tables. It cannot see what a delivery itself does,
    such as running a query. Without CONSUMER, it looks at each.
    """
    found = operations.explain(consumer)
    if as_json:
        output.print_json(found)
        return
    for name, reasons in found.items():
        output.say(f"{name}:" if reasons else f"{name}: nothing that it declares slows it down.")
        for reason in reasons:
            output.say(f"  {reason}")
