"""Each transport's rate and peak memory with a backlog of 10,000 and of 100,000 messages.

    python -m tests.benchmarks.transports [--broker NAME]... [--backlog N]...

One worker publishes a backlog from the outbox, and then another handles it from the broker, each in a new process.
It fails if memory grows with the backlog. Servers come from the tests' environment variables.
"""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from importlib import import_module

import click
from sqlalchemy.orm import Session

from relayer_sagas import Relayer, message
from tests.benchmarks.memory import peak_mebibytes

BROKERS = {"rabbitmq": "RabbitMQ", "nats": "Nats", "kafka": "Kafka"}
MOST_GROWTH = 1.25


@message("benchmark.happened", key="number")
@dataclass
class Happened:
    number: int
    padding: str = "x" * 200


def build(role, database, kind, address, name, on_settle=None):
    broker = getattr(import_module(f"relayer_sagas.transports.{kind}"), BROKERS[kind])(address)
    app = Relayer(database)

    def handle(event: Happened, ctx):
        pass

    if role == "publish":
        app.route(Happened, broker.topic(name))
    else:
        app.consumer("benchmark").handler(handle).batch(64).source(broker.queue(name)).settle(on_settle).build()
    return app


def work(role, count, *place):
    settled = threading.Semaphore(0)
    app = build(role, *place, on_settle=lambda envelope, outcome: outcome == "applied" and settled.release())
    with app.worker():
        started, cpu = time.perf_counter(), time.process_time()
        if role == "publish":
            with app.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
                while connection.exec_driver_sql("SELECT max(seq) FROM relayer_outbox").scalar():
                    time.sleep(0.05)
        else:
            for _ in range(count):
                assert settled.acquire(timeout=120), "The backlog stopped coming"
        seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
    assert not app.dead_letters.find()
    print(json.dumps({"rate": count / seconds, "cpu": cpu / count * 1e6, "memory": peak_mebibytes()}))


@contextlib.contextmanager
def servers(kind):
    # Imported here, so that a worker's memory holds only its own client.
    from tests.support.postgres import ScratchDatabase, shared_server
    from tests.transports import rigs
    from tests.transports.kafka_cluster import BuiltInCluster

    with contextlib.ExitStack() as stack:
        database = stack.enter_context(contextlib.closing(ScratchDatabase(stack.enter_context(shared_server()))))
        if kind == "kafka":
            address = os.environ.get("RELAYER_TEST_KAFKA_SERVERS")
            cluster = None if address else stack.enter_context(BuiltInCluster())
            rig = stack.enter_context(rigs.KafkaRig(address or cluster.servers, cluster))
            name = rig.name("backlog", partitions=16)  # The built-in cluster keeps only 5 MB of each.
        else:
            if not (address := os.environ.get(variable := f"RELAYER_TEST_{kind.upper()}_URL")):
                raise click.UsageError(f"Set {variable}, or leave {kind} out with --broker.")
            rig = stack.enter_context({"rabbitmq": rigs.RabbitRig, "nats": rigs.NatsRig}[kind](address))
            name = rig.name("backlog")
        queue = rig.broker().queue(name)
        rigs.run(queue.broker.declare(queue))
        yield database.url, kind, rig.url, name


def measure(kind, count):
    with servers(kind) as place:
        app = build("publish", *place)
        app.create_tables()
        for first in range(0, count, 1000):
            with Session(app.engine) as session, session.begin():
                for number in range(first, min(first + 1000, count)):
                    app.send(session, Happened(number))
        app.close()
        for role in ("publish", "consume"):
            code = f"from tests.benchmarks.transports import work; work(*{(role, count, *place)!r})"
            child = subprocess.run([sys.executable, "-"], input=code, text=True, stdout=subprocess.PIPE, check=True)
            yield role, json.loads(child.stdout)


@click.command(help=__doc__)
@click.option("--broker", "kinds", type=click.Choice(BROKERS), multiple=True, default=list(BROKERS))
@click.option("--backlog", "counts", type=click.IntRange(min=1), multiple=True, default=[10_000, 100_000])
def main(kinds, counts):
    click.echo("| Broker | Worker | Backlog | Messages/s | CPU µs a message | Peak MiB |\n|---|---|--:|--:|--:|--:|")
    grown = []
    for kind in kinds:
        smallest = {}
        for count in sorted(counts):
            for role, got in measure(kind, count):
                figures = f"{count:,} | {got['rate']:,.0f} | {got['cpu']:.0f} | {got['memory']:.0f}"
                click.echo(f"| {BROKERS[kind]} | {role} | {figures} |")
                if got["memory"] > smallest.setdefault(role, got["memory"]) * MOST_GROWTH:
                    grown.append(f"{kind} ({role})")
    if grown:
        raise click.ClickException(f"Memory grew with the backlog: {', '.join(grown)}")


if __name__ == "__main__":
    main()
