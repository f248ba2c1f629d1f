"""The `send` command."""

import sys
from datetime import datetime
from typing import Any

import click

from relayer_sagas.cli import output
from relayer_sagas.cli.options import Duration, assignments, json_option, pass_operations, tenant_option
from relayer_sagas.operations import Operations


@click.command()
@click.argument("type_", metavar="TYPE")
@click.argument("body", metavar="JSON")
@click.option("--id", help="Its id. A second send with the same id and source is a duplicate.")
@click.option("--source", default="relayer", show_default=True, help="The sender, within which the id is unique.")
@tenant_option
@click.option("--correlation-id")
@click.option("--header", "headers", multiple=True, metavar="NAME=VALUE", callback=assignments, help="May be repeated.")
@click.option("--after", type=Duration(), help="Deliver it after so long, such as 15m.")
@click.option("--at", type=datetime.fromisoformat, metavar="TIME", help="Deliver it then, such as 2030-01-31T09:00Z.")
@click.option("--priority", type=int, default=0, show_default=True)
@json_option
@pass_operations
def send(operations: Operations, /, type_: str, body: str, as_json: bool, **options: Any) -> None:
    """Validate JSON as the message TYPE, and send it.

    With - for JSON, it is read from standard input.
    """
    id = operations.send(type_, sys.stdin.buffer.read() if body == "-" else body, **options)
    if as_json:
        output.print_json({"id": id})
    else:
        output.say(f"Sent {type_} with the id {id}.")
