"""Flows: their rate, what children cost, and how soon a waiter in another process hears of an end."""

import json
import logging
import multiprocessing
import statistics
import threading
import time
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from types import SimpleNamespace

from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from relayer_sagas import Flow, FlowState, Relayer, message, step
from tests.benchmarks.product import COMPLETED, every
from tests.benchmarks.trial import options, trial
from tests.benchmarks.workload import PAUSE, STEPS, WARM_UP
from tests.support.postgres import connect

LONG = timedelta(minutes=30)


def rate(run, args):
    """The workload's four steps as a flow. A step has no message, so it reads the order's lines from the row."""
    workload = run.workload
    Order = workload.map_order(FlowState)
    Start = message("start", key="order_id")(type("Start", (workload.Step,), {}))

    def take(self, order, ctx):
        lines = getattr(order, "details", {}).get("lines", ())
        lines = [SimpleNamespace(price=Decimal(line["price"]), quantity=line["quantity"]) for line in lines]
        workload.take_step(order, SimpleNamespace(lines=lines), lambda: ctx.session)

    class Steps(Flow[Order, Start]):
        def create(self, start, ctx):
            return Order(**workload.new_order_fields(start))

        place, reserve, pay, ship = (step(take) for _ in range(STEPS))

    app, done = Relayer(run.url), threading.Event()
    settle = every(args.sagas * (STEPS + 1), done.set)
    app.consumer("steps").saga(Steps()).batch(args.batch).settle(settle).build()
    run.create_tables()
    app.create_tables()
    post(app, [Start(**workload.first_fields(n)) for n in range(args.sagas)])
    run.start()
    with app.worker(args.concurrency):
        done.wait()
        run.stop()
    app.close()
    run.report("flow", ended=COMPLETED)


class Base(DeclarativeBase):
    pass


class Whole(FlowState, Base):
    __tablename__ = "wholes"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    size: Mapped[int]


class Part(FlowState, Base):
    __tablename__ = "parts"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)


@message("wholes.begin", key="id")
@dataclass
class Begin:
    id: int
    size: int = 0


@message("parts.begin", key="id")
@dataclass
class BeginPart:
    id: int


@message("parts.go", key="id")
@dataclass
class Go:
    id: int


class Wholes(Flow[Whole, Begin]):
    def create(self, message, ctx):
        return Whole(id=message.id, size=message.size)

    @step
    def parts(self, whole, ctx):
        for number in range(whole.size):
            ctx.start(BeginPart(number))


class Parts(Flow[Part, BeginPart]):
    def create(self, message, ctx):
        return Part(id=message.id)

    @step
    def prepare(self, part, ctx):
        pass

    @prepare.undo
    def clear(self, part, ctx):
        pass

    @step(on=Go)
    def go(self, part, message, ctx):
        pass


def family(url, settle=lambda envelope, outcome: None):
    app = Relayer(url)
    app.consumer("wholes").saga(Wholes()).build()
    app.consumer("parts").saga(Parts()).settle(settle).build()
    return app


def post(app, messages):
    with Session(app.engine) as session, session.begin():
        for each in messages:
            app.send(session, each)


def children(run, args):
    """From the parent's start to its end. Once every child waits, all are told to go on, or the parent is rejected."""
    are_waiting = threading.Event()
    app = family(run.url, every(2 * args.sagas, are_waiting.set))
    app.create_tables()
    started = time.perf_counter()
    with app.worker(args.concurrency):
        post(app, [Begin(1, args.sagas)])
        are_waiting.wait()
        if args.mode == "rejected":
            app.sagas.reject(Whole, 1, "cancelled")
        else:
            post(app, map(Go, range(args.sagas)))
        assert app.sagas.wait(Whole, 1, LONG).saga_status == args.mode
        seconds = time.perf_counter() - started
    app.close()
    time.sleep(1.5)  # the server counts a connection's rows once that has closed
    with connect(run.direct.render_as_string(hide_password=False)) as connection:
        touched = "seq_tup_read + coalesce(idx_tup_fetch, 0) + n_tup_ins + n_tup_upd + n_tup_del"
        [rows] = connection.execute(f"SELECT sum({touched}) FROM pg_stat_user_tables").fetchone()
        assert connection.execute("SELECT saga_status, count(*) FROM parts GROUP BY 1").fetchall() == [
            (args.mode, args.sagas)
        ]
    print(json.dumps({"seconds": round(seconds, 1), "rows_touched": int(rows)}))


def serve(url, commits, done):
    def settle(envelope, outcome):
        if envelope.type == "parts.go":
            commits.put(time.monotonic())

    with family(url, settle).worker():
        done.wait()


def waking(run, args):
    """A step's latency is from the commit of its message to its own; a waiter's, from that to its return."""
    app, spawn = family(run.url), multiprocessing.get_context("spawn")
    app.create_tables()
    post(app, map(BeginPart, range(args.sagas)))
    app.run_until_idle()
    worker = spawn.Process(target=serve, args=(run.url, commits := spawn.Queue(), done := spawn.Event()))
    worker.start()
    steps, wakes, sent = [], [], []

    def send(number):
        post(app, [Go(number)])
        sent.append(time.monotonic())

    for number in range(args.sagas):
        sender = threading.Timer(5 * PAUSE, send, [number])
        sender.start()
        app.sagas.wait(Part, number, LONG)
        returned, committed = time.monotonic(), commits.get()
        sender.join()
        steps.append(committed - sent[-1])
        wakes.append(returned - committed)
    done.set()
    worker.join()
    app.close()
    cuts = {"step": statistics.quantiles(steps[WARM_UP:], n=100), "wake": statistics.quantiles(wakes[WARM_UP:], n=100)}
    print(
        json.dumps({f"{name}_p{n}_ms": round(each[n - 1] * 1000, 1) for name, each in cuts.items() for n in (50, 99)})
    )


def main():
    modes = {"rate": rate, "completed": children, "rejected": children, "waking": waking}
    parser = options(concurrency=4, modes=list(modes))
    parser.add_argument("--batch", type=int, default=1)
    args = parser.parse_args()
    logging.disable()
    with trial(args) as run:
        modes[args.mode](run, args)


if __name__ == "__main__":
    main()
