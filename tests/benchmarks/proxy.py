"""A slow network: a TCP proxy, in a process of its own, that delays round trips and counts them.

Every packet of a client arrives the same time after it was sent, so pipelined packets travel together.
"""

import asyncio
import os
import selectors
import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def proxied(url, milliseconds):
    """Yield the URL to use instead, and a function that returns the round trips so far."""
    command = [sys.executable, "-m", __name__, url.host, str(url.port or 5432), str(milliseconds)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:

        def round_trips():
            process.stdin.write(b"?")
            return int(process.stdout.readline())

        yield url.set(host="127.0.0.1", port=int(process.stdout.readline())), round_trips


class Replies(asyncio.Protocol):
    def __init__(self, requests):
        self.requests = requests

    def data_received(self, data):
        self.requests.answered = True
        self.requests.client.write(data)

    def connection_lost(self, error):
        self.requests.client.close()


class Requests(asyncio.Protocol):
    """A round trip starts when a client speaks after an answer."""

    round_trips = 0

    def __init__(self, target, delay):
        self.target, self.delay, self.answered = target, delay, True
        self.loop, self.server = asyncio.get_running_loop(), None

    def connection_made(self, client):
        self.client = client
        client.pause_reading()
        self.connecting = self.loop.create_task(self.connect())

    async def connect(self):
        try:
            self.server, _ = await self.loop.create_connection(lambda: Replies(self), *self.target)
        except OSError:
            self.client.close()
            raise
        self.client.resume_reading()

    def data_received(self, data):
        Requests.round_trips += self.answered
        self.answered = False
        self.loop.call_later(self.delay, self.server.write, data)

    def connection_lost(self, error):
        if self.server:
            self.loop.call_later(self.delay, self.server.close)


async def serve(host, port, milliseconds):
    """Print the port, and then the count for each byte of input, until the input ends."""
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Requests((host, int(port)), float(milliseconds) / 1000), "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    while await asyncio.to_thread(sys.stdin.read, 1):
        print(Requests.round_trips, flush=True)


if __name__ == "__main__":
    os.sched_setaffinity(0, range(os.cpu_count()))  # not confined to the contender's core
    # epoll rounds a timeout up to whole milliseconds, and select does not.
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selectors.SelectSelector())) as runner:
        runner.run(serve(*sys.argv[1:]))
