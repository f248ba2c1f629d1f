"""`app.sagas`: reading and rejecting sagas from outside a delivery."""

from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

from sqlalchemy.orm import Session

from relayer_sagas.base.durations import seconds
from relayer_sagas.delivery.send.sending import sync_session_of
from relayer_sagas.messages.keys import key_text
from relayer_sagas.sagas import outside
from relayer_sagas.sagas.catalog import HasCatalog
from relayer_sagas.sagas.diagrams.graph import SagaGraph
from relayer_sagas.sagas.diagrams.history import SAMPLE, observe
from relayer_sagas.sagas.records import HistoryEntry, Role, typed_entry
from relayer_sagas.sagas.stores import StateStore
from relayer_sagas.sagas.waiting import Wait
from relayer_sagas.storage.records import Identity
from relayer_sagas.storage.slot import transaction_on
from relayer_sagas.storage.state import history, states

State = TypeVar("State")


TIMEOUT = timedelta(seconds=30)


class Sagas:
    """A key is its value, in any spelling, or a tuple for a composite primary key."""

    def __init__(self, app: HasCatalog) -> None:
        self._catalog = app.__catalog__

    def get(self, state: type[State], key: object, *, tenant: str | None = None) -> State | None:
        """The saga's state as last committed, detached from any session; None if there is no such saga."""
        store, _, identity = self._locate(state, key, tenant)
        database = self._catalog().environment.database
        with transaction_on(database, write=False) as connection, Session(connection) as session:
            row = states.load(session, store.mapper(database), identity)
        return None if row is None else store.state_of(row)

    def wait(
        self,
        state: type[State],
        key: object,
        timeout: timedelta = TIMEOUT,
        until: Callable[[State], object] | None = None,
        tenant: str | None = None,
    ) -> State:
        """The saga's state once it is completed or rejected, or once `until(state)` is true. It need not have started.

        Raises `TimeoutError`, or sooner `SagaStuckError` if a dead letter blocks the saga. It holds no connection.
        """
        limit, located = seconds(timeout, "The timeout of wait()"), self._locate(state, key, tenant)
        found: State = Wait(self._catalog(), *located, until).run(limit)
        return found

    def history(
        self, state: type, key: object, *, tenant: str | None = None, compensations: bool = False
    ) -> list[HistoryEntry]:
        """Its messages, steps and repairs, oldest first. With `compensations`, also what undid them."""
        left_out = (Role.OUTSIDE, Role.DISCARD, *(() if compensations else (Role.COMPENSATION, Role.REJECTION)))
        roles = [role for role in Role if role not in left_out]
        store, saga_id, identity = self._locate(state, key, tenant)
        environment = self._catalog().environment
        database = environment.database
        with transaction_on(database, write=False) as connection, Session(connection) as session:
            if (row := states.load(session, store.mapper(database), identity)) is not None:
                saga_id = store.saga_id_of(row)  # which may spell the key differently
            entries = history.entries(database.tables, connection, saga_id, roles)
        return [typed_entry(entry, environment.router, needs_key=True) for entry in entries]

    def reject(
        self, state: type, key: object, reason: str, *, tenant: str | None = None, session: Session | None = None
    ) -> bool:
        """Reject an active saga, which then compensates. Returns False if it has already ended or been rejected.

        With `session`, the rejection commits or rolls back with it. Raises `SagaNotFoundError`.
        """
        catalog, given = self._catalog(), None if session is None else sync_session_of(session)
        return outside.reject(catalog, given, catalog.known.of(state), key, tenant, reason)

    def diagram(self, state: type, *, sample: int = SAMPLE) -> SagaGraph:
        """The process as declared and as observed, with counts from the history of at most `sample` sagas."""
        catalog = self._catalog()
        return observe(catalog, catalog.known.of(state), sample)

    def _locate(self, state: type, key: object, tenant: str | None) -> tuple[StateStore, str, Identity]:
        store = self._catalog().known.of(state)
        return store, *store.locate(key_text(key if isinstance(key, tuple) else (key,)), tenant)
