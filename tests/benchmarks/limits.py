"""Limits, priorities and schedules: whether they hold, what they reach, and what a waiting backlog costs others."""

import argparse
import json
import logging
import multiprocessing
import threading
import time
from bisect import bisect_left
from dataclasses import dataclass
from datetime import timedelta
from itertools import accumulate

from sqlalchemy.orm import Session

from relayer_sagas import Relayer, message
from relayer_sagas.operations import Operations
from tests.benchmarks.product import every
from tests.benchmarks.workload import scratch_database
from tests.support.postgres import table_activity

SECOND, DAY = timedelta(seconds=1), timedelta(days=1)
CALL_SECONDS = 0.2
LIMITS = {
    "free": lambda it: it,
    "paused": lambda it: it,
    "rate": lambda it: it.rate_limit(100, SECOND),
    "concurrency": lambda it: it.concurrency_limit(8),
    "limited": lambda it: it.rate_limit(1, DAY),
    "tenants": lambda it: it.rate_limit(1, DAY, by="tenant"),
    "priority": lambda it: it,
    "fair": lambda it: it.fair(),
}


@message("call")
@dataclass
class Call:
    is_special: bool = False


@message("other")
@dataclass
class Other:
    pass


def application(url, kind, act=lambda call: None, settle=lambda envelope, outcome: None):
    def handle(call: Call, ctx):
        act(call)

    def other(message: Other, ctx):
        pass

    app = Relayer(url)
    LIMITS[kind](app.consumer("calls").handler(handle)).build()
    app.consumer("others").handler(other).settle(settle).build()
    return app


def post(app, messages, **options):
    with Session(app.engine) as session, session.begin():
        for each in messages:
            app.send(session, each, **options)


def flood(app, count, **options):
    """One send, and copies of its row."""
    app.create_tables()
    post(app, [Call()], **options)
    copied = "consumer, type, body, version, source, tenant, created_at, due_at, lane, ready_at"
    with app.engine.begin() as connection:
        connection.exec_driver_sql(f"""INSERT INTO relayer_outbox (message_id, {copied})
            SELECT n, {copied} FROM relayer_outbox, generate_series(2, {count}) AS n""")


def serve(url, kind, threads, seconds, ready, results):
    spans = []

    def act(call):
        started = time.monotonic()
        time.sleep(0 if kind == "rate" else CALL_SECONDS)
        spans.append((started, time.monotonic()))

    app = application(url, kind, act)
    ready.wait()
    with app.worker(threads):
        time.sleep(seconds)
    results.put(spans)


def fleet(url, args):
    """Four processes of four threads under the limit, or one of eight without, on a deep backlog."""
    processes, threads = (1, 8) if args.kind == "free" else (4, 4)
    flood(application(url, args.kind), 20_000)
    spawn = multiprocessing.get_context("spawn")
    ready, results = spawn.Barrier(processes), spawn.Queue()
    for _ in range(processes):
        spawn.Process(target=serve, args=(url, args.kind, threads, args.seconds, ready, results)).start()
    spans = [span for _ in range(processes) for span in results.get()]
    starts = sorted(start for start, _ in spans)
    begin, end = starts[0] + 3, starts[0] + args.seconds - 2
    changes = sorted((moment, change) for span in spans for moment, change in zip(span, (1, -1), strict=True))
    return {
        "per_second": round((bisect_left(starts, end) - bisect_left(starts, begin)) / (end - begin), 1),
        "most_in_a_second": max(bisect_left(starts, start + 1) - index for index, start in enumerate(starts)),
        "most_at_once": max(accumulate(change for _, change in changes)),
    }


def beside(url, args):
    """Another consumer's rate, and the outbox rows read for each of its messages, beside a backlog that must wait."""
    done, count = threading.Event(), 4000
    app = application(url, args.kind, settle=every(count, done.set))
    app.create_tables()
    if args.kind == "tenants":
        for tenant in range(0, 10_000, 1000):
            with Session(app.engine) as session, session.begin():
                for number in range(2000):
                    app.send(session, Call(), tenant=str(tenant + number // 2))
        app.run_until_idle()
    elif args.kind != "free":
        flood(app, 1_000_000)
    if args.kind == "paused":
        Operations(app).pause("calls")
    post(app, [Other()] * count)
    app.close()
    before = table_activity(url, "relayer_outbox").read
    with app.worker():
        started = time.perf_counter()
        done.wait()
        seconds = time.perf_counter() - started
    app.close()
    read = table_activity(url, "relayer_outbox").read - before
    return {"per_second": round(count / seconds), "rows_read_each": round(read / count, 1)}


def overtaking(url, args):
    """How many of 100,000 others start between the commit of a special message and its own start, of 30 tries."""
    started, has_started, counts = [], threading.Semaphore(0), []

    def act(call):
        started.append(call.is_special)
        if call.is_special:
            has_started.release()
        time.sleep(0.02)

    app = application(url, args.kind, act)
    flood(app, 100_000, tenant="flood")
    sender = application(url, args.kind)
    with app.worker():
        for _ in range(30):
            time.sleep(0.2)
            post(sender, [Call(True)], tenant="quiet", priority=int(args.kind == "priority"))
            sent_at = len(started)
            has_started.acquire()
            counts.append(max(0, len(started) - 1 - started[::-1].index(True) - sent_at))
    return {"median_before_it": sorted(counts)[15], "most_before_it": max(counts)}


def idle(url, args):
    app = application(url, args.kind)
    app.create_tables()
    if args.kind != "free":
        flood(app, 100_000)
        for number in range(100):
            app.schedule(f"job {number}", Other(), cron=f"{number % 60} 2 1 1 *")
    with app.worker():
        time.sleep(3)
        cpu = time.process_time()
        time.sleep(args.seconds)
        return {"core_percent": round((time.process_time() - cpu) / args.seconds * 100, 2)}


def main():
    scenarios = {scenario.__name__: scenario for scenario in (fleet, beside, overtaking, idle)}
    parser = argparse.ArgumentParser()
    parser.add_argument("scenario", choices=scenarios)
    parser.add_argument("kind", choices=LIMITS)
    parser.add_argument("--url", required=True)
    parser.add_argument("--seconds", type=int, default=21)
    args = parser.parse_args()
    logging.disable()
    with scratch_database(args.url) as url:
        print(json.dumps(scenarios[args.scenario](url, args)))


if __name__ == "__main__":
    main()
