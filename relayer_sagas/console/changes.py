"""Replaying, discarding, rejecting and pausing: the pages that ask first, and the requests that do it."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from datetime import datetime

from starlette.exceptions import HTTPException
from starlette.responses import Response

from relayer_sagas.app.wiring import wiring_of
from relayer_sagas.base.errors import MessageError
from relayer_sagas.console.exchange import Exchange
from relayer_sagas.console.guard import Fields
from relayer_sagas.console.pages import filter_of
from relayer_sagas.operations import BulkResult, DeadLetterFilter
from relayer_sagas.operations.controls import require_known
from relayer_sagas.operations.values import counted

logger = logging.getLogger("relayer_sagas.console")

_GROUPS_SHOWN = 5


async def ask_to_replay(exchange: Exchange) -> Response:
    return await _ask(exchange, "replay")


async def ask_to_discard(exchange: Exchange) -> Response:
    return await _ask(exchange, "discard")


async def ask_to_reject(exchange: Exchange) -> Response:
    name, key = exchange.required("name"), exchange.required("key")
    detail = await exchange.operations.saga(name, key, tenant=exchange.text("tenant"), limit=1)
    return await exchange.page("reject", detail=detail)


async def ask_to_switch(exchange: Exchange) -> Response:
    verb, name = exchange.path.strip("/"), exchange.required("name")
    if verb == "pause":
        require_known(wiring_of(exchange.app), name)
    return await exchange.page("pause", verb=verb, name=name)


async def switch(exchange: Exchange, form: Fields) -> Response:
    """Pause or resume."""
    verb, name = exchange.path.strip("/"), exchange.required("name")
    _log_request(exchange, verb, {"name": name})
    is_changed = await (exchange.operations.pause if verb == "pause" else exchange.operations.resume)(name)
    return exchange.done(verb, int(is_changed), exchange.url("/"))


async def replay(exchange: Exchange, form: Fields) -> Response:
    return await _act(exchange, "replay", exchange.operations.replay)


async def discard(exchange: Exchange, form: Fields) -> Response:
    return await _act(exchange, "discard", exchange.operations.discard)


async def reject(exchange: Exchange, form: Fields) -> Response:
    name, key, tenant = exchange.required("name"), exchange.required("key"), exchange.text("tenant")
    if not (reason := form.get("reason", "").strip()):
        raise MessageError("Give a reason: the saga's compensation gets it, and its history keeps it.")
    _log_request(exchange, "reject a saga", {"name": name, "key": key, "tenant": tenant, "reason": reason})
    is_rejected = await exchange.operations.reject(name, key, reason, tenant=tenant)
    logger.warning(
        "For %r, the console %s.", exchange.operator, "rejected it" if is_rejected else "found it not active"
    )
    return exchange.done("reject", int(is_rejected), exchange.url("/saga", name=name, key=key, tenant=tenant))


async def _ask(exchange: Exchange, verb: str) -> Response:
    which = filter_of(exchange)
    counted_now = await exchange.operations.replay(which, dry_run=True)
    groups = await exchange.operations.dead_letter_groups(which, limit=_GROUPS_SHOWN)
    return await exchange.page("confirm", verb=verb, result=counted_now, groups=groups)


async def _act(exchange: Exchange, verb: str, act: Callable[[DeadLetterFilter], Awaitable[BulkResult]]) -> Response:
    which = filter_of(exchange)
    # The moment of the count that the operator agreed to: whatever failed after it was never shown to them.
    if which.ids is None or exchange.text("as_of"):
        which = replace(which, failed_before=_moment(exchange.required("as_of")))
    _log_request(exchange, f"{verb} dead letters", asdict(which))
    result = await act(which)
    logger.warning("For %r, the console %sed %s.", exchange.operator, verb, counted(result.count, "dead letter"))
    if result.refused:
        done = f"{counted(result.count, 'dead letter')} {verb}ed, and {result.refused:,} left as before."
        raise HTTPException(409, f"{done} {result.refusal}")
    return exchange.done(verb, result.count, exchange.back())


def _moment(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise MessageError(f"'as_of' must be a time that a confirmation page gave, not {text!r:.80}.") from None


def _log_request(exchange: Exchange, what: str, values: dict[str, object]) -> None:
    """Ahead of the work, which commits in batches and may be cut short. Values are quoted, so none can forge a line."""
    client = exchange.request.client
    given = {name: str(value) if isinstance(value, datetime) else value for name, value in values.items() if value}
    logger.warning("%r at %r asked the console to %s: %r.", exchange.operator, client and client.host, what, given)
