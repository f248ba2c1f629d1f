"""Noticing what the application and the check look at, so that the explorer ignores only what neither does."""

import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from functools import partial
from typing import Any

from sqlalchemy import Connection, Engine, event, inspect
from sqlalchemy.orm import configure_mappers

from relayer_sagas.delivery.context import BaseContext, delivery_of
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.storage.compat import is_orm_statement
from relayer_sagas.testing.focus import Detail, Focus
from relayer_sagas.testing.sandbox import Sandbox

_ATTRIBUTES: dict[str, Detail] = {"saga_version": "version", "saga_updated_at": "time"}
_CANCELLING = "relayer_outbox.message_id ="  # as `app.cancel` looks for a send
_ALL_COLUMNS = re.compile(r"(?<!\()\*")


class Watch:
    """Installs itself until `stack` closes."""

    def __init__(self, sandbox: Sandbox, focus: Focus, stack: ExitStack) -> None:
        self.deliveries: list[Delivery] = []
        self.read_clock = False
        self.used_own_connection = False
        self.own_commits = 0
        self.on_own_statement: Callable[[str], None] = lambda sql: None  # on a connection of the application's own
        self.on_delivery: Callable[[Delivery], None] = lambda delivery: None
        self._sandbox, self._focus = sandbox, focus
        self._calling: list[Delivery] = []  # those whose application code is running
        self._watch_contexts()
        self._watch_attributes(stack)
        # The failures of thousands of imagined runs would bury the report.
        logger = logging.getLogger("relayer_sagas")
        logger.addFilter(self._hush)
        stack.callback(logger.removeFilter, self._hush)

    def reset(self) -> None:
        self.deliveries, self.own_commits = [], 0
        self.read_clock = self.used_own_connection = self._focus.is_touched = False

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For a delivery in the middle of the one that is being watched."""
        kept = self.deliveries, self.read_clock, self.on_delivery, self.on_own_statement
        yield
        self.deliveries, self.read_clock, self.on_delivery, self.on_own_statement = kept

    @property
    def kept_to_itself(self) -> bool:
        """Whether all that ran since `reset` was a function of its message alone."""
        return not (self._focus.is_touched or self.read_clock or any(each.used_session for each in self.deliveries))

    def _hush(self, record: logging.LogRecord) -> bool:
        return False

    def _watch_contexts(self) -> None:
        def init(context: BaseContext, delivery: Delivery) -> None:
            BaseContext.__init__(context, delivery)
            self.deliveries.append(delivery)
            delivery.call = partial(self._call, delivery, delivery.call)  # type: ignore[method-assign]
            self.on_delivery(delivery)

        def now(context: BaseContext) -> datetime:
            self.read_clock = True
            return delivery_of(context).unit.now

        base: Any = self._sandbox.make_context
        self._sandbox.make_context = type(
            base.__name__, (base,), {"__slots__": (), "__init__": init, "now": property(now)}
        )

    def _call(self, delivery: Delivery, call: Callable[..., Any], *args: Any) -> Any:
        """The application may reach the session without asking `ctx`, as by `object_session(state)`."""
        self._calling.append(delivery)
        try:
            return call(*args)
        finally:
            self._calling.pop()

    def _watch_attributes(self, stack: ExitStack) -> None:
        configure_mappers()
        classes: set[type] = set()
        for cls in self._sandbox.wiring.catalog.stores:
            mapper: Any = inspect(cls, raiseerr=False)
            classes.update([each.class_ for each in mapper.self_and_descendants] if mapper else [cls])
        # Through `type`, since the metaclasses of SQLAlchemy and pydantic would take these for new fields.
        for cls in classes:
            for name, detail in _ATTRIBUTES.items():
                real = next(vars(base)[name] for base in cls.__mro__ if name in vars(base))
                if name in vars(cls):
                    stack.callback(type.__setattr__, cls, name, real)
                else:
                    stack.callback(type.__delattr__, cls, name)
                type.__setattr__(cls, name, _Watched(real, self._focus, detail))

    def listen(self, engine: Engine) -> None:
        @event.listens_for(engine, "commit")
        def count(connection: Connection) -> None:
            self.own_commits += connection is not self._sandbox.slot.connection

        @event.listens_for(engine, "before_cursor_execute")
        def note(connection: Connection, cursor: Any, sql: str, parameters: Any, context: Any, many: bool) -> None:
            is_foreign = connection is not self._sandbox.slot.connection
            if self._calling and not is_foreign:
                self._calling[-1].used_session = True
            if not (is_foreign or any(map(_is_using_session, self.deliveries))):
                return
            self._focus.is_touched = True
            if is_foreign and self._sandbox.is_delivering:
                self.used_own_connection = True
                self.on_own_statement(sql)
            if _CANCELLING in sql:
                self._focus.on("cancelling")
            if "relayer_history" in sql and not sql.lstrip().startswith(("INSERT", "WITH given")):
                self._focus.on("history")
            statement = getattr(context.compiled, "statement", None)
            is_orm = statement is not None and is_orm_statement(statement)
            if not is_orm and sql.lstrip()[:6].upper() == "SELECT":
                for name, detail in _ATTRIBUTES.items():
                    if name in sql or (detail == "version" and _ALL_COLUMNS.search(sql)):
                        self._focus.on(detail)


def _is_using_session(delivery: Delivery) -> bool:
    return delivery.used_session and delivery.is_open and delivery.unit.is_open


class _Watched:
    """A descriptor in front of another, which notes reads from outside this library and SQLAlchemy."""

    def __init__(self, real: Any, focus: Focus, detail: Detail) -> None:
        self._real, self._focus, self._detail = real, focus, detail

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if not sys._getframe(1).f_globals.get("__name__", "").startswith(("relayer_sagas.", "sqlalchemy.")):
            self._focus.on(self._detail)
        return self._real.__get__(instance, owner)

    def __set__(self, instance: object, value: object) -> None:
        self._real.__set__(instance, value)
