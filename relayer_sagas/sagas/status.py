"""The one place where a saga's status changes, and so where it ends."""

from datetime import datetime
from typing import Any

from relayer_sagas.delivery.effects import Changed, Effect
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.storage.records import Ended


def move_to(row: Any, saga_id: str, status: SagaStatus, now: datetime, reason: str | None = None) -> list[Effect]:
    """Give the row this status, which may be the one that it has. The caller must write the effects returned."""
    effects: list[Effect] = [Changed(saga_id, is_active=status == SagaStatus.ACTIVE)]
    if row.saga_status != status:
        row.saga_status = status
        if status in (SagaStatus.COMPLETED, SagaStatus.REJECTED):
            effects.append(Ended(saga_id, status, reason))
    row.saga_updated_at = now
    return effects
