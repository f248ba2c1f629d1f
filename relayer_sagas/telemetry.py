"""Traces and metrics, through the OpenTelemetry API alone. Without an SDK they cost next to nothing."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from time import perf_counter
from typing import Any

from relayer_sagas.outcomes import Outcome
from relayer_sagas.storage.records import Row

_NOTHING = nullcontext()
_NAMED_IN_ENVIRONMENT = any(f"OTEL_PYTHON_{kind}_PROVIDER" in os.environ for kind in ("TRACER", "METER"))


def with_trace(headers: Mapping[str, str] | None) -> Mapping[str, str] | None:
    """The headers of a message being sent, with the current trace unless they name one."""
    if not _is_tracing() or not isinstance(headers, Mapping | None):
        return headers
    from opentelemetry import propagate

    carrier: dict[str, str] = {}
    propagate.inject(carrier)
    return {**carrier, **(headers or {})}


def processing(consumer: str, rows: Sequence[Row]) -> AbstractContextManager[None]:
    """Around the handling of one row, or of a batch."""
    return _processing(consumer, rows) if _is_tracing() or _is_measuring() else _NOTHING


def count_outcome(row: Row, outcome: Outcome, error: BaseException | None) -> None:
    if _is_measuring():
        _instruments()["outcomes"].add(
            1, {"messaging.destination.name": row.consumer, "relayer.outcome": outcome.value}
        )


def count_conflict(consumer: str) -> None:
    if _is_measuring():
        _instruments()["conflicts"].add(1, {"messaging.destination.name": consumer})


@contextmanager
def _processing(consumer: str, rows: Sequence[Row]) -> Iterator[None]:
    from opentelemetry import propagate, trace

    attributes = {"messaging.system": "relayer", "messaging.destination.name": consumer}
    parent = propagate.extract(rows[0].envelope.headers) if len(rows) == 1 else None
    started = perf_counter()
    tracer = trace.get_tracer("relayer_sagas")
    with tracer.start_as_current_span(f"process {consumer}", parent, trace.SpanKind.CONSUMER, attributes):
        yield
    _instruments()["duration"].record(perf_counter() - started, attributes)


def _is_tracing() -> bool:
    # Nobody can have set a provider without importing the API, so an application that has none never pays for that.
    module = sys.modules.get("opentelemetry.trace")
    return _NAMED_IN_ENVIRONMENT or getattr(module, "_TRACER_PROVIDER", None) is not None


def _is_measuring() -> bool:
    module = sys.modules.get("opentelemetry.metrics._internal")
    return _NAMED_IN_ENVIRONMENT or getattr(module, "_METER_PROVIDER", None) is not None


@cache
def _instruments() -> dict[str, Any]:
    from opentelemetry import metrics

    meter = metrics.get_meter("relayer_sagas")
    return {
        "outcomes": meter.create_counter("relayer.deliveries", "{delivery}", "Deliveries by outcome."),
        "conflicts": meter.create_counter("relayer.conflicts", "{conflict}", "Attempts rerun after a conflict."),
        "duration": meter.create_histogram("messaging.process.duration", "s", "Time to handle a message or a batch."),
    }
