"""Noticing what the application and the check look at, so that the explorer ignores only what neither does."""

import logging
import re
import sys
from contextlib import ExitStack
from datetime import datetime
from typing import Any, Literal

from sqlalchemy import Connection, Engine, event, inspect
from sqlalchemy.orm import configure_mappers

from relayer_sagas.delivery.context import BaseContext
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.messages.declare import MessageType
from relayer_sagas.testing.sandbox import Sandbox, Send

# Each of these grows for ever in a saga that loops, or differs between orders that are otherwise the same.
Detail = Literal["history", "version", "time", "envelopes", "duplicates"]
View = frozenset[MessageType] | None  # the types that one call of `sent` lists; None for all

_ATTRIBUTES: dict[str, Detail] = {"saga_version": "version", "saga_updated_at": "time"}
_ALL_COLUMNS = re.compile(r"(?<!\()\*")


class Focus:
    """The details that count as state. It only grows, and a search that began before it grew starts again."""

    def __init__(self) -> None:
        self.details: set[Detail] = set()
        self.views: list[View] = []  # sends whose number and order count
        self._mixed: set[View] = set()  # those that have held more than stubs' replies
        self.is_touched = False  # whether the running step has read or written anything but its own message

    @property
    def size(self) -> int:
        return len(self.details) + len(self.views) + len(self._mixed)

    def on(self, detail: Detail) -> None:
        self.details.add(detail)
        self.is_touched = True

    def on_sends(self, view: View, sends: list[Send]) -> None:
        self.is_touched = True
        if len(sends) < 2:  # states are always told apart by whether a type was sent never, once, or more often
            return
        if view not in self.views:
            self.views.append(view)
        if not all(send.is_reply for send in sends):
            self._mixed.add(view)

    def orders(self, send: Send) -> bool:
        """Whether the check could tell when this was sent. Among themselves, replies follow their commands' order."""
        return any(view is None or send.kind in view for view in (self._mixed if send.is_reply else self.views))


class Watch:
    """Installs itself until `stack` closes."""

    def __init__(self, sandbox: Sandbox, focus: Focus, stack: ExitStack) -> None:
        self.deliveries: list[Delivery] = []
        self.read_clock = False
        self._sandbox, self._focus = sandbox, focus
        self._watch_contexts()
        self._watch_attributes(stack)
        self._watch_statements(sandbox.database.engine)
        sandbox.on_new_engine = self._watch_statements
        # The failures of thousands of imagined runs would bury the report.
        logger = logging.getLogger("relayer_sagas")
        logger.addFilter(self._hush)
        stack.callback(logger.removeFilter, self._hush)

    def reset(self) -> None:
        self.deliveries, self.read_clock, self._focus.is_touched = [], False, False

    @property
    def kept_to_itself(self) -> bool:
        """Whether all that ran since `reset` was a function of its message alone."""
        return not (self._focus.is_touched or self.read_clock or any(each.used_session for each in self.deliveries))

    def _hush(self, record: logging.LogRecord) -> bool:
        return False

    def _watch_contexts(self) -> None:
        app = self._sandbox.app

        def init(context: BaseContext, delivery: Delivery) -> None:
            BaseContext.__init__(context, delivery)
            self.deliveries.append(delivery)

        def now(context: BaseContext) -> datetime:
            self.read_clock = True
            return context._delivery.transaction.now

        base = app._context_class
        app._context_class = type(base.__name__, (base,), {"__slots__": (), "__init__": init, "now": property(now)})

    def _watch_attributes(self, stack: ExitStack) -> None:
        configure_mappers()
        classes: set[type] = set()
        for cls in self._sandbox.app._sagas.kinds:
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

    def _watch_statements(self, engine: Engine) -> None:
        @event.listens_for(engine, "before_cursor_execute")
        def note(connection: Connection, cursor: Any, sql: str, parameters: Any, context: Any, many: bool) -> None:
            is_foreign = connection is not self._sandbox.link.connection
            if not (is_foreign or any(map(_is_using_session, self.deliveries))):
                return
            self._focus.is_touched = True
            if "relayer_history" in sql and not sql.lstrip().startswith(("INSERT", "WITH given")):
                self._focus.on("history")
            statement = getattr(context.compiled, "statement", None)
            is_orm = getattr(statement, "_propagate_attrs", {}).get("compile_state_plugin") == "orm"
            if not is_orm and sql.lstrip()[:6].upper() == "SELECT":
                for name, detail in _ATTRIBUTES.items():
                    if name in sql or (detail == "version" and _ALL_COLUMNS.search(sql)):
                        self._focus.on(detail)


def _is_using_session(delivery: Delivery) -> bool:
    return delivery.used_session and delivery.is_open and delivery.transaction.is_open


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
