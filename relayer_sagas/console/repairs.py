"""The forms that change one saga. Each holds the version that it showed, and is refused if the saga has moved on."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from hashlib import sha256
from typing import Any
from urllib.parse import quote_plus

from starlette.responses import Response

from relayer_sagas.app.wiring import wiring_of
from relayer_sagas.base.errors import MessageError, RepairRefusedError
from relayer_sagas.console.exchange import Exchange, logger
from relayer_sagas.console.guard import LARGEST_FORM, Fields
from relayer_sagas.console.once import once
from relayer_sagas.operations import SagaDetail, SagaId
from relayer_sagas.operations.erasure import in_words
from relayer_sagas.operations.locating import locate, store_named
from relayer_sagas.operations.repairs import editable_texts, name_to_fire
from relayer_sagas.operations.typed_values import Typed

_ROOM = LARGEST_FORM * 3 // 4  # for the present values; the rest is for what is typed


async def ask(exchange: Exchange, form: Fields | None = None, problem: Exception | None = None) -> Response:
    """With a `problem`, the form comes back with what was typed, beside the saga as it is now."""
    verb, saga, operations = exchange.path.strip("/"), exchange.saga(), exchange.operations
    detail = await operations.saga(saga.name, saga.key, tenant=saga.tenant, limit=1)
    values: dict[str, Any] = {"verb": verb, "detail": detail, "version": detail.saga.version if detail.saga else 0}
    values["obstacle"] = _obstacle(verb, detail, exchange)
    if verb == "erase":
        report = await operations.erase(saga.name, saga.key, tenant=saga.tenant, dry_run=True)
        values["going"], values["staying"] = in_words(report)
    elif verb == "edit" and not values["obstacle"]:
        wiring = wiring_of(exchange.app)
        place = locate(store_named(wiring, saga.name), saga.key, saga.tenant)
        values["version"], texts = await exchange.run(editable_texts, wiring, place)
        values["fields"], values["too_long"] = _fields(texts, _changes(form or Fields()))
    is_stale = exchange.text("version") not in (None, str(values["version"]))
    status = 200 if problem is None else 400 if isinstance(problem, MessageError) else 409
    values |= {"problem": problem, "is_stale": is_stale, "reason": form.get("reason", "") if form else ""}
    return await exchange.page("repair", status=status, **values)


async def act(exchange: Exchange, form: Fields) -> Response:
    verb, saga = exchange.path.strip("/"), exchange.saga()
    options = {"tenant": saga.tenant, "by": exchange.operator, "version": exchange.text("version")}

    async def change() -> Sequence[int]:
        return [await _ACTS[verb](exchange, saga, form, options)]

    try:
        [count] = await once(exchange, form, change)
    except (MessageError, RepairRefusedError) as problem:
        return await ask(exchange, form, problem)
    after = exchange.url("/sagas", name=saga.name) if verb == "erase" else exchange.url("/saga", **saga._asdict())
    return exchange.done(verb, count, after)


async def _reject(exchange: Exchange, saga: SagaId, form: Fields, options: dict[str, Any]) -> int:
    if not (reason := form.get("reason", "").strip()):
        raise MessageError("Give a reason: the saga's compensation gets it, and its history keeps it.")
    exchange.log_request("reject a saga", {**saga._asdict(), "reason": reason})
    is_rejected = await exchange.operations.reject(saga.name, saga.key, reason, **options)
    logger.warning(
        "For %r, the console %s.", exchange.operator, "rejected it" if is_rejected else "found it not active"
    )
    return is_rejected


async def _edit(exchange: Exchange, saga: SagaId, form: Fields, options: dict[str, Any]) -> int:
    if not (changes := _changes(form)):
        raise MessageError("No value was changed.")
    exchange.log_request("edit a saga", {**saga._asdict(), "columns": list(changes)})
    await exchange.operations.edit(saga.name, saga.key, changes, form.get("reason", "").strip(), **options)
    return len(changes)


async def _complete(exchange: Exchange, saga: SagaId, form: Fields, options: dict[str, Any]) -> int:
    exchange.log_request("complete a saga", saga._asdict())
    return await exchange.operations.complete(saga.name, saga.key, form.get("reason", "").strip(), **options)


async def _fire(exchange: Exchange, saga: SagaId, form: Fields, options: dict[str, Any]) -> int:
    timeout, reason = exchange.required("timeout"), form.get("reason", "").strip() or None
    exchange.log_request("fire a timeout", {**saga._asdict(), "timeout": timeout})
    return await exchange.operations.fire(saga.name, saga.key, timeout, reason, **options)


async def _erase(exchange: Exchange, saga: SagaId, form: Fields, options: dict[str, Any]) -> int:
    exchange.log_request("erase a saga", {"name": saga.name})  # its key may be personal too
    await exchange.operations.erase(saga.name, saga.key, force="force" in form, **options)
    return 1


_ACTS: dict[str, Callable[[Exchange, SagaId, Fields, dict[str, Any]], Awaitable[int]]] = {
    "reject": _reject,
    "edit": _edit,
    "complete": _complete,
    "fire": _fire,
    "erase": _erase,
}
PATHS = tuple(f"/{verb}" for verb in _ACTS)


def _obstacle(verb: str, detail: SagaDetail, exchange: Exchange) -> str | None:
    if verb == "erase":
        return None
    if detail.saga is None:
        return "It has not started."
    if verb in ("reject", "complete") and detail.saga.status != "active":
        return f"It is {detail.saga.status}, and only an active saga can be {verb.removesuffix('e')}ed."
    if verb == "fire" and not detail.has_more_waiting:
        timeout = exchange.required("timeout")
        return None if timeout in map(name_to_fire, detail.waiting) else f"{timeout!r} is not scheduled any more."
    return None


def _fields(texts: Mapping[str, str], typed: Mapping[str, str]) -> tuple[list[dict[str, str]], list[str]]:
    """As many as a form can send back, and the names of the longest, which it cannot."""
    sizes = {name: len(quote_plus(f"{name}{name}{text}".replace("\n", "\r\n"))) + 40 for name, text in texts.items()}
    too_long = []
    while sum(sizes.values()) > _ROOM:
        too_long.append(max(sizes, key=sizes.__getitem__))
        del sizes[too_long[-1]]
    now = {name: texts[name] for name in sizes}
    return [{"name": k, "now": v, "text": typed.get(k, v), "was": _digest(v)} for k, v in now.items()], too_long


def _changes(form: Fields) -> dict[str, Typed]:
    """Only what was typed: a value that is sent back as it was shown would pass the model's validators again."""
    given = {name[4:]: text.replace("\r\n", "\n") for name, text in form.items() if name.startswith("set:")}
    return {name: Typed(text) for name, text in given.items() if _digest(text) != form.get(f"was:{name}")}


def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]
