"""Run the library beside its peers: interleaved rounds, each run a fresh process pinned to one core, medians."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from tests.benchmarks.chart import bars
from tests.support.postgres import Cluster
from tests.support.proxy import Proxy

BASELINE = "hand-written"
OURS = {
    "relayer_sagas": "product --sagas 1000",
    "relayer_sagas, .batch(128)": "product --batch 128 --sagas 4000",
}
PEERS = {
    BASELINE: "handwritten",
    "DBOS, transaction": "peer_dbos --mode transaction --sagas 250",
    "DBOS, step": "peer_dbos --mode step",
    "pgqueuer": "peer_pgqueuer --sagas 1000",
}
SUITES = {
    "rates": {
        **PEERS,
        **OURS,
        "relayer_sagas, async psycopg": "product --mode psycopg --sagas 1000",
        "relayer_sagas, async asyncpg": "product --mode asyncpg --sagas 1000",
        "bare driver": "floor --sagas 1000",
    },
    "latency": {
        "relayer_sagas": "product --latency --sagas 220",
        "pgqueuer": "peer_pgqueuer --latency --sagas 220",
        "DBOS, transaction": "peer_dbos --latency --sagas 220 --mode transaction",
        "DBOS, step": "peer_dbos --latency --sagas 220 --mode step",
    },
    "scale": {
        "1,000 sagas": "product --sagas 1000",
        "10,000 sagas": "product --sagas 10000",
        "1,000 sagas, full tables": "product --sagas 1000 --ballast 1000000",
    },
    "hot": {"1 thread": "scenarios hot", "2 processes of 8 threads": "scenarios hot --processes 2 --threads 8"},
    "idle": {"1 consumer": "scenarios idle", "50 consumers": "scenarios idle --consumers 50"},
    "imports": {"import": "scenarios imports"},
    "network": {**PEERS, BASELINE: "handwritten --sagas 250", **OURS, "relayer_sagas": "product"},
    "concurrency": {f"{count} at once": f"product --concurrency {count}" for count in (4, 1, 8, 16)},
    "soak": {"ten minutes": "scenarios soak --seconds 600"},
    "vacuum": {"a long transaction": "scenarios soak --seconds 300 --hold 3"},
}


def run(command, url, pinned):
    module, *arguments = command.split()
    pin = ["taskset", "-c", str(min(os.sched_getaffinity(0)))] if pinned else []
    line = [*pin, sys.executable, "-m", f"tests.benchmarks.{module}", *arguments, "--url", url]
    return json.loads(subprocess.check_output(line).splitlines()[-1])


def measure(suite, url, rounds):
    runs = defaultdict(list)
    with ExitStack() as stack:
        if suite in ("network", "concurrency"):
            proxy = stack.enter_context(Proxy(url))
            proxy.delay, url = 0.001, proxy.url
        if suite in ("soak", "vacuum"):  # on a server of their own, since they depend on its autovacuum settings
            url, rounds = stack.enter_context(Cluster(fsync="on", shared_buffers="128MB")).url, 1
        for _ in range(rounds):
            for label, command in SUITES[suite].items():
                runs[label].append(run(command, url, pinned=suite != "hot"))
                print(f"{suite}: {label}: {runs[label][-1]}", file=sys.stderr)
    return {label: medians(results) for label, results in runs.items()}


def medians(results):
    names = [name for name in results[0] if name != "name"]
    return {name: statistics.median_low(result[name] for result in results) for name in names}


def print_table(suite, results):
    names = list(dict.fromkeys(name for figures in results.values() for name in figures))
    print(f"\n| {suite} | {' | '.join(names)} |\n{'|---' * (len(names) + 1)}|")
    for label, figures in results.items():
        print(f"| {label} | {' | '.join(str(figures.get(name, '')) for name in names)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument("--url", default=os.environ.get("RELAYER_TEST_POSTGRES_URL"), help="may create databases")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="where to write the rates as an SVG chart")
    args = parser.parse_args()
    if not args.url:
        parser.error("give --url, or set RELAYER_TEST_POSTGRES_URL")
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"there is no suite named {unknown.pop()}")
    for suite in args.suites or SUITES:
        results = measure(suite, args.url, args.rounds)
        if "steps_per_second" in (first := next(iter(results.values()))):
            for figures in results.values():
                figures["ratio"] = round(figures["steps_per_second"] / first["steps_per_second"], 2)
        print_table(suite, results)
        if suite == "rates" and args.chart:
            ratios = {label: figures["ratio"] for label, figures in results.items()}
            ours = [label for label in ratios if label.startswith("relayer")]
            args.chart.write_text(bars("Steps a second, as a multiple of hand-written SQLAlchemy", ratios, ours))


if __name__ == "__main__":
    main()
