"""pgqueuer, a plain job queue: a step saves its row and queues the next in one transaction.

It has no inbox and no version check, so it does less than the others: a redelivered job applies twice.
"""

import asyncio
import time

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager

from tests.benchmarks.workload import PAUSE, STEPS, libpq, options, report, scratch_database

SAVE = "INSERT INTO orders VALUES ($1, 1) ON CONFLICT (id) DO UPDATE SET steps = orders.steps + 1 RETURNING steps"


async def run(dsn: str, sagas: int, concurrency: int, latency: bool) -> float | list[float]:
    own = await asyncpg.connect(dsn)
    queries = Queries(AsyncpgDriver(own))
    await queries.install()
    await own.execute("CREATE TABLE orders (id int PRIMARY KEY, steps int NOT NULL)")
    if not latency:
        await queries.enqueue(["step"] * sagas, [str(n).encode() for n in range(sagas)], [0] * sagas)
    manager = QueueManager(queries)
    finished: list[float] = []
    sent: list[float] = []
    ended = asyncio.Semaphore(0)

    async with asyncpg.create_pool(dsn, min_size=concurrency, max_size=concurrency, reset=skip_reset) as pool:

        @manager.entrypoint("step")
        async def step(job: Job) -> None:
            async with pool.acquire() as connection, connection.transaction():
                steps = await connection.fetchval(SAVE, int(job.payload))
                if steps < STEPS:
                    await Queries(AsyncpgDriver(connection)).enqueue("step", job.payload)
            if steps == STEPS:
                finished.append(time.perf_counter())
                ended.release()
                if len(finished) == sagas:
                    manager.shutdown.set()

        async def send_one_by_one() -> None:
            for order_id in range(sagas if latency else 0):
                await asyncio.sleep(PAUSE)
                async with pool.acquire() as connection:
                    await Queries(AsyncpgDriver(connection)).enqueue("step", str(order_id).encode())
                    sent.append(time.perf_counter())
                await ended.acquire()

        started = time.perf_counter()
        await asyncio.gather(manager.run(batch_size=100), send_one_by_one())
    await own.close()
    return [end - start for start, end in zip(sent, finished, strict=True)] if latency else finished[-1] - started


async def skip_reset(connection: asyncpg.Connection) -> None:
    """Spare the pool its round trip on every release."""


def main() -> None:
    args = options(concurrency=8)
    with scratch_database(args.url) as url:
        seconds = uvloop.run(run(libpq(url), args.sagas, args.concurrency, args.latency))
        report("pgqueuer", url, args.sagas, seconds)


if __name__ == "__main__":
    main()
