"""The `worker` command."""

import asyncio
import logging
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from time import monotonic
from types import FrameType

import click

from relayer_sagas.app.relayer import BaseRelayer
from relayer_sagas.app.wiring import wiring_of
from relayer_sagas.base.durations import seconds
from relayer_sagas.cli import fleet, probes
from relayer_sagas.cli.errors import Failure
from relayer_sagas.cli.loading import app_option, app_spec, load_app, run_blocking
from relayer_sagas.cli.options import Duration
from relayer_sagas.cli.probes import Pulse
from relayer_sagas.operations.health import needs_restart, of_worker
from relayer_sagas.operations.values import counted
from relayer_sagas.worker.drain import drain
from relayer_sagas.worker.settings import Settings
from relayer_sagas.worker.supervisor import Supervisor

_LEVELS = click.Choice(["debug", "info", "warning", "error"], case_sensitive=False)


def _seconds_option(name: str, default: timedelta, help: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    given = f"{default.total_seconds():g}"
    return click.option(name, type=Duration(), default=given, metavar="SECONDS", show_default=True, help=help)


_count_option = partial(click.option, metavar="N", show_default=True)


@click.command()
@_count_option("--concurrency", type=click.IntRange(1, 10_000), default=4, help="Deliveries at once, in each process.")
@_count_option("--processes", type=click.IntRange(1, 256), default=1, help="Worker processes, under a supervisor.")
@click.option("--consumer", "consumers", multiple=True, metavar="NAME", help="Serve only this one. May be repeated.")
@click.option("--until-idle", is_flag=True, help="Handle what is due, one at a time in each process, then exit.")
@_seconds_option("--lease", Settings.LEASE, "How long a dead worker's claims last.")
@_seconds_option("--poll-interval", Settings.POLL_INTERVAL, "How often an idle worker looks for work.")
@_seconds_option("--stop-timeout", Settings.STOP_TIMEOUT, "How long a stop waits for running handlers.")
@_seconds_option("--hang-timeout", timedelta(seconds=30), "How long a process may take to start, or be frozen.")
@click.option("--health-port", type=click.IntRange(1, 65_535), metavar="PORT", help="Serve /live and /ready here.")
@click.option("--health-host", default="127.0.0.1", show_default=True, metavar="ADDRESS", help="Where they listen.")
@click.option("--log-level", type=_LEVELS, help="For the library's log.  [default: info, or the application's set-up]")
@click.option("--tether", type=int, hidden=True)
@app_option(hidden=True)
def worker(
    concurrency: int,
    processes: int,
    consumers: tuple[str, ...],
    until_idle: bool,
    lease: timedelta,
    poll_interval: timedelta,
    stop_timeout: timedelta,
    hang_timeout: timedelta,
    health_port: int | None,
    health_host: str,
    log_level: str | None,
    tether: int | None,
) -> None:
    """Deliver messages until SIGTERM or Ctrl-C.

    It then lets running deliveries finish. A second Ctrl-C ends it at once, which loses nothing.
    """
    spec, settings = app_spec(), Settings.of(concurrency, consumers or None, lease, poll_interval, stop_timeout)
    patience = seconds(hang_timeout, "The hang timeout", positive=True)
    runner: fleet.Fleet | _Single
    if processes > 1:
        command = _child_command(spec, settings, until_idle, patience, log_level)
        runner = fleet.Fleet(command, processes, patience, settings.stop_timeout, until_idle)
    else:
        runner = _Single(settings, patience)
    if tether is not None:
        fleet.hold_tether(tether, runner.pulse, settings.stop_timeout)
    with ExitStack() as stack:
        if health_port is not None:
            stack.enter_context(probes.serving(health_host, health_port, runner.pulse))
        if isinstance(runner, fleet.Fleet):
            _set_up_logging(log_level)
            _on_stop_signal(runner.stop)
            runner.run()
            return
        app = load_app(spec)
        _set_up_logging(log_level)
        run_blocking(app, partial(runner.drain if until_idle else runner.serve, app))


class _Single:
    """The worker in this process."""

    def __init__(self, settings: Settings, patience: float) -> None:
        self._settings = settings
        self._patience = patience
        self._supervisor: Supervisor | None = None
        self._is_draining = False

    def serve(self, app: BaseRelayer) -> None:
        supervisor = Supervisor(app, self._settings)
        _on_stop_signal(supervisor.stop, is_async=supervisor.runtime.is_async)
        supervisor.start()
        self._supervisor = supervisor
        supervisor.supervise()
        supervisor.raise_if_failed()

    def drain(self, app: BaseRelayer) -> None:
        # An interruption rolls the running delivery back, and releases the claims.
        task = asyncio.current_task() if wiring_of(app).environment.runtime.is_async else None
        _on_stop_signal(task.cancel if task else _interrupt, is_async=task is not None)
        self._is_draining = True
        try:
            attempts = drain(wiring_of(app).registry, self._settings)
        except (KeyboardInterrupt, asyncio.CancelledError):
            raise Failure("Stopped before the work was done.") from None
        click.echo(f"Idle after {counted(attempts, 'attempt')}.")

    def pulse(self) -> Pulse:
        if self._supervisor is None:
            return Pulse(True, True, ()) if self._is_draining else Pulse()
        vitals = self._supervisor.vitals()
        health = of_worker(vitals, self._patience)
        return Pulse(True, not needs_restart(vitals, self._patience), health.problems, health.warnings)


def _child_command(
    spec: str, settings: Settings, until_idle: bool, patience: float, log_level: str | None
) -> list[str]:
    command = [sys.executable, "-m", "relayer_sagas.cli", f"--app={spec}"]
    command += ["--traceback"] if click.get_current_context().find_root().params["traceback"] else []
    command += ["worker", f"--concurrency={settings.concurrency}", f"--lease={settings.lease:f}"]
    command += [f"--poll-interval={settings.poll_interval:f}", f"--stop-timeout={settings.stop_timeout:f}"]
    command += [f"--hang-timeout={patience:f}", *(f"--consumer={name}" for name in settings.consumers or ())]
    command += ["--until-idle"] if until_idle else []
    return command + ([f"--log-level={log_level}"] if log_level else [])


def _set_up_logging(level: str | None) -> None:
    """An application that set up its own logging as it was imported keeps that."""
    logger = logging.getLogger("relayer_sagas")
    if not logger.hasHandlers():
        logging.basicConfig(format="%(asctime)s %(levelname)s [%(process)d] %(message)s")
        logger.setLevel(logger.level or logging.INFO)
    if level:
        logger.setLevel(level.upper())


def _on_stop_signal(stop: Callable[[], object], *, is_async: bool = False) -> None:
    loop = asyncio.get_running_loop() if is_async else None
    first_at: float | None = None

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal first_at
        if first_at is None:
            first_at = monotonic()
            if loop is None:
                stop()
            elif not loop.is_closed():
                loop.call_soon_threadsafe(stop)  # the signal may have interrupted the loop anywhere
        # One Ctrl-C can arrive twice, from the terminal and from a wrapper that passes it on.
        elif number == signal.SIGINT and monotonic() - first_at > 0.5:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handle)


def _interrupt() -> None:
    raise KeyboardInterrupt
