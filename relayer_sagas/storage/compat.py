"""Every private name of SQLAlchemy's that the library needs in order to be correct.

The fast paths use more, and can be turned off; these cannot. `tests/storage/test_compat.py` proves each against the
installed version. Nothing here has a fallback, so a name that goes away raises.
"""

from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import sqlalchemy.util
from sqlalchemy import Connection, CursorResult, Engine, GenerativeSelect, QueuePool
from sqlalchemy.engine.cursor import FullyBufferedCursorFetchStrategy
from sqlalchemy.orm import InstanceState, Session, SessionTransaction
from sqlalchemy.orm.attributes import instance_state
from sqlalchemy.orm.session import SessionTransactionState
from sqlalchemy.types import TypeEngine

T = TypeVar("T")

_INHERITED, _OWN = attrgetter("parent_listeners"), attrgetter("listeners")
_COMMITTING = (SessionTransaction.commit.__name__, SessionTransaction._prepare_impl.__name__)


class InterceptedConnection(Connection):
    """SQLAlchemy has events before a commit and a rollback, but none around them."""

    def around_commit(self, commit: Callable[[], None]) -> None:
        commit()

    def around_rollback(self, roll_back: Callable[[], None]) -> None:
        roll_back()

    def _commit_impl(self) -> None:
        self.around_commit(super()._commit_impl)

    def _rollback_impl(self) -> None:
        self.around_rollback(super()._rollback_impl)


def driver_of(connection: Connection) -> Any:
    """The driver's connection, or None. `Connection.connection` would reconnect, which another thread must not."""
    pooled = connection._dbapi_connection
    return None if pooled is None else pooled.driver_connection


def roll_back_driver(connection: Connection) -> None:
    """From a `commit` listener, where `Connection.rollback()` cannot be called."""
    connection._rollback_impl()


def set_options(connection: Connection, options: Any) -> None:
    """Go back to what `get_execution_options()` gave. `execution_options()` can only add."""
    connection._execution_options = options


def values_of_query(result: CursorResult[Any]) -> list[object]:
    """What was bound to its parameters, before any type converted it. Nothing for a write, or the driver's SQL."""
    context: Any = result.context
    return [] if context.is_crud or context.compiled is None else list(context.compiled_parameters[0].values())


def is_autocommit(connection: Connection) -> bool:
    return connection._is_autocommit_isolation()


def engine_is_autocommit(engine: Engine) -> bool:
    level = engine.get_execution_options().get("isolation_level")
    return (level or engine.dialect._on_connect_isolation_level) == "AUTOCOMMIT"


def pool_capacity(pool: QueuePool) -> int | None:
    """The most connections that it holds; None if there is no limit."""
    return pool.size() + pool._max_overflow if pool.size() and pool._max_overflow >= 0 else None


def autobegin(session: Session) -> SessionTransaction:
    """Begin its transaction if need be, as `Session.add()` does, with no I/O."""
    return session._autobegin_t()


def has_committed(transaction: SessionTransaction) -> bool:
    return transaction._state is SessionTransactionState.COMMITTED


def prepare_to_commit(session: Session) -> None:
    """The first half of `commit()`: call the `before_commit` listeners, and flush. The session can then only end."""
    autobegin(session)._prepare_impl()


def connections_of(session: Session) -> set[Connection]:
    """Those that its transaction has used so far."""
    root = session.get_transaction()
    return {joined[0] for joined in root._connections.values()} if root else set()


def roll_back_session(session: Session) -> None:
    """Another session may have rolled back the transaction that they share, which `rollback()` would warn of."""
    joined = autobegin(session)._connections
    for bind, (_, transaction, _, is_own) in list(joined.items()):
        if not (transaction.is_active or is_own):
            del joined[bind]
    Session.rollback(session)


def is_committing(transaction: SessionTransaction | None) -> bool:
    running = transaction and transaction._current_fn
    return running is not None and running.__name__ in _COMMITTING  # type: ignore[union-attr]


def binds_of(session: Session) -> Iterable[object]:
    binds = session.binds if hasattr(session, "binds") else vars(session)["_Session__binds"]  # private before 2.1
    return binds.values()


