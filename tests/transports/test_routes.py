"""Publishing through the outbox. What is the same on every broker is tested on NATS, which starts quickest."""

import contextvars
import json
import threading
from contextlib import closing
from datetime import timedelta

import pytest
from cryptography.fernet import Fernet
from sqlalchemy.orm import Session

from relayer_sagas import ConfigurationError, Envelope, EnvelopeHook, HookFailure, Relayer, Saga
from relayer_sagas.operations import Operations
from relayer_sagas.transports import read_cloudevent
from relayer_sagas.transports.nats import Nats
from tests.flows import travel
from tests.support.apps import SyncApp
from tests.support.processes import wait_until
from tests.transports.apps import Cancel, Reserve
from tests.transports.links import declared, reading, stays_quiet, take
from tests.transports.rigs import run


def published(queue, count, *, and_no_more=False):
    async def read():
        async with reading(queue) as subscription:
            arrivals = await take(subscription, count)
            assert not and_no_more or await stays_quiet(subscription, 0.2)
        return [read_cloudevent(arrival.message) for arrival in arrivals]

    return [(envelope.type.removeprefix("stock."), json.loads(envelope.body)["order_id"]) for envelope in run(read())]


def routed(drive, queue, app=None, **options):
    app = app or drive.app()
    app.route(Reserve | Cancel, queue.broker.topic(queue.name), **options)
    return app


class Recorder(EnvelopeHook):
    current = contextvars.ContextVar("current", default=None)

    def __init__(self, calls, name="", fail_in=None):
        self.calls, self.name, self.fail_in = calls, name, fail_in

    def note(self, phase, ctx):
        assert ctx is None
        self.calls.append(f"{self.name} {phase} {self.current.get()}".strip())
        if phase == self.fail_in:
            raise RuntimeError(f"{phase} broke")

    def before_dispatch(self, envelope, ctx):
        self.note("before", ctx)

    def prepare_scope(self, envelope, ctx):
        self.current.set(envelope.id)
        self.note("prepare", ctx)

    def after_dispatch(self, envelope, ctx):
        self.note("after", ctx)

    def abandon_scope(self, envelope, ctx):
        self.note("abandon", ctx)


def test_run_until_idle_publishes_in_order_for_each_key(drive, rig):
    queue = run(declared(rig))
    app = routed(drive, queue)
    drive.send(app, *[kind(order) for order in range(3) for kind in (Reserve, Cancel, Reserve)])
    assert drive.call(app.run_until_idle()) == 9
    assert drive.outbox() == []
    seen = published(queue, 9)
    for order in range(3):
        assert [kind for kind, key in seen if key == order] == ["reserve", "cancel", "reserve"]


def test_a_body_that_is_stored_encrypted_is_published_in_clear(drive, nats):
    queue, key = run(declared(nats)), Fernet.generate_key()
    app = routed(drive, queue, drive.app(encryption_keys=[key]))
    drive.send(app, Reserve(7))
    assert [b"order_id" in body for body in drive.outbox("body")] == [False]
    drive.call(app.run_until_idle())
    assert published(queue, 1) == [("reserve", 7)]


def test_the_kafka_key_is_the_sagas_key(drive_server, kafka):
    queue = run(declared(kafka))
    app = routed(drive_server, queue)
    drive_server.send(app, Reserve(7))
    drive_server.call(app.run_until_idle())

    async def key():
        async with reading(queue) as subscription:
            return (await subscription.receive()).message.key

    assert run(key()) == "7"


def test_a_failed_publish_holds_its_own_key_and_no_other_with_two_workers(drive, nats):
    queue, allowed = run(declared(nats)), threading.Event()

    class RefuseTheFirst(EnvelopeHook):
        def before_dispatch(self, envelope, ctx):
            if b"first" in envelope.body and not allowed.is_set():
                raise ConnectionError

    one, other = (routed(drive, queue, hooks=[RefuseTheFirst()]) for _ in range(2))
    drive.send(one, Reserve(1, "first"), Cancel(1), Reserve(2), Cancel(2))
    with drive.working(one), drive.working(other):
        assert published(queue, 2, and_no_more=True) == [("reserve", 2), ("cancel", 2)]
        allowed.set()
        assert published(queue, 2, and_no_more=True) == [("reserve", 1), ("cancel", 1)]


def test_a_refused_message_alone_is_retried_and_dead_lettered(drive, nats):
    queue = run(declared(nats))
    app = routed(drive, queue)
    drive.send(app, Reserve(-1, "x" * 2**20), Cancel(-1), *map(Reserve, range(100)))
    for _ in range(6):
        drive.call(app.run_until_idle())
        drive.skip_the_wait()
    [letter] = drive.dead_letters(app)
    assert (letter.consumer, letter.attempts) == (f"route:nats:{queue.name}", 6)
    assert "max_payload" in letter.error
    assert sorted(published(queue, 100, and_no_more=True)) == [("reserve", order) for order in range(100)]
    drive.call(app.dead_letters.discard(letter.id))
    drive.call(app.run_until_idle())
    assert published(queue, 1) == [("cancel", -1)]


