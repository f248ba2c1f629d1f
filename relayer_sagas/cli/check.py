"""The `check` command."""

import click

from relayer_sagas.cli import output
from relayer_sagas.cli.errors import ExitCode
from relayer_sagas.cli.options import json_option, pass_operations
from relayer_sagas.cli.text import without_passwords
from relayer_sagas.operations import Finding, Operations
from relayer_sagas.operations.values import counted


@click.command()
@json_option
@pass_operations
def check(operations: Operations, as_json: bool) -> None:
    """Before a deploy: can this code read what is stored?

    Run it with the new code against the live database. It looks at the tables, and decodes every pending message,
    timeout, dead letter and document, and the history that a compensation may need. It changes nothing, and exits 1
    if something would break.
    """
    with output.progress() as progress:
        report = operations.check(progress=progress)
    if as_json:
        output.print_json({"ok": report.ok, **vars(report)})
    else:
        for finding in report.findings:
            _show(finding)
        read = output.joined(f"{what}: {count:,}" for what, count in report.checked.items())
        verdict = (
            "This code can use all that is pending." if report.ok else "Deploying this code would break the above."
        )
        output.say(f"{verdict} Checked {read}." if read else verdict, colour="green" if report.ok else "red")
    if not report.ok:
        raise click.exceptions.Exit(ExitCode.PROBLEM)


def _show(finding: Finding) -> None:
    if finding.place == "schema":
        what = f"the table {finding.owner}"
    else:
        nouns = {"history": ("history entry", "history entries"), "compensation": ("compensation step",)}
        what = counted(finding.count, *nouns.get(finding.place, (finding.place,)))
        what += f" of type {finding.type}" if finding.type else ""
        what += f" for {finding.owner}, such as {finding.example}"
    output.say(
        f"{'Breaks' if finding.is_breaking else 'Warning'}: {what}", colour="red" if finding.is_breaking else "yellow"
    )
    output.block(without_passwords(finding.error))
