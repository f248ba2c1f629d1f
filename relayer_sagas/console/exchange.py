"""One request to the console, and the ways to answer it."""

import re
from collections.abc import Callable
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
from relayer_sagas.operations import AsyncOperations

T = TypeVar("T")

# What a change came to, carried to the next page. It holds no free text, so nobody can make the console say things.
_NOTICE_COOKIE = "relayer_notice"
_NOTICE = re.compile(r"(replay|discard|reject|pause|resume)-([0-9]{1,18})")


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

    def back(self) -> str:
        """Where to go after a change: the page that `back` names, if that is one of this console's."""
        target = self.text("back") or ""
        return (
            target
            if target.partition("?")[0] in (self.url("/saga"), self.url("/search"))
            else self.url("/dead-letters")
        )

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Await the library's blocking code."""
        if not wiring_of(self.app).environment.runtime.is_async:
            return await run_in_threadpool(function, *arguments)
        from relayer_sagas.asyncio.runtime import bridge

        return await bridge(function, *arguments)

    async def page(self, template: str, *, status: int = 200, **values: object) -> Response:
        notice = _NOTICE.fullmatch(self.request.cookies.get(_NOTICE_COOKIE, ""))
        values.update(exchange=self, url=self.url, notice=notice and (notice[1], int(notice[2])))
        response = HTMLResponse(await run_in_threadpool(render, template, values), status)
        if notice:
            response.delete_cookie(_NOTICE_COOKIE, self._root or "/")
        # Not on a POST: one from another site comes without the cookie, and a new token would spoil every open form.
        if self.operator is not None and self.request.method == "GET":
            guard.keep_csrf_token(self.request, response, self.csrf_token, self._root)
        return response

    def done(self, verb: str, count: int, location: str) -> Response:
        response = RedirectResponse(location, 303)
        response.set_cookie(_NOTICE_COOKIE, f"{verb}-{count}", max_age=60, path=self._root or "/", httponly=True)
        return response
