"""One application's database: its engine, its tables and its clock."""

import threading
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import URL, Connection, Engine, func, select
from sqlalchemy.orm import Session, sessionmaker

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.storage import engines
from relayer_sagas.storage.connection import watch_errors
from relayer_sagas.storage.records import digest
from relayer_sagas.storage.tables import tables_in
from relayer_sagas.storage.types import UtcDateTime

_SERVER_TIME = select(func.statement_timestamp(type_=UtcDateTime))


class Database:
    """`clock` replaces the database's own, for tests. Under asyncio, `engine` is the sync face of the async one."""

    def __init__(
        self,
        bind: str | URL | Engine | sessionmaker[Any],
        *,
        schema: str | None = None,
        is_async: bool = False,
        clock: Callable[[], datetime] | None = None,
    ) -> None:
        self.is_async = is_async
        self.session_class: type[Session] = Session
        self.session_options: dict[str, Any] = {}
        self._engine: Engine | None = None
        self._lock = threading.Lock()
        if isinstance(bind, sessionmaker):
            self.session_class = bind.class_
            self.session_options = {name: value for name, value in bind.kw.items() if name != "bind"}
            bind = _engine_of(bind)
        if isinstance(bind, Engine):
            engines.require_backend(bind.dialect.name)
            if bind.dialect.is_async != is_async:
                raise ConfigurationError("Give an Engine to Relayer, and an AsyncEngine to AsyncRelayer.")
            self._engine = watch_errors(bind)
            self.url = bind.url
        elif isinstance(bind, str | URL):
            self.url = engines.parse_url(bind, is_async=is_async)
        else:
            fix = "" if is_async else " For an AsyncEngine, use AsyncRelayer."
            raise ConfigurationError(f"Expected a URL, an engine or a sessionmaker, not {type(bind).__name__}.{fix}")
        self.owns_engine = self._engine is None
        self.has_outbox = False
        self.is_checked = False  # whether its tables were found to suit this code
        self.is_postgres = self.url.get_backend_name() == "postgresql"
        # SQLite has no schemas; ignoring it there lets one set-up serve both databases.
        self.tables = tables_in(schema if self.is_postgres else None)
        self.channel = f"relayer_{digest(schema or '')[:16]}"
        self.clock = clock if clock or self.is_postgres else lambda: datetime.now(UTC)

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            with self._lock:
                if self._engine is None:
                    self._engine = watch_errors(engines.make_engine(self.url, is_async=self.is_async))
        return self._engine

    @property
    def label(self) -> str:
        return label_of(self.url)

    @property
    def is_autocommit(self) -> bool:
        if self.owns_engine:
            return False
        level = self.engine.get_execution_options().get("isolation_level")
        return (level or self.engine.dialect._on_connect_isolation_level) == "AUTOCOMMIT"

    def side_engine(self) -> Engine:
        """The same database through a pool of its own, so that upkeep never competes with deliveries."""
        engine = self.engine
        side = Engine(engine.pool.recreate(), engine.dialect, engine.url, hide_parameters=engine.hide_parameters)
        return engines.close_without_waiting(side)

    def given_time(self) -> datetime | None:
        """The time, unless it is for the server to say."""
        return self.clock() if self.clock else None

    def now(self, connection: Connection) -> datetime:
        return self.clock() if self.clock else connection.execute(_SERVER_TIME).scalar_one()

    def close(self) -> None:
        if self.owns_engine and self._engine:
            self._engine.dispose()


def label_of(url: URL) -> str:
    """A database's address for logs and errors, with nothing that could be a password."""
    return url.set(query={}).render_as_string(hide_password=True)


def _engine_of(maker: sessionmaker[Any]) -> Engine:
    bound = {maker.kw["bind"]} if maker.kw.get("bind") else set((maker.kw.get("binds") or {}).values())
    if len(bound) != 1 or not isinstance(engine := bound.pop(), Engine):
        raise ConfigurationError("The sessionmaker must say where the outbox lives: create it with bind=engine.")
    return engine
