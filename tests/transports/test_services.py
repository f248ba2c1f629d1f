"""examples/services, run as its README says, and then while its workers are killed and its connections cut.

RELAYER_TEST_SAGAS=2000 runs the second at full size.
"""

import contextlib
import itertools
import os
import random
import re
import time
from collections import defaultdict

import pytest

from tests.support.postgres import ScratchDatabase, connect
from tests.support.processes import ROOT, wait_until
from tests.support.proxy import Proxy

SAGAS = int(os.environ.get("RELAYER_TEST_SAGAS", "150"))
FAULTS = max(6, SAGAS // 50)


@pytest.fixture(params=["rabbitmq", "nats"])
def broker(request):
    rig = request.getfixturevalue(request.param)
    for word in ("commands", "replies", "orders", "warehouse"):
        rig.name(word)
    return rig


def example(processes, env, *arguments):
    process = processes.python("-m", "examples.services", *arguments, env=env)
    assert process.wait(60) == 0, process.output
    return process.output


def test_the_example_ends_as_its_readme_says(broker, processes):
    [expected] = re.findall(r"```text\n(.*?)```", (ROOT / "examples/services/README.md").read_text(), re.DOTALL)
    env = {"BROKER_URL": broker.url, "BROKER_NAMESPACE": broker.tag}
    example(processes, env, "setup")
    workers = [processes.worker(f"examples.services.{name}:app", env=env) for name in ("orders", "warehouse")]
    example(processes, env, "place", "10")
    wait_until(lambda: example(processes, env, "show") == expected, timeout=60)
    assert [worker.terminate() for worker in workers] == [0, 0]


@pytest.mark.timeout(120 + SAGAS // 2)
def test_every_effect_happens_once_through_kills_and_cuts(broker, processes, direct_postgres_url, postgres_server):
    with contextlib.ExitStack() as stack:
        second = stack.enter_context(contextlib.closing(ScratchDatabase(postgres_server)))
        orders, warehouse = (stack.enter_context(connect(url)) for url in (direct_postgres_url, second.url))
        proxy = stack.enter_context(Proxy(broker.url))
        env = {"BROKER_URL": proxy.url, "BROKER_NAMESPACE": broker.tag}
        env |= {"ORDERS_DATABASE_URL": direct_postgres_url, "WAREHOUSE_DATABASE_URL": second.url}
        example(processes, env, "setup")
        example(processes, env, "place", str(SAGAS))

        def start(service):
            return processes.worker(f"examples.services.{service}:app", "--lease", "2", env=env)

        def count(database, table):
            return database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]

        def progress():
            return count(orders, "relayer_inbox") + count(warehouse, "relayer_inbox")

        def is_finished():
            # An arrival counts as progress once it is stored, so the outboxes are looked at after that.
            has_all_arrived = count(warehouse, "movements") >= 2 * SAGAS and progress() >= 5 * SAGAS
            return has_all_arrived and not count(orders, "relayer_outbox") + count(warehouse, "relayer_outbox")

        def logs():
            return "\n".join(["progress", *(worker.output[-1500:] for _, worker in workers)])

        workers = [(service, start(service)) for service in ("orders", "warehouse") * 2]
        victims, chance, kills, cuts = itertools.cycle(range(len(workers))), random.Random(SAGAS), 0, 0
        # Faults follow progress, not the clock, so that each finds messages in flight however fast the machine is.
        for fault in range(FAULTS):
            wait_until(lambda fault=fault: progress() > 4 * SAGAS * fault / FAULTS, timeout=90, what=logs)
            if fault % 3 == 2:
                wait_until(lambda: proxy.connections, what=logs)
                proxy.refuse()
                cuts += proxy.cut()
                time.sleep(chance.uniform(0, 0.5))
                proxy.accept()
            else:
                service, worker = workers[index := next(victims)]
                worker.wait_for_output("is serving", 60)
                assert worker.running, worker.output
                worker.kill()
                workers[index], kills = (service, start(service)), kills + 1
        wait_until(is_finished, timeout=90 + SAGAS // 5, interval=0.2, what=logs)
        for _, worker in workers:
            worker.wait_for_output("is serving", 60)
            assert worker.terminate() == 0, worker.output

        movements = defaultdict(list)
        for order, kind in warehouse.execute("SELECT order_id, kind FROM movements ORDER BY id"):
            movements[order].append(kind)
        numbers = range(1, SAGAS + 1)
        assert movements == {order: ["reserved", "shipped" if order % 5 else "released"] for order in numbers}
        statuses = dict(orders.execute("SELECT id, saga_status FROM fulfilments").fetchall())
        assert statuses == {order: "completed" if order % 5 else "rejected" for order in numbers}
        applied = (
            "SELECT count(*), count(DISTINCT (subject, type)) FROM relayer_history WHERE outcome IN ('applied', 'late')"
        )
        assert orders.execute(f"{applied} AND role = 'message'").fetchone() == (3 * SAGAS, 3 * SAGAS)
        assert [count(database, "relayer_dead_letters") for database in (orders, warehouse)] == [0, 0]
        assert cuts > 0
        print(f"{SAGAS} sagas, {kills} kills, {FAULTS // 3} outages that cut {cuts} connections")
