"""Saga state for plain handlers."""

from contextvars import ContextVar
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast, overload

from sqlalchemy.orm.exc import StaleDataError

from relayer_sagas.base.errors import ConfigurationError, DeliveryError, RelayerError
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery.context import delivery_of
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.effects import Decision, Outgoing
from relayer_sagas.delivery.hooks import EnvelopeHook
from relayer_sagas.messages.declare import message_types
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.sagas.catalog import SagaCatalog
from relayer_sagas.sagas.records import Role
from relayer_sagas.sagas.repository import StateRepository
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.stores import DocumentStore, is_document
from relayer_sagas.sagas.tracking import Loaded, put_back
from relayer_sagas.storage.records import Link, saga_id_parts

if TYPE_CHECKING:
    from relayer_sagas.sagas.documents import SagaDocument

Document = TypeVar("Document", bound="SagaDocument")

_COMPLETION_ATTEMPTS = 3

_current: ContextVar["_Scope | None"] = ContextVar("relayer_saga", default=None)


class SagaScope(Generic[Document]):
    """One message's hold on its document. Change `state` in place, or replace it with `set_state`."""

    def __init__(self, delivery: Delivery, state: Document, is_new: bool) -> None:
        self._delivery = delivery
        self._state = state  # as loaded; once the scope has ended, as it was left
        self._is_new = is_new
        self._is_open = True

    @property
    def state(self) -> Document:
        """For a new key, the class's defaults."""
        intents = self._intents() if self._is_open else []
        return cast(Document, intents[-1].state) if intents and intents[-1].state is not None else self._state

    @property
    def is_new(self) -> bool:
        return self._is_new

    def set_state(self, state: Document) -> None:
        if type(state) is not type(self._state):
            raise DeliveryError(f"set_state takes a {type(self._state).__name__}, not {type(state).__name__}.")
        self._ask(_Intent(self, state))

    def complete(self) -> None:
        """End the saga. Later messages for its key run with no scope."""
        self._ask(_Intent(self, None))

    def _ask(self, intent: "_Intent") -> None:
        if not self._is_open:
            raise DeliveryError("This saga scope has ended with its message.")
        if any((earlier.state is None) != (intent.state is None) for earlier in self._intents()):
            error = DeliveryError("set_state() and complete() cannot both be called for one message. Call one of them.")
            self._delivery.unit.fail(error)
        self._delivery.add([intent])

    def _intents(self) -> list["_Intent"]:
        return [each for each in self._delivery.unit.effects if type(each) is _Intent and each.scope is self]


class _Intent(Decision):
    """A new state, or None for completion."""

    def __init__(self, scope: SagaScope[Any], state: "SagaDocument | None") -> None:
        self.scope = scope
        self.state = state


class _Scope(SagaScope[Any]):
    """With what only the library may call. It has a savepoint take back in-place edits, also before there is a row."""

    @property
    def delivery(self) -> Delivery:
        return self._delivery

    @property
    def is_open(self) -> bool:
        return self._is_open

    def abandon(self) -> None:
        self._is_open = False

    def close(self) -> list[_Intent]:
        self._state, self._is_open = self.state, False
        return self._intents()

    def mark(self) -> Any:
        return self.state, deepcopy(self.state.__dict__)

    def restore(self, mark: Any) -> None:
        put_back(*mark)


@overload
def current_saga() -> SagaScope[Any] | None: ...
@overload
def current_saga(document: type[Document], /) -> SagaScope[Document] | None: ...
def current_saga(document: type[Any] | None = None, /) -> SagaScope[Any] | None:
    """The scope that a `SagaHook` gives this message: None with no key, an unmapped type or a completed saga.

    Name the document's class to have the scope typed; it is then None for any other document.
    """
    scope = _current.get()
    if scope is None or not scope.is_open or (document is not None and not isinstance(scope.state, document)):
        return None
    return scope


