"""How a worker's threads are shared among consumers and sagas. Slow handlers here wait until the test lets one go."""

import threading
from datetime import timedelta

import pytest

from tests.delivery.shop import Counting, Order, Ping, Pong, Step, note, notes, open_shop, outbox
from tests.support.apps import Barrier, Event, blocking, sleep
from tests.support.processes import wait_until

POLL = timedelta(milliseconds=20)


class Gate:
    def __init__(self):
        self.entered = []
        self._passes = threading.Semaphore(0)

    def enter(self, name):
        self.entered.append(name)
        assert blocking(self._passes.acquire, True, 20)

    def let(self, count):
        self._passes.release(count)


@pytest.fixture
def gate():
    return Gate()


def slow_pings(app, gate, **options):
    def slow(ping: Ping, ctx):
        gate.enter(ping.text)

    return app.consumer("pings").handler(slow, **options)


def test_a_quick_consumer_gets_the_next_free_thread_and_keeps_it(server_app, gate):
    app = server_app
    open_shop(app, slow_pings(app, gate))
    app.post(*[Ping()] * 80)
    with app.worker(concurrency=4, poll_interval=POLL):
        wait_until(lambda: len(gate.entered) == 4)
        app.post(*[Pong()] * 101)
        gate.let(1)
        wait_until(lambda: len(notes(app)) == 101)
        assert len(gate.entered) <= 5  # the thread goes back to the slow ones once it has no quick one left
        gate.let(80)


def test_with_one_thread_consumers_get_equal_time_not_equal_turns(app):
    order = []

    def slow(ping: Ping, ctx):
        sleep(0.5)
        order.append("slow")

    def quick(step: Step, ctx):
        order.append("quick")
        if order.count("quick") == 5:
            worker.stop()

    app.consumer("pings").handler(slow).build()
    open_shop(app, app.consumer("steps").handler(quick))
    app.post(*[Ping()] * 20, *[Step(1)] * 5)
    (worker := app.worker(concurrency=1)).run()
    assert order.count("slow") <= 2


@pytest.mark.parametrize("size", [1, 8])
def test_other_sagas_run_past_a_long_queue_for_one(server_app, gate, size):
    app = server_app
    saga = Counting(lambda order, step, ctx: gate.enter("hot") if order.id == 0 else None)
    open_shop(app, app.consumer("orders").saga(saga).batch(size))
    app.post(*[Step(0)] * 1000, Step(1))
    with app.worker(concurrency=4, poll_interval=POLL) as worker:
        for key in (1, 2, 3):
            wait_until(lambda key=key: app.sagas.get(Order, key))
            app.post(Step(key + 1))
        assert gate.entered == ["hot"]
        worker.stop()
        gate.let(1000)


@pytest.mark.parametrize("busy", [1, 6])
def test_sagas_take_turns_when_those_with_long_queues_could_fill_every_thread(app, busy):
    ran = []

    def work(order, step, ctx):
        ran.append(order.id)
        worker.stop() if order.id == busy or len(ran) == 60 else sleep(0.06)

    open_shop(app, app.consumer("orders").saga(Counting(work)))
    app.post(*(Step(number % busy) for number in range(300)), Step(busy))
    (worker := app.worker(concurrency=1)).run()
    assert ran.index(busy) <= 2 * busy


def test_a_long_queue_for_one_saga_is_worked_off_with_no_poll(server_app):
    app, done = server_app, Event()
    open_shop(app, app.consumer("orders").saga(Counting(lambda order, step, ctx: order.count == 300 and done.set())))
    app.post(*[Step(0)] * 300)
    with app.worker(concurrency=4, poll_interval=timedelta(hours=1)):
        done.wait()


def test_outside_calls_of_a_batched_consumer_run_side_by_side(server_app):
    app, all_four = server_app, Barrier(4)

    def call(ping: Ping, ctx):
        all_four.wait()
        note(ping, ctx)

    open_shop(app, app.consumer("pings").handler(call, transaction=False).batch(128).retry([]))
    app.post(*[Ping()] * 8)
    with app.worker(concurrency=4):
        wait_until(lambda: len(notes(app)) == 8)


@pytest.mark.parametrize("transaction", [True, False])
def test_nothing_more_of_a_batch_starts_after_a_stop(app, gate, transaction):
    open_shop(app, slow_pings(app, gate, transaction=transaction).batch(128))
    app.post(*[Ping()] * 20)
    with app.worker(concurrency=1) as worker:
        wait_until(lambda: gate.entered)
        worker.stop()
        gate.let(20)
    assert len(gate.entered) == 1
    assert [(row.claim, row.attempts) for row in outbox(app)] == [(None, 0)] * (20 if transaction else 19)
