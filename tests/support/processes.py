"""Subprocesses that a test starts, signals and always reaps."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def wait_until(condition, *, timeout=30.0, interval=0.02, what=None):
    """Return the first true result of `condition()`. `what` (text, or a function giving it) explains a timeout."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            subject = what() if callable(what) else what or getattr(condition, "__qualname__", condition)
            raise TimeoutError(f"Waited {timeout:g} s for {subject}")
        time.sleep(interval)
    return result


def free_port():
    """A loopback port below the ephemeral range, so that no outgoing connection takes it while its server is down."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def unprivileged():
    """Arguments for `subprocess` under which a server that refuses to run as root will start."""
    if not (hasattr(os, "geteuid") and os.geteuid() == 0):
        return {}
    import pwd  # Not on Windows.

    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def server_folder(prefix):
    """A new temporary folder that an `unprivileged()` server can write to, which pytest's own are not."""
    folder = Path(tempfile.mkdtemp(prefix=prefix))
    if account := unprivileged():
        os.chown(folder, account["user"], account["group"])
    return folder


def clean_up_on_sigterm():
    """Treat SIGTERM like Ctrl-C, so that being stopped from outside leaves no server or worker behind."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


class Process:
    """A child in its own process group, with its output in a file so that it never blocks on a full pipe."""

    def __init__(self, command, log, **options):
        self.log = Path(log)
        with self.log.open("ab") as output:
            self._popen = subprocess.Popen(
                [str(part) for part in command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **options,
            )
        self.pid = self._popen.pid
        self._reaped = False

    @property
    def running(self):
        return self._popen.poll() is None

    @property
    def returncode(self):
        return self._popen.poll()

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def signal(self, number):
        self._popen.send_signal(number)

    def wait(self, timeout=30.0):
        """Return the exit code."""
        try:
            return self._popen.wait(timeout)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"Process {self.pid} still runs after {timeout:g} s:\n{self.output[-4000:]}") from None

    def wait_for_output(self, text, timeout=30.0):
        wait_until(lambda: text in self.output, timeout=timeout, what=lambda: f"{text!r} in:\n{self.output[-4000:]}")

    def terminate(self, timeout=30.0):
        """Send SIGTERM and return the exit code."""
        self.signal(signal.SIGTERM)
        return self.wait(timeout)

    def kill(self):
        """Send SIGKILL to the process and the children it started, and reap it."""
        if not self._reaped:
            self._reaped = True
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._popen.wait()


class Processes:
    """Starts Python children in `folder`, from where they can import that folder and `tests`, and ends them all."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.started = []

    def python(self, *arguments, env=None, cwd=None):
        path = os.pathsep.join([str(self.folder), str(ROOT)])
        process = Process(
            [sys.executable, *arguments],
            self.folder / f"process-{len(self.started)}.log",
            cwd=cwd or self.folder,
            env={**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", **(env or {})},
        )
        self.started.append(process)
        return process

    def cli(self, *arguments, env=None, cwd=None):
        """Start `relayer-sagas ARGUMENTS`."""
        return self.python("-c", "from relayer_sagas.cli import main; main()", *arguments, env=env, cwd=cwd)

    def worker(self, app, *arguments, env=None, cwd=None):
        """Start `relayer-sagas --app APP worker ARGUMENTS`."""
        return self.cli("--app", app, "worker", *arguments, env=env, cwd=cwd)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.started:
            process.kill()
