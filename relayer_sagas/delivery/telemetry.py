"""Traces and metrics, through the OpenTelemetry API alone. Without an SDK they cost next to nothing."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import lru_cache, partial
from time import monotonic, perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery.failure.text import report, summary
from relayer_sagas.messages.steps import step_in
from relayer_sagas.storage.records import QueuedMessage, saga_id_parts

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.metrics import MeterProvider, Observation
    from opentelemetry.trace import Span, SpanKind, Tracer, TracerProvider

SAMPLE_SECONDS = 15.0

_NOTHING = nullcontext()
_TRACER_IN_ENVIRONMENT = "OTEL_PYTHON_TRACER_PROVIDER" in os.environ
_METER_IN_ENVIRONMENT = "OTEL_PYTHON_METER_PROVIDER" in os.environ
_FAILED = (Outcome.RETRYING, Outcome.DEAD_LETTERED, Outcome.REJECTED)
_DESTINATION = "messaging.destination.name"
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 60, 300)

# Each row has a span of its own, in a batch too, since each belongs to the trace of its own saga.
_running: "ContextVar[Mapping[QueuedMessage, tuple[Span, Context]] | None]" = ContextVar("relayer_spans", default=None)
_failures: ContextVar[dict[QueuedMessage, BaseException] | None] = ContextVar("relayer_failures", default=None)


class _Sample(NamedTuple):
    taken_at: float
    due: int
    dead: int
    oldest_age: float


# Workers take samples, because the SDK collects on a thread of its own, where an async engine cannot be used.
_samples: dict[str, _Sample] = {}


def with_trace(headers: Mapping[str, str] | None) -> Mapping[str, str] | None:
    """The headers of a message being sent, with the current trace unless they name one."""
    if not _is_tracing() or not isinstance(headers, Mapping | None):
        return headers
    given = {name.lower() for name in headers or () if isinstance(name, str)}
    if "traceparent" in given:
        return headers
    from opentelemetry import propagate

    carrier: dict[str, str] = {}
    propagate.inject(carrier)
    return {**{name: value for name, value in carrier.items() if name.lower() not in given}, **(headers or {})}


def processing(consumer: str, rows: Sequence[QueuedMessage]) -> AbstractContextManager[None]:
    """Around the handling of one row, or of a batch, until the outcomes are counted."""
    return _processing(consumer, rows) if _is_tracing() or is_measuring() else _NOTHING


def dispatching(row: QueuedMessage) -> AbstractContextManager[None]:
    """Around the application's code for one row of a batch, so that what it sends continues that row's trace."""
    running = _running.get()
    return _made_current(running[row][1]) if running and len(running) > 1 and row in running else _NOTHING


def publishing(
    system: str, topic: str, rows: Sequence[QueuedMessage], publish: Callable[[], list[BaseException | None]]
) -> list[BaseException | None]:
    """Call `publish`, which returns each row's error or None, with a span for each row."""
    if not (_is_tracing() or is_measuring()):
        return publish()
    from opentelemetry.trace import SpanKind

    attributes, started = _attributes(system, "send", topic), perf_counter()
    # Not PRODUCER: the message goes out with the trace context in which it was made.
    with _spans(f"send {topic}", SpanKind.CLIENT, attributes, rows) as running:
        errors = publish()
        for row, error in zip(rows, errors, strict=True):
            if error is not None and row in running:
                _mark_failed(running[row][0], error)
    first_error = next((error for error in errors if error is not None), None)
    _instruments().publishing.record(perf_counter() - started, _with_error(attributes, first_error))
    return errors


def count_sent(system: str, topic: str, error: BaseException | None) -> None:
    """One message was offered to the broker."""
    if is_measuring():
        _instruments().sent.add(1, _with_error(_attributes(system, "send", topic), error))


