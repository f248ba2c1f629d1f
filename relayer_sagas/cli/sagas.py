"""The `sagas` commands."""

import json
from collections.abc import Sequence
from datetime import timedelta

import click

from relayer_sagas.cli import output
from relayer_sagas.cli.errors import Failure
from relayer_sagas.cli.options import Duration, after_option, json_option, limit_option, pass_operations, tenant_option
from relayer_sagas.cli.text import without_passwords
from relayer_sagas.operations import Operations, Page, SagaDetail, SagaSummary, Stage
from relayer_sagas.operations.values import LARGEST_PAGE, spell
from relayer_sagas.sagas.records import HistoryEntry, Role, title_of
from relayer_sagas.sagas.state import SagaStatus


@click.group()
def sagas() -> None:
    """Find a saga, see what it waits for, or reject it.

    NAME is the state's table, document or class name. A composite KEY is a JSON array, such as '["eu",7]'.
    """


@sagas.command("list")
@click.argument("name", required=False)
@click.option("--status", type=click.Choice([status.value for status in SagaStatus]))
@click.option("--idle-for", type=Duration(), help="Only those unchanged for at least this long, such as 2h.")
@click.option("--key", help="Only this key, in any tenant.")
@tenant_option
@limit_option
@after_option
@json_option
@pass_operations
def list_(
    operations: Operations,
    name: str | None,
    status: str | None,
    idle_for: timedelta | None,
    key: str | None,
    tenant: str | None,
    limit: int | None,
    after: str | None,
    as_json: bool,
) -> None:
    """List the sagas named NAME; without it, count every kind."""
    if name is None:
        if any(each is not None for each in (status, idle_for, key, tenant, limit, after)):
            raise click.UsageError(f"Give the saga's NAME: {output.joined(operations.saga_names) or 'there is none'}.")
        _show_counts(operations, as_json)
        return

    def fetch(after: str | None, limit: int) -> Page[SagaSummary]:
        return operations.sagas(
            name, key=key, status=status, idle_for=idle_for, tenant=tenant, after=after, limit=limit
        )

    output.listing(fetch, after, limit, as_json, _show_list)


@sagas.command()
@click.argument("name")
@click.argument("key")
@tenant_option
@click.option("--limit", type=click.IntRange(1, LARGEST_PAGE), default=100, show_default=True, help="History entries.")
@click.option("--before", type=int, metavar="MARK", help="Go back from where the history shown began.")
@click.option("--bodies", is_flag=True, help="Show each message's body too.")
@json_option
@pass_operations
def show(
    operations: Operations,
    name: str,
    key: str,
    tenant: str | None,
    limit: int,
    before: int | None,
    bodies: bool,
    as_json: bool,
) -> None:
    """Show a saga's state, its history, and what it waits for."""
    detail = operations.saga(name, key, tenant=tenant, before=before, limit=limit)
    saga = detail.saga
    if as_json:
        standing = vars(saga) if saga else {"status": None}
        output.print_json({**standing, **{name: value for name, value in vars(detail).items() if name != "saga"}})
        return
    title = f"{detail.name} {detail.key}" + (f" of tenant {detail.tenant}" if detail.tenant else "")
    output.say(f"{title}: {_status(saga)}, unchanged for {spell(saga.idle_for)}" if saga else f"{title}: not started")
    output.say(detail.diagnosis, colour="red" if detail.is_stuck else None)
    if saga:
        output.heading(f"State (version {saga.version})")
        output.pairs({name: json.dumps(value, ensure_ascii=False) for name, value in saga.state.items()})
    _show_history(detail, bodies)
    _show_waiting(detail)


@sagas.command()
@click.argument("name")
@click.argument("key")
@click.option("--reason", default="Rejected by an operator.", show_default=True, help="The saga gets it as ctx.reason.")
@tenant_option
@pass_operations
def reject(operations: Operations, name: str, key: str, reason: str, tenant: str | None) -> None:
    """Reject an active saga. Workers then undo what it has done."""
    if not operations.reject(name, key, reason, tenant=tenant):
        raise Failure(f"{name} {key} has already ended or been rejected, so nothing was changed.")
    output.say(f"Rejected {name} {key}. It is compensating; workers run the steps.")


def _show_counts(operations: Operations, as_json: bool) -> None:
    counts = operations.saga_counts()
    if as_json:
        output.print_json(counts)
    elif counts:
        rows = [(each.name, each.active, each.completed, each.compensating, each.rejected) for each in counts]
        output.table(("NAME", "ACTIVE", "COMPLETED", "COMPENSATING", "REJECTED"), rows)
    else:
        output.say("This application has no sagas.")


def _show_list(found: Sequence[SagaSummary]) -> None:
    if not found:
        output.say("No sagas match.")
        return
    rows = [(each.key, each.tenant, _status(each), each.idle_for, _in_brief(each)) for each in found]
    output.table(("KEY", "TENANT", "STATUS", "IDLE", "STATE"), rows)


def _status(saga: SagaSummary) -> str:
    return f"{saga.status} at {saga.step}" if saga.step else saga.status


def _in_brief(saga: SagaSummary) -> str:
    text = " ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in saga.state.items())
    return text if len(text) <= 200 else f"{text[:197]}..."


def _show_history(detail: SagaDetail, bodies: bool) -> None:
    if not detail.history:
        return
    output.heading("History")
    rows = [
        (
            entry.time,
            _event(entry),
            entry.outcome,
            entry.status,
            output.joined(sent.type for sent in entry.sent),
            without_passwords(entry.reason) if entry.reason and entry.role is not Role.COMPENSATION else None,
        )
        for entry in detail.history
    ]
    output.table(("TIME", "MESSAGE", "OUTCOME", "THEN", "SENT", "REASON"), rows)
    if detail.earlier is not None:
        output.say(f"There are earlier entries. To see them, add --before={detail.earlier}")
    for entry in detail.history if bodies else ():
        output.heading(f"{_event(entry)} {entry.envelope.id}")
        output.block(output.body_of(entry.envelope))


def _event(entry: HistoryEntry) -> str:
    return "(on_rejected)" if entry.role is Role.REJECTION else title_of(entry)


def _show_waiting(detail: SagaDetail) -> None:
    if not detail.waiting:
        return
    output.heading("Waiting for")
    for pending in detail.waiting:
        output.say(f"  {pending.explanation}")
        if pending.error:
            output.say(f"    {without_passwords(pending.error)}", colour="yellow")
    if detail.has_more_waiting:
        output.say("  There are more than these.")
    if dead := [pending.id for pending in detail.waiting if pending.stage is Stage.DEAD]:
        click.echo(f"\nFor the traceback, run: dead-letters show {dead[0]}")
        click.echo(f"Once it is fixed, run: dead-letters replay {' '.join(map(str, dead))}")