def is_marked_deleted(session: Session, instance: InstanceState[Any]) -> bool:
    """`Session.deleted` builds a set each time."""
    return instance in session._deleted


def changes_of(session: Session) -> tuple[Collection[InstanceState[Any]], Collection[InstanceState[Any]], bool]:
    """Its new objects, those that may have changed, and whether it deletes any, without building sets."""
    return session._new.keys(), session.identity_map._modified, bool(session._deleted)


def attach(session: Session, row: object) -> None:
    """Put an unchanged, detached object in a session as a query would: no event fires, and nothing cascades."""
    instance = instance_state(row)
    instance.session_id = session.hash_key
    session.identity_map.add(instance)


def expunge_only(session: Session, instances: Iterable[InstanceState[Any]]) -> None:
    """`Session.expunge()` would cascade to others."""
    session._expunge_states(instances)


def coerce_mutables(instance: InstanceState[Any], names: Collection[str]) -> None:
    """Have the `Mutable` extension take over these values, as it does for the defaults that a flush makes."""
    for listener in instance.manager.dispatch.refresh_flush:
        if listener.__module__ == "sqlalchemy.ext.mutable":
            listener(instance, None, names)


def may_have_listeners(events: Sequence[Any]) -> bool:
    """`any(events)`, without a call into Python for each."""
    return any(map(_INHERITED, events)) or any(map(_OWN, events))


def variants_of(column_type: TypeEngine[Any]) -> dict[str, TypeEngine[Any]]:
    return dict(column_type._variant_mapping)


def with_variants(column_type: TypeEngine[Any], variants: dict[str, TypeEngine[Any]]) -> TypeEngine[Any]:
    """`with_variant` refuses to replace one."""
    copy = column_type.copy()
    copy._variant_mapping = column_type._variant_mapping.union(variants)
    return copy


def takes_context(default: Any) -> bool:
    """Whether a column's callable default has an argument. SQLAlchemy wraps one that has none."""
    return getattr(getattr(default.arg, "__code__", None), "co_filename", None) != sqlalchemy.sql.schema.__file__


def wait_for(awaitable: Awaitable[T]) -> T:
    """From blocking code that runs in SQLAlchemy's greenlet."""
    result: T = (getattr(sqlalchemy.util, "await_", None) or sqlalchemy.util.await_only)(awaitable)
    return result


def is_orm_statement(statement: Any) -> bool:
    return bool(statement._propagate_attrs.get("compile_state_plugin") == "orm")


def lock_of(statement: Any) -> str | None:
    """For a SELECT with `with_for_update`, which does not show in SQLite's SQL: "share" or "update"."""
    lock = statement._for_update_arg if isinstance(statement, GenerativeSelect) else None
    return None if lock is None else "share" if lock.read else "update"


def replace_rows(context: Any, rows: Sequence[Any]) -> None:
    """In `after_cursor_execute`: the statement's result will have these rows, and not its cursor's."""
    context.cursor_fetch_strategy = FullyBufferedCursorFetchStrategy(context.cursor, initial_buffer=rows)


def async_engine_of(engine: Engine) -> Any:
    """The `AsyncEngine` around this engine, which is made again if it was collected."""
    from sqlalchemy.ext.asyncio import AsyncEngine

    return AsyncEngine._retrieve_proxy_for_target(engine)


def stop_naming_statements(asyncpg_adapter: Any) -> Callable[[], None]:
    """Have asyncpg keep no prepared statement. Returns a function that undoes this."""
    adapter = asyncpg_adapter
    usual = adapter._prepared_statement_cache, adapter._prepared_statement_name_func
    adapter._prepared_statement_cache, adapter._prepared_statement_name_func = None, str

    def undo() -> None:
        adapter._prepared_statement_cache, adapter._prepared_statement_name_func = usual

    return undo


def take_compiled(engine: Engine) -> tuple[Any, Any]:
    """What an engine that is done with has compiled, and the dialect that it belongs to, without its listeners."""
    engine.dialect.dispatch._clear()
    return engine.dialect, engine._compiled_cache


def give_compiled(engine: Engine, compiled: tuple[Any, Any]) -> None:
    engine.dialect, engine._compiled_cache = compiled
