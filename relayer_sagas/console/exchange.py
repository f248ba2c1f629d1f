"""One request to the console, and the ways to answer it."""

import logging
import re
import secrets
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from relayer_sagas.app.relayer import BaseRelayer
from relayer_sagas.app.wiring import wiring_of
from relayer_sagas.base.errors import MessageError
from relayer_sagas.console import guard
from relayer_sagas.console.rendering import render
from relayer_sagas.operations import AsyncOperations, SagaId

logger = logging.getLogger("relayer_sagas.console")

T = TypeVar("T")

# What a change came to, carried to the next page. It holds no free text, so nobody can make the console say things.
_NOTICE_COOKIE = "relayer_notice"
_NOTICE = re.compile(r"(replay|discard|reject|pause|resume|edit|complete|fire|erase)-([0-9]{1,18})(?:-([0-9]{1,18}))?")


class Exchange:
    def __init__(self, request: Request, app: BaseRelayer, operations: AsyncOperations, read_only: bool) -> None:
        self.request = request
        self.app = app
        self.operations = operations
        self.read_only = read_only
        self.operator: str | None = None  # until the guard has admitted the request
        self.csrf_token = guard.csrf_token(request)
        mount = request.scope.get("root_path", "").rstrip("/")
        self.path: str = request.scope["path"].removeprefix(mount) or "/"
        self._root = quote(mount)

    def text(self, name: str) -> str | None:
        """A value from the query. An empty field means the same as none."""
        return self.request.query_params.get(name) or None

    def required(self, name: str) -> str:
        if (value := self.text(name)) is None:
            raise MessageError(f"This address lacks its {name!r}. Follow a link from one of the console's pages.")
        return value

    def saga(self) -> SagaId:
        """The one that the query names. Its key may be empty."""
        name, is_empty = self.required("name"), self.request.query_params.get("key") == ""
        return SagaId(name, "" if is_empty else self.required("key"), self.text("tenant"))

    def number(self, name: str) -> int | None:
        value = self.text(name)
        if value is not None and not re.fullmatch(r"[0-9]{1,18}", value):
            raise MessageError(f"{name!r} must be a whole number, not {value!r:.80}.")
        return None if value is None else int(value)

    def url(self, path: str, /, **query: object) -> str:
        given = urlencode({name: value for name, value in query.items() if value is not None})
        return f"{self._root}{path}?{given}" if given else f"{self._root}{path}"

    def here(self, /, **changes: object) -> str:
        return self.url(self.path, **{**self.request.query_params, **changes})

    def nonce(self) -> str:
        """For a form's `once`, by which a second click on it is known."""
        return secrets.token_hex(8)

    def back(self) -> str:
        """Where to go after a change: the page that `back` names, if that is one of this console's."""
        target, pages = self.text("back") or "", map(self.url, ("/saga", "/search", "/dead-letters"))
        return target if target.partition("?")[0] in pages else self.url("/dead-letters")

    def log_request(self, what: str, values: Mapping[str, object]) -> None:
        """Ahead of the work, which may be cut short. Values are quoted, so that none can forge a line."""
        client = self.request.client
        given = {name: str(value) if isinstance(value, datetime) else value for name, value in values.items() if value}
        logger.warning("%r at %r asked the console to %s: %r.", self.operator, client and client.host, what, given)

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Await the library's blocking code."""
        if not wiring_of(self.app).environment.runtime.is_async:
            return await run_in_threadpool(function, *arguments)
        from relayer_sagas.asyncio.runtime import bridge

        return await bridge(function, *arguments)

    async def page(self, template: str, *, status: int = 200, **values: object) -> Response:
        notice = _NOTICE.fullmatch(self.request.cookies.get(_NOTICE_COOKIE, ""))
        values.update(exchange=self, url=self.url, notice=notice and (notice[1], int(notice[2]), int(notice[3] or 0)))
        response = HTMLResponse(await run_in_threadpool(render, template, values), status)
        if notice:
            response.delete_cookie(_NOTICE_COOKIE, self._root or "/")
        # Not on a POST: one from another site comes without the cookie, and a new token would spoil every open form.
        if self.operator is not None and self.request.method == "GET":
            guard.keep_csrf_token(self.request, response, self.csrf_token, self._root)
        return response

    def done(self, verb: str, count: int, location: str, skipped: int = 0) -> Response:
        response, notice = RedirectResponse(location, 303), f"{verb}-{count:d}-{skipped}"
        response.set_cookie(_NOTICE_COOKIE, notice, max_age=60, path=self._root or "/", httponly=True)
        return response
