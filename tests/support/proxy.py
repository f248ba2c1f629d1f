"""A loopback TCP proxy that breaks the connections a test makes through it."""

import contextlib
import socket
import struct
import threading
import time

from sqlalchemy import make_url

from tests.support.processes import free_port

DEFAULT_PORTS = {"postgresql": 5432, "mysql": 3306, "amqp": 5672, "nats": 4222}
ENCRYPTION_REQUESTS = {struct.pack("!II", 8, code) for code in (80877103, 80877104)}  # TLS and GSSAPI


class Proxy:
    """Stands in front of the server in `url`. Inside `with Proxy(url) as proxy`, connect to `proxy.url`.

    Attributes that a test may set: `target`, the `(host, port)` that new connections lead to, and `delay`, the
    seconds added to each round trip. `round_trips` counts the times a client spoke and a server answered.
    """

    def __init__(self, url):
        server = make_url(url)
        self.reader = {"postgresql": _StatementReader, "mysql": _MysqlReader}.get(server.get_backend_name())
        self.target = (server.host, server.port or DEFAULT_PORTS[server.get_backend_name()])
        self.port = free_port()
        self.url = server.set(host="127.0.0.1", port=self.port).render_as_string(hide_password=False)
        self.delay = 0.0
        self.round_trips = 0
        self.accepted = 0
        self._lock = threading.Lock()
        self._links = set()
        self._traps = []
        self._mode = "forward"

    def __enter__(self):
        self._listener = socket.create_server(("127.0.0.1", self.port), backlog=128)
        self._acceptor = threading.Thread(target=self._accept_forever, name="proxy", daemon=True)
        self._acceptor.start()
        return self

    def __exit__(self, *_):
        self._mode = "closed"
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", self.port)).close()  # Wakes the acceptor.
        self._acceptor.join()
        self._listener.close()
        self.cut()

    @property
    def connections(self):
        """How many connections are open and forwarding."""
        return sum(not link.silent for link in self._open_links())

    def cut(self):
        """Close every open connection, and return how many there were."""
        links = self._open_links()
        for link in links:
            link.cut()
        return len(links)

    def refuse(self):
        """Close new connections at once, until `accept()`. With `cut()`, this is an outage."""
        self._mode = "refuse"

    def accept(self):
        self._mode = "forward"

    def silence(self, *, new_connections=False):
        """Swallow all traffic on the open connections for good, and return how many there were.

        Neither end sees a reset, even when the other closes. With `new_connections`, so it goes for those too,
        until `accept()`.
        """
        if new_connections:
            self._mode = "silent"
        links = [link for link in self._open_links() if not link.silent]
        for link in links:
            link.silent = True
        return len(links)

    def lose_commit_reply(self, *, after=""):
        """Let the next COMMIT reach the server, then close its connection instead of replying.

        With `after`, wait for a transaction in which some statement holds that text, such as a table's name.
        Returns an event that is set once the server has answered.
        """
        lost = threading.Event()
        with self._lock:
            self._traps.append((after.encode(), lost))
        return lost

    def _spring_trap(self, statements):
        with self._lock:
            for trap in self._traps:
                text, lost = trap
                if any(text in statement for statement in statements):
                    self._traps.remove(trap)
                    return lost
        return None

    def _open_links(self):
        with self._lock:
            return list(self._links)

    def _accept_forever(self):
        while self._mode != "closed":
            client, _ = self._listener.accept()
            try:
                if self._mode in ("refuse", "closed"):
                    raise ConnectionRefusedError
                server = socket.create_connection(self.target)
            except OSError:
                client.close()
                continue
            link = _Link(self, client, server)
            with self._lock:
                link.silent = self._mode == "silent"
                self._links.add(link)
                self.accepted += 1
            if self._mode == "refuse":  # `refuse()` and `cut()` ran while this one was connecting.
                link.cut()
            threading.Thread(target=link.run, name="proxy-requests", daemon=True).start()


class _Link:
    """One client's connection, and the proxy's own to the server."""

    def __init__(self, proxy, client, server):
        self.silent = False
        self._proxy, self._client, self._server = proxy, client, server
        self._statements = proxy.reader and proxy.reader()
        self._client_spoke_last = False
        self._lost = None
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def run(self):
        replies = threading.Thread(
            target=self._pump, args=(self._server, self._reply), name="proxy-replies", daemon=True
        )
        replies.start()
        self._pump(self._client, self._request)
        replies.join()
        with self._proxy._lock:
            self._proxy._links.discard(self)
        self._client.close()
        self._server.close()

    def cut(self):
        for end in (self._client, self._server):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _pump(self, source, forward):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if not self.silent:
                    forward(data)
        if not self.silent:
            self.cut()

    def _request(self, data):
        if self._statements:
            if data in ENCRYPTION_REQUESTS:  # Declined, so that the statements stay readable.
                self._client.sendall(b"N")
                return
            for transaction in self._statements.commits_in(data):
                self._lost = self._lost or self._proxy._spring_trap(transaction)
        if self._proxy.delay and not self._client_spoke_last:
            time.sleep(self._proxy.delay)
        self._client_spoke_last = True
        self._server.sendall(data)

    def _reply(self, data):
        if self._lost:
            if self._statements.answers_commit(data):
                self.cut()
                self._lost.set()
                return
        elif self._client_spoke_last:
            self._client_spoke_last = False
            with self._proxy._lock:
                self._proxy.round_trips += 1
        self._client.sendall(data)


class _StatementReader:
    """Follows the client's half of PostgreSQL's protocol, far enough to know which statements it runs."""

    def __init__(self):
        self._buffer = b""
        self._started = False
        self._prepared = {}
        self._transaction = []

    def commits_in(self, data):
        """Yield the statements of each transaction that `data` commits."""
        for statement in self._statements_in(data):
            verb = statement.strip(b"; \n").upper()
            if verb.startswith(b"BEGIN"):
                self._transaction = []
            self._transaction.append(statement)
            if verb == b"COMMIT":
                yield self._transaction
            if verb in (b"COMMIT", b"ROLLBACK"):
                self._transaction = []

    def answers_commit(self, data):
        return b"COMMIT\0" in data or b"ROLLBACK\0" in data or data[:1] == b"E"

    def _statements_in(self, data):
        self._buffer += data
        while len(self._buffer) >= 5:
            offset = int(self._started)  # The first message has no type byte.
            end = offset + int.from_bytes(self._buffer[offset : offset + 4])
            if len(self._buffer) < end:
                return
            kind, fields = self._buffer[:offset], self._buffer[offset + 4 : end].split(b"\0", 2)
            self._buffer, self._started = self._buffer[end:], True
            if kind == b"Q":
                yield fields[0]
            elif kind == b"P":
                self._prepared[fields[0]] = fields[1]
            elif kind == b"B":
                yield self._prepared.get(fields[1], b"")


class _MysqlReader(_StatementReader):
    """Likewise for MySQL's, without TLS."""

    def answers_commit(self, data):
        return True  # a client waits for each answer

    def _statements_in(self, data):
        self._buffer += data
        while len(self._buffer) >= (end := 4 + int.from_bytes(self._buffer[:3], "little")):
            packet, self._buffer = self._buffer[:end], self._buffer[end:]
            if packet[3:5] == b"\0\3":  # a command's first packet, and a query
                yield packet[5:]
