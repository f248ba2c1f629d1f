"""What differs between a mapped state and a document: how a key finds the row, and how the row holds the state."""

import re
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeGuard
from uuid import UUID

from sqlalchemy import (
    ARRAY,
    CHAR,
    JSON,
    NCHAR,
    ColumnElement,
    PickleType,
    Table,
    Text,
    TypeDecorator,
    Uuid,
    cast,
    inspect,
    literal,
)
from sqlalchemy.orm import Mapper, Session, object_session
from sqlalchemy.orm.attributes import instance_state
from sqlalchemy.types import TypeEngine

from relayer_sagas.base.errors import ConfigurationError, DecodeError, DeliveryError, MessageError
from relayer_sagas.messages.codec import Codec
from relayer_sagas.messages.declare import MessageType
from relayer_sagas.messages.encryption import from_storage
from relayer_sagas.messages.keys import key_parts, key_text
from relayer_sagas.messages.serializer import Serializer
from relayer_sagas.sagas import defaults
from relayer_sagas.sagas.state import (
    DocumentMeta,
    HasStep,
    HasTenant,
    MappedState,
    SagaState,
    SagaStatus,
    XminSagaState,
)
from relayer_sagas.storage.compat import variants_of
from relayer_sagas.storage.database import Database
from relayer_sagas.storage.records import Identity, saga_id_of, saga_id_parts
from relayer_sagas.storage.state.documents import document_mapper
from relayer_sagas.storage.types import is_custom

if TYPE_CHECKING:
    from relayer_sagas.sagas.documents import SagaDocument

_UUID = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
_LONGEST_NAME = 100


class StateStore(ABC):
    """One state class. Its row is the versioned ORM object; its state is what saga code is given."""

    version_attribute = "saga_version"
    may_keep_version = False  # whether a change may leave it as it was, so that only a lock keeps others out
    mutable_attributes: tuple[str, ...] = ()  # columns whose values can change in place, unseen by the ORM
    custom_attributes: frozenset[str] = frozenset()  # those of them that are so only if they hold a container
    json_attributes: frozenset[str] = frozenset()  # those of them whose repr shows all that they hold
    is_tenanted = False  # whether a tenant is required
    has_tenants = True  # whether one is part of its sagas' ids
    has_step = True  # whether its row has the library's `saga_step`

    def __init__(self, cls: type, name: str) -> None:
        if not (isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME and name.isprintable()):
            raise ConfigurationError(f"{cls.__name__}'s saga name must be 1 to {_LONGEST_NAME} printable characters.")
        self.cls = cls
        self.name = name

    @abstractmethod
    def mapper(self, database: Database) -> Mapper[Any]: ...

    def mapper_for_sessions(self, database: Database) -> Mapper[Any]:
        """For a session that the application's code uses, and in which it may change how names resolve."""
        return self.mapper(database)

    @abstractmethod
    def locate(self, key: str, tenant: str | None) -> tuple[str, Identity]:
        """The saga id, which spells each key one way, and the primary key. Raises `MessageError` for a misfit."""

    @abstractmethod
    def saga_id_of(self, row: Any) -> str: ...

    @abstractmethod
    def state_of(self, row: Any) -> Any: ...

    @abstractmethod
    def new_row(self, state: Any, session: Session, database: Database, key: str | None, tenant: str | None) -> Any:
        """The row for a state that `create` returned."""

    @abstractmethod
    def saga_id_in_sql(self, database: Database) -> ColumnElement[str] | None:
        """Of each row, unless only Python can spell its key."""

    def identity_of(self, saga_id: str) -> Identity:
        _, tenant, key = saga_id_parts(saga_id)
        return self.locate(key, tenant)[1]

    def key_values(self, row: Any) -> list[object]:
        """The parts of the primary key that saga code can reach."""
        return []

    def lacks_key(self, state: Any) -> bool:
        """Whether `create` left some of the key to a column's default."""
        return False

    def require_instance(self, state: object, method: str) -> None:
        if not isinstance(state, self.cls):
            raise DeliveryError(f"{method} must return a {self.cls.__name__} or None, not {type(state).__name__}.")


