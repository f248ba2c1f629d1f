"""The `health` command."""

from datetime import timedelta

import click

from relayer_sagas.cli import output
from relayer_sagas.cli.errors import ExitCode
from relayer_sagas.cli.options import Duration, json_option, pass_operations
from relayer_sagas.cli.text import without_passwords
from relayer_sagas.operations import Operations


@click.command()
@click.option("--max-due-age", type=Duration(), help="Fail if a message has been due for longer than this.")
@json_option
@pass_operations
def health(operations: Operations, max_due_age: timedelta | None, as_json: bool) -> None:
    """Exit 1 unless the database answers and work is keeping up.

    To watch one worker process, start it with --health-port.
    """
    report = operations.health(max_due_age=max_due_age)
    if as_json:
        output.print_json({"ok": report.ok, **vars(report)})
    else:
        output.say("Healthy." if report.ok else "Unhealthy.", colour="green" if report.ok else "red")
        for line in (*report.problems, *(f"Warning: {warning}" for warning in report.warnings)):
            output.block(without_passwords(line))
        ages = {"oldest due message": report.oldest_due_age, "oldest transaction": report.oldest_transaction_age}
        output.pairs({name: age for name, age in ages.items() if age is not None})
    if not report.ok:
        raise click.exceptions.Exit(ExitCode.PROBLEM)
