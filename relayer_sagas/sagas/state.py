"""The declarative mixins that make an ORM class a saga's state."""

from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Any

from sqlalchemy import BigInteger, Enum, FetchedValue, String, Table, event, text
from sqlalchemy.orm import Mapped, Mapper, mapped_column

from relayer_sagas.storage import exact_keys
from relayer_sagas.storage.types import UtcDateTime, UtcNow, Xid


class SagaStatus(StrEnum):
    ACTIVE = "active"
    COMPLETED = "completed"
    COMPENSATING = "compensating"
    REJECTED = "rejected"


STATUS_TYPE = Enum(
    SagaStatus, native_enum=False, length=16, values_callable=lambda kind: [status.value for status in kind]
)


class MappedState:
    """What `SagaState` shares with its twin for SQLModel, which must declare the columns in its own way."""

    __slots__ = ()

    @property
    def is_completed(self) -> bool:
        return bool(self.saga_status == SagaStatus.COMPLETED)  # type: ignore[attr-defined]


class HasStep:
    __slots__ = ()


class HasTenant:
    __slots__ = ()


class SagaState(MappedState):
    """Mix this into a declarative class that has a primary key. The library keeps these columns.

    A saga is known by its table's name and its key. Set `__saga_name__` to keep the name when the table's changes.
    """

    # Annotated for type checkers only, so that a `MappedAsDataclass` base does not make constructor arguments of them.
    if TYPE_CHECKING:
        saga_version: Mapped[int]
        saga_status: Mapped[SagaStatus]
        saga_updated_at: Mapped[datetime]
        saga_last_delivery: Mapped[str | None]
    else:
        saga_version = mapped_column(BigInteger, nullable=False, server_default=text("1"))
        saga_status = mapped_column(
            STATUS_TYPE, nullable=False, insert_default=SagaStatus.ACTIVE, server_default="active"
        )
        saga_updated_at = mapped_column(
            UtcDateTime, nullable=False, insert_default=lambda: datetime.now(UTC), server_default=UtcNow()
        )
        saga_last_delivery = mapped_column(String(64))


class FlowState(SagaState, HasStep):
    """The state of a `Flow`. `saga_step` names the step that it stands at, or was rejected at; None once completed."""

    if TYPE_CHECKING:
        saga_step: Mapped[str | None]
    else:
        saga_step = mapped_column(String(100))


class XminSagaState(SagaState):
    """PostgreSQL only: `xmin` is the version, so a conflict with a writer that bypasses the ORM is seen too."""

    if not TYPE_CHECKING:
        saga_version = mapped_column(
            "xmin", Xid, system=True, nullable=False, server_default=FetchedValue(), server_onupdate=FetchedValue()
        )


class TenantSagaState(SagaState, HasTenant):
    """Adds `tenant_id` to the primary key. It comes from the envelope, and a delivery sees only its own tenant's."""

    if TYPE_CHECKING:
        tenant_id: Mapped[str]
    else:
        tenant_id = mapped_column(String(255), primary_key=True, sort_order=-1)


@dataclass(eq=False)
class DocumentMeta:
    """What a document's row knew when it was loaded."""

    version: int = 0
    status: SagaStatus = SagaStatus.ACTIVE
    updated_at: datetime | None = None
    step: str | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DocumentMeta)  # documents compare by their fields alone

    def __hash__(self) -> int:
        return 0


Standing = DocumentMeta  # its name in pickles of the first release


@event.listens_for(MappedState, "instrument_class", propagate=True)
def _set_version_column(mapper: Mapper[Any], cls: type) -> None:
    """Set here, not in `__mapper_args__`, which a state that declares its own would replace."""
    if isinstance(mapper.local_table, Table):
        exact_keys.watch(mapper.local_table)
    if mapper.version_id_col is not None:
        return
    is_xmin = issubclass(cls, XminSagaState)
    mapper.version_id_col = mapper.local_table.c.get("xmin" if is_xmin else "saga_version")
    if is_xmin:
        mapper.version_id_generator = False
