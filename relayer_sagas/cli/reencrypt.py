"""The `reencrypt` command."""

import click

from relayer_sagas.cli import output
from relayer_sagas.cli.errors import Failure
from relayer_sagas.cli.options import dry_run_option, json_option, pass_operations
from relayer_sagas.operations import Operations
from relayer_sagas.operations.values import counted


@click.command()
@dry_run_option
@json_option
@pass_operations
def reencrypt(operations: Operations, dry_run: bool, as_json: bool) -> None:
    """Rewrite all stored bodies under the first encryption key.

    It is safe beside running workers, and may be interrupted and run again. It exits 0 once no other key is needed.
    """
    with output.progress() as progress:
        report = operations.reencrypt(dry_run=dry_run, progress=progress)
    remaining = counted(report.remaining, "body", "bodies")
    if as_json:
        output.print_json({"dry_run": dry_run, **vars(report)})
    elif dry_run:
        output.say(f"Would rewrite {remaining}.")
    else:
        counts = (
            counted(report.messages, "queued message"),
            counted(report.dead_letters, "dead letter"),
            counted(report.history, "history entry", "history entries"),
        )
        output.say(f"Rewrote {', '.join(counts)} and {counted(report.documents, 'document')}.")
    if dry_run:
        return
    if report.remaining:
        why = f"{report.unreadable:,} cannot be read. {report.error}" if report.unreadable else ""
        why = why or "They were in use, or some process still has another key first. Run this again."
        raise Failure(f"Keep the older keys, for {remaining} not under the first. {why}")
    if not as_json:
        output.say("Every stored body is under the first key.")
