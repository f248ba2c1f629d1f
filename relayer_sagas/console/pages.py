"""The pages that only read."""

from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial

from markupsafe import Markup
from starlette.responses import RedirectResponse, Response

from relayer_sagas.app.wiring import wiring_of
from relayer_sagas.base.errors import MessageError, SagaNotFoundError
from relayer_sagas.console.exchange import Exchange
from relayer_sagas.operations import DeadLetterFilter, SagaId
from relayer_sagas.operations.sagas import store_named
from relayer_sagas.sagas.diagrams import history
from relayer_sagas.sagas.diagrams.graph import SagaGraph
from relayer_sagas.sagas.diagrams.svg import svg

PAGE = 50
FILTERS = ("consumer", "type", "error_type", "tenant", "key", "containing")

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
        if found := await operations.find_sagas(key, limit=PAGE + 1):
            break
    places = [SagaId(each.name, each.key, each.tenant) for each in found]
    for name in () if found else operations.saga_names:
        with suppress(SagaNotFoundError, MessageError):  # one that has not started may have messages waiting
            places.append(SagaId(name, (await operations.saga(name, key, limit=1)).key, None))
    if len(places) == 1:
        return RedirectResponse(exchange.url("/saga", **places[0]._asdict()), 303)
    letters = await operations.dead_letters(DeadLetterFilter(key=key), limit=PAGE)
    unstarted = () if found else places
    values = {"found": found[:PAGE], "has_more": len(found) > PAGE, "unstarted": unstarted, "letters": letters}
    return await exchange.page("search", status=200, key=key, **values)


async def sagas(exchange: Exchange) -> Response:
    if (name := _saga_name(exchange)) is None:
        return await exchange.page("sagas", name=None)
    idle = exchange.number("idle")
    page = await exchange.operations.sagas(
        name,
        key=exchange.text("key"),
        status=exchange.text("status"),
        idle_for=None if idle is None else timedelta(seconds=min(idle, 10**9)),
        tenant=exchange.text("tenant"),
        after=exchange.text("after"),
        limit=PAGE,
    )
    return await exchange.page("sagas", name=name, page=page)


async def saga(exchange: Exchange) -> Response:
    name, key, tenant = exchange.required("name"), exchange.required("key"), exchange.text("tenant")
    detail = await exchange.operations.saga(name, key, tenant=tenant, before=exchange.number("before"), limit=PAGE)
    wiring = wiring_of(exchange.app)
    store = store_named(wiring, name)
    way = await exchange.run(history.observe_one, wiring.catalog, store, store.locate(key, tenant)[0])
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
    which, operations = filter_of(exchange), exchange.operations
    groups = await operations.dead_letter_groups(which, limit=PAGE + 1)
    total = sum(group.count for group in groups)
    if len(groups) > PAGE:
        total = (await operations.replay(which, dry_run=True)).count
    letters = await operations.dead_letters(which, after=exchange.text("after"), limit=PAGE)
    values = {"groups": groups[:PAGE], "has_more_groups": len(groups) > PAGE, "total": total, "letters": letters}
    return await exchange.page("dead_letters", status=200, filters=filters_of(exchange), **values)


async def dead_letter(exchange: Exchange) -> Response:
    letter = await exchange.operations.dead_letter(exchange.required("id"))
    summaries = (await exchange.operations.dead_letters(DeadLetterFilter(ids=(letter.id,)))).items
    return await exchange.page("dead_letter", letter=letter, summary=summaries[0] if summaries else None)


async def dead_letter_body(exchange: Exchange) -> Response:
    letter = await exchange.operations.dead_letter(exchange.required("id"))
    return _download(letter.envelope.body, f"dead-letter-{letter.id}.bin")


def filters_of(exchange: Exchange) -> dict[str, str]:
    return {name: value for name in FILTERS if (value := exchange.text(name))}


def filter_of(exchange: Exchange) -> DeadLetterFilter:
    id = exchange.number("id")
    which = DeadLetterFilter(ids=None if id is None else (id,))
    return replace(which, **filters_of(exchange))  # type: ignore[arg-type]


def _saga_name(exchange: Exchange) -> str | None:
    name = exchange.text("name") or next(iter(exchange.operations.saga_names), None)
    return name and store_named(wiring_of(exchange.app), name).name


def _download(content: bytes, filename: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{filename}"'}
    return Response(content, headers=headers, media_type="application/octet-stream")