class MappedStore(StateStore):
    def __init__(self, cls: type) -> None:
        mapper: object = inspect(cls, raiseerr=False)
        if hasattr(cls, "__sqlmodel_relationships__"):
            _check_sqlmodel(cls, is_mapped=isinstance(mapper, Mapper))
        if not isinstance(mapper, Mapper):
            raise ConfigurationError(
                f"{cls.__name__} is not mapped. Declare it as 'class {cls.__name__}(SagaState, Base)', with a "
                "__tablename__ and a primary key, or derive it from SagaDocument."
            )
        if not issubclass(cls, MappedState) or mapper.version_id_col is None:
            raise ConfigurationError(
                f"{cls.__name__} has no version column (version_id_col). Add the SagaState mixin, as in "
                f"'class {cls.__name__}(SagaState, Base)', and leave its saga_version as it is."
            )
        table = mapper.base_mapper.local_table
        if not isinstance(table, Table):
            raise ConfigurationError(f"{cls.__name__} must be mapped to a table.")
        super().__init__(cls, getattr(cls, "__saga_name__", table.name))
        self.table: Table = table
        self._mapper: Mapper[Any] = mapper
        self.is_tenanted = self.has_tenants = issubclass(cls, HasTenant)
        self.is_xmin = issubclass(cls, XminSagaState)
        self.may_keep_version = mapper.version_id_generator is False and not self.is_xmin
        self.has_step = issubclass(cls, HasStep)
        attribute_of: dict[object, str] = {column: name for name, column in mapper.columns.items()}
        self.version_attribute = attribute_of.get(mapper.version_id_col, "saga_version")
        self._identity = [mapper.get_property_by_column(column).key for column in mapper.primary_key]
        self._tenant_index = self._identity.index("tenant_id") if self.is_tenanted else None
        self._key = [name for index, name in enumerate(self._identity) if index != self._tenant_index]
        if not self._key:
            raise ConfigurationError(f"{cls.__name__} needs a primary key column of its own, beside tenant_id.")
        self._key_types = [_key_type(mapper.columns[name]) for name in self._key]
        self._generated = {name for name in self._key if _is_generated(mapper.base_mapper.columns[name], table)}
        columns = [pair for each in mapper.self_and_descendants for pair in each.columns.items()]
        mutable = {name for name, column in columns if _is_mutable(column.type)}
        self.custom_attributes = frozenset(name for name, column in columns if is_custom(column.type)) - mutable
        self.mutable_attributes = tuple(mutable | self.custom_attributes)
        self.json_attributes = frozenset(name for name, column in columns if isinstance(column.type, JSON | ARRAY))
        self._located = lru_cache(maxsize=2048)(self._locate)  # a delivery asks several times
        self._defaults = defaults.defaults_of(mapper)
        if self._defaults:
            defaults.listen_last(mapper)  # now, since adding a listener during another thread's flush would fail that

    def mapper(self, database: Database) -> Mapper[Any]:
        return self._mapper

    def locate(self, key: str, tenant: str | None) -> tuple[str, Identity]:
        return self._located(key, tenant)

    def _locate(self, key: str, tenant: str | None) -> tuple[str, Identity]:
        parts = key_parts(key, self._key_types)
        if self._tenant_index is None:
            return saga_id_of(self.name, None, key_text(parts)), parts
        index = self._tenant_index
        identity = (*parts[:index], self.require_tenant(tenant), *parts[index:])
        return saga_id_of(self.name, tenant, key_text(parts)), identity

    def key_values(self, row: Any) -> list[object]:
        return [getattr(row, name) for name in self._identity]

    def lacks_key(self, state: Any) -> bool:
        return any(getattr(state, name) is None for name in self._key)

    def key_columns(self, key: str) -> dict[str, Any]:
        """The values of the key's attributes, without the tenant."""
        return dict(zip(self._key, key_parts(key, self._key_types), strict=True))

    def check_key(self, message: MessageType) -> None:
        """Refuse a message whose key the default `load` could never look up."""
        if message.key_fields and len(message.key_fields) != len(self._key):
            aside = " Leave tenant_id out: it comes from the envelope." if self.is_tenanted else ""
            raise ConfigurationError(
                f"The key of {message.cls.__name__} is ({', '.join(message.key_fields)}), but the primary key of "
                f"{self.cls.__name__} is ({', '.join(self._key)}). Name one field for each column in @message(key=), "
                f"or override load.{aside}"
            )

    def require_tenant(self, tenant: str | None) -> str:
        if tenant is None:
            raise MessageError(f"{self.cls.__name__} is a TenantSagaState, but no tenant was given. Pass tenant=.")
        return tenant

    def saga_id_of(self, row: Any) -> str:
        key = key_text([getattr(row, name) for name in self._key])
        return self.locate(key, row.tenant_id if self.is_tenanted else None)[0]

    def saga_id_in_sql(self, database: Database) -> ColumnElement[str] | None:
        columns = self._mapper.base_mapper.columns
        key = columns[self._key[0]]
        is_dashed = isinstance(key.type, Uuid) and key.type.native_uuid and database.engine.dialect.supports_native_uuid
        is_plain = self._key_types[0] in (int, str) and not isinstance(key.type, TypeDecorator)
        if len(self._key) > 1 or is_custom(key.type) or not (is_plain or is_dashed):
            return None
        tenant = columns["tenant_id"] if self.is_tenanted else ""
        return literal(f"{self.name}\t", Text) + tenant + "\t" + cast(key, Text)

    def state_of(self, row: Any) -> Any:
        return row

    def new_row(self, state: Any, session: Session, database: Database, key: str | None, tenant: str | None) -> Any:
        if object_session(state) not in (None, session) or instance_state(state).detached:
            raise DeliveryError(f"create returned a {self.cls.__name__} from another session. Return a new instance.")
        if self.is_tenanted:
            if state.tenant_id not in (None, tenant):
                raise DeliveryError(f"create set tenant_id to {state.tenant_id!r}, but the tenant is {tenant!r}.")
            state.tenant_id = tenant
        if not instance_state(state).has_identity:
            mapper = instance_state(state).mapper
            defaults.show(state, self._defaults if mapper is self._mapper else defaults.defaults_of(mapper))
        for name in self._key:
            if getattr(state, name) is None and name not in self._generated:
                raise DeliveryError(f"create left {self.cls.__name__}.{name}, its primary key, unset. Set it there.")
        return state


