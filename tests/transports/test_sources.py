"""Feeding consumers from brokers. What is the same on every broker is tested on NATS, which starts quickest."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from relayer_sagas import ConfigurationError, Envelope, Outcome, Relayer
from relayer_sagas.storage.queue import outbox
from relayer_sagas.storage.records import QueuedMessage
from relayer_sagas.storage.slot import ConnectionSlot
from relayer_sagas.transports.nats import Nats
from tests.support.internals import database_of
from tests.support.processes import wait_until
from tests.support.proxy import Proxy
from tests.transports.apps import Cancel, Reserve
from tests.transports.links import declared, publish, publishing, reading, stays_quiet, take
from tests.transports.rigs import run


def collecting(drive, queue, app=None):
    """An application, what it has handled, and its consumer's builder."""
    app, handled = app or drive.app(), []
    return app, handled, drive.consumer(app, queue, lambda command, ctx: handled.append(command))


def is_empty(queue):
    async def look():
        async with reading(queue) as subscription:
            return await stays_quiet(subscription)

    return run(look())


def test_a_worker_declares_its_queue_first_and_applies_each_message_once(drive, rig):
    queue, settled = rig.broker().queue(rig.name("warehouse"), topics=[rig.name("stock")]), []
    app, handled, consumer = collecting(drive, queue)
    consumer.settle(lambda envelope, outcome: settled.append(outcome)).build()
    app.route(Reserve, queue.broker.topic(queue.topics[0]))
    for name in ("once", "twice", "twice"):
        drive.send(app, Reserve(1, name), id=name)
    with drive.working(app):
        wait_until(lambda: len(settled) == 3)
    assert sorted(command.note for command in handled) == ["once", "twice"]
    assert sorted(settled) == sorted([Outcome.APPLIED, Outcome.APPLIED, Outcome.DUPLICATE])


def test_successive_workers_acknowledge_what_they_took_and_leave_no_thread(drive, nats):
    queue = run(declared(nats))
    app, handled, consumer = collecting(drive, queue)
    consumer.build()
    for count in (1, 2):
        with drive.working(app):
            run(publish(queue, [Envelope.of(Reserve(count))]))
            wait_until(lambda count=count: len(handled) == count)
        assert is_empty(queue)
    wait_until(
        lambda: not [each for each in threading.enumerate() if each.name in ("relayer-broker", "relayer-source")]
    )


def test_garbage_is_dead_lettered_with_its_bytes_and_blocks_nothing(drive_server, rig):
    drive, queue = drive_server, run(declared(rig))
    app, handled, consumer = collecting(drive, queue, drive.app(max_body_size=1000))
    consumer.build()

    def event(name, **more):
        return {f"{rig.prefix}id": name, f"{rig.prefix}type": "stock.reserve"} | more

    garbage = {
        b"\xff\0 not even text": ({"note": "kept"}, "no id and no type"),
        b'{"order_id": 1}': ({f"{rig.prefix}type": "stock.reserve"}, "no id"),
        b'{"order_id": "seven"}': (event("bad"), "order_id"),
        b" " * 1001: (event("large"), "over the limit"),
    }
    for body, (headers, _) in garbage.items():
        rig.send(queue.name, body, headers)
    foreign = {name.upper(): value for name, value in event("good").items()}
    rig.send(queue.name, b'{"extra": [1], "order_id": 7}', foreign, "application/json; charset=utf-8")
    with drive.working(app):
        wait_until(lambda: handled and len(drive.dead_letters(app)) == len(garbage))
    assert handled == [Reserve(7)]
    letters = {letter.envelope.body: letter for letter in drive.dead_letters(app)}
    for body, (_, reason) in garbage.items():
        assert reason in letters[body].error
    assert letters[b"\xff\0 not even text"].envelope.headers == {"note": "kept"}


def test_a_decode_function_reads_plain_json_and_its_failures_are_dead_letters(drive, nats):
    def decode(raw):
        event = json.loads(raw.body)
        return event and Envelope.of(Reserve(event["order"]), id=event["event_id"])

    queue = run(declared(nats, decode=decode))
    app, handled, consumer = collecting(drive, queue)
    consumer.build()
    for body in (b"{}", b"{}", b'{"order": 1}', *[b'{"event_id": "a", "order": 7}'] * 2):
        nats.send(queue.name, body)
    with drive.working(app):
        wait_until(lambda: handled and len(drive.dead_letters(app)) == 3)
    assert handled == [Reserve(7)]
    errors = [letter.error.splitlines()[0] for letter in drive.dead_letters(app)]
    assert ["not an Envelope" in error for error in errors] == [True, True, False]
    assert errors[2] == "KeyError: 'event_id'"


