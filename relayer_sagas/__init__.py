"""Sagas for SQLAlchemy: state, inbox and outbox in one commit.

The public API is what this module exports, with `relayer_sagas.testing`, `.migrations`, `.console`, `.operations`
and the brokers in `.transports`. Every other module is internal.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from relayer_sagas.app.builder import ConsumerBuilder
from relayer_sagas.app.relayer import Relayer
from relayer_sagas.base.errors import (
    ConfigurationError,
    DatabaseUnavailableError,
    DeadLetterNotFoundError,
    DecodeError,
    DeliveryError,
    MessageError,
    MissingKeyError,
    RelayerError,
    RepairRefusedError,
    SagaNotFoundError,
    SagaStuckError,
    TimeLimitError,
    UnknownMessageError,
)
from relayer_sagas.base.outcomes import Action, Outcome
from relayer_sagas.delivery.context import Context
from relayer_sagas.delivery.dead_letters import DeadLetter
from relayer_sagas.delivery.hooks import EnvelopeHook, HookFailure
from relayer_sagas.delivery.pipeline import Pipeline
from relayer_sagas.flows.declaration import step
from relayer_sagas.flows.flow import Flow
from relayer_sagas.messages.declare import message
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.messages.steps import FlowStep
from relayer_sagas.sagas.compensation import SagaRejected
from relayer_sagas.sagas.diagrams.declaration import Diagram
from relayer_sagas.sagas.diagrams.graph import SagaGraph
from relayer_sagas.sagas.hook import SagaHook, SagaScope, current_saga
from relayer_sagas.sagas.notices import ChildEnded
from relayer_sagas.sagas.records import HistoryEntry, Repair
from relayer_sagas.sagas.saga import Saga
from relayer_sagas.sagas.state import FlowState, SagaState, SagaStatus, TenantSagaState, XminSagaState
from relayer_sagas.worker.threads import Worker

if TYPE_CHECKING:
    from relayer_sagas.asyncio.app import AsyncConsumerBuilder as AsyncConsumerBuilder
    from relayer_sagas.asyncio.app import AsyncPipeline as AsyncPipeline
    from relayer_sagas.asyncio.app import AsyncRelayer as AsyncRelayer
    from relayer_sagas.asyncio.flow import AsyncFlow as AsyncFlow
    from relayer_sagas.asyncio.saga import AsyncContext as AsyncContext
    from relayer_sagas.asyncio.saga import AsyncSaga as AsyncSaga
    from relayer_sagas.asyncio.worker import AsyncWorker as AsyncWorker
    from relayer_sagas.sagas.documents import SagaDocument

# These need the 'asyncio' extra, so they are imported on first use, and are left out of `import *`.
_ASYNC_MODULES = {
    "AsyncConsumerBuilder": "app",
    "AsyncPipeline": "app",
    "AsyncRelayer": "app",
    "AsyncContext": "saga",
    "AsyncSaga": "saga",
    "AsyncFlow": "flow",
    "AsyncWorker": "worker",
}

__all__ = [
    "Action",
    "ChildEnded",
    "ConfigurationError",
    "ConsumerBuilder",
    "Context",
    "DatabaseUnavailableError",
    "DeadLetter",
    "DeadLetterNotFoundError",
    "DecodeError",
    "DeliveryError",
    "Diagram",
    "Envelope",
    "EnvelopeHook",
    "Flow",
    "FlowState",
    "FlowStep",
    "HistoryEntry",
    "HookFailure",
    "MessageError",
    "MissingKeyError",
    "Outcome",
    "Pipeline",
    "Relayer",
    "RelayerError",
    "Repair",
    "RepairRefusedError",
    "Saga",
    "SagaDocument",
    "SagaGraph",
    "SagaHook",
    "SagaNotFoundError",
    "SagaRejected",
    "SagaScope",
    "SagaState",
    "SagaStatus",
    "SagaStuckError",
    "TenantSagaState",
    "TimeLimitError",
    "UnknownMessageError",
    "Worker",
    "XminSagaState",
    "current_saga",
    "message",
    "step",
]

# Pickles of the first release name these classes by the modules that they were in.
for _old, _member in {"envelope": Envelope, "errors": RelayerError, "hooks": HookFailure, "outcomes": Outcome}.items():
    sys.modules[f"{__name__}.{_old}"] = sys.modules[_member.__module__]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "SagaDocument":  # a first pydantic model takes a tenth of the time of the whole import
            return import_module("relayer_sagas.sagas.documents").SagaDocument
        if name not in _ASYNC_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            import_module("greenlet")
        except ImportError:
            raise ConfigurationError(
                f"{name} needs greenlet: install this package with its 'asyncio' extra, or run: pip install greenlet"
            ) from None
        return getattr(import_module(f"relayer_sagas.asyncio.{_ASYNC_MODULES[name]}"), name)
