"""The test kit's speed: python -m tests.benchmarks.kit. Exits with 1 if a target is missed in CPU time."""

import argparse
import json
import statistics
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from time import perf_counter, process_time

from examples.checkout.messages import ChargeCard, OrderPlaced, ReleaseStock
from examples.checkout.models import CheckoutState, Order, Product
from examples.checkout.shop import create_app
from relayer_sagas.testing import Harness
from tests.benchmarks.__main__ import importing

HARNESS_TARGET, SPEED_UP_TARGET, MEBIBYTES_TARGET = 0.05, 6, 950

shop = create_app("sqlite://")


def harness_test():
    with Harness(shop) as h:
        with h.session() as session:
            session.add(Product(sku="mug", cents=850, received=1, available=1))
            session.flush()
            session.add(Order(id=7, sku="mug", quantity=1, cents=850, card="good"))
        h.stub(ChargeCard)
        h.send(OrderPlaced(order_id=7))
        h.advance(timedelta(minutes=15))
        assert h.state(CheckoutState, 7).saga_status == "rejected"
        assert len(h.sent(ReleaseStock)) == 1


def explored(checkout, bookings):
    with importing(checkout) as folder:
        line = [sys.executable, "-m", "tests.benchmarks.exploring", str(bookings)]
        found = json.loads(subprocess.check_output(line, cwd=folder))
    print(f"{bookings} parallel bookings in {checkout}: {found}", flush=True)
    return found


def measure(name, function, rounds):
    times = []
    for _ in range(rounds):
        wall, cpu = perf_counter(), process_time()
        function()
        times.append((perf_counter() - wall, process_time() - cpu))
    wall, cpu = map(statistics.median, zip(*times, strict=True))
    print(f"{name}: {cpu * 1000:,.0f} ms of CPU, {wall * 1000:,.0f} ms in all (median of {rounds})")
    return cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="PATH", help="a checkout of the first release")
    against, here = parser.parse_args().against, Path(__file__).parents[2]
    measure("first harness test of a process", harness_test, 1)
    met = [measure("harness test", harness_test, 21) <= HARNESS_TARGET]
    _, four, five = (explored(here, bookings) for bookings in (3, 4, 5))
    met.append(five["peak_mb"] < MEBIBYTES_TARGET)
    if against:
        before = explored(against, 4)["cpu_seconds"]
        print(f"Four are {before / four['cpu_seconds']:.1f} times as fast.", end=" ")
        print(f"Five take {five['cpu_seconds'] / before:.2f} of the time that four did.")
        met += [before >= SPEED_UP_TARGET * four["cpu_seconds"], five["cpu_seconds"] <= before]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
