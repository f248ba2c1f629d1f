"""Run the library beside its peers: interleaved rounds, each run a fresh process pinned to one core, medians."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

import relayer_sagas
from tests.benchmarks.chart import bars
from tests.benchmarks.suites import OTHER, SUITES
from tests.benchmarks.tables import ratios, table
from tests.benchmarks.workload import WARM_UP
from tests.support.postgres import Cluster


@contextmanager
def importing(checkout):
    """A working directory, so first on a child's import path, with that checkout's library and these benchmarks."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "relayer_sagas").symlink_to(checkout.resolve() / "relayer_sagas")
        Path(folder, "tests").symlink_to(Path(__file__).resolve().parents[1])
        yield folder


def resized(command, size):
    return re.sub(r"(?<=--sagas )\d+", lambda sagas: str(max(round(int(sagas[0]) * size), WARM_UP + 5)), command)


def run(command, url, pinned, other):
    variables = [word for word in command.split() if "=" in word]
    module, *arguments = [word for word in command.split() if word not in (*variables, OTHER)]
    pin = ["taskset", "-c", str(min(os.sched_getaffinity(0)))] if pinned else []
    line = ["env", *variables, *pin, sys.executable, "-m", f"tests.benchmarks.{module}", *arguments, "--url", url]
    with importing(other if OTHER in command.split() else Path(relayer_sagas.__file__).parents[1]) as folder:
        return json.loads(subprocess.check_output(line, cwd=folder).splitlines()[-1])


def measure(name, args):
    suite, url, rounds = SUITES[name], args.url, args.rounds
    runs = {column: defaultdict(list) for column in suite.columns}
    with ExitStack() as stack:
        if name in ("soak", "vacuum"):  # on a server of their own, since they depend on its autovacuum settings
            url, rounds = stack.enter_context(Cluster(fsync="on", shared_buffers="128MB")).url, 1
        for _ in range(rounds):
            for column, contenders in suite.columns.items():
                for label in chosen(contenders, args.only):
                    command = resized(contenders[label], suite.size * args.size)
                    runs[column][label].append(
                        result := run(command, url, name not in ("hot", "waking", "limits"), args.against)
                    )
                    print(f"{name}: {command}: {result}", file=sys.stderr)
    return {column: {label: medians(results) for label, results in rows.items()} for column, rows in runs.items()}


def chosen(contenders, pattern):
    base, *others = contenders
    return [base, *(label for label in others if re.search(pattern, label))]


def medians(results):
    names = [name for name in results[0] if name != "name"]
    return {name: statistics.median_low(result[name] for result in results) for name in names}


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument("--url", default=os.environ.get("RELAYER_TEST_POSTGRES_URL"), help="may create databases")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--size", type=float, default=1, help="multiplies the number of sagas in each run")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the first row, and the rows that match")
    parser.add_argument("--against", type=Path, metavar="PATH", help="compare with the library in another checkout")
    parser.add_argument("--chart", type=Path, help="where to write the shop suite as an SVG chart")
    args = parser.parse_args()
    if not args.url:
        parser.error("give --url, or set RELAYER_TEST_POSTGRES_URL")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"there is no suite named {unknown.pop()}")
    if args.against and "against" not in args.suites:
        args.suites.append("against")
    if "against" in args.suites and not (args.against and (args.against / "relayer_sagas/__init__.py").exists()):
        parser.error("give --against a checkout that holds the package relayer_sagas")
    args.suites = args.suites or [name for name in SUITES if name != "against" and not name.startswith("mysql")]
    return args


def main():
    args = parse()
    print(f"Measuring {Path(relayer_sagas.__file__).parent}", file=sys.stderr)
    for name in args.suites:
        figures, results = SUITES[name].figures, measure(name, args)
        print(table(f"{name} ({' or '.join(figures)})" if figures else name, figures, results), flush=True)
        if name == "shop" and args.chart:
            rates = ratios(*results.values(), "steps_per_second")
            ours = [label for label in rates if label.startswith("relayer")]
            args.chart.write_text(bars("Steps a second, as a multiple of hand-written SQLAlchemy", rates, ours))


if __name__ == "__main__":
    main()
