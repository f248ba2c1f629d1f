"""Finding the saga that a message is for, or creating it."""

from sqlalchemy.orm import object_session
from sqlalchemy.orm.attributes import instance_state

from relayer_sagas.base.errors import DeliveryError, MessageError
from relayer_sagas.base.interruptions import DeadLetterRequested, Obsolete
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.effects import Cancelled
from relayer_sagas.messages.declare import message_type
from relayer_sagas.messages.encryption import EMPTY
from relayer_sagas.sagas import defaults
from relayer_sagas.sagas.call import SagaCall
from relayer_sagas.sagas.catalog import SagaCatalog
from relayer_sagas.sagas.definition import Method, SagaDefinition
from relayer_sagas.sagas.repository import StateRepository
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.stores import DocumentStore, MappedStore
from relayer_sagas.sagas.tracking import Loaded
from relayer_sagas.storage.compat import expunge_only
from relayer_sagas.storage.records import Link, saga_id_of, saga_id_parts
from relayer_sagas.storage.state import states, timeouts


class SagaLoader(StateRepository):
    def __init__(self, definition: SagaDefinition, catalog: SagaCatalog, keeps_history: bool) -> None:
        super().__init__(definition.state, catalog, keeps_history)
        self.definition = definition
        self.is_keyed = definition.load is None

    def _load(self, call: SagaCall) -> Loaded | None:
        delivery = call.delivery
        if isinstance(self.store, MappedStore) and self.store.is_tenanted:
            try:
                self.store.require_tenant(delivery.envelope.tenant)
            except MessageError as error:
                raise DeadLetterRequested() from error
        if delivery.row.timeout is not None:
            return self._load_for_timeout(delivery, delivery.row.timeout)
        if delivery.row.link == Link.REPLY:
            return self.find_by_id(delivery, delivery.row.saga_id or "")
        if self.is_keyed or (load := self.definition.load) is None:
            return call.found[0] if call.load_by_key(delivery.message) is not None else None
        delivery.used_session = True
        loaded = (
            self._ask(call, load) if delivery.unit.database.dialect.max_writers == 1 else self._ask_locking(call, load)
        )
        if loaded is not None and loaded.expected is None:
            loaded.expected = getattr(loaded.row, self.store.version_attribute)
        return loaded

    def _has_unique_key(self, delivery: Delivery) -> bool:
        """Whether two starts of one saga are sure to collide."""
        return self.is_keyed or isinstance(self.store, DocumentStore) or delivery.unit.database.dialect.max_writers == 1

    def _load_or_take_turn(self, call: SagaCall) -> Loaded | None:
        """Starts whose queries looked for a value in common may be for one saga, so they take turns, and ask again."""
        delivery = call.delivery
        connection, values = delivery.unit.lend_connection(), list[object]()
        connection.asked_for = values
        try:
            if loaded := self._load(call):
                return loaded
        finally:
            connection.asked_for = None
        tenant = delivery.envelope.tenant if self.store.is_tenanted else None
        # In one spelling, since a column or the query may ignore case and blanks.
        texts = {ascii(str(value).strip().casefold()) for value in values if value != tenant}
        names = [saga_id_of(self.store.name, tenant, text) for text in texts or [""]]
        delivery.unit.database.dialect.lock_names(connection, names)
        return self._load(call)

    def _ask_locking(self, call: SagaCall, load: Method) -> Loaded | None:
        """The application's query takes no lock, so where one is needed, take it on what that finds, and ask again.

        A query that leaves out the version needs one: read later, the version might be newer than the other columns.
        """
        unit = call.delivery.unit
        session = unit.session
        held = set(map(instance_state, session))  # middleware or a hook may go on to change these
        loaded = self._ask(call, load)
        if (
            loaded is None
            or loaded in call.found
            or not (unit.locks_states or self.store.may_keep_version or loaded.expected is None)
        ):
            return loaded
        unit.states.loaded.remove(loaded)
        session.flush()
        unit.database.dialect.lock_states(session, self.mapper, [self.store.identity_of(loaded.saga_id)])
        if instance_state(loaded.row) in held:
            session.refresh(loaded.row)
        expunge_only(session, set(map(instance_state, session)) - held)
        return self._ask(call, load)

    def _ask(self, call: SagaCall, load: Method) -> Loaded | None:
        delivery, store = call.delivery, self.store
        state = delivery.call(load, delivery.message)
        if state is None:
            return None
        store.require_instance(state, "load")
        for loaded in call.found:
            if loaded.state is state:
                return loaded
        if isinstance(store, DocumentStore):
            raise DeliveryError("For a document, load must return what super().load() found for some message.")
        if object_session(state) is not delivery.unit.session or not instance_state(state).persistent:
            raise DeliveryError(
                f"load returned a {store.cls.__name__} that is new or from another session. Query with ctx.session."
            )
        if store.is_tenanted and state.tenant_id != delivery.envelope.tenant:
            raise DeliveryError(f"load returned another tenant's {store.cls.__name__}.")
        return self.watch(delivery, state, state, store.saga_id_of(state))

    def _load_for_timeout(self, delivery: Delivery, name: str) -> Loaded:
        unit, tables = delivery.unit, delivery.unit.database.dialect.tables
        loaded = self.find_by_id(delivery, delivery.row.saga_id or "")
        # Asked after loading: a cancellation that commits later changes the version, and so this attempt is rerun.
        if loaded is None or not timeouts.is_current(tables, unit.require_connection(), delivery.row):
            unit.fail(Obsolete(f"The timeout {name!r} was cancelled or replaced."))
        unit.effects.append(Cancelled(loaded.saga_id, name))
        return loaded

    def _create(self, call: SagaCall) -> Loaded | None:
        delivery, store = call.delivery, self.store
        unit, envelope = delivery.unit, delivery.envelope
        key = delivery.correlation_id = self.key_of(delivery, delivery.message)
        call.begin_creation()
        self.expect_creation(unit)
        state = delivery.call(self.definition.create, delivery.message)
        if state is None:
            return None
        store.require_instance(state, "create")
        is_defaulted = self.is_keyed and message_type(type(delivery.message)).key_fields and store.lacks_key(state)
        row = store.new_row(state, unit.session, unit.database, key, envelope.tenant)
        if is_defaulted and store.lacks_key(row):
            raise DeliveryError(f"create left {store.cls.__name__}'s primary key unset. Set it there from the message.")
        if is_defaulted and store.saga_id_of(row) != self.saga_id(key or "", envelope.tenant):
            raise DeliveryError(
                f"create left {store.cls.__name__}'s primary key to its default, so no message with the key {key!r} "
                "would find it again. Set it there from the message."
            )
        row.saga_status, row.saga_updated_at = SagaStatus.ACTIVE, unit.now
        if isinstance(store, DocumentStore):
            store.write_back(row, EMPTY)  # its body is written after the transition, but an autoflush may come first
        unit.session.add(row)
        if store.lacks_key(row):  # the database makes it
            defaults.before_flush(instance_state(row), unit.session)
            unit.session.flush()
        return self.watch_new(delivery, row, state)

    def _require_findable(self, delivery: Delivery, loaded: Loaded) -> None:
        """A new saga that the default `load` cannot find by its first message's key is lost to all the others."""
        if not (self.is_keyed and message_type(type(delivery.message)).key_fields):
            return
        key = self.key_of(delivery, delivery.message) or ""
        saga_id, identity = self.store.locate(key, delivery.envelope.tenant)
        if saga_id == loaded.saga_id:
            return
        delivery.unit.session.flush()  # the column may have its own idea of equality, such as ignoring case
        if states.load(delivery.unit.session, self.mapper, identity) is not loaded.row:
            raise DeliveryError(
                f"create gave the {self.store.cls.__name__} the key {saga_id_parts(loaded.saga_id)[2]!r}, but its "
                f"message has the key {key!r}, by which nothing would find it again. Use the message's key as it is, "
                "or override load."
            )
