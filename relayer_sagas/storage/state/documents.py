"""The documents table as a mapped class, so that documents load and save as any other state does."""

from functools import cache
from typing import Any

from sqlalchemy.orm import Mapper, registry

from relayer_sagas.storage.tables import Tables


@cache
def document_mapper(tables: Tables) -> Mapper[Any]:
    table = tables.documents
    return registry().map_imperatively(type("DocumentRow", (), {}), table, version_id_col=table.c.saga_version)
