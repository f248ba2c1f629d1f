"""Inspecting and repairing a running application: the API behind the commands and the console."""

from relayer_sagas.operations.api import AsyncOperations, Operations
from relayer_sagas.operations.records import (
    BulkResult,
    CheckReport,
    DeadLetterFilter,
    DeadLetterGroup,
    DeadLetterSummary,
    Finding,
    Health,
    Page,
    Pending,
    PurgeReport,
    QueueStatus,
    Relation,
    SagaCounts,
    SagaDetail,
    SagaId,
    SagaSummary,
    Stage,
)

__all__ = [
    "AsyncOperations",
    "BulkResult",
    "CheckReport",
    "DeadLetterFilter",
    "DeadLetterGroup",
    "DeadLetterSummary",
    "Finding",
    "Health",
    "Operations",
    "Page",
    "Pending",
    "PurgeReport",
    "QueueStatus",
    "Relation",
    "SagaCounts",
    "SagaDetail",
    "SagaId",
    "SagaSummary",
    "Stage",
]