def test_a_database_outage_pauses_the_source_and_acknowledges_nothing(drive_server, rabbitmq, caplog):
    drive, raw = drive_server, []

    def decode(message):
        raw.append(message)
        return Envelope.of(Reserve(int(message.header("ce-id"))), id=message.header("ce-id"))

    queue = run(declared(rabbitmq, decode=decode, prefetch=4))
    with Proxy(drive.url) as database:
        app, handled, consumer = collecting(drive, queue, drive.app(database.url))
        consumer.build()
        with drive.working(app):
            database.refuse()
            database.cut()
            run(publish(queue, [Envelope.of(Reserve(0), id=str(order)) for order in range(30)]))
            wait_until(lambda: "is paused" in caplog.text)
            assert 1 <= len(raw) <= 4
            database.accept()
            wait_until(lambda: len(handled) == 30)
    assert [message.header("x-delivery-count") or "0" for message in raw] == ["0"] * 30
    assert drive.dead_letters(drive.app()) == []


def test_a_worker_that_stops_in_a_database_outage_leaves_the_message_with_the_broker(drive_server, rig, caplog):
    drive, queue = drive_server, run(declared(rig))
    with Proxy(drive.url) as database:
        app, handled, consumer = collecting(drive, queue, drive.app(database.url))
        consumer.build()
        with drive.working(app):
            database.refuse()
            database.cut()
            run(publish(queue, [Envelope.of(Reserve(1))]))
            wait_until(lambda: "is paused" in caplog.text)
        database.accept()
        with drive.working(app):
            wait_until(lambda: handled)


def test_a_worker_starts_in_a_broker_outage_and_outlasts_another(drive_server, fragile_rig):
    drive, queue = drive_server, run(declared(fragile_rig, fragile_rig.fragile_broker()))
    app, handled, consumer = collecting(drive, queue)
    consumer.build()
    outage = fragile_rig.outage()
    outage.__enter__()
    with drive.working(app):
        outage.__exit__(None, None, None)
        for count in (1, 2):
            run(publish(fragile_rig.broker().queue(queue.name), [Envelope.of(Reserve(count))]))
            wait_until(lambda count=count: len(handled) == count)
            with fragile_rig.outage():
                pass
    assert handled == [Reserve(1), Reserve(2)]


def test_a_repeat_of_a_message_that_is_being_handled_holds_nothing_up(drive_server, nats):
    drive, queue, started, go_on = drive_server, run(declared(nats)), [], threading.Event()
    app, slow = drive.app(), Envelope.of(Reserve(1))

    def handle(command, ctx):
        started.append(command.order_id)
        assert command.order_id != 1 or go_on.wait(30)

    drive.consumer(app, queue, handle).build()
    with drive.working(app):
        run(publish(queue, [slow]))
        wait_until(lambda: started)
        run(publish(queue, [slow, Envelope.of(Reserve(2))]))
        wait_until(lambda: len(started) == 2, timeout=8)
        go_on.set()
    assert started == [1, 2]


def test_two_workers_that_store_one_message_at_once_keep_one_copy(postgres_url):
    app = Relayer(postgres_url)
    app.create_tables()
    first, shared, last = (Envelope.of(Reserve(order)) for order in range(3))
    with (
        ConnectionSlot(database_of(app)) as one,
        ConnectionSlot(database_of(app)) as other,
        ThreadPoolExecutor(1) as pool,
    ):
        with one.transaction() as connection:
            row, now = QueuedMessage(shared, "warehouse"), database_of(app).now(connection)
            outbox.store(database_of(app).tables, connection, row, database_of(app).dialect.cipher, now, None)
            database_of(app).dialect.reserve_identity(connection, row, now)
            rows = [QueuedMessage(envelope, "warehouse") for envelope in (first, shared, last, first)]
            duplicates = pool.submit(database_of(app).dialect.store_arrivals, other, rows)
            blocked = "SELECT count(*) FROM pg_locks WHERE pg_backend_pid() = ANY (pg_blocking_pids(pid))"
            wait_until(lambda: connection.exec_driver_sql(blocked).scalar())
        assert set(duplicates.result()) == {rows[1], rows[3]}
        with one.transaction() as connection:
            stored = (
                "SELECT o.message_id, i.message_id FROM relayer_outbox o LEFT JOIN relayer_inbox i ON pending = seq"
            )
            pairs = connection.exec_driver_sql(f"{stored} ORDER BY seq").all()
    app.close()
    assert pairs == [(envelope.id, envelope.id) for envelope in (shared, first, last)]


