"""The pages that only read."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta
from functools import partial

from markupsafe import Markup
from starlette.responses import RedirectResponse, Response

from relayer_sagas.app.wiring import wiring_of
from relayer_sagas.base.errors import MessageError
from relayer_sagas.console.exchange import Exchange
from relayer_sagas.operations import DeadLetterFilter, Page, SagaId, SagaSummary
from relayer_sagas.operations.locating import store_named
from relayer_sagas.operations.sagas import addressed, count_by_step
from relayer_sagas.sagas.diagrams import history
from relayer_sagas.sagas.diagrams.graph import SagaGraph
from relayer_sagas.sagas.diagrams.svg import svg

PAGE = 50
FILTERS = ("consumer", "type", "error_type", "tenant", "key", "containing", "error")

_DOWNLOADS = {
    "mermaid": (SagaGraph.mermaid, "diagram.mmd"),
    "dot": (SagaGraph.dot, "diagram.dot"),
    "svg": (SagaGraph.svg, "diagram.svg"),
}


async def overview(exchange: Exchange) -> Response:
    operations = exchange.operations
    queues, counts, health = await operations.status(), await operations.saga_counts(), await operations.health()
    return await exchange.page(
        "overview", queues=queues, counts=counts, health=health, schedules=await operations.schedules()
    )


async def search(exchange: Exchange) -> Response:
    """Whatever has this key. One saga and nothing else to choose from is opened at once."""
    typed = exchange.text("key") or ""
    if not typed.strip():
        return RedirectResponse(exchange.url("/sagas"), 303)
    operations = exchange.operations
    # A pasted key often brings a space with it, but a key may also end in one.
    for key in dict.fromkeys([typed, typed.strip()]):
        found = await operations.find_sagas(key, limit=PAGE + 1)
        awaited = await exchange.run(addressed, wiring_of(exchange.app), key, PAGE + 1)
        if found or awaited:
            break
    started = [SagaId(each.name, each.key, each.tenant) for each in found]
    # With more sagas than were read, one that is missing from them may well have started.
    unstarted = [each for each in awaited if each not in started and len(found) <= PAGE]
    letters = await operations.dead_letters(DeadLetterFilter(key=key), limit=PAGE)
    if len(places := started + unstarted) == 1 and all(
        each.tenant == places[0].tenant or not places[0].tenant for each in letters.items
    ):
        return RedirectResponse(exchange.url("/saga", **places[0]._asdict()), 303)
    has_more = max(len(found), len(awaited)) > PAGE
    values = {"found": found[:PAGE], "has_more": has_more, "unstarted": unstarted[:PAGE], "letters": letters}
    return await exchange.page("search", status=200, key=key, **values)


async def sagas(exchange: Exchange) -> Response:
    if (name := _saga_name(exchange)) is None:
        return await exchange.page("sagas", name=None)
    idle, wiring = exchange.number("idle"), wiring_of(exchange.app)
    store = store_named(wiring, name)
    listing = partial(
        exchange.operations.sagas,
        name,
        status=exchange.text("status"),
        step=exchange.text("step"),
        idle_for=None if idle is None else timedelta(seconds=min(idle, 10**9)),
        after=exchange.text("after"),
        limit=PAGE,
    )
    typed = {each: text for each in ("key", "tenant") if (text := exchange.text(each))}
    for given in _as_typed_then_stripped(typed):
        page, problem = Page[SagaSummary]((), None), None
        try:
            page = await listing(key=given.get("key"), tenant=given.get("tenant"))
        except MessageError as error:
            problem = error
        if page.items:
            break
    values = {"page": page, "problem": problem, "steps": await exchange.run(count_by_step, wiring, store)}
    return await exchange.page("sagas", status=400 if problem else 200, name=name, **values)


async def saga(exchange: Exchange) -> Response:
    name, key, tenant = exchange.saga()
    detail = await exchange.operations.saga(name, key, tenant=tenant, before=exchange.number("before"), limit=PAGE)
    wiring = wiring_of(exchange.app)
    store = store_named(wiring, name)
    way = await exchange.run(history.observe_one, wiring.catalog, store, store.locate(detail.key, tenant)[0])
    # Part of a history would put the saga in a step that it has since left.
    picture = Markup(svg(way, has_caption=False, is_one_saga=True)) if way.sagas and not way.is_sample else None
    return await exchange.page("saga", detail=detail, picture=picture)


async def diagram(exchange: Exchange) -> Response:
    if (name := _saga_name(exchange)) is None:
        return await exchange.page("diagram", name=None)
    wiring, format_ = wiring_of(exchange.app), exchange.text("format")
    if format_ is not None and format_ not in _DOWNLOADS:
        raise MessageError(f"A diagram's format is one of {', '.join(_DOWNLOADS)}, not {format_!r:.80}.")
    store = store_named(wiring, name)
    observe = partial(history.observe, use_declaration=exchange.text("view") != "observed")
    graph = await exchange.run(observe, wiring.catalog, store)
    if format_ is not None:
        export, filename = _DOWNLOADS[format_]
        return _download(export(graph).encode(), filename)
    has_declaration = history.declared(wiring.catalog, store).is_declared
    picture = Markup(svg(graph, has_caption=False))
    return await exchange.page("diagram", name=name, graph=graph, picture=picture, has_declaration=has_declaration)


async def dead_letters(exchange: Exchange) -> Response:
    operations = exchange.operations
    for filters in _as_typed_then_stripped(filters_of(exchange)):
        which = filter_of(exchange, filters)
        if groups := await operations.dead_letter_groups(which, limit=PAGE + 1):
            break
    total = sum(group.count for group in groups)
    if len(groups) > PAGE:
        total = (await operations.discard(which, dry_run=True)).count
    letters = await operations.dead_letters(which, after=exchange.text("after"), limit=PAGE)
    values = {"groups": groups[:PAGE], "has_more_groups": len(groups) > PAGE, "total": total, "letters": letters}
    return await exchange.page("dead_letters", status=200, filters=filters, **values)


async def dead_letter(exchange: Exchange) -> Response:
    letter = await exchange.operations.dead_letter(exchange.required("id"))
    summaries = (await exchange.operations.dead_letters(DeadLetterFilter(ids=(letter.id,)))).items
    return await exchange.page("dead_letter", letter=letter, summary=summaries[0] if summaries else None)


async def dead_letter_body(exchange: Exchange) -> Response:
    letter = await exchange.operations.dead_letter(exchange.required("id"))
    return _download(letter.envelope.body, f"dead-letter-{letter.id}.bin")


def filters_of(exchange: Exchange) -> dict[str, str]:
    return {name: value for name in FILTERS if (value := exchange.text(name))}


def filter_of(exchange: Exchange, filters: Mapping[str, str]) -> DeadLetterFilter:
    id = exchange.number("id")
    which = DeadLetterFilter(ids=None if id is None else (id,))
    return replace(which, **filters)  # type: ignore[arg-type]


def _as_typed_then_stripped(typed: dict[str, str]) -> list[dict[str, str]]:
    """What is pasted often brings a blank with it, but a key may also end in one."""
    stripped = {name: text.strip() for name, text in typed.items() if text.strip()}
    return [typed] if stripped == typed else [typed, stripped]


def _saga_name(exchange: Exchange) -> str | None:
    name = exchange.text("name") or next(iter(exchange.operations.saga_names), None)
    return name and store_named(wiring_of(exchange.app), name).name


def _download(content: bytes, filename: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{filename}"'}
    return Response(content, headers=headers, media_type="application/octet-stream")