def count_outcome(row: QueuedMessage, outcome: Outcome, error: BaseException | None) -> None:
    error = error if outcome in _FAILED else None
    running = _running.get()
    if running and row in running:
        span = running[row][0]
        span.set_attribute("relayer.outcome", outcome.value)
        if error is not None:
            _mark_failed(span, error)
    if is_measuring():
        if error is not None and (failures := _failures.get()) is not None:
            failures[row] = error
        _instruments().outcomes.add(
            1, _with_error({_DESTINATION: row.consumer, "relayer.outcome": outcome.value}, error)
        )


def name_step(row: QueuedMessage, name: str) -> None:
    """For a message that turns out to run a flow's step."""
    if (running := _running.get()) and row in running:
        running[row][0].set_attribute("relayer.step", name)


def count_conflict(consumer: str) -> None:
    if is_measuring():
        _instruments().conflicts.add(1, {_DESTINATION: consumer})


def record_sample(consumer: str, due: int, dead: int, oldest_age: float) -> None:
    _instruments()
    _samples[consumer] = _Sample(monotonic(), due, dead, oldest_age)


def is_measuring() -> bool:
    module = sys.modules.get("opentelemetry.metrics._internal")
    return _METER_IN_ENVIRONMENT or getattr(module, "_METER_PROVIDER", None) is not None


def _is_tracing() -> bool:
    # Nobody can have set a provider without importing the API, so an application that has none never pays for that.
    module = sys.modules.get("opentelemetry.trace")
    return _TRACER_IN_ENVIRONMENT or getattr(module, "_TRACER_PROVIDER", None) is not None


@contextmanager
def _processing(consumer: str, rows: Sequence[QueuedMessage]) -> Iterator[None]:
    from opentelemetry.trace import SpanKind

    attributes, started = _attributes("relayer", "process", consumer), perf_counter()
    failures: dict[QueuedMessage, BaseException] = {}
    token = _failures.set(failures)
    try:
        with _spans(f"process {consumer}", SpanKind.CONSUMER, attributes, rows):
            yield
    except Exception as error:
        failures = dict.fromkeys(rows, error) | failures
        raise
    finally:
        _failures.reset(token)
        if is_measuring():
            instruments, first_error = _instruments(), next(iter(failures.values()), None)
            instruments.processing.record(perf_counter() - started, _with_error(attributes, first_error))
            if len(failures) < len(rows):
                instruments.consumed.add(len(rows) - len(failures), attributes)
            for failure in failures.values():
                instruments.consumed.add(1, _with_error(attributes, failure))


@contextmanager
def _spans(
    name: str, kind: "SpanKind", attributes: Mapping[str, str], rows: Sequence[QueuedMessage]
) -> "Iterator[Mapping[QueuedMessage, tuple[Span, Context]]]":
    from opentelemetry import context, propagate, trace

    running: dict[QueuedMessage, tuple[Span, Context]] = {}
    with ExitStack() as stack:
        for row in rows if _is_tracing() else ():
            # A stored row has nothing to do with whatever span its worker happened to be started in.
            parent = propagate.extract(
                _carrier(row.envelope.headers), context.get_current() if row.seq is None else None
            )
            described = {**attributes, **_describe(row, len(rows))}
            span = _tracer(trace.get_tracer_provider()).start_span(name, parent, kind, described)
            stack.callback(span.end)
            running[row] = span, trace.set_span_in_context(span, parent)
        if running:
            stack.enter_context(_made_current(running[rows[0]][1] if len(rows) == 1 else context.Context()))
            stack.callback(_running.reset, _running.set(running))
        try:
            yield running
        except Exception as error:
            for span, _ in running.values():
                _mark_failed(span, error)
            raise


@contextmanager
def _made_current(current: "Context") -> Iterator[None]:
    from opentelemetry import context

    token = context.attach(current)
    try:
        yield
    finally:
        context.detach(token)


def _attributes(system: str, operation: str, destination: str) -> dict[str, str]:
    return {
        "messaging.system": system,
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        _DESTINATION: destination,
    }


