"""The `sagas` commands."""

import json
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta

import click

from relayer_sagas.cli import output, repairs
from relayer_sagas.cli.options import Duration, after_option, json_option, limit_option, pass_operations, tenant_option
from relayer_sagas.cli.text import without_passwords
from relayer_sagas.operations import Operations, Page, SagaDetail, SagaId, SagaSummary, Stage
from relayer_sagas.operations.values import LARGEST_PAGE, spell, tallied
from relayer_sagas.sagas.records import HistoryEntry, Role, repair_of, title_of
from relayer_sagas.sagas.state import SagaStatus

_STARTED_SHOWN = 10


@click.group(commands=[repairs.reject, repairs.edit, repairs.complete, repairs.fire, repairs.erase])
def sagas() -> None:
    """Find a saga, see what it waits for, repair it or erase it.

    NAME is the state's table, document or class name. A composite KEY is a JSON array, such as '["eu",7]'.
    """


@sagas.command("list")
@click.argument("name", required=False)
@click.option("--status", type=click.Choice([status.value for status in SagaStatus]))
@click.option("--step", help="Only the flows that stand at this step.")
@click.option("--idle-for", type=Duration(), help="Only those unchanged for so long, such as 2h, that have not ended.")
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
    step: str | None,
    idle_for: timedelta | None,
    key: str | None,
    tenant: str | None,
    limit: int | None,
    after: str | None,
    as_json: bool,
) -> None:
    """List the sagas named NAME; without it, count every kind."""
    if name is None:
        if any(each is not None for each in (status, step, idle_for, key, tenant, limit, after)):
            raise click.UsageError(f"Give the saga's NAME: {output.joined(operations.saga_names) or 'there is none'}.")
        _show_counts(operations, as_json)
        return

    def fetch(after: str | None, limit: int) -> Page[SagaSummary]:
        return operations.sagas(
            name, key=key, status=status, step=step, idle_for=idle_for, tenant=tenant, after=after, limit=limit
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
    title = _named(SagaId(detail.name, detail.key, detail.tenant))
    output.say(f"{title}: {_status(saga)}, unchanged for {spell(saga.idle_for)}" if saga else f"{title}: not started")
    output.say(detail.diagnosis, colour="red" if detail.is_stuck else None)
    if detail.reason:
        output.say(f"Reason for its rejection: {without_passwords(detail.reason)}")
    if saga:
        output.heading(f"State (version {saga.version})")
        output.pairs({name: json.dumps(value, ensure_ascii=False) for name, value in saga.state.items()})
    _show_family(detail)
    _show_history(detail, bodies)
    _show_waiting(detail)


def _named(saga: SagaId) -> str:
    return f"{saga.name} {saga.key}" + (f" of tenant {saga.tenant}" if saga.tenant else "")


def _show_family(detail: SagaDetail) -> None:
    if detail.parent:
        output.heading("Started by")
        output.say(f"  {_named(detail.parent)}")
    if detail.started:
        output.heading("Started")
        for each in detail.started[:_STARTED_SHOWN]:
            output.say(f"  {_named(each.saga)}: {each.status or 'running'}")
        if len(detail.started) > _STARTED_SHOWN:
            output.say("  There are more than these.")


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
    text = f"(cannot be loaded) {text}".rstrip() if saga.error else text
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
            output.joined(tallied(sent.type for sent in entry.sent)),
            entry.by,
            without_passwords(entry.reason) if entry.reason and entry.role is not Role.COMPENSATION else None,
        )
        for entry in detail.history
    ]
    output.table(("TIME", "MESSAGE", "OUTCOME", "THEN", "SENT", "BY", "REASON"), rows)
    if detail.earlier is not None:
        output.say(f"There are earlier entries. To see them, add --before={detail.earlier}")
    for entry in detail.history:
        if (repair := repair_of(entry)) and repair.changes:
            output.heading(f"Edited at {entry.time:%Y-%m-%d %H:%M:%S}Z")
            output.changes(repair.changes)
    for entry in detail.history if bodies else ():
        output.heading(f"{_event(entry)} {entry.envelope.id}")
        output.block(output.body_of(entry.envelope))


def _event(entry: HistoryEntry) -> str:
    if (repair := repair_of(entry)) and repair.timeout:
        return f"fire {repair.timeout}"
    return "(on_rejected)" if entry.role is Role.REJECTION else title_of(entry)


def _show_waiting(detail: SagaDetail) -> None:
    if not detail.waiting:
        return
    output.heading("Waiting for")
    for (explanation, error), count in Counter((each.explanation, each.error) for each in detail.waiting).items():
        output.say(f"  {tallied([explanation] * count)[0]}")
        if error:
            output.say(f"    {without_passwords(error)}", colour="yellow")
    if detail.has_more_waiting:
        output.say("  There are more than these.")
    if dead := [pending for pending in detail.waiting if pending.stage is Stage.DEAD]:
        click.echo(f"\nFor the traceback, run: dead-letters show {dead[0].id}")
    if safe := [str(each.id) for each in dead if not (each.is_guess or each.predates_rejection)]:
        click.echo(f"Once it is fixed, run: dead-letters replay {' '.join(safe)}")
