"""The `status` command."""

import click

from relayer_sagas.cli import output
from relayer_sagas.cli.options import json_option, pass_operations
from relayer_sagas.operations import Operations
from relayer_sagas.operations.values import counted


@click.command()
@json_option
@pass_operations
def status(operations: Operations, as_json: bool) -> None:
    """Count each consumer's and route's messages.

    \b
    due        ready to run, or running
    scheduled  timeouts and delayed sends
    retrying   failed, and waiting for the next attempt
    held       postponed until their saga starts or changes
    behind     waiting for an earlier message of their key
    dead       given up on, until replayed or discarded
    """
    queues = operations.status()
    if as_json:
        output.print_json(queues)
        return
    if not queues:
        output.say("This application has no consumers or routes.")
        return
    output.table(
        ("CONSUMER", "DUE", "SCHEDULED", "RETRYING", "HELD", "BEHIND", "DEAD", "OLDEST DUE"),
        [
            (q.consumer, q.due, q.scheduled, q.retrying, q.held, q.behind, q.dead, q.oldest_due_age or "-")
            for q in queues
        ],
    )
    if unknown := output.joined(queue.consumer for queue in queues if not queue.is_known):
        output.say(f"Not in this application, so its workers leave their messages alone: {unknown}.", colour="yellow")
    if dead := sum(queue.dead for queue in queues):
        output.say(f"{counted(dead, 'dead letter')}. For the causes, run: dead-letters groups", colour="yellow")
