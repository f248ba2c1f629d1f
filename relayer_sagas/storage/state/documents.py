"""The documents table as a mapped class, so that documents load and save as any other state does."""

import threading
from functools import cache
from typing import Any

from sqlalchemy.orm import Mapper, registry

from relayer_sagas.storage.tables import Tables

_lock = threading.Lock()


def document_mapper(tables: Tables) -> Mapper[Any]:
    with _lock:  # two threads must not each map a class
        return _map(tables)


@cache
def _map(tables: Tables) -> Mapper[Any]:
    table = tables.documents
    return registry().map_imperatively(type("DocumentRow", (), {}), table, version_id_col=table.c.saga_version)
