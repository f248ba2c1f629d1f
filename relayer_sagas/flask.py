"""Deliveries in an application that uses Flask-SQLAlchemy. It needs the `flask` extra."""

import logging
from collections.abc import Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

from flask import Flask, appcontext_pushed
from flask.ctx import AppContext
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import Engine, inspect
from sqlalchemy.orm import Session
from sqlalchemy.sql.util import find_tables

from relayer_sagas.app.relayer import Relayer
from relayer_sagas.app.wiring import wiring_of
from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.sagas.checks import check_stores
from relayer_sagas.storage.database import Database
from relayer_sagas.storage.urls import is_same_address, label_of

__all__ = ["init_app"]

logger = logging.getLogger("relayer_sagas")

_CHANGING_OPTIONS = {"connect_args", "creator", "execution_options", "json_serializer", "json_deserializer"}


def init_app(app: Relayer, flask_app: Flask, db: SQLAlchemy) -> None:
    """Run each delivery in an application context of `flask_app`, in which `db.session` is the delivery's session.

    Call it after `db.init_app(flask_app)`. A later call, as from an application factory, replaces an earlier one.
    """
    if not isinstance(app, Relayer):
        raise ConfigurationError(f"init_app takes a Relayer first, not {type(app).__name__}: db.session is blocking.")
    if flask_app.extensions.get("sqlalchemy") is not db:
        raise ConfigurationError("Call db.init_app(flask_app) before init_app(app, flask_app, db).")
    wiring = wiring_of(app)
    database, setups = wiring.database, wiring.environment.session_setups
    with flask_app.app_context():
        engines = dict(db.engines)
    _require_same_database(database, engines.get(None))
    options = flask_app.config.get("SQLALCHEMY_ENGINE_OPTIONS", {}).keys() & _CHANGING_OPTIONS
    if options and database.engine is not engines[None]:
        raise ConfigurationError(
            f"SQLALCHEMY_ENGINE_OPTIONS has {min(options)}, which deliveries on another engine would lack. "
            "Make the Relayer in an application context, as Relayer(db.engine)."
        )
    maker = db.session.session_factory
    database.session_class = _session_class(maker.class_, database, engines)
    database.session_options = {name: value for name, value in maker.kw.items() if name not in ("bind", "binds")}
    check_stores(wiring.catalog, list(wiring.catalog.stores.values()))
    setups[:] = [_InContext(flask_app, db), *(each for each in setups if not isinstance(each, _InContext))]


class _InContext:
    """The context lasts until the transaction has ended, since the session's listeners may need it."""

    def __init__(self, flask_app: Flask, db: SQLAlchemy) -> None:
        self._flask_app, self._db = flask_app, db
        self._session: ContextVar[Session | None] = ContextVar("relayer_flask_session", default=None)
        # For any context that the handler's own code pushes too. The last teardown function to be added runs first.
        appcontext_pushed.connect(self._lend, flask_app)
        flask_app.teardown_appcontext_funcs.append(self._take_back)

    def __call__(self, delivery: Delivery) -> None:
        context, unit = self._flask_app.app_context(), delivery.unit
        self._session.set(unit.session)  # among this delivery's own context variables
        delivery.used_session = True  # it may, without asking `ctx`
        context.push()
        unit.at_end(partial(self._leave, context))

    def _lend(self, sender: Flask, **_: object) -> None:
        if (session := self._session.get()) is not None:
            self._db.session.registry.set(session)  # type: ignore[arg-type]

    def _take_back(self, error: BaseException | None = None) -> None:
        """Or Flask-SQLAlchemy's teardown would close it."""
        if self._session.get() is not None:
            self._db.session.registry.clear()

    def _leave(self, context: AppContext) -> None:
        self._db.session.registry.clear()
        self._session.set(None)
        try:
            context.pop()
        except Exception:
            logger.exception("A teardown function failed after a delivery, which changes no outcome.")


def _require_same_database(database: Database, engine: Engine | None) -> None:
    if engine is None or not (engine is database.engine or is_same_address(engine.url, database.url)):
        found = label_of(engine.url) if engine else "not set"
        raise ConfigurationError(
            f"SQLALCHEMY_DATABASE_URI is {found}, and the Relayer is on {database.label}, so they could not commit "
            "together. Give both one URL; for SQLite, with an absolute path."
        )


def _session_class(base: type[Session], database: Database, engines: Mapping[str | None, Engine]) -> type[Session]:
    """Deriving from the class of `db.session` keeps its listeners. Only a model with a bind key goes elsewhere."""

    def get_bind(session: Session, mapper: Any = None, *, clause: Any = None, bind: Any = None, **_: Any) -> Any:
        tables = find_tables(inspect(mapper).local_table if mapper is not None else clause, include_crud=True)
        keys = (getattr(getattr(table, "metadata", None), "info", {}).get("bind_key") for table in tables)
        chosen = bind or engines[next(filter(None, keys), None)]
        return database.engine if chosen is engines[None] else chosen

    members = {"__module__": __name__, "get_bind": get_bind if len(engines) > 1 else Session.get_bind}
    return type(base.__name__, (base,), members)
