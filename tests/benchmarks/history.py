"""What a long history costs: a transition, and a step of compensation, in sagas of 1,000 and of 10,000 steps.

python -m tests.benchmarks.history --url postgresql://postgres@127.0.0.1/postgres

Both should cost the same at either length. Rows read are PostgreSQL's own count, and do not depend on the machine.
"""

import argparse
import json
import statistics
import time
from dataclasses import dataclass
from itertools import pairwise

import psycopg
from sqlalchemy import URL
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from relayer_sagas import Context, Envelope, Relayer, Saga, SagaState, message
from tests.benchmarks.workload import libpq, scratch_database

SAMPLE = 500  # the last transitions, which have the most history behind them
ROWS_READ = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'relayer_history'"
OTHERS = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"


class Base(DeclarativeBase):
    pass


class Climb(SagaState, Base):
    __tablename__ = "climbs"
    id: Mapped[int] = mapped_column(primary_key=True)
    height: Mapped[int] = mapped_column(default=0)


@message("climbs.step", key="id")
@dataclass
class Step:
    id: int
    height: int


class Climbing(Saga[Climb, Step]):
    def create(self, step: Step, ctx: Context) -> Climb:
        return Climb(id=step.id)

    def transition(self, climb: Climb, step: Step, ctx: Context) -> None:
        climb.height = step.height

    def compensate(self, climb: Climb, step: Step, ctx: Context) -> None:
        if climb.height != step.height:
            ctx.dead_letter("Out of order.")
        climb.height -= 1


def rows_read(app: Relayer, url: URL) -> int:
    """A server process reports its counts as it ends."""
    app.close()
    with psycopg.connect(libpq(url), autocommit=True) as connection:
        while connection.execute(OTHERS).fetchone()[0]:
            time.sleep(0.05)
        return connection.execute(ROWS_READ).fetchone()[0]


def measure(url: URL, steps: int) -> dict[str, float]:
    app, ends = Relayer(url), []
    pipeline = app.consumer("climbs").saga(Climbing()).settle(lambda *_: ends.append(time.perf_counter())).build()
    app.create_tables()
    before = rows_read(app, url)
    for height in range(1, steps + 1):
        pipeline.deliver(Envelope.of(Step(1, height)))
    transition = statistics.median(end - start for start, end in pairwise(ends[-SAMPLE:]))
    climbed = rows_read(app, url)

    app.sagas.reject(Climb, 1, "storm")
    ends.clear()
    app.run_until_idle()
    climb = app.sagas.get(Climb, 1)
    if (climb.height, climb.saga_status) != (0, "rejected"):
        raise SystemExit(f"The saga is {climb.saga_status} at height {climb.height}, not rejected at 0.")
    return {
        "steps": steps,
        "transition_median_ms": round(transition * 1000, 2),
        "rows_read_by_transitions": climbed - before,
        "undo_median_ms": round(statistics.median(end - start for start, end in pairwise(ends)) * 1000, 2),
        "compensation_seconds": round(ends[-1] - ends[0], 1),
        "rows_read_by_compensation": rows_read(app, url) - climbed,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", required=True, help="a PostgreSQL URL whose user may create databases")
    parser.add_argument("--steps", type=int, nargs="+", default=[1_000, 10_000])
    args = parser.parse_args()
    for steps in args.steps:
        with scratch_database(args.url) as url:
            print(json.dumps(measure(url, steps)), flush=True)


if __name__ == "__main__":
    main()
