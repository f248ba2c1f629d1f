"""Keeping a forked process off its parent's connections."""

import os
from weakref import WeakSet

from sqlalchemy import Engine, Pool

_engines: WeakSet[Engine] = WeakSet()
_inherited: list[Pool] = []  # kept for ever: collecting a connection could say goodbye on the parent's socket


def guard(engine: Engine) -> Engine:
    _engines.add(engine)
    return engine


def _before() -> None:
    """SQLite keeps its locks for each process, so a child with an inherited file would think that it held them."""
    for engine in list(_engines):
        if engine.dialect.name == "sqlite" and not engine.dialect.is_async:
            engine.dispose()


def _in_child() -> None:
    for engine in list(_engines):
        _inherited.append(engine.pool)
        engine.dispose(close=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_child=_in_child)
