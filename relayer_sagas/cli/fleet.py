"""Several worker processes under one supervisor, and the tether by which each reports to it.

The supervisor never imports the application, and each worker is a fresh interpreter, so they share no connection.
"""

import json
import logging
import os
import select
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from time import monotonic

from relayer_sagas.cli.errors import ExitCode, Failure
from relayer_sagas.cli.probes import Pulse

logger = logging.getLogger("relayer_sagas")

_BEAT_SECONDS = 0.25
_TICK_SECONDS = 0.1
_PAUSE_SECONDS = (0.25, 30.0)  # before a replacement; it doubles while they keep failing
_STEADY_SECONDS = 60.0  # one that lived this long starts the doubling afresh
_GRACE_SECONDS = 5.0  # for a worker to close down after its stop timeout


class Slot:
    """One place in the fleet, and the process that fills it now."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self.pulse = Pulse()
        self.start_at = 0.0
        self.refusal: ExitCode | None = None  # if its last process exited over the set-up or the database
        self._pause = _PAUSE_SECONDS[0]

    def start(self, command: Sequence[str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = [*command, f"--tether={theirs.fileno()}"]
            self.process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        ours.setblocking(False)
        self._tether, self._unread = ours, b""
        self._started_at = self.well_at = monotonic()

    def listen(self) -> None:
        with suppress(OSError):
            while received := self._tether.recv(65_536):
                *lines, self._unread = (self._unread + received).split(b"\n")
                if lines:
                    self.pulse = Pulse(**json.loads(lines[-1]))
                    if self.pulse.is_started and self.pulse.is_live:
                        self.well_at = monotonic()

    def vacate(self) -> float:
        """Returns how long it stays empty."""
        self._tether.close()
        self.process, self.pulse = None, Pulse()
        pause = _PAUSE_SECONDS[0] if monotonic() - self._started_at > _STEADY_SECONDS else self._pause
        self.start_at, self._pause = monotonic() + pause, min(pause * 2, _PAUSE_SECONDS[1])
        return pause


class Fleet:
    def __init__(self, command: Sequence[str], size: int, hang_timeout: float, stop_timeout: float, until_idle: bool):
        self._command = command
        self._slots = [Slot() for _ in range(size)]
        self._hang_timeout = hang_timeout
        self._stop_timeout = stop_timeout
        self._until_idle = until_idle
        self._is_stopping = False
        self._has_worked = False

    def run(self) -> None:
        try:
            while self._slots and not self._is_stopping:
                for slot in tuple(self._slots):
                    self._tend(slot)
                self._give_up_if_hopeless()
                time.sleep(_TICK_SECONDS)
        finally:
            self._shut_down()
        if self._until_idle and self._slots:
            raise Failure("Stopped before the work was done.")

    def stop(self) -> None:
        self._is_stopping = True

    def pulse(self) -> Pulse:
        """It is ready while any of its workers is, and live since it replaces those that are not."""
        if self._is_stopping:
            return Pulse(self._has_worked, True, ("The worker is not running.",))
        pulses = [slot.pulse for slot in self._slots]
        problems = tuple(dict.fromkeys(problem for pulse in pulses for problem in pulse.problems))
        warnings = tuple(warning for pulse in pulses for warning in pulse.warnings)
        ready = sum(not pulse.problems for pulse in pulses)
        if ready and problems:
            return Pulse(True, True, (), (f"{ready} of {len(pulses)} worker processes are ready.", *warnings))
        return Pulse(self._has_worked, True, problems, warnings)

    def _tend(self, slot: Slot) -> None:
        process = slot.process
        if process is None:
            if monotonic() >= slot.start_at:
                slot.start(self._command)
            return
        slot.listen()
        self._has_worked |= slot.pulse.is_started
        code = process.poll()
        if code is not None:
            what = (
                f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
            )
        elif monotonic() - slot.well_at > self._hang_timeout:
            how = "stopped answering for" if slot.pulse.is_started else "did not start within"
            what = f"{how} {self._hang_timeout:g} s, and was killed"
            process.kill()
            process.wait()
        else:
            return
        pause = slot.vacate()
        slot.refusal = ExitCode(code) if code in (ExitCode.USAGE, ExitCode.UNAVAILABLE) else None
        if code == 0 and self._until_idle:
            self._slots.remove(slot)
        elif not self._is_stopping:
            logger.error("Worker process %d %s; another starts in %g s.", process.pid, what, pause)

    def _give_up_if_hopeless(self) -> None:
        """A wrong set-up ends the command, as it does with one process. Later the same may be a passing outage."""
        codes = [slot.refusal for slot in self._slots if slot.refusal]
        if codes and (self._until_idle or (len(codes) == len(self._slots) and not self._has_worked)):
            raise Failure("The worker processes cannot run, for the reason above.", codes[0])

    def _shut_down(self) -> None:
        running = [slot.process for slot in self._slots if slot.process]
        for process in running:
            process.terminate()
        deadline = monotonic() + self._stop_timeout + _GRACE_SECONDS
        try:
            for process in running:
                try:
                    process.wait(max(deadline - monotonic(), 0))
                except subprocess.TimeoutExpired:
                    logger.error("Worker process %d did not stop in time, and is killed.", process.pid)
        finally:
            for process in running:
                process.kill()
                process.wait()


def hold_tether(descriptor: int, pulse: Callable[[], Pulse], stop_timeout: float) -> None:
    """In a worker process: report to the supervisor, and end when it does, even if it was killed."""
    tether = socket.socket(fileno=descriptor)
    tether.set_inheritable(False)

    def report() -> None:
        with suppress(OSError):
            # The supervisor sends nothing, so the socket turns readable only by closing.
            while not select.select([tether], [], [], _BEAT_SECONDS)[0]:
                tether.sendall(json.dumps(asdict(pulse())).encode() + b"\n")
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(stop_timeout + _GRACE_SECONDS)
        os._exit(ExitCode.PROBLEM)

    threading.Thread(target=report, name="relayer-tether", daemon=True).start()
