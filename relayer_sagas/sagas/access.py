"""`app.sagas`: reading and rejecting sagas from outside a delivery."""

from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from sqlalchemy.orm import Session

from relayer_sagas.base.errors import SagaNotFoundError, UnknownMessageError
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery.send.sending import connection_of, sync_session_of
from relayer_sagas.delivery.session import DeliverySession
from relayer_sagas.delivery.unit_of_work import Then
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.messages.keys import key_text
from relayer_sagas.sagas.compensation import Step
from relayer_sagas.sagas.diagrams.graph import SagaGraph
from relayer_sagas.sagas.diagrams.history import SAMPLE, observe
from relayer_sagas.sagas.records import HistoryEntry, Role, Sent
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.stores import Kind
from relayer_sagas.storage.engines import begin_immediate
from relayer_sagas.storage.queue import writes
from relayer_sagas.storage.records import Changed, Entry, storable
from relayer_sagas.storage.state import history, states

if TYPE_CHECKING:
    from relayer_sagas.app.relayer import BaseRelayer

State = TypeVar("State")


class Sagas:
    """A key is its value, in any spelling, or a tuple for a composite primary key."""

    def __init__(self, app: "BaseRelayer") -> None:
        self._app = app

    def get(self, state: type[State], key: object, *, tenant: str | None = None) -> State | None:
        """The saga's state as last committed, detached from any session; None if there is no such saga."""
        kind, _, identity = self._locate(state, key, tenant)
        database = self._app._database
        with self._app._transaction(write=False) as connection, Session(connection) as session:
            row = states.load(session, kind.mapper(database), identity)
        return None if row is None else kind.state_of(row)

    def history(
        self, state: type, key: object, *, tenant: str | None = None, compensations: bool = False
    ) -> list[HistoryEntry]:
        """The messages that the saga saw, oldest first. With `compensations`, also the steps that undid them."""
        roles = list(Role) if compensations else [Role.MESSAGE, Role.HANDLER]
        kind, subject, identity = self._locate(state, key, tenant)
        database = self._app._database
        with self._app._transaction(write=False) as connection, Session(connection) as session:
            if (row := states.load(session, kind.mapper(database), identity)) is not None:
                subject = kind.subject_of(row)  # which may spell the key differently
            return [self._typed(entry) for entry in history.entries(database, connection, subject, roles)]

    def reject(
        self, state: type, key: object, reason: str, *, tenant: str | None = None, session: Session | None = None
    ) -> bool:
        """Reject an active saga, which then compensates. Returns False if it has already ended or been rejected.

        With `session`, the rejection commits or rolls back with it. Raises `SagaNotFoundError`.
        """
        if session is not None:
            return self._reject(sync_session_of(session), state, key, reason, tenant)
        with self._app._transaction() as connection, Session(connection) as own:
            is_rejected = self._reject(own, state, key, reason, tenant)
        self._app._committed((), set(self._app._consumers))
        return is_rejected

    def diagram(self, state: type, *, sample: int = SAMPLE) -> SagaGraph:
        """The process as declared and as observed, with counts from the history of at most `sample` sagas."""
        return observe(self._app, self._app._sagas.kind_of(state), sample)

    def _reject(self, session: Session, state: type, key: object, reason: str, tenant: str | None) -> bool:
        kind, _, identity = self._locate(state, key, tenant)
        database = self._app._database
        compensator = self._app._sagas.first_of(kind)[1].compensator
        connection, mapper = connection_of(session, database), kind.mapper(database)
        session.flush()
        if database.is_postgres:
            states.lock(session, mapper, identity)
        else:
            begin_immediate(connection)
        row = states.load(session, mapper, identity, refresh=True)
        if row is None:
            raise SagaNotFoundError(f"No {state.__name__} saga has the key {key!r}.")
        if row.saga_status != SagaStatus.ACTIVE:
            return False
        subject = kind.subject_of(row)
        now = row.saga_updated_at = database.now(connection)
        row.saga_status = SagaStatus.COMPENSATING
        session.flush()
        ended = Changed(subject, ended=True)
        first = partial(compensator.next_row, database, connection, subject, Step(storable(str(reason))), tenant, None)
        if isinstance(session, DeliverySession) and (transaction := session.relayer_transaction).database is database:
            # It may have buffered this saga's latest history entry and timeouts, which must be written first.
            transaction.add([ended, Then(lambda: transaction.effects.append(first()))])
        else:
            writes.write(database, connection, [ended, first()], now, notify=not session.twophase)
        return True

    def _locate(self, state: type, key: object, tenant: str | None) -> tuple[Kind, str, states.Identity]:
        kind = self._app._sagas.kind_of(state)
        return kind, *kind.locate(key_text(key if isinstance(key, tuple) else (key,)), tenant)

    def _typed(self, entry: Entry) -> HistoryEntry:
        return HistoryEntry(
            sequence=entry.seq or 0,
            envelope=entry.envelope,
            consumer=entry.consumer,
            role=Role(entry.role),
            outcome=Outcome(entry.outcome),
            status=SagaStatus(entry.status),
            reason=entry.reason,
            sent=tuple(Sent(*pair) for pair in entry.sent),
            time=entry.recorded_at,
            _decode=self._decode,
        )

    def _decode(self, envelope: Envelope) -> Any:
        kind = self._app._router.types.get(envelope.type)
        if kind is None:
            raise UnknownMessageError(f"No consumer of this application knows {envelope.type!r}.")
        upcasters = self._app._upcasters
        return upcasters.decode(kind.codec, kind.name, envelope.body, stored=envelope.version, current=kind.version)
