"""Measures of this library alone: one hot saga, an idle worker, a long run, and import time."""

import argparse
import json
import multiprocessing
import subprocess
import sys
import threading
import time

import psycopg
from sqlalchemy import Engine, event

from relayer_sagas import Relayer
from tests.benchmarks.application import Application
from tests.benchmarks.integers import Integers
from tests.benchmarks.product import every
from tests.benchmarks.workload import STEPS, libpq, report, scratch_database

HOT_MESSAGES = 2000
APPLICATION = Application(Integers())
Steps, start = APPLICATION.Steps, APPLICATION.start


class Counting(Steps):
    def transition(self, order, message, ctx):
        order.steps += 1


def serve_hot(url, threads, ready, done):
    app = Relayer(url)
    app.consumer("steps").saga(Counting()).retry([]).build()
    ready.wait()
    with app.worker(threads):
        done.wait()


def hot(url, args):
    """Every message is for one saga. With no retries allowed, a conflict that spent an attempt would fail the audit."""
    app = Relayer(url)
    app.consumer("steps").saga(Counting()).build()
    app.create_tables()
    start(app, [1] * HOT_MESSAGES)
    spawn = multiprocessing.get_context("spawn")
    ready, done = spawn.Barrier(args.processes + 1), spawn.Event()
    workers = [spawn.Process(target=serve_hot, args=(url, args.threads, ready, done)) for _ in range(args.processes)]
    for worker in workers:
        worker.start()
    with psycopg.connect(libpq(url), autocommit=True) as connection:
        ready.wait()
        started = time.perf_counter()
        while connection.execute("SELECT EXISTS (SELECT FROM relayer_outbox)").fetchone()[0]:
            time.sleep(0.05)
    seconds = time.perf_counter() - started
    done.set()
    for worker in workers:
        worker.join()
    report("hot saga", url, 1, seconds, steps=HOT_MESSAGES, dead_letters=len(app.dead_letters.find()))


def idle(url, args):
    app, queries = Relayer(url), []
    for number in range(args.consumers):
        app.consumer(f"steps-{number}").saga(Steps()).build()
    app.create_tables()
    event.listen(Engine, "before_cursor_execute", lambda *_: queries.append(None))
    with app.worker():
        time.sleep(1)
        cpu, counted = time.process_time(), len(queries)
        time.sleep(args.seconds)
        cpu, counted = time.process_time() - cpu, len(queries) - counted
    print(
        json.dumps({"core_percent": round(cpu / args.seconds * 100, 2), "queries_per_second": counted / args.seconds})
    )


def soak(url, args):
    """Keep 500 to 1,000 sagas under way, and report the rate and the outbox's size for each tenth of the time.

    After the second tenth, another transaction holds back vacuum for `hold` tenths.
    """
    app, room, finished = Relayer(url), threading.Semaphore(2), []
    settle = every(500 * STEPS, lambda: (finished.append(time.perf_counter()), room.release()))
    app.consumer("steps").saga(Steps()).batch(args.batch).settle(settle).build()
    app.create_tables()
    rates, sizes, sagas = [], [], 0
    with (
        app.worker(),
        psycopg.connect(libpq(url), autocommit=True) as connection,
        psycopg.connect(libpq(url)) as holder,
    ):
        started = since = time.perf_counter()
        for tenth in range(1, 11):
            before = len(finished)
            if args.hold and tenth == 3:
                holder.execute("SELECT pg_current_xact_id()")
            elif tenth == 3 + args.hold:
                holder.rollback()
            while len(finished) == before or time.perf_counter() < started + args.seconds * tenth / 10:
                room.acquire()
                start(app, range(sagas, sagas + 500))
                sagas += 500
            rates.append(round((len(finished) - before) * 500 * STEPS / (finished[-1] - since)))
            since = finished[-1]
            sizes.append(connection.execute("SELECT pg_total_relation_size('relayer_outbox') >> 20").fetchone()[0])
        while len(finished) < sagas // 500:
            room.acquire()
    report("soak", url, sagas, finished[-1] - started, rates=rates, outbox_mb=sizes)


def imports(url, args):
    def milliseconds(code):
        timed = f"import time; t = time.perf_counter(); {code}; print(time.perf_counter() - t)"
        return float(subprocess.check_output([sys.executable, "-c", timed])) * 1000

    milliseconds("import relayer_sagas")  # compiles whatever has no bytecode yet
    ours = milliseconds("import relayer_sagas")
    theirs = milliseconds("import sqlalchemy.orm; from pydantic import BaseModel")
    print(json.dumps({"import_ms": round(ours), "dependencies_ms": round(theirs)}))


def main():
    scenarios = {scenario.__name__: scenario for scenario in (hot, idle, soak, imports)}
    parser = argparse.ArgumentParser()
    parser.add_argument("scenario", choices=scenarios)
    parser.add_argument("--url", required=True)
    for name, default in {"processes": 1, "threads": 1, "consumers": 1, "seconds": 10, "batch": 1, "hold": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with scratch_database(args.url) as url:
        scenarios[args.scenario](url, args)


if __name__ == "__main__":
    main()
