"""The `status` command."""

from collections.abc import Sequence

import click

from relayer_sagas.cli import output
from relayer_sagas.cli.options import json_option, pass_operations
from relayer_sagas.cli.text import without_passwords
from relayer_sagas.operations import Operations, ScheduleStatus
from relayer_sagas.operations.values import counted


@click.command()
@click.option("--schedules", "only_schedules", is_flag=True, help="Show only the schedules.")
@json_option
@pass_operations
def status(operations: Operations, only_schedules: bool, as_json: bool) -> None:
    """Count each consumer's and route's messages, and list the schedules.

    \b
    due        ready to run, or running
    scheduled  timeouts and delayed sends
    retrying   failed, and waiting for the next attempt
    held       postponed until their saga starts or changes
    behind     waiting for an earlier message of their key
    dead       given up on, until replayed or discarded
    """
    if only_schedules:
        return output.print_json(operations.schedules()) if as_json else _show_schedules(operations.schedules())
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
    for queue in queues:
        if queue.is_paused:
            output.say(f"{queue.consumer} is paused, so its messages wait. To end that, run: resume", colour="yellow")
        for limit in () if queue.is_paused else queue.limited_by:
            output.say(f"Messages for {queue.consumer} wait for its limit of {limit}.")
    if schedules := operations.schedules():
        click.echo()
        _show_schedules(schedules)
    if unknown := output.joined(queue.consumer for queue in queues if not queue.is_known):
        output.say(f"Not in this application, so its workers leave their messages alone: {unknown}.", colour="yellow")
    if dead := sum(queue.dead for queue in queues):
        output.say(f"{counted(dead, 'dead letter')}. For the causes, run: dead-letters groups", colour="yellow")


def _show_schedules(schedules: Sequence[ScheduleStatus]) -> None:
    if not schedules:
        return output.say("This application has no schedules.")
    rows = [
        (
            each.name,
            each.rule,
            each.last_tick or "-",
            "paused" if each.is_paused else each.next_tick or "needs a worker",
        )
        for each in schedules
    ]
    output.table(("SCHEDULE", "RULE", "LAST TICK", "NEXT TICK"), rows)
    for each in schedules:
        if each.rule_in_force:
            output.say(f"The workers follow another rule for {each.name}: {each.rule_in_force}.", colour="yellow")
        if each.error:
            output.say(f"{each.name} sent nothing at its last tick. {without_passwords(each.error)}", colour="yellow")
