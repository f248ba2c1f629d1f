"""Tables, JSON, progress and questions. Results go to standard output, and all else to standard error."""

import json
import shutil
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from datetime import datetime, timedelta
from functools import partial
from time import monotonic
from typing import Any, TypeVar

import click

from relayer_sagas.base.text import visible
from relayer_sagas.cli.text import without_passwords
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.operations.records import Page, Progress
from relayer_sagas.operations.values import LARGEST_PAGE, readable, spell

T = TypeVar("T")

TABLE_ROWS = 50
_WIDEST_CELL = 300  # bounds padding; wider than any key or name
_NARROWEST_TAIL = 40


def say(text: str, *, colour: str | None = None, err: bool = False) -> None:
    click.secho(visible(text), fg=colour, err=err)


def heading(text: str) -> None:
    click.secho(f"\n{visible(text)}", bold=True)


def block(text: str) -> None:
    """Indented, so that a line of it cannot pass for one of ours."""
    for line in text.rstrip("\n").split("\n"):
        say(f"  {line}".rstrip(" "))


def pairs(values: Mapping[str, object]) -> None:
    width = max(map(len, values), default=0)
    for name, value in values.items():
        say(f"  {name:<{width}}  {_cell(value)}")


def table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Columns that are empty throughout are left out. At a terminal the last is cut to fit."""
    shown = [index for index in range(len(headers)) if any(row[index] is not None for row in rows)]
    lines = [[visible(_cell(row[index])) for index in shown] for row in (headers, *rows)]
    widths = [min(max(_width(line[column]) for line in lines), _WIDEST_CELL) for column in range(len(shown))]
    is_number = [any(type(row[index]) is int for row in rows) for index in shown]
    room = max(shutil.get_terminal_size().columns - sum(widths[:-1]) - 2 * len(shown) + 2, _NARROWEST_TAIL)
    for line in lines:
        if sys.stdout.isatty() and len(line[-1]) > room:
            line[-1] = line[-1][: room - 3] + "..."
        padding = (" " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True))
        cells = (pad + cell if right else cell + pad for cell, pad, right in zip(line, padding, is_number, strict=True))
        click.secho("  ".join(cells).rstrip(), bold=line is lines[0] or None)


def listing(
    fetch: Callable[[str | None, int], Page[T]],
    after: str | None,
    limit: int | None,
    as_json: bool,
    show: Callable[[Sequence[T]], None],
) -> None:
    """A table shows one page. JSON is an array of everything up to `limit`, written a page at a time."""
    left = limit or (sys.maxsize if as_json else TABLE_ROWS)
    items: list[T] = []
    separator = "["
    while True:
        page = fetch(after, min(left, LARGEST_PAGE))
        after, left = page.next, left - len(page.items)
        if not as_json:
            items += page.items
        elif page.items:
            click.echo(f"{separator}\n" + ",\n".join(json.dumps(plain(item)) for item in page.items), nl=False)
            separator = ","
        if after is None or not left:
            break
    if as_json:
        click.echo("[]" if separator == "[" else "\n]")
    else:
        show(items)
    # With --json the hint is left out of a pipe, where it might be merged into the array's stream.
    if after is not None and (not as_json or sys.stderr.isatty()):
        say(f"There are more. For the next page, add --after={after}", err=True)


def print_json(value: object) -> None:
    click.echo(json.dumps(plain(value), indent=2))


def plain(value: Any, name: str = "") -> Any:
    """A record as JSON values: times in ISO 8601, durations in seconds, bodies as text."""
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value) if field.name[0] != "_"}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    match value:
        case Mapping():
            # The application's own values are left as they are, whatever their names.
            own = ("state", "headers", "changes")
            return {key: dict(each) if key in own else plain(each, key) for key, each in value.items()}
        case list() | tuple():
            return [plain(each, name) for each in value]
        case datetime():
            return value.isoformat()
        case timedelta():
            return value.total_seconds()
        case bytes():
            return value.decode(errors="backslashreplace")
        case str() if name in ("error", "reason", "problems"):
            return without_passwords(value)
    return value


def body_of(envelope: Envelope) -> str:
    return readable(envelope).decode(errors="backslashreplace")


def changes(pairs_by_name: Mapping[str, tuple[Any, Any]]) -> None:
    spelled = partial(json.dumps, ensure_ascii=False)
    pairs({name: f"{spelled(old)} -> {spelled(new)}" for name, (old, new) in pairs_by_name.items()})


@contextmanager
def progress() -> Iterator[Progress]:
    """At a terminal, one line that is rewritten. Elsewhere, a line every ten seconds."""
    is_terminal = sys.stderr.isatty()
    interval = 0.2 if is_terminal else 10.0
    shown_at = monotonic()

    def show(what: str, done: int) -> None:
        nonlocal shown_at
        if monotonic() - shown_at > interval:
            shown_at = monotonic()
            click.echo(f"\x1b[K{done:,} {what}\r" if is_terminal else f"{done:,} {what}\n", nl=False, err=True)

    try:
        yield show
    finally:
        if is_terminal:
            click.echo("\x1b[K", nl=False, err=True)


def will_ask(yes: bool) -> bool:
    return not yes and sys.stdin.isatty()


def ask(question: str) -> None:
    click.confirm(visible(question), abort=True, err=True)


def joined(parts: Iterable[str]) -> str | None:
    return ", ".join(parts) or None


def _cell(value: object) -> str:
    match value:
        case None:
            return "-"
        case datetime():
            return f"{value:%Y-%m-%d %H:%M:%S}Z"
        case timedelta():
            return spell(value)
    return str(value)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)
