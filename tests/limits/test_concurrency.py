"""`.concurrency_limit`."""

import signal
import threading
from contextlib import closing
from datetime import timedelta

import pytest

from relayer_sagas import step
from tests.delivery.shop import expire_claims
from tests.flows import travel
from tests.limits.calls import Forward, attempts, calls, operate, provider
from tests.sagas.trips import Clock
from tests.support.apps import Barrier, SyncApp, blocking
from tests.support.processes import wait_until


class Gauge:
    """Those that enter wait for each other in groups of `size`, so the limit must be reached for any to leave."""

    def __init__(self, size):
        self.now = self.most = 0
        self._lock, self._together = threading.Lock(), Barrier(size)

    def __call__(self, *_):
        with self._lock:
            self.now += 1
            self.most = max(self.most, self.now)
        self._together.wait()
        with self._lock:
            self.now -= 1


def is_idle(app):
    return not app.scalars("SELECT 1 FROM relayer_outbox")


@pytest.mark.parametrize(("transaction", "batch"), [(True, 1), (True, 10), (False, 1)])
def test_two_workers_reach_the_limit_and_never_pass_it(server_apps, transaction, batch):
    one, other, gauge = server_apps(), server_apps(), Gauge(3)
    for app in (one, other):
        provider(app, lambda it: it.concurrency_limit(3).batch(batch).retry([]), gauge, transaction=transaction)
    one.post(*calls(*range(9)), *(Forward(str(number)) for number in range(6)))
    with one.worker(), other.worker():
        wait_until(lambda: is_idle(one))
    assert (gauge.most, one.dead_letters.find()) == (3, [])


def test_deliver_stores_what_must_wait_and_each_tenant_has_its_own_share(apps):
    one, other, outcomes = apps(), apps(), []

    def meanwhile(call, ctx):
        if call.name == "first":
            outcomes.extend(blocking(lambda each=each: second.deliver(each, tenant=each)) for each in "ab")

    def limited(consumer):
        return consumer.concurrency_limit(1, by="tenant")

    first, second = provider(one, limited, meanwhile, transaction=False), provider(other, limited, transaction=False)
    assert (first.deliver("first", tenant="a"), outcomes, attempts(one)) == ("applied", ["postponed", "applied"], {0})
    assert (one.run_until_idle(), first.started) == (1, ["first", "a"])


def test_a_delivery_that_outlasts_its_lease_in_a_transaction_keeps_its_share(server_apps):
    one, other, clock, outcomes = server_apps(), server_apps(), Clock(), []

    def slow(call, ctx):
        clock.now += timedelta(minutes=1)
        outcomes.append(blocking(second.deliver, "second"))

    first = provider(clock.drive(one), lambda it: it.concurrency_limit(1), slow)
    second = provider(clock.drive(other), lambda it: it.concurrency_limit(1))
    assert (first.deliver("first"), outcomes) == ("applied", ["postponed"])


def test_a_failed_attempt_gives_its_share_back(app):
    def fail(call, ctx):
        raise OSError

    made = provider(app, lambda it: it.concurrency_limit(1).retry([timedelta(days=1)]), fail)
    app.post(*calls(1, 2, 3))
    assert (app.run_until_idle(), made.started) == (3, list("123"))


DOOMED = """
import os, signal, sys
from datetime import timedelta
from relayer_sagas import Relayer
from tests.limits.calls import Provider
app = Relayer(sys.argv[1])
die = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
Provider(app, lambda it: it.concurrency_limit(1).rate_limit(3, timedelta(days=1)), die, transaction={})
app.run_until_idle()
"""


@pytest.mark.parametrize("transaction", [True, False])
def test_a_dead_workers_share_returns_with_its_lease_and_its_start_stays_counted(url, processes, transaction):
    with closing(SyncApp(url)) as app:
        made = provider(app, lambda it: it.concurrency_limit(1).rate_limit(3, timedelta(days=1)))
        app.post(*calls(1, 2, 3))
        assert processes.python("-c", DOOMED.format(transaction), url).wait() == -signal.SIGKILL
        app.execute("UPDATE relayer_outbox SET claimed_until = '2999-01-01 00:00:00.000000' WHERE claim IS NOT NULL")
        assert app.run_until_idle() == 0
        expire_claims(app)
        wait_until(lambda: app.run_until_idle() >= 0 and len(made.started) == 2)
        assert (made.started, app.run_until_idle()) == (["1", "2"], 0)


def test_a_steps_limit_leaves_the_other_steps_free(app):
    class Limited(travel.Booking):
        @step(transaction=False, concurrency_limit=2)
        def hotel(self, trip, ctx):
            hotels()

    flights, hotels = Gauge(4), Gauge(2)
    travel.serve(app, Limited(flight=flights), lambda it: it.retry([]))
    app.post(*map(travel.Requested, range(4)))
    with app.worker(concurrency=5):
        assert all(app.sagas.wait(travel.Trip, key).is_completed for key in range(4))
    assert (flights.most, hotels.most) == (4, 2)


def test_health_does_not_take_a_dead_workers_share_for_a_limit(app, clock):
    provider(app, lambda it: it.concurrency_limit(1))
    app.post(*calls(1, 2))
    outbox, held = travel.TABLES.outbox, {"claim": 1, "claimed_until": clock.now, "is_running": True}
    app.execute(outbox.update().where(outbox.c.seq == min(app.scalars("SELECT seq FROM relayer_outbox"))).values(held))
    verdicts = []
    for _ in range(2):
        clock.now += timedelta(minutes=3)
        verdicts.append(operate(app, "health", max_due_age=timedelta(minutes=1)).ok)
    assert verdicts == [True, False]