def _with_error(attributes: dict[str, str], error: BaseException | None) -> dict[str, str]:
    return attributes if error is None else attributes | {"error.type": type(error).__name__}


def _carrier(headers: Mapping[str, str]) -> dict[str, str]:
    """The names of tracing headers count in any case, but propagators ask for the lower."""
    return {**{name.lower(): value for name, value in headers.items()}, **headers}


def _describe(row: QueuedMessage, batch_size: int) -> dict[str, Any]:
    envelope = row.envelope
    saga, _, key = saga_id_parts(row.saga_id) if row.saga_id else (None, None, None)
    step = step_in(envelope.type) if row.self_addressed else None
    values = {
        "messaging.message.id": envelope.id,
        "messaging.message.conversation_id": envelope.correlation_id,
        "messaging.message.body.size": len(envelope.body),
        "messaging.batch.message_count": batch_size if batch_size > 1 else None,
        "relayer.message.type": envelope.type,
        "relayer.attempt": row.attempts + 1,
        "relayer.tenant": envelope.tenant,
        "relayer.saga.name": saga,
        "relayer.saga.key": key,
        "relayer.timeout": row.timeout,
        "relayer.step": step and step.name,
        "relayer.compensation": True if row.undo else None,
    }
    return {name: value for name, value in values.items() if value is not None}


def _mark_failed(span: "Span", error: BaseException) -> None:
    from opentelemetry.trace import StatusCode

    name = type(error).__name__
    span.set_attribute("error.type", name)
    span.set_status(StatusCode.ERROR, summary(error))
    # Not record_exception, which would raise in the middle of a delivery if the error's own __str__ does.
    details = {"exception.type": name, "exception.message": summary(error), "exception.stacktrace": report(error)}
    span.add_event("exception", details)


class _Instruments:
    def __init__(self, provider: "MeterProvider") -> None:
        meter = provider.get_meter("relayer_sagas")
        timer = partial(meter.create_histogram, unit="s", explicit_bucket_boundaries_advisory=_BUCKETS)
        self.outcomes = meter.create_counter("relayer.deliveries", "{delivery}", "Deliveries by outcome.")
        self.conflicts = meter.create_counter("relayer.conflicts", "{conflict}", "Attempts rerun after a conflict.")
        self.sent = meter.create_counter("messaging.client.sent.messages", "{message}", "Messages offered to a broker.")
        self.consumed = meter.create_counter(
            "messaging.client.consumed.messages", "{message}", "Messages given to a consumer."
        )
        self.processing = timer("messaging.process.duration", description="Time to handle a message or a batch.")
        self.publishing = timer("messaging.client.operation.duration", description="Time for a broker to confirm.")
        for name, field, unit, description in (
            ("relayer.queue.depth", "due", "{message}", "Messages that are due."),
            ("relayer.queue.oldest_age", "oldest_age", "s", "How long the oldest due message has been due."),
            ("relayer.dead_letters", "dead", "{message}", "Dead letters that wait to be replayed or discarded."),
        ):
            meter.create_observable_gauge(name, [partial(_observe, field)], unit, description)


def _observe(field: str, options: object) -> "list[Observation]":
    from opentelemetry.metrics import Observation

    # A worker that has stopped, or lost its database, reports nothing in place of an old figure.
    fresh = [pair for pair in tuple(_samples.items()) if monotonic() - pair[1].taken_at < 4 * SAMPLE_SECONDS]
    return [Observation(getattr(sample, field), {_DESTINATION: name}) for name, sample in fresh]


def _instruments() -> _Instruments:
    from opentelemetry import metrics

    return _instruments_of(metrics.get_meter_provider())


_instruments_of = lru_cache(maxsize=1)(_Instruments)


@lru_cache(maxsize=1)
def _tracer(provider: "TracerProvider") -> "Tracer":
    return provider.get_tracer("relayer_sagas")
