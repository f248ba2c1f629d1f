"""The `dead-letters` commands."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import click

from relayer_sagas.cli import output
from relayer_sagas.cli.errors import Failure
from relayer_sagas.cli.options import (
    after_option,
    dry_run_option,
    json_option,
    limit_option,
    pass_operations,
    yes_option,
)
from relayer_sagas.cli.text import without_passwords
from relayer_sagas.operations import DeadLetterFilter, DeadLetterGroup, DeadLetterSummary, Operations, Page
from relayer_sagas.operations.values import LARGEST_PAGE, counted, position

F = TypeVar("F", bound=Callable[..., Any])

_FILTERS = {
    "--consumer": "Only this consumer's or route's.",
    "--type": "Only this message type.",
    "--error-type": "Only this exception class.",
    "--containing": "Only those with this text in the error or its traceback.",
    "--key": "Only those with this key or correlation id.",
    "--tenant": "Only this tenant's.",
}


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
def list_(operations: Operations, /, limit: int | None, after: str | None, as_json: bool, **filters: Any) -> None:
    """List them, oldest first."""

    def fetch(after: str | None, limit: int) -> Page[DeadLetterSummary]:
        return operations.dead_letters(DeadLetterFilter(**filters), after=after, limit=limit)

    output.listing(fetch, after, limit, as_json, _show_list)


@dead_letters.command()
@_filters
@json_option
@pass_operations
def groups(operations: Operations, /, as_json: bool, **filters: Any) -> None:
    """Count them by consumer, message type and error."""
    found = operations.dead_letter_groups(DeadLetterFilter(**filters), limit=LARGEST_PAGE)
    if as_json:
        output.print_json(found)
    else:
        _show_groups(found)


@dead_letters.command()
@click.argument("id")
@json_option
@pass_operations
def show(operations: Operations, id: str, as_json: bool) -> None:
    """Show one, with its body and traceback."""
    letter = operations.dead_letter(id)
    envelope = letter.envelope
    if as_json:
        output.print_json({**vars(letter), "type": envelope.type})
        return
    output.say(f"Dead letter {letter.id}")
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
@pass_operations
def replay(operations: Operations, /, **options: Any) -> None:
    """Queue them again, with all their attempts."""
    _act(operations, "replay", **options)


@dead_letters.command()
@_bulk
@pass_operations
def discard(operations: Operations, /, **options: Any) -> None:
    """Drop them for good. What waited behind them goes on."""
    _act(operations, "discard", **options)


def _act(
    operations: Operations,
    verb: str,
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
    which = DeadLetterFilter(ids=numbers or None, **filters)
    missing = _missing(operations, which)
    act = operations.replay if verb == "replay" else operations.discard
    if not dry_run and output.will_ask(yes) and (verb == "discard" or not ids):
        planned = act(which, dry_run=True)
        # Only those that were counted: more may fail while the question waits.
        which = replace(which, failed_before=planned.as_of)
        if planned.count:
            if not as_json:
                _show_groups(operations.dead_letter_groups(which))
            lasting = " for good" if verb == "discard" else ""
            output.ask(f"{verb.capitalize()} {counted(planned.count, 'dead letter')}{lasting}?")
    with output.progress() as progress:
        result = act(which, dry_run=dry_run, progress=progress)
    if as_json:
        output.print_json({"dry_run": dry_run, "count": result.count, "refused": result.refused, "missing": missing})
    elif result.count or not missing:
        if dry_run and result.count:
            _show_groups(operations.dead_letter_groups(which))
        done = f"Would {verb}" if dry_run else f"{verb.capitalize()}ed"
        output.say(f"{done} {counted(result.count, 'dead letter')}.")
    if result.refused:
        raise Failure(f"Left {counted(result.refused, 'dead letter')} in place. {result.refusal}")
    if missing:
        matching = " that matches the filters" if any(filters.values()) else ""
        listed = ", ".join(map(str, missing))
        raise Failure(f"There is no dead letter {listed}{matching}. It may have been replayed or discarded already.")


def _missing(operations: Operations, which: DeadLetterFilter) -> list[int]:
    ids, found = which.ids or (), set[int]()
    for start in range(0, len(ids), LARGEST_PAGE):
        some = replace(which, ids=ids[start : start + LARGEST_PAGE])
        found.update(letter.id for letter in operations.dead_letters(some, limit=LARGEST_PAGE).items)
    return [id for id in ids if id not in found]


def _show_list(found: Sequence[DeadLetterSummary]) -> None:
    if not found:
        output.say("No dead letters.")
        return
    rows = [(d.id, d.consumer, d.type, d.key, d.tenant, d.failed_at, without_passwords(d.error)) for d in found]
    output.table(("ID", "CONSUMER", "TYPE", "KEY", "TENANT", "FAILED AT", "ERROR"), rows)


def _show_groups(found: Sequence[DeadLetterGroup]) -> None:
    if not found:
        output.say("No dead letters.")
        return
    rows = [(g.count, g.consumer, g.type, g.last_failed_at, g.example_id, without_passwords(g.error)) for g in found]
    output.table(("COUNT", "CONSUMER", "TYPE", "LAST FAILED AT", "EXAMPLE", "ITS ERROR"), rows)