def test_an_unroutable_message_stays_until_a_queue_is_bound(drive_server, rabbitmq):
    drive, queue = drive_server, rabbitmq.broker().queue(rabbitmq.name("orders"))
    app = routed(drive, queue)
    drive.send(app, Reserve(1))
    drive.call(app.run_until_idle())
    assert "No queue is bound" in drive.outbox("last_error")[0]
    run(declared(rabbitmq))
    drive.skip_the_wait()
    drive.call(app.run_until_idle())
    assert published(queue, 1) == [("reserve", 1)]


def test_run_until_idle_ends_in_an_outage_and_spends_nothing(drive, nats):
    queue = run(declared(nats, nats.fragile_broker()))
    app = routed(drive, queue)
    drive.send(app, *map(Reserve, range(200)))
    with nats.outage():
        assert drive.call(app.run_until_idle()) == 0
    assert drive.outbox() == [0] * 200
    assert drive.call(app.run_until_idle()) == 200


def test_a_worker_outlasts_an_outage_and_serves_its_consumers_meanwhile(drive, fragile_rig, caplog):
    queue = run(declared(fragile_rig, fragile_rig.fragile_broker()))
    app, handled = routed(drive, queue), []

    def audit(command: Cancel, ctx):
        handled.append(command)

    app.consumer("audit").handler(audit).build()
    with drive.working(app):
        with fragile_rig.outage():
            drive.send(app, Reserve(1))
            wait_until(lambda: "keeps trying" in caplog.text)
            drive.send(app, Cancel(1))
            wait_until(lambda: handled and len(drive.outbox()) == 2)
            assert drive.outbox() == [0, 0]
        wait_until(lambda: not drive.outbox())
    assert drive.dead_letters(app) == []
    assert published(queue, 2) == [("reserve", 1), ("cancel", 1)]


def test_a_slow_publish_is_not_repeated_when_its_lease_ends(drive_server, nats):
    drive, queue, entered, go_on = drive_server, run(declared(nats)), threading.Event(), threading.Event()

    class Slow(EnvelopeHook):
        def after_dispatch(self, envelope, ctx):
            entered.set()
            go_on.wait(20)

    app = Relayer(drive.url)
    routed(drive, queue, app, hooks=[Slow()])
    other = routed(drive, queue)
    drive.send(other, Reserve(1))
    with app.worker(lease=timedelta(milliseconds=200)):
        assert entered.wait(20)
        wait_until(lambda: drive.outbox("claimed_until < now()") == [True])
        assert drive.call(other.run_until_idle()) == 0
        go_on.set()
    app.close()
    assert published(queue, 1, and_no_more=True) == [("reserve", 1)]
    assert drive.outbox() == []


def test_hooks_wrap_each_publish_in_a_scope_of_its_own(drive, nats):
    calls = []
    app = routed(drive, run(declared(nats)), hooks=[Recorder(calls, "a"), Recorder(calls, "b")])
    for name in "12":
        drive.send(app, Reserve(1), id=name)
    drive.call(app.run_until_idle())
    phases = ["a before None", "b before None", "a prepare {}", "b prepare {}", "a after {}", "b after {}"]
    assert calls == [phase.format(name) for name in "12" for phase in phases]


@pytest.mark.parametrize("phase", ["before", "prepare"])
def test_a_hook_that_fails_early_stops_the_publish_and_spends_an_attempt(drive_server, nats, phase):
    drive, calls, queue = drive_server, [], run(declared(nats))
    app = routed(drive, queue, hooks=[Recorder(calls, "a", fail_in=phase), Recorder(calls, "b")])
    drive.send(app, Reserve(1))
    assert drive.outbox() == [0]
    attempts = drive.call(app.run_until_idle())
    assert attempts >= 1
    assert drive.outbox() == [attempts]
    assert [call.rpartition(" ")[0] for call in calls[-2:]] == ["a abandon", "b abandon"]
    assert published(queue, 0, and_no_more=True) == []


@pytest.mark.parametrize(
    ("options", "last_calls", "dead"),
    [
        ({}, ["a after 1", "b after 1"], 0),
        ({"on_hook_failure": HookFailure.DEAD_LETTER}, ["a after 1", "a abandon 1", "b abandon 1"], 1),
    ],
    ids=["complete", "dead_letter"],
)
def test_a_failed_after_hook_never_publishes_again(drive, nats, options, last_calls, dead):
    calls, queue = [], run(declared(nats))
    app = routed(drive, queue, hooks=[Recorder(calls, "a", fail_in="after"), Recorder(calls, "b")], **options)
    drive.send(app, Reserve(1), id="1")
    assert drive.call(app.run_until_idle()) == 1
    assert calls[4:] == last_calls
    assert drive.outbox() == []
    assert ["after broke" in letter.error for letter in drive.dead_letters(app)] == [True] * dead
    assert published(queue, 1, and_no_more=True) == [("reserve", 1)]


