"""The session of a delivery: the application's own kind, except that only the pipeline can end its transaction."""

from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn

from sqlalchemy.orm import Session, SessionTransaction

from relayer_sagas.base.errors import DeliveryError

if TYPE_CHECKING:
    from relayer_sagas.delivery.unit_of_work import Transaction


class DeliverySession(Session):
    relayer_transaction: "Transaction"
    _chooses_binds = False

    def commit(self) -> NoReturn:
        self._refuse("commit")

    def rollback(self) -> NoReturn:
        self._refuse("rollback")

    def close(self) -> NoReturn:
        self._refuse("close")

    def reset(self) -> NoReturn:
        self._refuse("reset")

    def invalidate(self) -> NoReturn:
        self._refuse("invalidate")

    def begin(self, nested: bool = False) -> SessionTransaction:
        if not nested:
            self._refuse("begin")
        return self.relayer_transaction.begin_savepoint(super().begin)

    def flush(self, objects: Any = None) -> None:
        self.relayer_transaction.flush_with(super().flush)

    def get_bind(self, *args: Any, **kwargs: Any) -> Any:
        transaction = self.relayer_transaction
        if self._chooses_binds or kwargs.get("bind") is not None:
            bind = super().get_bind(*args, **kwargs)
            if bind is not transaction.database.engine and bind is not transaction.connection:
                return bind
        return transaction.require_connection()

    def _refuse(self, method: str) -> NoReturn:
        self.relayer_transaction.fail(
            DeliveryError(
                f"session.{method}() was called in a delivery, whose transaction only the pipeline ends. Return to "
                "commit, raise to roll back, or use session.begin_nested() for a part that may be undone."
            )
        )


@cache
def delivery_session_class(base: type[Session], has_binds: bool) -> type[DeliverySession]:
    """Deriving from the application's class keeps its methods and its event listeners."""
    if base is Session:
        return DeliverySession
    chooses_binds = has_binds or base.get_bind is not Session.get_bind
    return type(base.__name__, (DeliverySession, base), {"_chooses_binds": chooses_binds})
