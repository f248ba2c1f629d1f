"""Many rows of a table as one JSON parameter: the two lists of columns that a statement needs to unpack them."""

from collections.abc import Iterable

from sqlalchemy import Integer, Table

from relayer_sagas.storage.types import UtcDateTime


def declared(table: Table, names: Iterable[str]) -> str:
    """For the `AS (...)` of `json_to_recordset`. A body travels as hexadecimal text."""
    types = {Integer: "integer", UtcDateTime: "timestamptz"}
    return ", ".join(f"{name} {types.get(type(table.c[name].type), 'text')}" for name in names)


def decoded(names: Iterable[str]) -> str:
    return ", ".join("decode(body, 'hex')" if name == "body" else name for name in names)