def test_a_backlog_stays_with_the_broker_while_handlers_are_busy(drive_server, nats):
    drive, queue, go_on = drive_server, run(declared(nats)), threading.Event()
    app = drive.app()
    drive.consumer(app, queue, lambda command, ctx: go_on.wait(30)).build()
    run(publish(queue, [Envelope.of(Reserve(order)) for order in range(900)]))

    async def take_the_rest():
        async with reading(queue) as subscription:
            await take(subscription, 200)

    with drive.working(app, concurrency=1):
        wait_until(lambda: len(drive.outbox()) >= 384)
        assert not threading.Event().wait(1)  # Time to overshoot.
        run(take_the_rest())
        assert len(drive.outbox()) < 512 + queue.prefetch
        go_on.set()


def test_an_ordered_consumer_keeps_order_across_two_workers_and_a_retry(drive_server, rig):
    drive, queue, handled = drive_server, rig.broker().queue(rig.name("stock"), prefetch=4), []

    def handle(command, ctx):
        if command.note == "2" and ctx.attempt == 1:
            raise ConnectionError
        handled.append((command.order_id, int(command.note)))

    one, other = drive.app(), drive.app()
    for app in (one, other):
        drive.consumer(app, queue, handle).ordered().build()

    async def send():
        async with publishing(queue.broker, queue.name) as publisher:
            for step in range(8):
                for order in range(3):
                    await publisher.publish(Envelope.of(Reserve(order, str(step))), str(order))

    with drive.working(one), drive.working(other):
        run(send())
        wait_until(lambda: len(handled) == 24)
    assert [[step for key, step in handled if key == order] for order in range(3)] == [list(range(8))] * 3


def test_a_handler_that_hangs_meets_its_time_limit(drive_server, nats):
    drive, queue, go_on = drive_server, run(declared(nats)), threading.Event()
    app = drive.app()
    consumer = drive.consumer(app, queue, lambda command, ctx: go_on.wait(30))
    consumer.time_limit(timedelta(milliseconds=300)).retry(delays=[]).build()
    run(publish(queue, [Envelope.of(Cancel(1))]))
    with drive.working(app):
        [letter] = wait_until(lambda: drive.dead_letters(app))
        go_on.set()
    assert "time limit" in letter.error


def test_run_until_idle_declares_the_queue_and_takes_nothing_from_it(drive_server, rabbitmq):
    drive, queue = drive_server, rabbitmq.broker().queue(rabbitmq.name("stock"))
    app, handled, consumer = collecting(drive, queue)
    consumer.build()
    app.route(Reserve, queue.broker.topic(queue.name))
    drive.send(app, Reserve(1))
    assert drive.call(app.run_until_idle()) == 1
    assert (handled, drive.outbox(), is_empty(queue)) == ([], [], False)


def test_a_queue_that_cannot_keep_order_stops_the_worker_at_start_up(drive_server, rabbitmq):
    app, _, consumer = collecting(drive_server, run(declared(rabbitmq)))
    consumer.ordered().build()
    with pytest.raises(ConfigurationError, match="single-active-consumer"), drive_server.working(app):
        pass


def test_a_mistaken_source_is_refused_with_its_fix():
    app, broker = Relayer("sqlite://"), Nats("nats://127.0.0.1:1")

    def handle(command: Reserve, ctx): ...

    with pytest.raises(ConfigurationError, match=r"broker\.queue"):
        app.consumer("a").handler(handle).source(broker.topic("stock")).build()
    app.consumer("b").handler(handle).source(broker.queue("stock")).build()
    with pytest.raises(ConfigurationError, match="a queue of its own"):
        app.consumer("c").handler(handle).source(broker.queue("stock")).build()
