"""A workload on this library."""

import asyncio
import itertools
import threading
import time

from cryptography.fernet import Fernet
from sqlalchemy.orm import Session

from relayer_sagas import AsyncRelayer, Outcome, Relayer
from tests.benchmarks import server
from tests.benchmarks.application import Application
from tests.benchmarks.declarations import DECLARATIONS
from tests.benchmarks.trial import WORKLOADS, options, trial
from tests.benchmarks.workload import PAUSE, STEPS

COMPLETED = "saga_status = 'completed'"


def every(count, act):
    """A settle callback that acts after each `count` deliveries, and after a failure, which the audit then finds."""
    counter = itertools.count(1)
    return lambda envelope, outcome: (next(counter) % count and outcome == Outcome.APPLIED) or act()


def run_threads(run, application, args):
    app, done = Relayer(run.url, **args.options), threading.Event()
    settle = every(args.sagas * STEPS, done.set)
    application.consumer(app, application.Steps).batch(args.batch).settle(settle).build()
    run.start()
    with app.worker(args.concurrency):
        done.wait()
        run.stop()
    app.close()


async def run_tasks(run, application, args):
    app, done = AsyncRelayer(run.url.set(drivername=f"postgresql+{args.mode}"), **args.options), asyncio.Event()
    settle = every(args.sagas * STEPS, done.set)
    application.consumer(app, application.AsyncSteps).batch(args.batch).settle(settle).build()
    run.start()
    async with app.worker(args.concurrency):
        await done.wait()
        run.stop()
    await app.close()


def time_one_by_one(run, application, args):
    app, ended, ends, sends = Relayer(run.url, **args.options), threading.Semaphore(0), [], []
    settle = every(STEPS, lambda: (ends.append(time.perf_counter()), ended.release()))
    application.consumer(app, application.Steps).settle(settle).build()
    with app.worker(args.concurrency):
        for n in range(args.sagas):
            time.sleep(PAUSE)
            with Session(app.engine) as session:
                application.send(app, session, n)
                session.commit()
                sends.append(time.perf_counter())
            ended.acquire()
    app.close()
    return [end - start for start, end in zip(sends, ends, strict=True)]


def main():
    workloads = WORKLOADS | DECLARATIONS
    parser = options(concurrency=4, modes=["threads", "psycopg", "asyncpg"], workloads=workloads)
    parser.add_argument("--latency", action="store_true", help="time single sagas on an idle worker")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--ballast", type=int, default=0, help="future timers, inbox rows and tombstones, of each")
    parser.add_argument("--encrypted", action="store_true")
    args = parser.parse_args()
    args.options = {"encryption_keys": [Fernet.generate_key()]} if args.encrypted else {}
    with trial(args, workloads) as run:
        application, sender = Application(run.workload), Relayer(run.direct, **args.options)
        application.consumer(sender, application.Steps).build()
        run.create_tables()
        sender.create_tables()
        server.add_ballast(run.direct, args.ballast)
        if args.latency:
            return run.report("relayer", time_one_by_one(run, application, args), COMPLETED, ballast=args.ballast)
        application.start(sender, range(args.sagas))
        sender.close()
        with server.Cost(run.direct) as cost:
            if args.mode == "threads":
                run_threads(run, application, args)
            else:
                asyncio.run(run_tasks(run, application, args))
        run.report("relayer", ended=COMPLETED, ballast=args.ballast, **cost.each(args.sagas * STEPS))


if __name__ == "__main__":
    main()
