"""The `purge` command."""

from datetime import timedelta
from functools import partial

import click

from relayer_sagas.cli import output
from relayer_sagas.cli.options import Duration, dry_run_option, json_option, pass_operations, yes_option
from relayer_sagas.operations import Operations, PurgeReport
from relayer_sagas.operations.values import counted, spell

_age_option = partial(click.option, type=Duration(needs_unit=True), metavar="AGE")


@click.command()
@_age_option("--inbox", help="Inbox rows older than this.  [default: the application's inbox_retention]")
@_age_option("--ended-sagas", help="Sagas that ended longer ago than this, with their history.")
@click.option("--saga", "names", multiple=True, metavar="NAME", help="Only sagas of this name. May be repeated.")
@_age_option("--dead-letters", help="Dead letters that failed longer ago than this.")
@dry_run_option
@yes_option
@json_option
@pass_operations
def purge(
    operations: Operations,
    inbox: timedelta | None,
    ended_sagas: timedelta | None,
    names: tuple[str, ...],
    dead_letters: timedelta | None,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Delete what is old and done with. An AGE is written like 30d.

    Sagas and dead letters are purged only if given an age. An ended saga's row is the tombstone that keeps its key from
    starting again: once it is purged, a repeated starting message starts a new saga. Nothing pending or active is
    purged. It is safe beside running workers, and may be interrupted and run again.
    """
    run = partial(
        operations.purge, inbox=inbox, ended_sagas=ended_sagas, names=names or None, dead_letters=dead_letters
    )
    is_lasting = any(age is not None for age in (inbox, ended_sagas, dead_letters))
    if is_lasting and not dry_run and output.will_ask(yes):
        with output.progress() as progress:
            planned = run(dry_run=True, progress=progress)
        _show(planned, "This will purge", inbox, err=True)
        output.ask("Go on?")
    with output.progress() as progress:
        report = run(dry_run=dry_run, progress=progress)
    if as_json:
        output.print_json({"dry_run": dry_run, **vars(report)})
    else:
        _show(report, "Would purge" if dry_run else "Purged", inbox)


def _show(report: PurgeReport, verb: str, inbox: timedelta | None, *, err: bool = False) -> None:
    say = partial(output.say, err=err)
    sagas = f"{counted(report.sagas, 'ended saga')} with {counted(report.history, 'history entry', 'history entries')}"
    say(f"{verb} {counted(report.inbox, 'inbox row')}, {sagas}, and {counted(report.dead_letters, 'dead letter')}.")
    if report.sagas:
        say("A purged saga's key can start again: a repeat of its starting message begins a new saga.", colour="yellow")
    if report.inbox and inbox is not None:
        say(f"A message handled more than {spell(inbox)} ago is no longer known to be a duplicate.", colour="yellow")
    if report.kept_sagas:
        say(f"Kept: {counted(report.kept_sagas, 'saga')} with a message that is still queued or dead-lettered.")
    if report.kept_dead_letters:
        say(f"Kept: {counted(report.kept_dead_letters, 'dead letter')} with work waiting behind. Replay or discard.")
