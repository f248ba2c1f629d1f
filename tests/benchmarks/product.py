"""The workload on this library, through its public API alone."""

import argparse
import asyncio
import itertools
import threading
import time

from pydantic import BaseModel
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from relayer_sagas import AsyncRelayer, AsyncSaga, Relayer, Saga, SagaState, message
from tests.benchmarks import server
from tests.benchmarks.workload import PAUSE, STEPS, options, report, scratch_database


class Base(DeclarativeBase):
    pass


class Order(SagaState, Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    steps: Mapped[int] = mapped_column(default=0)


@message("step", key="order_id")
class Step(BaseModel):
    order_id: int


def take_step(order, ctx):
    order.steps += 1
    if order.steps < STEPS:
        ctx.send(Step(order_id=order.id))
    else:
        ctx.complete()


class Steps(Saga[Order, Step]):
    def create(self, message, ctx):
        return Order(id=message.order_id)

    def transition(self, order, message, ctx):
        take_step(order, ctx)


class AsyncSteps(AsyncSaga[Order, Step]):
    async def create(self, message, ctx):
        return Order(id=message.order_id)

    async def transition(self, order, message, ctx):
        take_step(order, ctx)


def every(count, act):
    """A settle callback that acts after each `count` deliveries."""
    counter = itertools.count(1)
    return lambda envelope, outcome: next(counter) % count or act()


def start(app, order_ids):
    for first in range(0, len(order_ids), 1000):
        with Session(app.engine) as session, session.begin():
            for order_id in order_ids[first : first + 1000]:
                app.send(session, Step(order_id=order_id))


class Stopwatch:
    def __init__(self):
        self._started = time.perf_counter(), time.process_time()

    def stop(self):
        self.seconds, self.cpu = time.perf_counter() - self._started[0], time.process_time() - self._started[1]


def run_threads(url, args):
    app, done = Relayer(url), threading.Event()
    settle = every(args.sagas * STEPS, done.set)
    app.consumer("steps").saga(Steps()).batch(args.batch).settle(settle).build()
    watch = Stopwatch()
    with app.worker(args.concurrency):
        done.wait()
        watch.stop()
    app.close()
    return watch


async def run_tasks(url, args):
    app, done = AsyncRelayer(url.set(drivername=f"postgresql+{args.mode}")), asyncio.Event()
    settle = every(args.sagas * STEPS, done.set)
    app.consumer("steps").saga(AsyncSteps()).batch(args.batch).settle(settle).build()
    watch = Stopwatch()
    async with app.worker(args.concurrency):
        await done.wait()
        watch.stop()
    await app.close()
    return watch


def time_one_by_one(url, args):
    app, ended, ends, sends = Relayer(url), threading.Semaphore(0), [], []
    settle = every(STEPS, lambda: (ends.append(time.perf_counter()), ended.release()))
    app.consumer("steps").saga(Steps()).settle(settle).build()
    with app.worker(args.concurrency):
        for order_id in range(args.sagas):
            time.sleep(PAUSE)
            with Session(app.engine) as session:
                app.send(session, Step(order_id=order_id))
                session.commit()
                sends.append(time.perf_counter())
            ended.acquire()
    app.close()
    return [end - start for start, end in zip(sends, ends, strict=True)]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--ballast", type=int, default=0, help="future timers, inbox rows and tombstones, of each")
    args = options(concurrency=4, modes=["threads", "psycopg", "asyncpg"], parser=parser)
    with scratch_database(args.url) as url:
        sender = Relayer(url)
        sender.consumer("steps").saga(Steps()).build()
        sender.create_tables()
        server.add_ballast(url, args.ballast)
        if args.latency:
            return report("relayer", url, args.sagas, time_one_by_one(url, args))
        start(sender, range(args.sagas))
        sender.close()
        with server.Cost(url) as cost:
            watch = run_threads(url, args) if args.mode == "threads" else asyncio.run(run_tasks(url, args))
        steps = args.sagas * STEPS
        more = {"worker_cpu_us": round(watch.cpu / steps * 1e6), **cost.each(steps)}
        report("relayer", url, args.sagas, watch.seconds, **more)


if __name__ == "__main__":
    main()
