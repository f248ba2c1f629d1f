"""Whether this code can use everything that is stored and may still be needed. It reads a page at a time."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import Table
from sqlalchemy.exc import DBAPIError

from relayer_sagas.app.wiring import Wiring
from relayer_sagas.base.errors import (
    ConfigurationError,
    DecodeError,
    ErasedError,
    MissingKeyError,
    RelayerError,
    UnknownMessageError,
    UnknownStepError,
)
from relayer_sagas.flows.definition import FlowDefinition
from relayer_sagas.flows.position import Mark, Position
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.messages.steps import type_of
from relayer_sagas.operations.locating import stores_of
from relayer_sagas.operations.records import CheckReport, Finding, Progress
from relayer_sagas.sagas.compensation import undoing
from relayer_sagas.sagas.repository import StateRepository
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.stores import DocumentStore, StateStore
from relayer_sagas.storage import schema
from relayer_sagas.storage.records import Identity, QueuedMessage, saga_id_parts
from relayer_sagas.storage.reports import queues, saga_search
from relayer_sagas.storage.reports.saga_search import Selection
from relayer_sagas.storage.slot import ConnectionSlot
from relayer_sagas.storage.state import history, progress
from relayer_sagas.storage.state.states import missing_columns

_PAGE = 1000  # rows to a transaction, so that none lasts long enough to hold back vacuum
_MOST_FINDINGS = 500
_UNENDED = (SagaStatus.ACTIVE, SagaStatus.COMPENSATING)
_NEVER_READ = (DecodeError.__name__, UnknownMessageError.__name__, UnknownStepError.__name__)


class Check:
    def __init__(self, wiring: Wiring, slot: ConnectionSlot, progress: Progress) -> None:
        self._wiring, self._slot, self._progress = wiring, slot, progress
        self._database = wiring.database
        self._findings: dict[tuple[object, ...], Finding] = {}
        self._checked: Counter[str] = Counter()

    def run(self) -> CheckReport:
        if self._check_version():
            self._check_rows(self._database.tables.outbox, "messages")
            self._check_rows(self._database.tables.dead_letters, "dead letters", "error_type")
            for store in stores_of(self._wiring):
                if self._check_tables(store):
                    self._check_sagas(store)
            self._check_other_documents()
        findings = sorted(self._findings.values(), key=lambda finding: (not finding.is_breaking, -finding.count))
        return CheckReport(tuple(findings), dict(+self._checked))

    def _check_version(self) -> bool:
        self._wiring.registry.require_all_built()
        try:
            with self._slot.transaction(write=False) as connection:
                schema.check(self._database, connection)
        except ConfigurationError as error:
            self._note("schema", "relayer_schema", None, "its version", error)
        return not self._findings

    def _check_tables(self, store: StateStore) -> bool:
        mappers = store.mapper(self._database).base_mapper.self_and_descendants
        is_whole = True
        for table in dict.fromkeys(table for mapper in mappers for table in mapper.tables):
            with self._slot.transaction(write=False) as connection:
                missing = missing_columns(connection, table)
            if missing != []:
                what = f"lacks the columns {', '.join(missing)}" if missing else "does not exist"
                error = ConfigurationError(f"The table {table.name} {what}. Migrate it before deploying.")
                self._note("schema", table.name, None, store.cls.__name__, error)
                is_whole = False
        return is_whole

    def _check_rows(self, table: Table, label: str, *more: str) -> None:
        after, read = 0, _PAGE
        while read == _PAGE:
            read = 0
            with self._slot.transaction(write=False) as connection:
                for row, record in queues.read_rows(connection, table, after, _PAGE, *more):
                    after, read = record.seq, read + 1
                    if (error := self._trouble_with(row)) is None:
                        continue
                    if more:
                        is_news = record.error_type not in _NEVER_READ or isinstance(error, MissingKeyError)
                        self._note("dead letter", row.consumer, row, f"id {row.seq}", error, is_news)
                    else:
                        example = f"key {row.key}" if row.key is not None else f"id {row.envelope.id}"
                        self._note(row.purpose.value, row.consumer, row, example, error)
            self._count(label, read)

    def _trouble_with(self, row: QueuedMessage) -> RelayerError | None:
        """What a delivery would fail on before it reached any of the application's handlers."""
        wiring = self._wiring
        if row.consumer not in wiring.registry.processors:
            return ConfigurationError(f"This code has no consumer or route named {row.consumer!r}.")
        consumer = wiring.registry.consumers.get(row.consumer)
        try:
            row.envelope = wiring.environment.serializer.decrypted(row.envelope)
            if consumer is None:
                return None  # a route publishes the bytes as they are
            consumer.decode(row)
            if row.self_addressed:
                consumer.dispatchers_of(row)
                saga = consumer.bindings[row.envelope.type].saga
                name, store = (
                    saga_id_parts(row.saga_id or "")[0],
                    saga.store if isinstance(saga, StateRepository) else None,
                )
                if store is not None and store.name != name:
                    return ConfigurationError(
                        f"It is for the saga {name!r}, which is now {store.name!r}. Set __saga_name__ = {name!r}."
                    )
        except RelayerError as error:
            return error
        return None

    def _check_sagas(self, store: StateStore) -> None:
        everything = self._wiring.catalog.all_of(store)
        unended = everything.having("saga_status", *_UNENDED)
        after: Identity | None = None
        while True:
            with self._slot.transaction(write=False) as connection:
                identities = unended.after(after).identities(connection, _PAGE)
            if not identities:
                break
            if not isinstance(store, DocumentStore):
                self._check_states(store, everything, identities)
                self._count("states", len(identities))
            saga_ids = [store.saga_id_of(everything.named(identity)) for identity in identities]
            if self._wiring.catalog.compensates(store):
                self._check_history(store, saga_ids)
            for flow in self._wiring.catalog.definitions_of(store):
                if isinstance(flow, FlowDefinition):
                    self._check_steps(store, flow, everything.among(identities), saga_ids)
            after = identities[-1]
        if isinstance(store, DocumentStore):
            self._check_documents(store, everything)

    def _check_states(self, store: StateStore, everything: Selection, identities: Sequence[Identity]) -> None:
        """A column's type may refuse a stored value, as an Enum does one whose member was removed."""
        try:
            with self._slot.transaction(write=False) as connection:
                for _ in everything.among(identities).read(connection, _PAGE):
                    pass
        except (RelayerError, DBAPIError):
            raise
        except Exception as error:
            if len(identities) == 1:
                key = saga_id_parts(store.saga_id_of(everything.named(identities[0])))[2]
                self._note("state", store.name, None, f"key {key}", error)
            else:
                middle = len(identities) // 2
                self._check_states(store, everything, identities[:middle])
                self._check_states(store, everything, identities[middle:])

    def _check_documents(self, store: DocumentStore, everything: Selection) -> None:
        after: Identity | None = None
        read = _PAGE
        while read == _PAGE:
            read = 0
            with self._slot.transaction(write=False) as connection:
                for record in everything.after(after).read(connection, _PAGE):
                    after, read = (record.name, record.tenant, record.key), read + 1
                    try:
                        store.state_of(record)
                    except RelayerError as error:
                        # One that has ended is read again only if a message arrives late.
                        self._note(
                            "document", store.name, None, f"key {record.key}", error, record.saga_status in _UNENDED
                        )
            self._count("documents", read)

    def _check_steps(self, store: StateStore, flow: FlowDefinition, page: Selection, saga_ids: Sequence[str]) -> None:
        with self._slot.transaction(write=False) as connection:
            standing = page.having("saga_status", SagaStatus.ACTIVE).steps(connection)
            positions = progress.positions(self._database.tables, connection, saga_ids)
        for identity, stands_at in standing:
            saga_id = store.saga_id_of(page.named(identity))
            position = Position.of(positions.get(saga_id), stands_at)
            needed = {name: mark for name, mark in position.steps.items() if mark is not Mark.DONE}
            for name, mark in (needed | ({position.next: Mark.QUEUED} if position.next else {})).items():
                step = flow.named.get(name)
                if step is None or (mark is Mark.WAITING and not step.awaits):
                    what = "which it no longer has" if step is None else "which no longer waits for a message"
                    error = UnknownStepError(
                        f"{flow.name} stands at the step {name!r}, {what}. Keep that step until no flow needs it; "
                        f"if it was renamed, write @step(name={name!r})."
                    )
                    row = QueuedMessage(Envelope("unused", type_of(name), b""), "")
                    self._note("flow", store.name, row, f"key {saga_id_parts(saga_id)[2]}", error)

    def _check_history(self, store: StateStore, saga_ids: Sequence[str]) -> None:
        tables, read = self._database.tables, 0
        without_undo = [name for name, undoes in self._wiring.catalog.steps_of(store).items() if not undoes]
        with self._slot.transaction(write=False) as connection:
            for entry in saga_search.read_entries(
                tables, connection, saga_ids, history.undoable(tables, (), without_undo)
            ):
                row, read = QueuedMessage(undoing(entry), entry.consumer, saga_id=entry.saga_id, undo=""), read + 1
                if error := self._trouble_with(row):
                    name, _, key = saga_id_parts(entry.saga_id)
                    self._note("history", name, row, f"key {key}", error)
        self._count("history entries", read)

    def _check_other_documents(self) -> None:
        known = [store.name for store in stores_of(self._wiring) if isinstance(store, DocumentStore)]
        with self._slot.transaction(write=False) as connection:
            others = saga_search.count_other_documents(self._database.tables, connection, known, _UNENDED)
        for name, count, key in others:
            error = ConfigurationError(f"No consumer of this code has a document named {name!r}.")
            self._note("document", name, None, f"key {key}", error, count=count)

    def _count(self, label: str, number: int) -> None:
        self._checked[label] += number
        self._progress(label, self._checked[label])

    def _note(
        self,
        place: str,
        owner: str,
        row: QueuedMessage | None,
        example: str,
        error: Exception,
        is_breaking: bool = True,
        count: int = 1,
    ) -> None:
        is_breaking &= not isinstance(error, ErasedError)  # no code could read it
        type_, version = (row.envelope.type, row.envelope.version) if row else (None, None)
        cause: tuple[object, ...] = (place, owner, type_, version, type(error), is_breaking)
        if cause not in self._findings and len(self._findings) >= _MOST_FINDINGS:
            cause, owner, type_ = (place, is_breaking), "(others)", None
        text = str(error) if isinstance(error, RelayerError) else f"{type(error).__name__}: {error}"
        known = self._findings.get(cause) or Finding(place, owner, type_, 0, example, text, is_breaking)
        self._findings[cause] = replace(known, count=known.count + count)
