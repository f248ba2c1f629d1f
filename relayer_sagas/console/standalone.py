"""The console on a port of its own, for whoever can read the terminal that started it."""

import re
import secrets
import socket
from collections.abc import Callable, Iterable
from typing import Any

import uvicorn
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.console.guard import matches

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")
_EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Doorkeeper:
    """Trades a one-time token for a session cookie, and announces a new token each time."""

    def __init__(self, host: str, port: int, other_hosts: Iterable[str], announce: Callable[[str], None]) -> None:
        name = _bracketed(_EVERY_ADDRESS.get(host, host))
        self._address = f"http://{name}:{port}/"
        self._hosts = {_without_port(each) for each in (*_LOOPBACK_NAMES, name, *other_hosts)}
        self._cookie = f"relayer_session_{port}"  # browsers share cookies between ports
        self._session = secrets.token_urlsafe(32)
        self._token = secrets.token_urlsafe(32)
        self._announce = announce

    def invite(self) -> None:
        self._token = secrets.token_urlsafe(32)
        self._announce(f"{self._address}?token={self._token}")

    async def authorize(self, request: Request) -> str | Response:
        # A page whose domain was pointed at this machine reaches the port, but under its own name.
        if _without_port(request.headers.get("host", "")) not in self._hosts:
            raise HTTPException(400, "The console does not answer to this host name. Allow it with --allow-host.")
        has_session = matches(request.cookies.get(self._cookie, ""), self._session)
        token = request.query_params.get("token")
        if request.method == "GET" and token is not None and matches(token, self._token):
            self.invite()
            response = RedirectResponse("/", 303)
            response.set_cookie(self._cookie, self._session, httponly=True)
            return response
        if not has_session:
            raise HTTPException(403, "Open the last link that the console printed in its terminal. Each works once.")
        return "the console's owner"


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise ConfigurationError(
            f"The console cannot listen on {_bracketed(host)}:{port}: {error}. "
            "Give another --host or --port; --port 0 takes any free one."
        ) from error


def server(console: ASGIApp) -> uvicorn.Server:
    # No access log: addresses hold the token, and people's keys.
    quiet: dict[str, Any] = {"access_log": False, "log_config": None, "server_header": False}
    return uvicorn.Server(uvicorn.Config(console, lifespan="off", ws="none", timeout_graceful_shutdown=10, **quiet))


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _without_port(host: str) -> str:
    """Any port will do, since a tunnel or a container may forward from another."""
    return re.sub(r":\d+$", "", host.lower())
