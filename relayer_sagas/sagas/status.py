"""The one place where a saga's status changes, and so where it ends."""

from datetime import datetime
from typing import Any

from relayer_sagas.delivery.effects import Changed
from relayer_sagas.sagas.state import SagaStatus


def move_to(row: Any, saga_id: str, status: SagaStatus, now: datetime) -> Changed:
    """Give the row this status, which may be the one that it has. The caller must write the effect returned."""
    if row.saga_status != status:
        row.saga_status = status
    row.saga_updated_at = now
    return Changed(saga_id, ended=status != SagaStatus.ACTIVE)
