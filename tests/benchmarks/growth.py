"""What must not grow with a backlog: the outbox rows read and written for each message, and a worker's memory."""

import argparse
import json
import logging
import multiprocessing
import threading
from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from relayer_sagas import Relayer, Saga, SagaState, message
from tests.benchmarks.memory import peak_mebibytes
from tests.benchmarks.workload import scratch_database
from tests.support.postgres import connect, table_activity

HOUR = timedelta(hours=1)


class Base(DeclarativeBase):
    pass


class Job(SagaState, Base):
    __tablename__ = "jobs"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    done: Mapped[int] = mapped_column(default=0)


@message("jobs.open", key="job")
@dataclass
class Open:
    job: int
    parts: int = 0


@message("jobs.part", key="job")
@dataclass
class Part:
    job: int
    number: int
    text: str = ""


class Jobs(Saga[Job, Open | Part]):
    def create(self, message, ctx):
        return Job(id=message.job) if isinstance(message, Open) or message.text else None

    def transition(self, job, message, ctx):
        if isinstance(message, Open):
            for number in range(message.parts):
                ctx.set_timeout(f"part-{number}", Part(job.id, number), after=HOUR)
        else:
            job.done += 1
            ctx.cancel_timeout(f"part-{message.number}")


def post(app, messages):
    with Session(app.engine) as session, session.begin():
        for each in messages:
            app.send(session, each)


def work_off(app, count, done):
    with app.worker():
        done.wait()
    assert app.sagas.get(Job, 1).done == count


def counting(consumer, count):
    """Build it, and return an event that is set when so many parts have been applied."""
    done, applied = threading.Event(), []

    def settle(envelope, outcome):
        if envelope.type == "jobs.part" and outcome == "applied":
            applied.append(None)
            if len(applied) == count:
                done.set()

    consumer.settle(settle).build()
    return done


def held(app, count):
    """Messages that are all held until their saga starts. A recheck that falls due meanwhile is not this cost."""
    done = counting(app.consumer("jobs").saga(Jobs()).hold_early(HOUR), count)
    app.create_tables()
    post(app, [Part(1, 0)])
    app.run_until_idle()
    with app.engine.begin() as connection:
        copied = "consumer, type, body, version, source, key, subject, created_at, held_since"
        connection.execute(text("UPDATE relayer_outbox SET due_at = :at"), {"at": "2999-01-01 00:00:00.000000"})
        connection.exec_driver_sql(f"""INSERT INTO relayer_outbox (message_id, due_at, {copied})
            SELECT n, due_at, {copied} FROM relayer_outbox, generate_series(2, {count}) AS n""")
    post(app, [Open(1)])
    work_off(app, count, done)


def timeouts(app, count):
    done = counting(app.consumer("jobs").saga(Jobs()), count)
    app.create_tables()
    post(app, [Open(1, count)])
    app.run_until_idle()
    post(app, (Part(1, number) for number in range(count)))
    work_off(app, count, done)


def failing(app, count):
    """One attempt at each, in batches of 128."""

    def fail(part: Part, ctx):
        raise ValueError

    app.consumer("jobs").handler(fail).retry([HOUR]).batch(128).build()
    app.create_tables()
    post(app, (Part(number, 0) for number in range(count)))
    assert app.run_until_idle() == count


def rows_for_each(url, scenario, count):
    """The rows of the outbox and the timeouts that are read, and that are written."""
    scenario(app := Relayer(url), count)
    app.close()
    read = sum(table_activity(url, table).read for table in ("relayer_outbox", "relayer_timeouts"))
    counts = "SELECT sum(n_tup_ins + n_tup_upd + n_tup_del) FROM pg_stat_user_tables WHERE relname ~ 'outbox|timeouts'"
    with connect(url) as connection:
        return read / count, int(connection.execute(counts).fetchone()[0]) / count


def serve_large(url, count, size, peak):
    app = Relayer(url)
    done = counting(app.consumer("jobs").saga(Jobs()).batch(size), count)
    with app.worker():
        done.wait()
    peak.value = peak_mebibytes()


def memory(url, count, size):
    """A worker's peak, in a process of its own, with so many bodies of 4 MB queued."""
    app = Relayer(url)
    app.consumer("jobs").saga(Jobs()).build()
    app.create_tables()
    for number in range(count):
        post(app, [Part(number, 0, "x" * 4_000_000)])
    spawn = multiprocessing.get_context("spawn")
    worker = spawn.Process(target=serve_large, args=(url, count, size, peak := spawn.Value("d")))
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    return peak.value


SCENARIOS = {scenario.__name__: scenario for scenario in (held, timeouts, failing)}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("scenario", choices=[*SCENARIOS, "memory"])
    parser.add_argument("--url", required=True)
    parser.add_argument("--count", type=int, required=True)
    parser.add_argument("--batch", type=int, default=1)
    args = parser.parse_args()
    logging.disable()
    with scratch_database(args.url) as url:
        if args.scenario == "memory":
            print(json.dumps({"peak_mib": round(memory(url, args.count, args.batch))}))
        else:
            read, written = rows_for_each(url, SCENARIOS[args.scenario], args.count)
            print(json.dumps({"rows_read": round(read, 1), "rows_written": round(written, 1)}))


if __name__ == "__main__":
    main()
