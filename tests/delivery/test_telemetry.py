import asyncio
import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest
from opentelemetry import baggage, context, metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session
from sqlalchemy.orm.exc import StaleDataError

from relayer_sagas import AsyncRelayer, Envelope, Relayer, Saga, message
from relayer_sagas.delivery import telemetry
from relayer_sagas.storage.slot import ConnectionSlot
from relayer_sagas.worker.sampling import sample_queues
from tests.operations.shop import Charge, Event, Order, Shop
from tests.support.internals import database_of
from tests.support.processes import wait_until
from tests.transports.conftest import kafka, nats, nats_url, own_kafka, rabbitmq, rabbitmq_url  # noqa: F401
from tests.transports.links import declared
from tests.transports.rigs import run

TRACEPARENT = f"00-{0xABC:032x}-{1:016x}-01"


@message("first")
@dataclass
class First:
    n: int


@message("second")
@dataclass
class Second:
    n: int


class Sdk:
    def __init__(self):
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.tracers, self.meters = TracerProvider(), MeterProvider([self.reader])
        self.tracers.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = self.tracers.get_tracer("test").start_as_current_span

    def spans(self, name=""):
        return [span for span in self.exporter.get_finished_spans() if span.name.startswith(name)]

    def points(self, name, *by):
        data = self.reader.get_metrics_data()
        scopes = [scope for resource in (data.resource_metrics if data else ()) for scope in resource.scope_metrics]
        points = [p for scope in scopes for m in scope.metrics if m.name == name for p in m.data.data_points]
        names = ("messaging.destination.name", *by)
        return {tuple(map(p.attributes.get, names)): p.value if hasattr(p, "value") else p.count for p in points}


@pytest.fixture
def sdk(monkeypatch):
    """The real SDK. The API lets a process set its providers once, so they are put where its setters put them."""
    sdk = Sdk()
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", sdk.tracers)
    monkeypatch.setattr(metrics._internal, "_METER_PROVIDER", sdk.meters)
    monkeypatch.setattr(telemetry, "_samples", {})
    yield sdk
    sdk.tracers.shutdown()
    sdk.meters.shutdown()


@pytest.fixture
def app(sqlite_url):
    app = Relayer(sqlite_url)
    yield app
    app.close()


@pytest.fixture
def shop(url):
    shop = Shop(url)
    shop.app.create_tables()
    yield shop
    shop.app.close()


def send(app, message):
    with Session(app.engine) as session, session.begin():
        app.send(session, message)


def relay(message: First, ctx):
    ctx.send(Second(message.n))


def end(message: Second, ctx):
    pass


