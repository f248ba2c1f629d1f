"""One application's database: its engine, its dialect, and the kind of session that the application uses."""

import threading
from datetime import datetime
from typing import Any

from sqlalchemy import URL, Connection, Engine, StaticPool, Table
from sqlalchemy.orm import Mapper, Session, sessionmaker

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.storage import compat, forks, urls
from relayer_sagas.storage.connection import watch_errors
from relayer_sagas.storage.dialect import Clock
from relayer_sagas.storage.open import dialect_for


class Database:
    """`clock` replaces the database's own, for tests. Under asyncio, `engine` is the sync one inside the async one."""

    def __init__(
        self,
        bind: str | URL | Engine | sessionmaker[Any],
        *,
        schema: str | None = None,
        is_async: bool = False,
        clock: Clock | None = None,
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
            urls.require_backend(bind.dialect.name)
            if bind.dialect.is_async != is_async:
                raise ConfigurationError("Give an Engine to Relayer, and an AsyncEngine to AsyncRelayer.")
            self._engine = watch_errors(bind)
            self.url = bind.url
        elif isinstance(bind, str | URL):
            self.url = urls.parse_url(bind, is_async=is_async)
        else:
            fix = "" if is_async else " For an AsyncEngine, use AsyncRelayer."
            raise ConfigurationError(f"Expected a URL, an engine or a sessionmaker, not {type(bind).__name__}.{fix}")
        self.owns_engine = self._engine is None
        self.has_outbox = False
        self.is_checked = False  # whether its tables were found to suit this code
        self.can_deliver = False  # whether the states' columns and the server were too
        self.state_mappers: list[Mapper[Any]] = []
        self.state_tables: list[Table] = []  # the application's, which must exist too
        self.schema = schema
        # Statements that are written as text are not translated, so the engine's map is applied here, once.
        self.dialect = dialect_for(self.url)(self._translations.get(schema, schema), clock)
        # For the library's own transactions. Where the application's code has run, use `dialect.tables`.
        self.tables = self.dialect.tables

    @property
    def _translations(self) -> dict[str | None, str | None]:
        return (self._engine and self._engine.get_execution_options().get("schema_translate_map")) or {}

    @property
    def has_one_connection(self) -> bool:
        """Whether a second connection would be the same one, or another database."""
        return not self.owns_engine and (urls.is_in_memory(self.url) or isinstance(self.engine.pool, StaticPool))

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            with self._lock:
                if self._engine is None:
                    self._engine = watch_errors(self.dialect.make_engine(self.url, is_async=self.is_async))
        return self._engine

    @property
    def label(self) -> str:
        return urls.label_of(self.url)

    @property
    def is_autocommit(self) -> bool:
        return not self.owns_engine and compat.engine_is_autocommit(self.engine)

    def side_engine(self) -> Engine:
        """The same database through a pool of its own, so that upkeep never competes with deliveries."""
        engine = self.engine
        side = Engine(engine.pool.recreate(), engine.dialect, engine.url, hide_parameters=engine.hide_parameters)
        if self._translations:
            side.update_execution_options(schema_translate_map=self._translations)
        self.dialect.prepare_side_engine(side)
        return forks.guard(side)

    def now(self, connection: Connection) -> datetime:
        return self.dialect.now(connection)

    def close(self, *, even_if_given: bool = False) -> None:
        """Close the connections of an engine that was made from a URL."""
        if self._engine and (self.owns_engine or even_if_given):
            self._engine.dispose()


def _engine_of(maker: sessionmaker[Any]) -> Engine:
    bound = {maker.kw["bind"]} if maker.kw.get("bind") else set((maker.kw.get("binds") or {}).values())
    if len(bound) != 1 or not isinstance(engine := bound.pop(), Engine):
        raise ConfigurationError("The sessionmaker must say where the outbox lives: create it with bind=engine.")
    return engine
