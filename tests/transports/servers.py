"""Brokers of a test's own, for another version or other settings than the shared ones have."""

import contextlib
import os
import shutil
import socket
import tempfile
from pathlib import Path

import pytest

from tests.support.processes import Process, free_port, wait_until


def _await_port(process, port):
    def listens():
        assert process.running, process.output
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_until(listens, timeout=100, what=lambda: process.output)


@contextlib.contextmanager
def rabbitmq_server(binaries):
    """Yields the URL of a server run from a folder that holds `rabbitmq-server` and Erlang's programs."""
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
        for program, its_port in (("epmd", names_port), ("rabbitmq-server", port)):
            process = Process([Path(binaries) / program], folder / f"{program}.log", env=env)
            stack.callback(process.kill)
            _await_port(process, its_port)
        yield f"amqp://guest:guest@127.0.0.1:{port}/"


@contextlib.contextmanager
def nats_server(folder, *, jetstream="", settings=""):
    """Yields the URL of a server with these lines in its configuration."""
    if not (program := shutil.which("nats-server")):
        pytest.skip("Put nats-server on PATH.")
    port, config = free_port(), folder / "nats.conf"
    config.write_text(f'listen: 127.0.0.1:{port}\njetstream {{\nstore_dir: "{folder}"\n{jetstream}\n}}\n{settings}\n')
    process = Process([program, "-c", config], folder / "nats.log")
    try:
        _await_port(process, port)
        yield f"nats://127.0.0.1:{port}"
    finally:
        process.kill()
