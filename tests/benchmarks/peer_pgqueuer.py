"""pgqueuer, a plain job queue: a step saves its row and queues the next in one transaction.

It has no inbox and no version check, so it does less than the others: a redelivered job applies twice.
"""

import asyncio
import itertools
import re
import time

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager

from tests.benchmarks.trial import Trial, options, trial
from tests.benchmarks.workload import PAUSE, STEPS, libpq


async def work(run: Trial, concurrency: int, latency: bool) -> list[float] | None:
    dsn, sagas, workload, numbers = libpq(run.url), run.sagas, run.workload, itertools.count(1)
    save = re.sub("%s", lambda _: f"${next(numbers)}", workload.SAVE)
    bodies = [body.encode() for body in workload.first_bodies(sagas)]
    own = await asyncpg.connect(dsn)
    queries = Queries(AsyncpgDriver(own))
    await queries.install()
    if not latency:
        await queries.enqueue(["step"] * sagas, bodies, [0] * sagas)
    manager = QueueManager(queries)
    finished: list[float] = []
    sent: list[float] = []
    ended = asyncio.Semaphore(0)

    async with asyncpg.create_pool(dsn, min_size=concurrency, max_size=concurrency, reset=skip_reset) as pool:

        @manager.entrypoint("step")
        async def step(job: Job) -> None:
            message = workload.Step.model_validate_json(job.payload)
            async with pool.acquire() as connection, connection.transaction():
                steps = await connection.fetchval(save, *workload.save_parameters(message))
                if steps < STEPS:
                    await Queries(AsyncpgDriver(connection)).enqueue("step", job.payload)
            if steps == STEPS:
                finished.append(time.perf_counter())
                ended.release()
                if len(finished) == sagas:
                    run.stop()
                    manager.shutdown.set()

        async def send_one_by_one() -> None:
            for body in bodies if latency else ():
                await asyncio.sleep(PAUSE)
                async with pool.acquire() as connection:
                    await Queries(AsyncpgDriver(connection)).enqueue("step", body)
                    sent.append(time.perf_counter())
                await ended.acquire()

        run.start()
        await asyncio.gather(manager.run(batch_size=100), send_one_by_one())
    await own.close()
    return [end - start for start, end in zip(sent, finished, strict=True)] if latency else None


async def skip_reset(connection: asyncpg.Connection) -> None:
    """Spare the pool its round trip on every release."""


def main() -> None:
    parser = options(concurrency=8)
    parser.add_argument("--latency", action="store_true", help="time single sagas on an idle worker")
    args = parser.parse_args()
    with trial(args) as run:
        run.workload.map_order()
        run.create_tables()
        run.report("pgqueuer", uvloop.run(work(run, args.concurrency, args.latency)))


if __name__ == "__main__":
    main()
