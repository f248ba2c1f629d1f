"""What every contender shares: a scratch database and the result line."""

import json
import statistics
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import psycopg
from sqlalchemy import URL, NullPool, create_engine, make_url

from tests.benchmarks.memory import peak_mebibytes

STEPS = 4
PAUSE = 0.02  # between the sagas of a latency run, so that each meets an idle worker
WARM_UP = 20  # the first sagas of a latency run, which are not timed


def is_postgres(url: URL) -> bool:
    return url.get_backend_name() == "postgresql"


def libpq(url: URL) -> str:
    return url.set(drivername="postgresql").render_as_string(hide_password=False)


@contextmanager
def scratch_database(server: str) -> Iterator[URL]:
    if server.startswith("mysql"):
        from tests.support import mysql

        with mysql.scratch_database(server) as made:
            yield make_url(made).set(drivername="mysql+pymysql")
        return
    url = make_url(server).set(drivername="postgresql+psycopg")
    name = f"bench_{uuid.uuid4().hex[:12]}"
    with psycopg.connect(libpq(url), autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        try:
            yield url.set(database=name)
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


def report(
    name: str,
    url: URL,
    sagas: int,
    seconds: float | list[float],
    steps: int = STEPS,
    ended: str = "true",
    ballast: int = 0,
    **more: object,
) -> None:
    """Print the rate of a run, or the percentiles of single sagas, but only if each took every step exactly once."""
    ended = ended if is_postgres(url) else ended.replace("jsonb_array_length(details -> ", "json_length(details, '$.' ")
    with create_engine(url, poolclass=NullPool).connect() as connection:
        rows = connection.exec_driver_sql(f"SELECT steps, ({ended}), count(*) FROM orders GROUP BY 1, 2").all()
    if rows != [(steps, True, sagas + ballast)]:
        raise SystemExit(f"{name}: expected {sagas} sagas with {steps} steps each, found (steps, right, rows) {rows}")
    if isinstance(seconds, list):
        cuts = statistics.quantiles(seconds[WARM_UP:], n=100)
        figures = {"p50_ms": round(cuts[49] * 1000, 2), "p99_ms": round(cuts[98] * 1000, 2)}
    else:
        figures = {"steps_per_second": round(sagas * steps / seconds)}
    peak_mb = round(peak_mebibytes())
    print(json.dumps({"name": name, "sagas": sagas, **figures, "peak_mb": peak_mb, **more}))