class DocumentStore(StateStore):
    def __init__(self, cls: "type[SagaDocument]", serializer: Serializer) -> None:
        if cls.__saga_name__ is None:
            raise ConfigurationError(
                f"{cls.__name__} has no name. Write 'class {cls.__name__}(SagaDocument, name=...)'."
            )
        super().__init__(cls, cls.__saga_name__)
        self.version = cls.__saga_body_version__
        self.codec = Codec(cls)
        self._serializer = serializer

    def mapper(self, database: Database) -> Mapper[Any]:
        return document_mapper(database.tables)

    def mapper_for_sessions(self, database: Database) -> Mapper[Any]:
        return document_mapper(database.dialect.tables)

    def locate(self, key: str, tenant: str | None) -> tuple[str, Identity]:
        key = key.lower() if _UUID.fullmatch(key) else key
        return saga_id_of(self.name, tenant, key), (self.name, tenant or "", key)

    def saga_id_of(self, row: Any) -> str:
        return saga_id_of(self.name, row.tenant, row.key)

    def saga_id_in_sql(self, database: Database) -> ColumnElement[str]:
        columns = database.tables.documents.c
        return literal(f"{self.name}\t", Text) + columns.tenant + "\t" + columns["key"]

    def state_of(self, row: Any) -> "SagaDocument":
        """`row` is anything with the documents table's columns as attributes."""
        try:
            document: SagaDocument = self._serializer.decode(self, from_storage(row.body), row.body_version)
        except DecodeError as error:
            raise DecodeError(f"The stored {self.name!r} document {row.key!r} cannot be read. {error}") from error
        document.__saga_loaded__(
            DocumentMeta(row.saga_version, SagaStatus(row.saga_status), row.saga_updated_at, row.saga_step)
        )
        return document

    def new_row(self, state: Any, session: Session, database: Database, key: str | None, tenant: str | None) -> Any:
        if key is None:
            raise DeliveryError(
                f"A {self.cls.__name__} is stored under its message's key, and this has none. "
                "Declare key= in @message(), or send it with a correlation_id."
            )
        row = self.mapper_for_sessions(database).class_()
        row.name, row.tenant, row.key = self.locate(key, tenant)[1]
        return row

    def write_back(self, row: Any, body: bytes) -> None:
        row.body, row.body_version = self._serializer.cipher.encrypt(body), self.version

    def stored_body(self, row: Any) -> bytes:
        """In clear. Raises as `Serializer.decrypted` does."""
        return self._serializer.cipher.decrypt(from_storage(row.body))

    def body_of(self, state: Any) -> bytes:
        return self._serializer.encode(self, state)


