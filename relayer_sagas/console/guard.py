"""Who may use the console, and whether a change really comes from one of its own pages."""

import inspect
import re
import secrets
from collections.abc import Awaitable, Callable
from urllib.parse import parse_qsl

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import ImmutableMultiDict
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from relayer_sagas.base.errors import ConfigurationError

Verdict = bool | str | Response | None
Authorize = Callable[[Request], Verdict | Awaitable[Verdict]]
Fields = ImmutableMultiDict[str, str]

_CSRF_COOKIE = "relayer_csrf"
_CSRF_TOKEN = re.compile(r"[0-9a-f]{64}")
LARGEST_FORM = 64 * 2**10


async def identify(authorize: Authorize, request: Request) -> str | Response:
    """The operator's name for the log, or the application's own answer to someone who is not one."""
    verdict = await run_in_threadpool(authorize, request)
    if inspect.isawaitable(verdict):
        verdict = await verdict
    if isinstance(verdict, Response):
        return verdict
    if not verdict:
        raise HTTPException(403, "You are not allowed to use this console.")
    if verdict is True:
        return "an operator"
    if not isinstance(verdict, str):
        # Objects are true by default, so taking any for a yes would let in an anonymous user object.
        raise ConfigurationError(
            f"The console's authorize callback returned a {type(verdict).__name__}. "
            "Return True or the operator's name to admit a request, and False to refuse it."
        )
    return verdict


def csrf_token(request: Request) -> str:
    """The browser's token, or a new one. It lives in a cookie, so that any process can check any other's form."""
    token = request.cookies.get(_CSRF_COOKIE, "")
    return token if _CSRF_TOKEN.fullmatch(token) else secrets.token_hex(32)


def keep_csrf_token(request: Request, response: Response, token: str, root: str) -> None:
    if request.cookies.get(_CSRF_COOKIE) != token:
        response.set_cookie(_CSRF_COOKIE, token, path=root or "/", httponly=True, secure=request.url.scheme == "https")


async def trusted_form(request: Request, token: str) -> Fields:
    if not _is_same_origin(request):
        raise HTTPException(403, "This request came from another site, so nothing was changed.")
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > LARGEST_FORM:
            raise HTTPException(413, f"A form may hold {LARGEST_FORM // 2**10} KiB at most. Nothing was changed.")
    form = Fields(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))
    if not matches(form.get("csrf", ""), token):
        raise HTTPException(403, "This form has expired, so nothing was changed. Go back, reload the page and repeat.")
    return form


def matches(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())


def _is_same_origin(request: Request) -> bool:
    """The token is not enough alone: another port or a sibling domain can plant its cookie."""
    if site := request.headers.get("sec-fetch-site"):
        return site == "same-origin"
    origin = request.headers.get("origin")
    return origin is None or origin.partition("://")[2] == request.headers.get("host")
