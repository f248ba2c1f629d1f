"""Brokers of a test's own, for another version or other settings than the shared ones have."""

import contextlib
import os
import shutil
import signal
import socket
import tempfile
from functools import partial
from pathlib import Path

import pytest

from tests.support.processes import Process, free_port, wait_until


class Server:
    def __init__(self, command, log, port, url="", **options):
        self.url = url
        self._start, self._port = partial(Process, command, log, **options), port

    def __enter__(self):
        self._process = self._start()
        try:
            wait_until(self._listens, timeout=100, what=lambda: self._process.output)
        except BaseException:
            self._process.kill()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()

    def restart(self, number):
        """After this signal, with the data that it had stored."""
        if number != signal.SIGKILL:
            self._process.signal(number)
            self._process.wait(100)
        self._process.kill()
        self.__enter__()

    def _listens(self):
        assert self._process.running, self._process.output
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0


@contextlib.contextmanager
def rabbitmq_server(binaries):
    """Yields a `Server`, run from the folder of `rabbitmq-server`. Erlang's programs are there, or on the path."""
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder, port, names_port = Path(name), free_port(), free_port()
        (folder / "rabbitmq.conf").write_text(f"listeners.tcp.1 = 127.0.0.1:{port}\n")
        env = os.environ | {
            "PATH": os.pathsep.join([binaries, os.environ["PATH"]]),
            "HOME": name,
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(names_port),
            "RABBITMQ_CONFIG_FILE": f"{name}/rabbitmq.conf",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_ENABLED_PLUGINS_FILE": f"{name}/plugins",
            "RABBITMQ_LOG_BASE": name,
            "RABBITMQ_MNESIA_BASE": f"{name}/data",
            "RABBITMQ_NODENAME": "test@localhost",
        }
        # Left to itself, Erlang would start `epmd` as a daemon that outlives the tests.
        stack.enter_context(Server(["epmd"], folder / "epmd.log", names_port, env=env))
        url = f"amqp://guest:guest@127.0.0.1:{port}/"
        yield stack.enter_context(
            Server([Path(binaries) / "rabbitmq-server"], folder / "server.log", port, url, env=env)
        )


def nats_server(folder, *, jetstream="", settings=""):
    """A `Server` with these lines in its configuration."""
    if not (program := shutil.which("nats-server")):
        pytest.skip("Put nats-server on PATH.")
    port, config = free_port(), folder / "nats.conf"
    config.write_text(f'listen: 127.0.0.1:{port}\njetstream {{\nstore_dir: "{folder}"\n{jetstream}\n}}\n{settings}\n')
    return Server([program, "-c", config], folder / "nats.log", port, f"nats://127.0.0.1:{port}")
