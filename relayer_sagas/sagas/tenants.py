"""Keeping a delivery from seeing other tenants' sagas."""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import event, inspect
from sqlalchemy.orm import ORMExecuteState, Session, with_loader_criteria

from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.sagas.state import HasTenant, TenantSagaState
from relayer_sagas.storage.state.observers import passive

_tenants: WeakKeyDictionary[Session, str | None] = WeakKeyDictionary()


def filter_by_tenant(delivery: Delivery) -> None:
    """From now on, the session's ORM statements match only the envelope's tenant in any `TenantSagaState`."""
    session = delivery.unit.session
    if session not in _tenants:
        event.listen(session, "do_orm_execute", _add_criteria)
    _tenants[session] = delivery.envelope.tenant


@passive  # a state is loaded by its whole primary key, which holds the tenant
def _add_criteria(execution: ORMExecuteState) -> None:
    tenant = _tenants[execution.session]
    is_query = execution.is_select or execution.is_update or execution.is_delete
    if tenant is not None and is_query and execution.is_orm_statement and not execution.is_column_load:
        criteria = with_loader_criteria(TenantSagaState, lambda cls: cls.tenant_id == tenant, include_aliases=True)
        others = (with_loader_criteria(cls, cls.tenant_id == tenant, include_aliases=True) for cls in _models())
        execution.statement = execution.statement.options(criteria, *others)


def _models(base: Any = HasTenant) -> Iterator[Any]:
    """The mapped ones of SQLModel, whose base has no column by which one criterion could serve them all."""
    for cls in base.__subclasses__():
        if cls is not TenantSagaState:
            yield from [cls] if inspect(cls, raiseerr=False) else _models(cls)
