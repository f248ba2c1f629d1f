"""A round's own broker, behind a proxy, and the ways to break it."""

import contextlib
import os
import signal
import time

from tests.support.proxy import Proxy
from tests.transports.servers import nats_server, rabbitmq_server

DEBIAN_RABBITMQ = "/usr/lib/rabbitmq/bin"


class _Broker:
    def __init__(self, folder):
        with contextlib.ExitStack() as self._stack:
            self._server = self._stack.enter_context(self._serve(folder))
            self._proxy = self._stack.enter_context(Proxy(self._server.url))
            self._stack = self._stack.pop_all()
        self.url = self._proxy.url

    def close(self):
        self._stack.close()

    def broker_crash(self, rng):
        self._server.restart(signal.SIGKILL)

    def broker_restart(self, rng):
        self._server.restart(signal.SIGTERM)

    def broker_cut(self, rng):
        self._proxy.refuse()
        self._proxy.cut()
        time.sleep(rng.choice([0, rng.uniform(0, 1)]))
        self._proxy.accept()


class Rabbit(_Broker):
    def _serve(self, folder):
        return rabbitmq_server(os.environ.get("RELAYER_TEST_RABBITMQ_BIN", DEBIAN_RABBITMQ))


class Nats(_Broker):
    def _serve(self, folder):
        return nats_server(folder)
