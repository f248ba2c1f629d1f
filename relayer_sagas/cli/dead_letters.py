"""The `dead-letters` commands."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import click

from relayer_sagas.cli import output
from relayer_sagas.cli.errors import Failure
from relayer_sagas.cli.options import (
    after_option,
    by_option,
    dry_run_option,
    json_option,
    limit_option,
    pass_operations,
    yes_option,
)
from relayer_sagas.cli.text import without_passwords
from relayer_sagas.operations import BulkResult, DeadLetterFilter, DeadLetterGroup, DeadLetterSummary, Page
from relayer_sagas.operations.api import BlockingOperations
from relayer_sagas.operations.values import LARGEST_PAGE, counted, position

F = TypeVar("F", bound=Callable[..., Any])

_FILTERS = {
    "--consumer": "Only this consumer's or route's.",
    "--type": "Only this message type.",
    "--error-type": "Only this exception class.",
    "--error": "Only those with exactly this error, as `groups` shows it.",
    "--containing": "Only those with this text in the error or its traceback; a number, in the error.",
    "--key": "Only those with this key or correlation id.",
    "--tenant": "Only this tenant's.",
}


_PREDATES = "the saga that sent it has since been rejected, and would not undo its work"


def _filters(command: F) -> F:
    for name, help in reversed(_FILTERS.items()):
        command = click.option(name, help=help)(command)
    return command


@click.group("dead-letters")
def dead_letters() -> None:
    """Read, replay or discard messages that were given up on."""


@dead_letters.command("list")
@_filters
@limit_option
@after_option
@json_option
@pass_operations
def list_(
    operations: BlockingOperations, /, limit: int | None, after: str | None, as_json: bool, **filters: Any
) -> None:
    """List them, oldest first."""

    def fetch(after: str | None, limit: int) -> Page[DeadLetterSummary]:
        return operations.dead_letters(which, after=after, limit=limit)

    which = operations.known(DeadLetterFilter(**filters))
    output.listing(fetch, after, limit, as_json, _show_list)


@dead_letters.command()
@_filters
@json_option
@pass_operations
def groups(operations: BlockingOperations, /, as_json: bool, **filters: Any) -> None:
    """Count them by consumer, message type and error."""
    found = operations.dead_letter_groups(operations.known(DeadLetterFilter(**filters)), limit=LARGEST_PAGE)
    if as_json:
        output.print_json(found)
    else:
        _show_groups(found)


@dead_letters.command()
@click.argument("id")
@json_option
@pass_operations
def show(operations: BlockingOperations, id: str, as_json: bool) -> None:
    """Show one, with its body and traceback."""
    letter = operations.dead_letter(id)
    envelope = letter.envelope
    if as_json:
        output.print_json({**vars(letter), "type": envelope.type})
        return
    output.say(f"Dead letter {letter.id}")
    if any(each.predates_rejection for each in operations.dead_letters(DeadLetterFilter(ids=(letter.id,))).items):
        output.say(f"Think before a replay: {_PREDATES}.", colour="yellow")
    details = {
        "consumer": letter.consumer,
        "type": f"{envelope.type}, version {envelope.version}",
        "message id": envelope.id,
        "source": envelope.source,
        "correlation id": envelope.correlation_id,
        "causation id": envelope.causation_id,
        "tenant": envelope.tenant,
        "attempts": letter.attempts,
        "failed at": letter.failed_at,
    }
    output.pairs({name: value for name, value in details.items() if value is not None})
    if envelope.headers:
        output.heading("Headers")
        output.pairs(envelope.headers)
    output.heading("Body")
    output.block(output.body_of(envelope))
    output.heading("Error")
    output.block(without_passwords(letter.error))


def _bulk(command: F) -> F:
    everything = click.option("--all", "everything", is_flag=True, help="All of them, or all that match the filters.")
    for decorate in (json_option, yes_option, dry_run_option, _filters, everything):
        command = decorate(command)
    return click.argument("ids", nargs=-1, metavar="[ID]...")(command)


@dead_letters.command()
@_bulk
@click.option("--even-if-rejected", is_flag=True, help="Also those whose saga was rejected after it sent them.")
@pass_operations
def replay(operations: BlockingOperations, /, even_if_rejected: bool, **options: Any) -> None:
    """Queue them again, with all their attempts."""
    act = partial(operations.replay, even_if_rejected=even_if_rejected)
    _act(operations, "replay", act, not (even_if_rejected or options["ids"]), **options)


@dead_letters.command()
@_bulk
@by_option
@pass_operations
def discard(operations: BlockingOperations, /, by: str | None, **options: Any) -> None:
    """Drop them for good. What waited behind them goes on."""
    _act(operations, "discard", partial(operations.discard, by=by), False, **options)


def _act(
    operations: BlockingOperations,
    verb: str,
    act: Callable[..., BulkResult],
    skips: bool,
    ids: Sequence[str],
    everything: bool,
    dry_run: bool,
    yes: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    if "" in filters.values():
        raise click.UsageError("A filter is empty. Give it a value, or leave it out.")
    if ids and everything:
        raise click.UsageError("Give ids or --all, not both.")
    if not (ids or everything or any(filters.values())):
        raise click.UsageError(f"Say which to {verb}: give ids, a filter such as --consumer, or --all.")
    numbers = tuple(dict.fromkeys(position(each, "A dead letter's id") for each in ids))
    which = operations.known(DeadLetterFilter(ids=numbers or None, **filters))
    named = _named(operations, which)
    missing = [id for id in numbers if id not in named]
    outdated = [id for id, letter in named.items() if letter.predates_rejection and verb == "replay"]
    for id in () if as_json else outdated:
        output.say(f"Dead letter {id}: {_PREDATES}.", colour="yellow", err=True)
    if not dry_run and output.will_ask(yes) and (verb == "discard" or not ids or outdated):
        planned = act(which, dry_run=True)
        # Only those that were counted: more may fail while the question waits.
        which = replace(which, failed_before=planned.as_of)
        if planned.count:
            if not as_json:
                _show_groups(operations.groups_to_take(which, skips=skips))
            lasting = " for good" if verb == "discard" else ""
            output.ask(f"{verb.capitalize()} {counted(planned.count, 'dead letter')}{lasting}?")
    with output.progress() as progress:
        result = act(which, dry_run=dry_run, progress=progress)
    if as_json:
        counts = {"count": result.count, "refused": result.refused, "skipped": result.skipped}
        output.print_json({"dry_run": dry_run, **counts, "missing": missing})
    elif result.count or not missing:
        if dry_run and result.count:
            _show_groups(operations.groups_to_take(which, skips=skips))
        done = f"Would {verb}" if dry_run else f"{verb.capitalize()}ed"
        output.say(f"{done} {counted(result.count, 'dead letter')}.")
        if result.skipped:
            skipped = f"{'Would skip' if dry_run else 'Skipped'} {result.skipped:,}: for each, {_PREDATES}."
            output.say(f"{skipped} Discard them, or add --even-if-rejected.", colour="yellow")
    if result.refused:
        raise Failure(f"Left {counted(result.refused, 'dead letter')} in place. {result.refusal}")
    if missing:
        matching = " that matches the filters" if any(filters.values()) else ""
        listed = ", ".join(map(str, missing))
        raise Failure(f"There is no dead letter {listed}{matching}. It may have been replayed or discarded already.")


def _named(operations: BlockingOperations, which: DeadLetterFilter) -> dict[int, DeadLetterSummary]:
    ids, found = which.ids or (), dict[int, DeadLetterSummary]()
    for start in range(0, len(ids), LARGEST_PAGE):
        some = replace(which, ids=ids[start : start + LARGEST_PAGE])
        found |= {letter.id: letter for letter in operations.dead_letters(some, limit=LARGEST_PAGE).items}
    return found


def _show_list(found: Sequence[DeadLetterSummary]) -> None:
    if not found:
        output.say("No dead letters.")
        return
    marks = {each.id: "rejected" for each in found if each.predates_rejection}
    rows = [
        (d.id, d.consumer, d.type, d.key, d.tenant, marks.get(d.id), d.failed_at, without_passwords(d.error))
        for d in found
    ]
    output.table(("ID", "CONSUMER", "TYPE", "KEY", "TENANT", "SENDER", "FAILED AT", "ERROR"), rows)


def _show_groups(found: Sequence[DeadLetterGroup]) -> None:
    if not found:
        output.say("No dead letters.")
        return
    rows: list[tuple[object, ...]] = []
    for group in found:
        described = (group.count, group.consumer, group.type, group.last_failed_at)
        if group.errors[0].letters == group.count:
            rows.append((*described, group.example_id, without_passwords(group.error)))
            continue
        rows.append((*described, "", f"{group.error_type}, of which:"))
        for error, letters, example in group.errors:
            rows.append(("", "", "", "", example, f"  {letters:,}: {without_passwords(error)}"))
        if group.others:
            rows.append(("", "", "", "", "", f"  {group.others:,} with other errors"))
    output.table(("COUNT", "CONSUMER", "TYPE", "LAST FAILED AT", "EXAMPLE", "ITS ERROR"), rows)
