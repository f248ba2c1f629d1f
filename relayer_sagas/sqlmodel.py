"""Bases for a saga's state in an application that uses SQLModel. They need the `sqlmodel` extra."""

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import BigInteger, String, text
from sqlmodel import Field, SQLModel

from relayer_sagas.sagas.state import STATUS_TYPE, HasStep, HasTenant, MappedState, SagaStatus
from relayer_sagas.storage.types import UtcDateTime, UtcNow

__all__ = ["FlowModel", "SagaModel", "TenantSagaModel"]


def _column(kind: Any, *, server_default: object = None, **field: Any) -> Any:
    return Field(sa_type=kind, sa_column_kwargs={"server_default": server_default}, **field)


class SagaModel(MappedState, SQLModel):
    """`SagaState` for SQLModel: `class Order(SagaModel, table=True)`. Its table has the same columns."""

    saga_version: int = _column(BigInteger, server_default=text("1"), default=1, exclude=True)
    saga_status: SagaStatus = _column(STATUS_TYPE, server_default="active", default=SagaStatus.ACTIVE)
    saga_updated_at: datetime = _column(UtcDateTime, server_default=UtcNow(), default_factory=lambda: datetime.now(UTC))
    saga_last_delivery: str | None = _column(String(64), default=None, exclude=True)


class FlowModel(SagaModel, HasStep):
    """`FlowState` for SQLModel."""

    saga_step: str | None = _column(String(100), default=None)


class TenantSagaModel(SagaModel, HasTenant):
    """`TenantSagaState` for SQLModel."""

    tenant_id: str = _column(String(255), default=None, primary_key=True)
