"""The `worker` command."""

import logging
import signal
from collections.abc import Callable
from datetime import timedelta
from types import FrameType

import click

from relayer_sagas.app import BaseRelayer
from relayer_sagas.cli.loading import pass_app, run_blocking
from relayer_sagas.worker.drain import drain
from relayer_sagas.worker.settings import Settings
from relayer_sagas.worker.supervisor import Supervisor

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@click.command()
@click.option("--concurrency", type=click.IntRange(1), default=4)
@click.option("--consumer", "consumers", multiple=True)
@click.option("--lease", type=float, default=10)
@click.option("--poll-interval", type=float, default=0.5)
@click.option("--stop-timeout", type=float, default=10)
@click.option("--until-idle", is_flag=True)
@pass_app
def worker(
    app: BaseRelayer,
    concurrency: int,
    consumers: tuple[str, ...],
    lease: float,
    poll_interval: float,
    stop_timeout: float,
    until_idle: bool,
) -> None:
    """Deliver messages until SIGTERM or Ctrl-C."""
    logging.basicConfig(format="%(asctime)s %(levelname)s [%(process)d] %(message)s")
    logging.getLogger("relayer_sagas").setLevel(logging.INFO)
    times = [timedelta(seconds=each) for each in (lease, poll_interval, stop_timeout)]
    settings = Settings.of(concurrency, consumers or None, *times)
    if until_idle:
        click.echo(f"Idle after {run_blocking(app, lambda: drain(app, settings))} attempts.")
        return
    supervisor = Supervisor(app, settings)
    _on_stop_signal(supervisor.stop)

    def run() -> None:
        supervisor.start()
        supervisor.supervise()

    run_blocking(app, run)


def _on_stop_signal(stop: Callable[[], None]) -> None:
    def handle(number: int, frame: FrameType | None) -> None:
        stop()

    for number in _STOP_SIGNALS:
        signal.signal(number, handle)
