"""Replaying, discarding and pausing: the pages that ask first, and the requests that do it."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import datetime
from functools import partial

from starlette.exceptions import HTTPException
from starlette.responses import Response

from relayer_sagas.app.wiring import wiring_of
from relayer_sagas.base.errors import MessageError
from relayer_sagas.console.exchange import Exchange, logger
from relayer_sagas.console.guard import Fields
from relayer_sagas.console.once import once
from relayer_sagas.console.pages import filter_of, filters_of
from relayer_sagas.operations import dead_letters
from relayer_sagas.operations.controls import require_known
from relayer_sagas.operations.values import counted

_GROUPS_SHOWN = 5


async def ask_to_switch(exchange: Exchange) -> Response:
    verb, name = exchange.path.strip("/"), exchange.required("name")
    if verb == "pause":
        require_known(wiring_of(exchange.app), name)
    return await exchange.page("pause", verb=verb, name=name)


async def switch(exchange: Exchange, form: Fields) -> Response:
    """Pause or resume."""
    verb, name = exchange.path.strip("/"), exchange.required("name")

    async def change() -> Sequence[int]:
        exchange.log_request(verb, {"name": name})
        return [await (exchange.operations.pause if verb == "pause" else exchange.operations.resume)(name)]

    [count] = await once(exchange, form, change)
    return exchange.done(verb, count, exchange.url("/"))


async def ask_about_letters(exchange: Exchange, status: int = 200) -> Response:
    verb, which, wiring = exchange.path.strip("/"), filter_of(exchange, filters_of(exchange)), wiring_of(exchange.app)
    cautious = await exchange.run(partial(dead_letters.count, skips=verb == "replay"), wiring, which)
    skips = verb == "replay" and which.ids is None and not exchange.text("even_if_rejected")
    counted_now = replace(which, failed_before=cautious.as_of)
    grouping = partial(dead_letters.groups, skips=skips and cautious.skipped > 0)
    groups = await exchange.run(grouping, wiring, counted_now, _GROUPS_SHOWN)
    count = cautious.count + (0 if skips else cautious.skipped)
    values = {"count": count, "outdated": cautious.skipped, "skips": skips, "as_of": cautious.as_of, "groups": groups}
    return await exchange.page("confirm", status=status, verb=verb, **values)


async def act_on_letters(exchange: Exchange, form: Fields) -> Response:
    """Replay or discard."""
    verb, which, operations = exchange.path.strip("/"), filter_of(exchange, filters_of(exchange)), exchange.operations
    # The moment of the count that the operator agreed to: whatever failed after it was never shown to them.
    if which.ids is None or exchange.text("as_of"):
        which = replace(which, failed_before=_moment(exchange.required("as_of")))
    is_told, refusal = bool(exchange.text("even_if_rejected")), None
    named = (await operations.dead_letters(which)).items if verb == "replay" and which.ids and not is_told else ()
    if any(each.predates_rejection for each in named):  # which may have come after the page was shown
        return await ask_about_letters(exchange, 409)

    async def change() -> Sequence[int]:
        nonlocal refusal
        exchange.log_request(f"{verb} dead letters", {**asdict(which), "even_if_rejected": is_told})
        if verb == "replay":
            result = await operations.replay(which, even_if_rejected=is_told)
        else:
            result = await operations.discard(which, by=exchange.operator)
        logger.warning("For %r, the console %sed %s.", exchange.operator, verb, counted(result.count, "dead letter"))
        refusal = result.refusal
        return result.count, result.skipped, result.refused

    count, skipped, refused = await once(exchange, form, change)
    if refused:
        done = f"{counted(count, 'dead letter')} {verb}ed, and {refused:,} left as before."
        raise HTTPException(409, f"{done} {refusal or 'Discard one alone to see why.'}")
    return exchange.done(verb, count, exchange.back(), skipped)


def _moment(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise MessageError(f"'as_of' must be a time that a confirmation page gave, not {text!r:.80}.") from None
