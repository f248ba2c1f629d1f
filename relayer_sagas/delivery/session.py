"""The session of a delivery: the application's own kind, except that only the pipeline can end its transaction."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn, Protocol

from sqlalchemy import Connection
from sqlalchemy.orm import Session, SessionTransaction

from relayer_sagas.base.errors import DeliveryError
from relayer_sagas.storage.compat import roll_back_session
from relayer_sagas.storage.database import Database

logger = logging.getLogger("relayer_sagas")

_OPTIONS: dict[str, Any] = {"expire_on_commit": False, "autobegin": True, "join_transaction_mode": "rollback_only"}
_ATTRIBUTES = frozenset({*vars(Session()), "dispatch", "relayer_unit", "_warn_on_events", "_transaction"}) - {"info"}


class SessionOwner(Protocol):
    """The part of a `UnitOfWork` that its session needs."""

    database: Database

    def lend_connection(self) -> Connection: ...
    def set_options(self, options: Mapping[str, Any]) -> None: ...
    def catch_up(self) -> None: ...
    def begin_savepoint(self, begin: Callable[[bool], SessionTransaction]) -> SessionTransaction: ...
    def flush_with(self, flush: Callable[[], None]) -> None: ...
    def fail(self, error: BaseException) -> NoReturn: ...


class DeliverySession(Session):
    relayer_unit: SessionOwner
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
        return self.relayer_unit.begin_savepoint(super().begin)

    def flush(self, objects: Any = None) -> None:
        self.relayer_unit.catch_up()  # inside the flush, a failure would be rolled back twice
        self.relayer_unit.flush_with(super().flush)

    def get_bind(self, *args: Any, **kwargs: Any) -> Any:
        unit = self.relayer_unit
        if self._chooses_binds or kwargs.get("bind") is not None:
            bind = super().get_bind(*args, **kwargs)
            if bind is not unit.database.engine:
                return bind
        return unit.lend_connection()

    def connection(self, bind_arguments: Any = None, execution_options: Any = None) -> Connection:
        """Given an engine, `Session` would not ask `get_bind`, and would open a second connection."""
        if execution_options and not (bind_arguments and self._chooses_binds):
            # `Session` goes by whether it has the connection yet, which depends on shortcuts and on earlier deliveries.
            self.relayer_unit.set_options(execution_options)
            execution_options = None
        if bind_arguments and bind_arguments.get("bind") is self.relayer_unit.database.engine:
            bind_arguments = {"bind": self.relayer_unit.lend_connection()}
        return super().connection(bind_arguments, execution_options)

    def _refuse(self, method: str) -> NoReturn:
        self.relayer_unit.fail(
            DeliveryError(
                f"session.{method}() was called in a delivery, whose transaction only the pipeline ends. Return to "
                "commit, raise to roll back, or use session.begin_nested() for a part that may be undone."
            )
        )


def open_session(owner: SessionOwner, *, is_plain: bool) -> DeliverySession:
    """`is_plain` leaves out the application's class and options."""
    database = owner.database
    base: type = Session if is_plain else database.session_class
    options: dict[str, Any] = {} if is_plain else database.session_options
    session_class = _session_class(base, bool(options.get("binds")))
    session = session_class(**options | _OPTIONS, bind=database.engine)
    session.relayer_unit = owner
    return session


def close_session(session: DeliverySession, *, rolls_back: bool) -> None:
    """As leaving `sessionmaker.begin()` does, for its listeners and for a subclass's `close`."""
    try:
        if rolls_back:
            roll_back_session(session)
        super(DeliverySession, session).close()
    except Exception:
        logger.debug("Ending a delivery's session failed, which changes no outcome.", exc_info=True)
        with suppress(Exception):
            Session.close(session)


def is_as_opened(session: DeliverySession) -> bool:
    """Whether an emptied session that has no listeners can stand in for a new one, which is dearer to collect."""
    attributes, options = vars(session), session.relayer_unit.database.session_options
    return attributes.keys() <= _ATTRIBUTES and session.autoflush is options.get("autoflush", True)


def keeps_to_one_transaction(database: Database) -> bool:
    """Whether the application's sessions commit nothing but the delivery's own transaction, in the ordinary way."""
    options = database.session_options
    has_others = any(bind is not database.engine for bind in (options.get("binds") or {}).values())
    return not (has_others or options.get("twophase") or database.session_class.get_bind is not Session.get_bind)


@cache
def _session_class(base: type[Session], has_binds: bool) -> type[DeliverySession]:
    """Deriving from the application's class keeps its methods and its event listeners."""
    if base is Session:
        return DeliverySession
    chooses_binds = has_binds or base.get_bind is not Session.get_bind
    return type(base.__name__, (DeliverySession, base), {"_chooses_binds": chooses_binds})