def is_document(cls: object) -> "TypeGuard[type[SagaDocument]]":
    """Asked without importing `SagaDocument`, which sets up pydantic's models for programs that may use none."""
    return isinstance(cls, type) and hasattr(cls, "__saga_body_version__")


class StateStores:
    """One store for each state class, made on first use."""

    def __init__(self, serializer: Serializer) -> None:
        self._serializer = serializer
        self._known: dict[type, StateStore] = {}

    def of(self, cls: object) -> StateStore:
        if not isinstance(cls, type):
            raise ConfigurationError(f"A saga's state must be a class, not {cls!r}.")
        if cls not in self._known:
            self._known[cls] = DocumentStore(cls, self._serializer) if is_document(cls) else MappedStore(cls)
        return self._known[cls]


class _UuidText:
    """Reads the key of a `Uuid(as_uuid=False)` column."""

    def __new__(cls, text: str) -> Any:
        return str(UUID(text))


class _Unpadded:
    """Reads the key of a `CHAR` column, which PostgreSQL gives back padded with blanks."""

    def __new__(cls, text: str) -> Any:
        return text.rstrip(" ")


def _check_sqlmodel(cls: Any, *, is_mapped: bool) -> None:
    name = cls.__name__
    if issubclass(cls, SagaState) or not (is_mapped and issubclass(cls, MappedState)):
        raise ConfigurationError(
            f"{name} is a SQLModel, so declare it as 'class {name}(SagaModel, table=True)', with SagaModel or "
            "FlowModel from relayer_sagas.sqlmodel. It cannot derive from another table."
        )
    if cls.model_config.get("frozen"):
        raise ConfigurationError(f"{name} is frozen, and a saga's state changes with each message. Remove frozen=True.")


def _is_generated(column: Any, table: Table) -> bool:
    """Whether an INSERT gives it a value."""
    return column is table.autoincrement_column or column.default is not None or column.server_default is not None


def _key_type(column: Any) -> type | None:
    if isinstance(column.type, CHAR | NCHAR):
        return _Unpadded
    if isinstance(column.type, Uuid) and not column.type.as_uuid:
        return _UuidText
    for candidate in (column.type, getattr(column.type, "impl_instance", column.type)):
        try:
            python_type: type = candidate.python_type
        except NotImplementedError:
            continue
        if python_type is not object:
            return python_type
    return None


def _is_mutable(column_type: TypeEngine[Any]) -> bool:
    if isinstance(column_type, JSON | ARRAY | PickleType) or type(column_type).__name__ == "HSTORE":
        return True
    variants = variants_of(column_type).values()
    inner = [column_type.impl_instance] if isinstance(column_type, TypeDecorator) else []
    return any(_is_mutable(each) for each in (*inner, *variants))