def test_a_hook_that_kills_its_process_is_dead_lettered(postgres_url, nats, processes, tmp_path):
    queue = run(declared(nats))
    (tmp_path / "deadly.py").write_text(f"""
import os
from relayer_sagas import EnvelopeHook, Relayer
from relayer_sagas.transports.nats import Nats
from tests.transports.apps import Reserve

class Deadly(EnvelopeHook):
    def before_dispatch(self, envelope, ctx):
        os._exit(9)

app = Relayer({postgres_url!r})
app.route(Reserve, Nats({nats.url!r}).topic({queue.name!r}), hooks=[Deadly()])
""")
    app = Relayer(postgres_url)
    app.create_tables()
    app.route(Reserve, queue.broker.topic(queue.name))
    with Session(app.engine) as session, session.begin():
        app.send(session, Reserve(1))
    codes = []
    for _ in range(5):
        codes.append(processes.python("-c", "import deadly; deadly.app.run_until_idle()").wait())
        with app.engine.begin() as connection:
            connection.exec_driver_sql("UPDATE relayer_outbox SET claimed_until = now()")
    assert codes == [9, 9, 9, 9, 0]
    assert "3 times" in app.dead_letters.find()[0].error
    app.close()


def test_a_mistaken_route_is_refused_with_its_fix():
    app, broker = Relayer("sqlite://"), Nats("nats://127.0.0.1:1")
    app.route(Reserve, broker.topic("stock"))
    for arguments, options, fix in [
        ((Cancel, "stock"), {}, r"broker\.topic"),
        ((Cancel, broker.queue("stock")), {}, r"broker\.topic"),
        ((Reserve, broker.topic("stock")), {}, "already routed"),
        ((Cancel, Nats("nats://127.0.0.1:2").topic("stock")), {}, "another broker"),
        ((Cancel, broker.topic("stock")), {"hooks": EnvelopeHook()}, r"hooks=\["),
        ((Cancel, broker.topic("stock")), {"on_hook_failure": "ignore"}, "HookFailure"),
    ]:
        with pytest.raises(ConfigurationError, match=fix):
            app.route(*arguments, **options)


def test_a_withdrawn_command_is_not_published_even_if_it_was_claimed(url, nats):
    class Ordering(Saga[travel.Trip, travel.Requested]):
        def create(self, message, ctx):
            return travel.Trip(id=message.trip_id)

        def transition(self, trip, message, ctx):
            ctx.send(Reserve(trip.id), cancel_on_reject=True)
            ctx.send(Cancel(trip.id))

    queue, outbox = run(declared(nats)), travel.TABLES.outbox
    with closing(SyncApp(url)) as app:
        routed(None, queue, app)
        trips = app.consumer("trips").saga(Ordering()).build()
        app.create(travel.Base.metadata)
        for key in (1, 2, 3):
            trips.deliver(Envelope.of(travel.Requested(key)))
        is_claimed = (outbox.c.key == "2", outbox.c.type == "stock.reserve")
        app.execute(outbox.update().where(*is_claimed).values(claim=1, claimed_until=outbox.c.created_at))
        for key in (1, 2):
            app.sagas.reject(travel.Trip, key, "cancelled")
        app.run_until_idle()
        assert [travel.story(app, key).count("withdrawal stock.reserve discarded") for key in (1, 2, 3)] == [1, 1, 0]
    seen = published(queue, 4, and_no_more=True)
    assert sorted(seen) == [("cancel", 1), ("cancel", 2), ("cancel", 3), ("reserve", 3)]


def test_a_paused_route_publishes_nothing_even_of_what_was_claimed(url, nats):
    class Pausing(EnvelopeHook):
        def before_dispatch(self, envelope, ctx):
            if json.loads(envelope.body)["order_id"] == 10:
                operations.pause(name)

    queue = run(declared(nats))
    with closing(SyncApp(url)) as app:
        operations, name = Operations(app), f"route:nats:{queue.name}"
        routed(None, queue, app, hooks=[Pausing()]).create_tables()
        app.post(*map(Reserve, range(20)))
        assert (app.run_until_idle(), app.scalars("SELECT claim FROM relayer_outbox")) == (11, [None] * 9)
        operations.resume(name)
        assert app.run_until_idle() == 9
    assert len(published(queue, 20, and_no_more=True)) == 20
