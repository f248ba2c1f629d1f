"""A double click sends a form twice, and the browser shows only the second answer. That must say what the first did."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from hashlib import sha256
from time import monotonic
from typing import Any

from anyio import CancelScope, sleep
from starlette.exceptions import HTTPException

from relayer_sagas.app.wiring import wiring_of
from relayer_sagas.base.errors import DatabaseUnavailableError
from relayer_sagas.console.exchange import Exchange
from relayer_sagas.console.guard import Fields
from relayer_sagas.storage.database import Database
from relayer_sagas.storage.reports import forms
from relayer_sagas.storage.slot import transaction_on

_KEPT = timedelta(seconds=20)
_KEPT_UNFINISHED = timedelta(minutes=10)  # its process may have died
_PATIENCE = 60.0


async def once(exchange: Exchange, form: Fields, act: Callable[[], Awaitable[Sequence[int]]]) -> Sequence[int]:
    """The counts that `act` gives, or gave for this very form. Any process may have had it, so the database knows."""
    if not exchange.text("once"):
        return await act()
    sent = (exchange.operator, exchange.here(), form.multi_items())
    id, database = sha256(ascii(sent).encode()).hexdigest(), wiring_of(exchange.app).database
    deadline = monotonic() + _PATIENCE
    with CancelScope(shield=True):  # some servers cancel the request that the browser gave up
        while earlier := await exchange.run(_begin, database, id):
            if earlier.result is not None:
                return list(map(int, earlier.result.split()))
            if monotonic() > deadline:
                raise HTTPException(409, "This form was sent before, and that is still at work or was cut short.")
            await sleep(0.1)
        counts = None
        try:
            return (counts := await act())
        finally:
            with suppress(DatabaseUnavailableError):
                await exchange.run(_end, database, id, counts)
    raise AssertionError("A shielded scope swallows no cancellation.")


def _begin(database: Database, id: str) -> Any:
    with transaction_on(database) as connection:
        database.dialect.lock_names(connection, ["console forms"])
        now = database.now(connection)
        return forms.begin(database.tables, connection, id, now, now + _KEPT_UNFINISHED)


def _end(database: Database, id: str, counts: Sequence[int] | None) -> None:
    with transaction_on(database) as connection:
        if counts is None:
            forms.forget(database.tables, connection, id)
        else:
            result = " ".join(str(int(each)) for each in counts)
            forms.finish(database.tables, connection, id, result, database.now(connection) + _KEPT)
