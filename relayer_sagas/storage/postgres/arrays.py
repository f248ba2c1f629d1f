"""Many keys as one array parameter, so that the driver parses a statement and the server plans it only once."""

from functools import lru_cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Mapper
from sqlalchemy.types import TypeEngine

from relayer_sagas.storage.compat import variants_of
from relayer_sagas.storage.types import IDENTIFIER


@lru_cache(maxsize=512)
def load_by_keys(mapper: Mapper[Any]) -> sa.Executable | None:
    """The states whose keys are in `keys`; None unless an array can carry those."""
    key, *others = mapper.primary_key
    if others or (element := _element_type(key.type)) is None:
        return None
    return sa.select(mapper).where(key == sa.any_(sa.bindparam("keys", type_=sa.ARRAY(element, dimensions=1))))


def _element_type(column_type: TypeEngine[Any]) -> TypeEngine[Any] | None:
    """The type of an array that carries such keys unchanged. It has no length: a cast would cut them to it."""
    kind, is_unvaried = type(column_type), variants_of(column_type).keys() <= {"sqlite"}
    if kind in (sa.String, sa.Text, sa.Unicode, sa.UnicodeText, sa.VARCHAR, sa.TEXT):
        return sa.String() if is_unvaried or column_type is IDENTIFIER else None
    return (
        column_type if is_unvaried and kind in (sa.Integer, sa.BigInteger, sa.SmallInteger, sa.Uuid, sa.UUID) else None
    )
