"""A built consumer's settings, and what follows from them for one message."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from relayer_sagas.base.errors import RelayerError, UnknownMessageError
from relayer_sagas.base.runtime import Runtime
from relayer_sagas.delivery.delivery import Dispatcher, Owner
from relayer_sagas.delivery.failure.policy import FailurePolicy
from relayer_sagas.delivery.hooks import Hooks
from relayer_sagas.delivery.unit_of_work import Transaction
from relayer_sagas.messages.declare import MessageType
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.storage.records import Row, digest

if TYPE_CHECKING:
    from relayer_sagas.app.relayer import BaseRelayer


@dataclass(eq=False)
class Consumer:
    app: "BaseRelayer"
    name: str
    runtime: Runtime
    hooks: Hooks
    policy: FailurePolicy = field(default_factory=FailurePolicy)
    # These four go by wire name.
    types: dict[str, MessageType] = field(default_factory=dict)
    outside: dict[str, list[Dispatcher]] = field(default_factory=dict)  # handlers that run before the transaction
    dispatchers: dict[str, list[Dispatcher]] = field(default_factory=dict)
    owners: dict[str, Owner] = field(default_factory=dict)
    internal: set[str] = field(default_factory=set)  # wire names that only a saga sends, to itself
    middleware: tuple[Callable[..., Any], ...] = ()
    on_dead_letter: tuple[Callable[..., Any], ...] = ()
    settle: tuple[Callable[..., Any], ...] = ()
    time_limit: float = 300.0
    is_pessimistic: bool = False
    is_ordered: bool = False
    keeps_history: bool = True
    batch_size: int = 1
    sources: tuple[Any, ...] = ()

    def row_for(self, envelope: Envelope, key: str | None) -> Row:
        row = Row(envelope, self.name, key)
        if key is not None:
            if owner := self.owners.get(envelope.type):
                row.subject = owner.subject(key, envelope.tenant)
            if self.is_ordered:
                row.line = digest(self.name, row.subject or self._line_of(key, envelope.tenant))
        return row

    def _line_of(self, key: str, tenant: str | None) -> str:
        """A message that only handlers take waits in the same line as the saga's messages with its key."""
        owner = next(iter(self.owners.values()), None)
        return (owner and owner.subject(key, tenant)) or f"{tenant or ''}\t{key}"

    def row_for_arrival(self, envelope: Envelope) -> Row:
        """The key is read ahead of the delivery. A body that does not decode fails there, not here."""
        key = envelope.correlation_id
        kind = self.types.get(envelope.type)
        if kind and kind.key_fields and (self.is_ordered or envelope.type in self.owners):
            try:
                key = kind.key_of(self.decode(Row(envelope, self.name)))
            except RelayerError:
                key = None
        return self.row_for(envelope, key)

    def decode(self, row: Row) -> Any:
        envelope = row.envelope
        kind = self.types.get(envelope.type)
        if kind is None or (envelope.type in self.internal and not row.is_directed):
            raise UnknownMessageError(f"The consumer {self.name!r} has no handler or saga for {envelope.type!r}.")
        upcasters = self.app._upcasters
        return upcasters.decode(kind.codec, kind.name, envelope.body, stored=envelope.version, current=kind.version)

    def runs_outside(self, row: Row) -> bool:
        return row.envelope.type in self.outside and not row.is_directed

    def first_to_run(self, row: Row) -> Owner | None:
        """The row's owner, if loading its subject is the first thing that a delivery does."""
        kind = row.envelope.type
        owner = self.owners.get(kind)
        if owner is None or self.hooks or self.middleware or self.app._session_setups or not owner.is_keyed:
            return None
        return owner if id(self.dispatchers[kind][0]) == id(owner) else None

    def dispatchers_of(self, row: Row) -> list[Dispatcher]:
        dispatchers = self.dispatchers.get(row.envelope.type, [])
        if not row.is_directed:
            return dispatchers
        owner = self.owners.get(row.envelope.type)
        if found := [dispatcher for dispatcher in dispatchers if dispatcher is owner]:  # type: ignore[comparison-overlap]
            return found
        raise UnknownMessageError(f"The consumer {self.name!r} has no saga for {row.envelope.type!r}.")

    def skip(self, transaction: Transaction, row: Row) -> None:
        """A discarded step of a compensation must not be its end."""
        if row.undo is not None:
            if not self.internal:
                raise UnknownMessageError(f"The consumer {self.name!r} has no saga to go on compensating.")
            self.owners[next(iter(self.internal))].skip(transaction, row)