def test_nothing_is_imported_until_the_application_sets_a_provider_the_usual_way():
    program = """
import sys
from dataclasses import dataclass
from relayer_sagas import Envelope, Relayer, message
Ping = message("ping")(dataclass(type("Ping", (), {})))
def handle(ping: Ping, ctx): pass
app = Relayer("sqlite://")
pings = app.consumer("pings").handler(handle).build()
app.create_tables()
pings.deliver(Envelope.of(Ping()))
assert not [name for name in sys.modules if name.startswith("opentelemetry")]

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider, export
from opentelemetry.sdk.trace import TracerProvider, export as spans
trace.set_tracer_provider(tracers := TracerProvider())
tracers.add_span_processor(spans.SimpleSpanProcessor(spans.ConsoleSpanExporter()))
metrics.set_meter_provider(MeterProvider([reader := export.InMemoryMetricReader()]))
pings.deliver(Envelope.of(Ping()))
print(reader.get_metrics_data().to_json())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=90)

    assert "process pings" in result.stdout and "relayer.deliveries" in result.stdout, result.stderr


def test_one_trace_follows_a_saga_through_the_outbox_a_timer_and_its_compensation(sdk, app):
    class Checkout(Saga[Order, Event]):
        def create(self, message, ctx):
            return Order(id=message.id)

        def transition(self, order, message, ctx):
            if ctx.is_new:
                ctx.send(Second(1))
                ctx.set_timeout("payment", Event(order.id), after=timedelta(0))
            else:
                ctx.reject("overdue")

        def compensate(self, order, message, ctx):
            pass

    app.consumer("checkout").saga(Checkout()).build()
    app.consumer("end").handler(end).build()
    app.create_tables()
    with sdk.span("request") as request:
        send(app, Event(7))
    with sdk.span("worker"):
        app.run_until_idle()

    spans = sdk.spans("process")
    assert [span.context.trace_id for span in spans] == [request.context.trace_id] * 6
    start, timer, *undoing = sdk.spans("process checkout")
    assert (start.kind, start.parent.span_id) == (trace.SpanKind.CONSUMER, request.context.span_id)
    assert timer.parent.span_id == sdk.spans("process end")[0].parent.span_id == start.context.span_id
    assert (timer.attributes["relayer.timeout"], timer.attributes["relayer.saga.key"]) == ("payment", "7")
    assert [span.attributes["relayer.compensation"] for span in undoing] == [True] * 3


def test_each_message_of_a_batch_stays_in_its_own_trace(sdk, app):
    app.consumer("relay").handler(relay).batch(10).build()
    app.consumer("end").handler(end).build()
    app.create_tables()
    for n in range(4):
        with sdk.span("request"):
            send(app, First(n))
    app.run_until_idle()

    traces = [
        [span.context.trace_id for span in sdk.spans(name)] for name in ("request", "process relay", "process end")
    ]
    assert sorted(traces[0]) == sorted(traces[1]) == sorted(traces[2])
    assert any("messaging.batch.message_count" in span.attributes for span in sdk.spans("process relay"))


def test_an_async_handler_runs_in_its_span_with_the_senders_baggage(sdk, sqlite_url):
    app, seen = AsyncRelayer(sqlite_url), []

    async def handle(message: First, ctx):
        await asyncio.sleep(0)
        seen.append((trace.get_current_span().context.span_id, baggage.get_baggage("shop")))

    async def scenario():
        await app.create_tables()
        token = context.attach(baggage.set_baggage("shop", "north"))
        async with AsyncSession(app.engine) as session, session.begin():
            app.send(session, First(1))
        context.detach(token)
        await app.run_until_idle()
        await app.close()

    app.consumer("first").handler(handle).build()
    asyncio.run(scenario())

    assert seen == [(sdk.spans("process first")[0].context.span_id, "north")]


@pytest.mark.parametrize("name", ["rabbitmq", "nats"])
def test_a_trace_crosses_a_broker(request, sdk, app, name):
    rig = request.getfixturevalue(name)
    broker, topic = rig.broker(), rig.name("topic")
    app.route(Second, broker.topic(topic))
    app.consumer("end").handler(end).source(broker.queue(rig.name("queue"), topics=[topic])).build()
    app.create_tables()

    with app.worker():
        with sdk.span("request") as origin:
            send(app, Second(1))
        [received] = wait_until(lambda: sdk.spans("process end"))

    [published] = sdk.spans(f"send {topic}")
    assert received.parent.span_id == published.parent.span_id == origin.context.span_id
    assert published.attributes["messaging.system"] == name
    assert sdk.points("messaging.client.operation.duration") == {(topic,): 1}


@pytest.mark.parametrize("name", ["rabbitmq", "nats", "kafka"])
def test_another_producers_event_is_handled_in_its_trace_whatever_the_case_of_its_headers(request, sdk, app, name):
    rig, seen = request.getfixturevalue(name), []

    def handle(message: Second, ctx):
        seen.append(baggage.get_baggage("shop"))

    queue = run(declared(rig))
    app.consumer("end").handler(handle).source(queue).build()
    app.create_tables()
    event = {rig.prefix + key: text for key, text in {"id": "1", "type": "second", "dataversion": "1.0"}.items()}
    tracing = {"Traceparent": TRACEPARENT, "TraceState": "shop=1", "BAGGAGE": "shop=north"}
    rig.send(queue.name, b'{"n": 1}', event | tracing)
    with app.worker():
        [span] = wait_until(lambda: sdk.spans("process end"), timeout=10)

    assert (span.context.trace_id, span.context.trace_state.get("shop"), seen) == (0xABC, "1", ["north"])


def test_a_send_keeps_a_trace_that_was_given_in_another_case(sdk, app):
    app.consumer("end").handler(end).build()
    app.create_tables()
    with sdk.span("request"), Session(app.engine) as session, session.begin():
        app.send(session, Second(1), headers={"Traceparent": TRACEPARENT})
    app.run_until_idle()

    assert sdk.spans("process end")[0].context.trace_id == 0xABC


def test_only_what_was_offered_to_a_broker_counts_as_sent_and_a_failure_names_its_error(request, sdk, app):
    rig = request.getfixturevalue("nats")
    topic = rig.name("topic")
    app.route(Second, rig.broker(stream_options={"max_msgs": 1, "discard": "new"}).topic(topic))
    app.create_tables()
    for count in (1, 5):
        for n in range(count):
            send(app, Second(n))
        app.run_until_idle()

    for metric in ("messaging.client.sent.messages", "messaging.client.operation.duration"):
        points = sdk.points(metric, "messaging.system", "error.type")
        assert points.keys() == {(topic, "nats", None), (topic, "nats", "BrokerFullError")}
        assert points[topic, "nats", None] == 1 and points[topic, "nats", "BrokerFullError"] < 5


def test_outcomes_and_durations_are_counted_and_a_failure_marks_its_span(sdk, shop):
    shop.broken.add("provider")
    shop.run(Event(1, "charge"), Event(1, "postpone"))
    with sdk.span("webhook") as webhook:
        shop.checkout.deliver(Envelope.of(Event(2), headers={"traceparent": "nonsense"}))

    assert sdk.points("relayer.deliveries", "relayer.outcome", "error.type") == {
        ("checkout", "applied", None): 2,
        ("checkout", "postponed", None): 1,
        ("payments", "dead_lettered", "ConnectionError"): 1,
    }
    for metric in ("messaging.process.duration", "messaging.client.consumed.messages"):
        assert sdk.points(metric, "error.type") == {("checkout", None): 3, ("payments", "ConnectionError"): 1}
    [failed] = [span for span in sdk.spans() if not span.status.is_ok]
    assert (failed.name, failed.status.description) == ("process payments", "ConnectionError: provider is down")
    assert "refuse_if" in failed.events[0].attributes["exception.stacktrace"]
    assert sdk.spans("process")[-1].parent.span_id == webhook.context.span_id


def test_conflicts_are_counted(sdk, app):
    conflicts = [StaleDataError(), StaleDataError()]

    def handle(message: First, ctx):
        if conflicts:
            raise conflicts.pop()

    first = app.consumer("first").handler(handle).build()
    app.create_tables()
    first.deliver(Envelope.of(First(1)))

    assert sdk.points("relayer.conflicts") == {("first",): 2}


def test_a_worker_reports_the_depth_and_age_of_its_queues_until_the_figures_are_stale(sdk, shop, monkeypatch):
    shop.run(Event(1, "wait"), Event(2, "fail"))
    with shop.app.worker(consumers=["checkout"]):
        assert wait_until(lambda: sdk.points("relayer.dead_letters")) == {("checkout",): 1}

    shop.send(Charge(1), Charge(2), at=datetime.now(UTC) - timedelta(hours=1))
    with ConnectionSlot(database_of(shop.app)) as slot:
        sample_queues(slot, ["payments"])

    assert sdk.points("relayer.queue.depth") == {("checkout",): 0, ("payments",): 2}
    assert sdk.points("relayer.queue.oldest_age")["payments",] // 600 == 6
    monkeypatch.setattr(telemetry, "SAMPLE_SECONDS", 0)
    assert sdk.points("relayer.queue.depth") == {}
