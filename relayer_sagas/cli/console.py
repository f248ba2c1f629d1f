"""The `console` command."""

import logging
import signal
from ipaddress import ip_address

import click

from relayer_sagas.app.relayer import BaseRelayer
from relayer_sagas.app.wiring import wiring_of
from relayer_sagas.cli.loading import pass_app, run_blocking
from relayer_sagas.operations.api import BlockingOperations


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8765, show_default=True, help="0 takes any free port.")
@click.option("--allow-host", "other_hosts", multiple=True, metavar="NAME", help="Also answer to this host name.")
@click.option("--read-only", is_flag=True, help="Refuse every change.")
@pass_app
def console(app: BaseRelayer, host: str, port: int, other_hosts: tuple[str, ...], read_only: bool) -> None:
    """Serve the web console, and print a link to it that works once."""
    from relayer_sagas.console import Console, standalone

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    with standalone.listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if not ip_address(address).is_loopback:
            click.echo("Warning: other machines can reach this address, and the console speaks plain HTTP.", err=True)
        door = standalone.Doorkeeper(host, port, other_hosts, lambda url: click.echo(f"This link works once: {url}"))
        server = standalone.server(Console(app, authorize=door.authorize, read_only=read_only))

        def serve() -> None:
            BlockingOperations(app).dead_letters(limit=1)  # a wrong URL or missing tables fail here, in one line
            # uvicorn passes a signal on once it has stopped, which by default would skip closing the connections.
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, server.handle_exit)
            door.invite()
            # An async application's connections belong to the loop that is already running.
            runtime = wiring_of(app).environment.runtime
            runtime.call(server.serve if runtime.is_async else server.run, [listener])

        run_blocking(app, serve)
