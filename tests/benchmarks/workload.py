"""What every contender shares: its options, a scratch database and the result line."""

import argparse
import json
import resource
import statistics
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import psycopg
from sqlalchemy import URL, make_url

STEPS = 4
PAUSE = 0.02  # between the sagas of a latency run, so that each meets an idle worker
WARM_UP = 20  # the first sagas of a latency run, which are not timed


def options(
    concurrency: int, modes: Sequence[str] = (), parser: argparse.ArgumentParser | None = None
) -> argparse.Namespace:
    parser = parser or argparse.ArgumentParser()
    parser.add_argument("--latency", action="store_true", help="time single sagas on an idle worker")
    parser.add_argument("--url", required=True, help="a PostgreSQL URL whose user may create databases")
    parser.add_argument("--sagas", type=int, default=500)
    parser.add_argument("--concurrency", type=int, default=concurrency)
    if modes:
        parser.add_argument("--mode", choices=modes, default=modes[0])
    return parser.parse_args()


def libpq(url: URL) -> str:
    return url.set(drivername="postgresql").render_as_string(hide_password=False)


@contextmanager
def scratch_database(server: str) -> Iterator[URL]:
    url = make_url(server).set(drivername="postgresql+psycopg")
    name = f"bench_{uuid.uuid4().hex[:12]}"
    with psycopg.connect(libpq(url), autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        try:
            yield url.set(database=name)
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


def report(name: str, url: URL, sagas: int, seconds: float | list[float], steps: int = STEPS, **more: object) -> None:
    """Print the rate of a run, or the percentiles of single sagas, but only if each took every step exactly once."""
    with psycopg.connect(libpq(url)) as connection:
        rows = connection.execute("SELECT steps, count(*) FROM orders WHERE id >= 0 GROUP BY steps").fetchall()
    if rows != [(steps, sagas)]:
        raise SystemExit(f"{name}: expected {sagas} sagas with {steps} steps each, found {rows}")
    if isinstance(seconds, list):
        cuts = statistics.quantiles(seconds[WARM_UP:], n=100)
        figures = {"p50_ms": round(cuts[49] * 1000, 2), "p99_ms": round(cuts[98] * 1000, 2)}
    else:
        figures = {"steps_per_second": round(sagas * steps / seconds)}
    peak_mb = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    print(json.dumps({"name": name, "sagas": sagas, **figures, "peak_mb": peak_mb, **more}))
