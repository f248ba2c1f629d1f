"""One run of one contender: its options, its database, its clock and its result."""

import argparse
import time
from contextlib import ExitStack, contextmanager

from sqlalchemy import create_engine

from tests.benchmarks.integers import Integers
from tests.benchmarks.proxy import proxied
from tests.benchmarks.shop import Shop
from tests.benchmarks.workload import STEPS, report, scratch_database

WORKLOADS = {"integers": Integers, "shop": Shop}


def options(concurrency, modes=(), workloads=WORKLOADS):
    parser = argparse.ArgumentParser()
    parser.add_argument("--url", required=True, help="a server's URL whose user may create databases")
    parser.add_argument("--workload", choices=workloads, default="integers")
    parser.add_argument("--sagas", type=int, default=500)
    parser.add_argument("--concurrency", type=int, default=concurrency)
    parser.add_argument("--delay", type=float, metavar="MS", help="add this to each round trip, and count them")
    if modes:
        parser.add_argument("--mode", choices=modes, default=modes[0])
    return parser


@contextmanager
def trial(args, workloads=WORKLOADS):
    with ExitStack() as stack:
        direct = url = stack.enter_context(scratch_database(args.url))
        meters = {"seconds": time.perf_counter, "cpu": time.process_time}
        if args.delay is not None:
            url, meters["round_trips"] = stack.enter_context(proxied(direct, args.delay))
        yield Trial(workloads[args.workload](), args.sagas, url, direct, meters)


class Trial:
    """What is timed connects to `url`. Set-up may use `direct`, which has no delay."""

    def __init__(self, workload, sagas, url, direct, meters):
        self.workload, self.sagas, self.url, self.direct = workload, sagas, url, direct
        self._meters = meters

    def create_tables(self):
        engine = create_engine(self.direct)
        self.workload.Base.metadata.create_all(engine)
        engine.dispose()

    def start(self):
        self._started = {name: read() for name, read in self._meters.items()}

    def stop(self):
        self._used = {name: read() - self._started[name] for name, read in self._meters.items()}

    def report(self, name, latencies=None, ended="true", **more):
        if not latencies:
            steps = self.sagas * STEPS
            more = {"worker_cpu_us": round(self._used["cpu"] / steps * 1e6), **more}
            if "round_trips" in self._used:
                more["round_trips"] = round(self._used["round_trips"] / steps, 2)
        ended = f"{ended} AND {self.workload.ENDED}"
        report(name, self.direct, self.sagas, latencies or self._used["seconds"], ended=ended, **more)