class SagaHook(EnvelopeHook):
    """Gives a consumer's plain handlers a document for each key of these messages, through `current_saga()`."""

    def __init__(self, document: "type[SagaDocument]", messages: object) -> None:
        if not is_document(document):
            raise ConfigurationError(f"SagaHook takes a SagaDocument subclass, not {document!r}.")
        if required := [name for name, field in document.model_fields.items() if field.is_required()]:
            raise ConfigurationError(
                f"A new {document.__name__} starts from its defaults, so give one to: {', '.join(required)}."
            )
        self.document = document
        self.types = message_types(messages)

    def before_dispatch(self, envelope: Envelope, ctx: Any) -> None:
        delivery = delivery_of(ctx) if ctx else None
        if delivery and isinstance(delivery.stateful, HookRepository) and delivery.stateful.hook is self:
            _current.set(delivery.stateful.open(delivery))
        elif (outer := _current.get()) and outer.delivery is not delivery:
            _current.set(None)  # this delivery was begun inside another's handler

    def abandon_scope(self, envelope: Envelope, ctx: Any) -> None:
        if (scope := _current.get()) and ctx and scope.delivery is delivery_of(ctx):
            scope.abandon()


class HookRepository(StateRepository):
    """A `SagaHook` in one consumer."""

    store: DocumentStore

    def __init__(self, hook: SagaHook, catalog: SagaCatalog, keeps_history: bool) -> None:
        super().__init__(hook.document, catalog, keeps_history)
        self.hook = hook

    def open(self, delivery: Delivery) -> _Scope | None:
        key = delivery.row.key if delivery.row.link == Link.REPLY else self.key_of(delivery, delivery.message)
        if key is None:
            return None
        loaded = self.find(delivery, key, delivery.envelope.tenant)
        if loaded is not None:
            self.refuse_repeat(delivery, loaded)
            if loaded.row.saga_status != SagaStatus.ACTIVE:
                return None
        state = loaded.state if loaded else self.hook.document()
        scope = _Scope(delivery, state, is_new=loaded is None)
        delivery.sender = saga_id = self.store.locate(key, delivery.envelope.tenant)[0]
        delivery.correlation_id = saga_id_parts(saga_id)[2]
        start, before = len(delivery.unit.effects), self.store.body_of(state)
        delivery.unit.states.documents.append(scope)
        self.expect_creation(delivery.unit)
        delivery.savers.append(partial(self._close, scope, key, loaded, before, start))
        return scope

    def _close(self, scope: _Scope, key: str, loaded: Loaded | None, before: bytes, start: int) -> None:
        """Saved with the handler's own work, not as an after-hook, so that no hook policy can drop it."""
        delivery, unit = scope.delivery, scope.delivery.unit
        intents, state, effects = scope.close(), scope.state, unit.effects[start:]
        completes = bool(intents) and intents[-1].state is None
        body = self.store.body_of(state)
        is_changed = (bool(intents) and not completes) or body != before
        sends = any(type(effect) is Outgoing for effect in effects)
        if not (is_changed or sends or completes):
            return
        if loaded is None:
            row = self.store.new_row(state, unit.session, unit.database, key, delivery.envelope.tenant)
            unit.session.add(row)
            loaded = self.watch_new(delivery, row, state)
        elif not (is_changed or sends or delivery.used_session):
            return self._complete(delivery, loaded)
        loaded.state = state
        status = SagaStatus(loaded.row.saga_status or SagaStatus.ACTIVE)  # the handler may have rejected it
        self.save(delivery, loaded, SagaStatus.COMPLETED if completes and status is SagaStatus.ACTIVE else status, body)
        self.record(delivery, loaded, Role.HANDLER, Outcome.APPLIED, effects)

    def _complete(self, delivery: Delivery, loaded: Loaded) -> None:
        """Nothing else was decided from the state that was read, so a newer one may be completed just as well."""
        unit = delivery.unit
        for _ in range(_COMPLETION_ATTEMPTS):
            try:
                with unit.session.begin_nested():
                    self.save(delivery, loaded, SagaStatus.COMPLETED)
                    self.record(delivery, loaded, Role.HANDLER, Outcome.APPLIED, ())
                return
            except StaleDataError:
                unit.states.loaded.remove(loaded)
                unit.session.expunge(loaded.row)
            newer = self.find_by_id(delivery, loaded.saga_id)
            if newer is None or newer.row.saga_status != SagaStatus.ACTIVE:
                return
            loaded = newer
        raise RelayerError(
            f"The {self.store.name!r} document changed under each of {_COMPLETION_ATTEMPTS} attempts to complete it."
        )
