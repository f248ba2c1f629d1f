"""A worker's pulse, and the HTTP endpoints at which an orchestrator reads it."""

import json
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from relayer_sagas.base.errors import ConfigurationError


@dataclass(frozen=True)
class Pulse:
    is_started: bool = False
    is_live: bool = True  # if not, only a restart helps
    problems: tuple[str, ...] = ("The worker is starting.",)  # why it cannot deliver now
    warnings: tuple[str, ...] = ()


@contextmanager
def serving(host: str, port: int, pulse: Callable[[], Pulse]) -> Iterator[None]:
    """On threads of their own and with no I/O but the answer, so that neither handlers nor the database delay them."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            now = pulse()
            is_ok = {"/live": now.is_live, "/ready": not now.problems}.get(self.path.partition("?")[0])
            if is_ok is None:
                self.send_error(HTTPStatus.NOT_FOUND, "Ask for /live or /ready.")
                return
            body = json.dumps({"ok": is_ok, "problems": now.problems, "warnings": now.warnings}).encode()
            self.send_response(HTTPStatus.OK if is_ok else HTTPStatus.SERVICE_UNAVAILABLE)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, format: str, *args: Any) -> None:
            pass

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise ConfigurationError(
            f"Health checks cannot be served on {host} port {port}: {error.strerror}. "
            "Choose another --health-host or --health-port."
        ) from error
    with server:
        threading.Thread(target=server.serve_forever, name="relayer-probes", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
