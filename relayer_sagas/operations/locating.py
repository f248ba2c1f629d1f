"""From the name and key that an operator gives to one saga."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sqlalchemy.exc import DBAPIError

from relayer_sagas.app.wiring import Wiring
from relayer_sagas.base.errors import MessageError, SagaNotFoundError
from relayer_sagas.messages.keys import key_text
from relayer_sagas.operations.records import SagaId
from relayer_sagas.operations.values import searchable
from relayer_sagas.sagas.stores import StateStore
from relayer_sagas.storage.connection import Fault
from relayer_sagas.storage.records import Identity, saga_id_parts


class Located(NamedTuple):
    store: StateStore
    saga_id: str
    identity: Identity

    @property
    def key(self) -> str:
        return saga_id_parts(self.saga_id)[2]

    @property
    def tenant(self) -> str | None:
        return saga_id_parts(self.saga_id)[1]

    def not_found(self, more: str = "") -> SagaNotFoundError:
        where = f" in the tenant {self.tenant!r}" if self.tenant else ""
        return SagaNotFoundError(f"No {self.store.name} saga has the key {self.key!r}{where}{more}.")


def stores_of(wiring: Wiring) -> list[StateStore]:
    """One for each name: classes that share a table are one saga."""
    return list({store.name: store for store in reversed(wiring.catalog.stores.values())}.values())[::-1]


def store_named(wiring: Wiring, name: str) -> StateStore:
    if store := wiring.catalog.named(name):
        return store
    known = ", ".join(store.name for store in stores_of(wiring)) or "none"
    raise SagaNotFoundError(f"There is no kind of saga named {name!r}. This application has: {known}.")


def locate(store: StateStore, key: object, tenant: str | None) -> Located:
    """A pasted key may bring blanks. They are dropped where they can be no part of a key."""
    text, tenant = key_text(key if isinstance(key, tuple) else (key,)), searchable(tenant, "The tenant")
    try:
        return Located(store, *store.locate(text, tenant))
    except MessageError:
        if text == text.strip():
            raise
    return Located(store, *store.locate(text.strip(), tenant))


def public_id(saga_id: str) -> SagaId:
    name, tenant, key = saga_id_parts(saga_id)
    return SagaId(name, key, tenant)


@contextmanager
def refusing_unfit_keys(wiring: Wiring) -> Iterator[None]:
    """Only the database knows, for example, how large a number its column takes."""
    try:
        yield
    except (OverflowError, DBAPIError) as error:
        if isinstance(error, DBAPIError) and wiring.database.dialect.classify(error.orig) is not Fault.BAD_VALUE:
            raise
        raise MessageError("The key does not fit the primary key's column, so no saga has it.") from error
