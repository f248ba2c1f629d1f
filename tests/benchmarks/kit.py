"""The test kit's speed: python -m tests.benchmarks.kit. Exits with 1 if a target is missed in CPU time."""

import statistics
import sys
from datetime import timedelta
from time import perf_counter, process_time

from examples.checkout.messages import ChargeCard, OrderPlaced, ReleaseStock
from examples.checkout.models import CheckoutState, Order, Product
from examples.checkout.shop import create_app
from relayer_sagas.testing import Harness, explore
from tests.testing import trips

HARNESS_TARGET, EXPLORE_TARGET = 0.05, 10.0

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


def three_parallel_steps():
    app = trips.travel_agency("flight", "hotel", "car")
    report = explore(app, start=[trips.Requested(1)], check=trips.all_or_nothing, replies=trips.REPLIES)
    assert report.ok and report.exhaustive, report
    print(report)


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
    measure("first harness test of a process", harness_test, 1)
    harness = measure("harness test", harness_test, 21)
    exploring = measure("three parallel steps", three_parallel_steps, 1)
    return harness > HARNESS_TARGET or exploring > EXPLORE_TARGET


if __name__ == "__main__":
    sys.exit(main())
