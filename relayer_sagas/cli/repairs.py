"""The `sagas` commands that change one saga."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from relayer_sagas.cli import output
from relayer_sagas.cli.errors import Failure
from relayer_sagas.cli.options import (
    assignments,
    by_option,
    dry_run_option,
    json_option,
    pass_operations,
    tenant_option,
    yes_option,
)
from relayer_sagas.operations import Operations
from relayer_sagas.operations.erasure import in_words, require_ended
from relayer_sagas.operations.typed_values import Typed

F = TypeVar("F", bound=Callable[..., Any])

_KEPT = "Why, for the saga's history."


def _of_one_saga(command: F) -> F:
    version = click.option("--if-version", "version", metavar="N", help="Only if it is still at this version.")
    for decorate in (version, by_option, tenant_option, click.argument("key"), click.argument("name")):
        command = decorate(command)
    return command


@click.command()
@_of_one_saga
@click.option("--reason", default="Rejected by an operator.", show_default=True, help="The saga gets it as ctx.reason.")
@pass_operations
def reject(operations: Operations, /, name: str, key: str, reason: str, **options: Any) -> None:
    """Reject an active saga. Workers then undo what it has done."""
    if not operations.reject(name, key, reason, **options):
        raise _not_active(name, key)
    output.say(f"Rejected {name} {key}. It is compensating; workers run the steps.")


@click.command()
@_of_one_saga
@click.option("--set", "changes", multiple=True, required=True, metavar="COLUMN=VALUE", callback=assignments)
@click.option("--reason", required=True, help=_KEPT)
@json_option
@pass_operations
def edit(
    operations: Operations, /, name: str, key: str, changes: dict[str, str], reason: str, as_json: bool, **options: Any
) -> None:
    """Change a saga's state, and wake its held messages.

    \b
    --set total=19.90           --set status=PAID
    --set due=2030-01-31        --set paid_at=2030-01-31T09:00Z
    --set 'tags=["a", "b"]'     --set note=null
    """
    typed = {column: Typed(value) for column, value in changes.items()}
    changed = operations.edit(name, key, typed, reason, **options)
    if as_json:
        output.print_json({"changes": changed})
    else:
        output.say(f"Edited {name} {key}.")
        output.changes(changed)


@click.command()
@_of_one_saga
@click.option("--reason", default="Completed by an operator.", show_default=True, help=_KEPT)
@pass_operations
def complete(operations: Operations, /, name: str, key: str, reason: str, **options: Any) -> None:
    """End an active saga as completed, and cancel its timeouts.

    Nothing is undone. Messages that are held for it, or come later, go to its on_late.
    """
    if not operations.complete(name, key, reason, **options):
        raise _not_active(name, key)
    output.say(f"Completed {name} {key}.")


@click.command()
@_of_one_saga
@click.argument("timeout")
@click.option("--reason", help=_KEPT)
@pass_operations
def fire(operations: Operations, /, name: str, key: str, timeout: str, reason: str | None, **options: Any) -> None:
    """Make a timeout due now.

    For a flow, TIMEOUT is the name of the step that waits or sleeps.
    """
    if not operations.fire(name, key, timeout, reason, **options):
        raise Failure(f"{timeout!r} is already due, so nothing was changed.")
    output.say(f"{timeout!r} of {name} {key} is due now; a worker delivers it.")


@click.command()
@_of_one_saga
@click.option("--force", is_flag=True, help="Even if it has not ended. Nothing is undone.")
@dry_run_option
@yes_option
@json_option
@pass_operations
def erase(
    operations: Operations, /, name: str, key: str, dry_run: bool, yes: bool, as_json: bool, **options: Any
) -> None:
    """Delete a saga's state, and every stored body to or from it."""
    if not dry_run and output.will_ask(yes):
        planned = operations.erase(name, key, dry_run=True, **options)
        require_ended(planned.status, options["force"])
        output.ask(f"Erase {name} {key} for good ({', '.join(in_words(planned)[0])})?")
    report = operations.erase(name, key, dry_run=dry_run, **options)
    if as_json:
        output.print_json({"dry_run": dry_run, **vars(report)})
        return
    going, staying = in_words(report)
    output.say(f"{'Would erase' if dry_run else 'Erased'} {name} {key}: {', '.join(going)}.")
    if report.status in ("active", "compensating") and not options["force"]:
        staying.append(f"It is {report.status}, so that needs --force.")
    for sentence in staying:
        output.say(sentence, colour="yellow")


def _not_active(name: str, key: str) -> Failure:
    return Failure(f"{name} {key} has already ended or been rejected, so nothing was changed.")
