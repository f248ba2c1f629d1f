"""The console as an ASGI application. Every request passes the guard here, and every response is sealed here."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocketClose

from relayer_sagas.app.relayer import BaseRelayer
from relayer_sagas.base.errors import (
    ConfigurationError,
    DatabaseUnavailableError,
    DeadLetterNotFoundError,
    MessageError,
    RelayerError,
    SagaNotFoundError,
)
from relayer_sagas.console import changes, guard, pages, repairs
from relayer_sagas.console.exchange import Exchange, logger
from relayer_sagas.console.rendering import STYLE_HASH
from relayer_sagas.operations import AsyncOperations

# Names and keys go in the query, never the path: they may hold slashes and dots that a proxy would rewrite.
_PAGES = {
    "/": pages.overview,
    "/search": pages.search,
    "/sagas": pages.sagas,
    "/saga": pages.saga,
    "/diagram": pages.diagram,
    "/dead-letters": pages.dead_letters,
    "/dead-letter": pages.dead_letter,
    "/dead-letter/body": pages.dead_letter_body,
}
# For each: the page that asks first, and what a POST does.
_CHANGES: dict[str, tuple[Callable[..., Awaitable[Response]], Callable[..., Awaitable[Response]]]] = {
    **dict.fromkeys(repairs.PATHS, (repairs.ask, repairs.act)),
    "/replay": (changes.ask_about_letters, changes.act_on_letters),
    "/discard": (changes.ask_about_letters, changes.act_on_letters),
    "/pause": (changes.ask_to_switch, changes.switch),
    "/resume": (changes.ask_to_switch, changes.switch),
}
_HEADERS = {
    "Cache-Control": "no-store",  # bodies and states may hold secrets
    "Content-Security-Policy": (
        f"default-src 'none'; style-src '{STYLE_HASH}'; img-src data:; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # with no-referrer, browsers would withhold the Origin of our own forms
    "X-Content-Type-Options": "nosniff",
}


class Console:
    """The web console of a `Relayer` or an `AsyncRelayer`, to mount in a Starlette or FastAPI application.

    `authorize(request)`, which may be async, is asked about every request. It returns `True` or the operator's name
    to admit it, `False` to refuse it, or a `Response` of its own, such as a redirect to a login page.
    With `read_only`, every change is refused.
    """

    def __init__(self, app: BaseRelayer, *, authorize: guard.Authorize, read_only: bool = False) -> None:
        if not callable(authorize):
            raise ConfigurationError(
                "The console shows message bodies and can replay payments, so it needs authorize=, a function that "
                "takes the request and returns whether it may pass."
            )
        self._app = app
        self._operations = AsyncOperations(app)
        self._authorize = authorize
        self._read_only = read_only

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
        if scope["type"] != "http":
            return
        exchange = Exchange(Request(scope, receive), self._app, self._operations, self._read_only)
        try:
            response = await self._answer(exchange)
        except ClientDisconnect:
            return
        except Exception as error:
            response = await _explain(exchange, error)
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        await response(scope, receive, send)

    async def _answer(self, exchange: Exchange) -> Response:
        request, path = exchange.request, exchange.path
        verdict = await guard.identify(self._authorize, request)
        if isinstance(verdict, Response):
            return verdict
        exchange.operator = verdict
        if path not in _PAGES and path not in _CHANGES:
            raise HTTPException(404, "The console has no such page.")
        allowed = ("GET", "HEAD") if path in _PAGES else ("GET", "HEAD", "POST")
        if request.method not in allowed:
            raise HTTPException(405, f"This page does not take {request.method}.", {"Allow": ", ".join(allowed)})
        if path in _PAGES:
            return await _PAGES[path](exchange)
        if self._read_only:
            raise HTTPException(403, "This console is read-only.")
        ask, act = _CHANGES[path]
        if request.method != "POST":
            return await ask(exchange)
        return await act(exchange, await guard.trusted_form(request, exchange.csrf_token))


async def _explain(exchange: Exchange, error: Exception) -> Response:
    text, headers = str(error), None
    match error:
        case HTTPException():
            status, text, headers = error.status_code, str(error.detail), error.headers
        case SagaNotFoundError() | DeadLetterNotFoundError():
            status = 404
        case MessageError():
            status = 400
        case DatabaseUnavailableError():
            status = 503
        case _:
            status = 500
    if not isinstance(error, HTTPException) and (status == 500 or exchange.operator is None):
        logger.error("The console could not answer a request for %r.", exchange.path, exc_info=error)
        # Only our own errors are known to hold no password, and only operators may read them.
        if not isinstance(error, RelayerError) or exchange.operator is None:
            status, text = 500, "The console could not answer. Its log says why."
    title = next((each.phrase for each in HTTPStatus if each == status), "Refused")
    response = await exchange.page("error", status=status, title=title.capitalize(), text=text)
    response.headers.update(headers or {})
    return response
