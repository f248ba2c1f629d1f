"""Handling everything that is due, on the caller's thread or task."""

from contextlib import ExitStack, suppress
from time import monotonic
from typing import TYPE_CHECKING

from relayer_sagas.base.errors import DatabaseUnavailableError
from relayer_sagas.storage.queue import claims, outbox
from relayer_sagas.storage.slot import Link
from relayer_sagas.worker.backlog import Backlog, subjects_of
from relayer_sagas.worker.settings import Settings, choose_processors

if TYPE_CHECKING:
    from relayer_sagas.app.relayer import BaseRelayer


def drain(app: "BaseRelayer", settings: Settings | None = None) -> int:
    settings = settings or Settings.of()
    backlog = Backlog(choose_processors(app, settings.consumers), 1, settings.lease, is_told=False, runtime=None)
    attempts = 0
    with ExitStack() as stack:
        link = stack.enter_context(Link(app._database))
        app._check_schema(link)
        for name in backlog.processors:
            for service in app._services[name]:
                stack.callback(service.start(1, draining=True), settings.stop_timeout)
        stack.callback(_release, link, backlog, 0.0)
        while work := backlog.next(None):
            started = monotonic()
            if work is True:
                backlog.claim(link)
                continue
            if backlog.is_deep:
                claims.refresh_plans(link)
            subjects = subjects_of(work)
            try:
                outcomes = backlog.processors[work[0].consumer].process(link, work, settings.lease)
            except BaseException:
                backlog.give_back(work)
                raise
            attempts += sum(outcome is not None for outcome in outcomes)
            backlog.finish(work, subjects, monotonic() - started)
            _release(link, backlog, settings.lease / 2)
    return attempts


def _release(link: Link, backlog: Backlog, age: float) -> None:
    if backlog.expire(age):
        # In an outage the claims expire by themselves.
        with suppress(DatabaseUnavailableError), link.transaction() as connection:
            outbox.release(link.database, connection, backlog.take_returned())
